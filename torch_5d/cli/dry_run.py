"""`torch-5d dry-run`."""

import argparse
from typing import Any

from torch_5d.recipe import command
from torch_5d.recipe.reader import read_recipe, shipped


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "dry-run",
        help="run one rank's step at full size, on fake tensors",
        description="Run one rank's real step at full size on fake tensors and a fake process group, and "
        "report its memory and traffic. It needs no GPU, tokenizer, data or download.",
        epilog="--section.key VALUE overrides a key of the recipe, as in --training.seq_len 4096.",
        allow_abbrev=False,
    )
    parser.add_argument("recipe", metavar="RECIPE", help=f"a TOML file, or one of: {', '.join(shipped())}")
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks in all (default: the recipe's)")
    parser.add_argument("--rank", type=int, metavar="R", help="default: the one that needs the most memory")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.set_defaults(run=run, overrides={})


def run(args: argparse.Namespace) -> int:
    return command.reported(lambda: _dry_run(args), args.json)


def _dry_run(args: argparse.Namespace) -> dict[str, Any]:
    recipe, left = read_recipe(args.recipe, args.overrides)
    command.check_ranks("--world-size", args.world_size)
    with command.needing_an_extra():  # torch is imported only now, so a misspelt key is reported at once.
        from torch_5d.dry_run import recipes, summary
    command.warn(recipes.warnings_about(recipe, left))
    document = recipes.dry_run_recipe(recipe, args.world_size, args.rank)
    if not args.json:
        print(summary.as_text(document))
    return document
