"""Dry-runs recipes at full size, each in a process of its own, and prints a table in Markdown.

It fails if one takes over 5 minutes or 8 GiB, does not fit its GPU, or is over 5% from what the planner says.
By default it runs all that ship.
"""

import json
import os
import subprocess
import sys
import time
from typing import Any

from torch_5d import planner
from torch_5d.recipe.reader import shipped

SECONDS, GIB, ERROR = 300, 8, 0.05
COLUMNS = "recipe | parameters | ranks | worst rank | its GiB | planner | GPU | usable GiB | CPU s | RSS GiB"


def measured(recipe: str) -> tuple[dict[str, Any], float, float, float]:
    """The command's document, its wall and CPU seconds, and its largest resident size in GiB."""
    command, start = [sys.executable, "-m", "torch_5d", "dry-run", recipe, "--json"], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        document = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    resident = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return document, time.monotonic() - start, usage.ru_utime + usage.ru_stime, resident


def main() -> int:
    failed = []
    print(f"| {COLUMNS} |\n|{' --- |' * (COLUMNS.count('|') + 1)}")
    for recipe in sys.argv[1:] or shipped():
        found, wall, cpu, resident = measured(recipe)
        if "error" in found:
            failed.append(recipe)
            continue
        (planned,) = planner.plan(recipe).layouts
        error = planned.memory_gib / found["memory_gib"] - 1
        if found.get("fits") is False or wall > SECONDS or resident > GIB or abs(error) > ERROR:
            failed.append(recipe)
        cells = [f"`{recipe}`", *(f"{found[key]:,}" for key in ("parameters", "world_size", "rank"))]
        cells += [f"{found['memory_gib']:.3g}", f"{error:+.1%}", found["gpu"] or ""]
        cells += [f"{found['usable_gib'] or ''}", f"{cpu:.0f}", f"{resident:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
