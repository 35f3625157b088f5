"""`torch-5d launch`."""

import argparse
import functools
import os
import sys
from pathlib import Path
from typing import Any

from torch_5d.recipe import command
from torch_5d.recipe.errors import InputError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "launch",
        help="run a program of your own on local ranks",
        description="Run a Python program on local ranks, as torchrun does, but on loopback alone.",
        allow_abbrev=False,
    )
    parser.add_argument("--nproc", type=int, required=True, metavar="N", help="local ranks to start")
    parser.add_argument("--device", choices=["cpu", "cuda"], type=str.lower, help="default: cuda if present")
    parser.add_argument("program", metavar="PROGRAM", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the program's")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    return command.reported(lambda: _launch(args), as_json=False)


def _launch(args: argparse.Namespace) -> dict[str, Any]:
    if command.is_joined():
        raise InputError("torch-5d launch starts its own ranks. Run it without torchrun.")
    if not os.path.isfile(args.program):
        raise InputError(f"There is no file {args.program} (looked from {Path.cwd()}).")
    ranks, _ = command.world(args.nproc)
    command.hide_gpus(args.device)
    if ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or ranks fight over the cores.
    from torch_5d.train import launch

    work = functools.partial(os.execv, sys.executable, [sys.executable, "-u", args.program, *args.arguments])
    launch.on_local_ranks(work, ranks, launch.choose_device(args.device, ranks))
    return {}
