"""`torch-5d train`."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch_5d.core.errors import PlanError
from torch_5d.train.errors import InputError, RunError
from torch_5d.train.reader import read_recipe, shipped

_EXTRA = ("transformers", "tokenizers", "tqdm", "tensorboard")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train the model of a recipe",
        description="Train the model of a recipe, on local ranks or under the torchrun that started it.",
        epilog="--section.key VALUE overrides a key of the recipe, as in --training.steps 100.",
        allow_abbrev=False,
    )
    parser.add_argument("recipe", metavar="RECIPE", help=f"a TOML file, or one of: {', '.join(shipped())}")
    parser.add_argument("--nproc", type=int, metavar="N", help="local ranks to start (default: 1)")
    parser.add_argument("--device", choices=["cpu", "cuda"], type=str.lower, help="default: cuda if present")
    parser.add_argument("--json", action="store_true", help="print a JSON summary, and progress on stderr")
    parser.set_defaults(run=run, overrides={})


def run(args: argparse.Namespace) -> int:
    try:
        with _stdout_to_stderr() if args.json else contextlib.nullcontext():
            document, status = _train(args), 0
    except (InputError, PlanError, RunError) as error:
        document, status = {"error": str(error)}, 1 if isinstance(error, RunError) else 2
        print(f"error: {error}", file=sys.stderr)
    if args.json and _is_first_rank():
        print(json.dumps(document, indent=2), flush=True)
    return status


def _train(args: argparse.Namespace) -> dict[str, Any]:
    recipe, left = read_recipe(args.recipe, args.overrides)
    world_size, local_ranks = _world(args.nproc)
    starts_ranks = world_size > 1 and not _is_joined()
    # Thread pools do not survive a fork, and ranks would fight over the cores. torchrun does the same.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if starts_ranks:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    with _needing_the_extra():  # torch is imported only now, so a misspelt key is reported at once.
        from torch_5d.train import launch
        from torch_5d.train.job import prepare

        job = prepare(recipe, left, world_size, launch.choose_device(args.device, local_ranks))
    if _is_first_rank():
        for warning in job.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        if recipe.job.print_config:
            print(json.dumps(dataclasses.asdict(recipe), indent=2, default=str), flush=True)
    return launch.run_on_local_ranks(job, world_size) if starts_ranks else launch.run_here(job)


def _is_joined() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _is_first_rank() -> bool:
    return not _is_joined() or os.environ["RANK"] == "0"


def _world(nproc: int | None) -> tuple[int, int]:
    """The number of ranks, and of those on this machine."""
    if _is_joined():
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if nproc not in (None, local):
            raise InputError(
                f"torchrun has started {local} ranks here, not --nproc {nproc}. Leave --nproc out."
            )
        return int(os.environ["WORLD_SIZE"]), local
    if nproc is not None and nproc < 1:
        raise InputError(f"--nproc must be at least 1, not {nproc}.")
    return nproc or 1, nproc or 1


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise InputError(f"Training needs {error.name}. Install torch-5d with its extra, [train].") from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor too, since native libraries and other ranks print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
