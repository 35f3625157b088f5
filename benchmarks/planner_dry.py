"""The planner's memory and bytes against dry runs of the shipped recipes.

python -m benchmarks.planner_dry [RECIPE ...]
"""

import sys

from torch_5d import planner
from torch_5d.dry_run.recipes import dry_run_recipe
from torch_5d.recipe.reader import read_recipe, shipped


def rounded(items):
    return {name: round(size, 2) for name, size in items.items() if size}


def main(names):
    print("| recipe | dry-run GiB | planner GiB | error |\n| --- | --- | --- | --- |")
    errors = []
    for name in names or shipped():
        (ours,) = planner.plan(name).layouts
        dry = dry_run_recipe(read_recipe(name, {})[0])
        errors.append(ours.memory_gib / dry["memory_gib"] - 1)
        print(f"| {name} | {dry['memory_gib']:.4g} | {ours.memory_gib:.4g} | {errors[-1]:+.1%} |", flush=True)
        if abs(errors[-1]) > 0.05:
            print(f"  rank {dry['rank']}: {rounded(dry['memory_items_gib'])}", file=sys.stderr)
            print(f"  pipeline rank {ours.worst_pp_rank}: {rounded(ours.memory)}", file=sys.stderr)
    return int(max(map(abs, errors)) > 0.05)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
