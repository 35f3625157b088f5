"""`torch-5d calibrate`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from torch_5d.recipe import command

_MESH = ("pp", "dp_replicate", "cp", "tp")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "calibrate",
        help="measure these ranks, and write a hardware file for plan",
        description="Measure matmul speed and each mesh dimension's collectives, on local ranks or under the "
        "torchrun that started it, and write a file for `torch-5d plan --gpu FILE`. "
        "dp takes the ranks that are left.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--output", "-o", type=Path, default="hardware.toml", metavar="FILE", help="default: hardware.toml")
    add("--nproc", type=int, metavar="N", help="local ranks to start (default: 1)")
    add("--device", choices=["cpu", "cuda"], type=str.lower, help="default: cuda if present")
    add(
        "--dtype", choices=["bfloat16", "float32"], type=str.lower, help="default: bfloat16, on a CPU float32"
    )
    add("--gpu", metavar="NAME", help="a preset or file, for the peak and the links that are not crossed")
    for name in (*_MESH, "ep"):
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=int, default=1, metavar="N", help=f"the size of {name} (default: 1)")
    add("--json", action="store_true", help="also print the file's values as one JSON document")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    return command.reported(lambda: _calibrate(args), args.json)


def _calibrate(args: argparse.Namespace) -> dict[str, Any]:
    from torch_5d.config.hardware import Hardware
    from torch_5d.planner.report import files

    world, local = command.world(args.nproc)
    base = Hardware.load(args.gpu) if args.gpu else None
    files.require_folder(args.output)

    from torch_5d.core.mesh import fit
    from torch_5d.plan import Plan, resolve
    from torch_5d.planner.calibrate.calibration import calibrate
    from torch_5d.train import launch

    mesh = fit({"dp": -1} | {name: getattr(args, name) for name in _MESH}, world)
    resolve(Plan(ep=args.ep), mesh, local)
    device = launch.choose_device(args.device, local)
    work = partial(
        calibrate, mesh, args.ep, device, args.dtype or ("float32" if device == "cpu" else "bfloat16"), base
    )
    starts_ranks = world > 1 and not command.is_joined()
    hardware = launch.on_local_ranks(work, world, device) if starts_ranks else launch.run_here(work, device)
    if command.is_first_rank():
        notes = [f"Measured by torch-5d calibrate on {world} rank{'s' * (world > 1)}."]
        notes += ["These ranks share a node, so the network's figures are not measured."] * (world == local)
        files.save(args.output, text := files.as_toml(notes, hardware.as_dict()))
        print(f"{text}\nWritten to {args.output}. Pass it to torch-5d plan as --gpu.")
    return hardware.as_dict()
