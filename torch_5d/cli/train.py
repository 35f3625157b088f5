"""`torch-5d train`."""

import argparse
import functools
import os
import re
from typing import Any

from torch_5d.recipe import command, reference
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.reader import found, overridden, read_recipe, shipped
from torch_5d.train.lock import locked

# Overrides of the model and its layout say what is to be shrunk. Others hold for the shrunk run too.
_SHRUNK = re.compile(
    r"model\.|parallelism\.|job\.dump_folder"
    r"|torch_5d\.(config\.|world_size|chunks|stage_layers|routing_|ranks_per_node)"
)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train the model of a recipe",
        description="Train the model of a recipe, on local ranks or under the torchrun that started it.",
        epilog="--section.key VALUE overrides a key of the recipe, as in --training.steps 100. The keys,\n"
        f"which docs/recipes.md explains:\n{reference.listing()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("recipe", metavar="RECIPE", help=f"a TOML file, or one of: {', '.join(shipped())}")
    parser.add_argument(
        "--nproc", type=int, metavar="N", help="local ranks to start (default: 1, or as --shrink needs)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], type=str.lower, help="default: cuda if present")
    parser.add_argument(
        "--shrink", action="store_true", help="a small copy of the model and its layout, with no download"
    )
    parser.add_argument(
        "--trainer",
        choices=["torch-5d", "torchtitan"],
        type=str.lower,
        default="torch-5d",
        help="whose loop trains (default: torch-5d)",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON summary, and progress on stderr")
    parser.set_defaults(run=run, overrides={})


def run(args: argparse.Namespace) -> int:
    command.hide_gpus(args.device)
    if args.trainer == "torch-5d":
        return command.reported(lambda: _train(args), args.json)
    try:
        if args.shrink:
            raise InputError("--shrink is for our own trainer. Give torchtitan a debug flavor instead.")
        path = found(args.recipe)
    except InputError as error:
        return command.failed(error, args.json)
    from torch_5d.titan import launch

    return launch.run(path, args.overrides, nproc=args.nproc, device=args.device, as_json=args.json)


def _train(args: argparse.Namespace) -> dict[str, Any]:
    recipe, left = read_recipe(args.recipe, args.overrides)
    world_size, local_ranks = command.world(args.nproc)
    joined = command.is_joined()
    # Thread pools do not survive a fork, and ranks would fight over the cores. torchrun does the same.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not joined and (world_size > 1 or args.shrink or recipe.torch_5d.max_restarts):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    with command.needing_an_extra():  # torch is imported only now, so a misspelt key is reported at once.
        from torch_5d.train import launch
        from torch_5d.train.job import prepare
        from torch_5d.train.loop import train

        if args.shrink:
            recipe, world_size = _shrunk(recipe, args.overrides, world_size if joined else args.nproc)
            local_ranks = local_ranks if joined else world_size
    device, restarts = launch.choose_device(args.device, local_ranks), recipe.torch_5d.max_restarts

    def attempt() -> dict[str, Any]:
        """Each prepares its own job, since a later one resumes what the first began."""
        with command.needing_an_extra():
            job = prepare(recipe, left, world_size, device, local_ranks)
        command.warn(job.warnings)
        for folder in () if joined else job.locked:
            with locked(folder):  # Rank 0 will hold it. A second job's ranks must not touch the first's GPUs.
                pass
        if joined or (world_size == 1 and not restarts):
            return launch.run_here(functools.partial(train, job), device)
        return launch.on_local_ranks(functools.partial(train, job), world_size, device)

    return launch.with_restarts(attempt, 0 if joined else restarts)


def _shrunk(recipe: Recipe, overrides: dict[str, str], world_size: int | None) -> tuple[Recipe, int]:
    from torch_5d.recipe.shrink import shrink

    recipe, world_size = shrink(recipe, world_size)
    return overridden(recipe, {k: v for k, v in overrides.items() if not _SHRUNK.match(k)}), world_size
