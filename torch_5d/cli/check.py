"""`torch-5d check`."""

import argparse
import dataclasses
import os
from typing import Any

from torch_5d.config.options import HELP, KINDS
from torch_5d.recipe import command
from torch_5d.recipe.errors import InputError

_DTYPES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is none of: {', '.join(_DTYPES)}")
    return name


def _counts(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no list of numbers, such as 3,2") from None


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "on", "off", "yes", "no"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1", "on", "yes")


# Spelled out, so that `--help` needs no torch. A test compares them with the mesh's and Routing's fields.
MESH: dict[str, Any] = dict.fromkeys(("pp", "dp_replicate", "dp", "cp", "tp"), int)
_READERS = {"int": int, "float": float, "str": str, "bool": _switch, "list": _counts, "dtype": _dtype}
PLAN: dict[str, Any] = {name: _READERS[kind.reads] for name, kind in KINDS.items() if kind.reads}
ROUTING: dict[str, Any] = {
    **dict.fromkeys(("nodes", "max_nodes"), int),
    **dict.fromkeys(("balance_loss", "bias_rate", "capacity_factor"), float),
}
_ALSO = {"param_dtype": ["--dtype"], "dp": ["--dp-shard"]}
_VALUES: dict[Any, str] = {int: "N", float: "X", str: "NAME"}
_VALUES |= {_dtype: "fp32|bf16|fp16", _counts: "N,N,...", _switch: "true|false"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="check on CPU that a layout computes what one process computes",
        description="Train a shrunk copy of a model for two steps on local CPU ranks, and compare its "
        "loss, raw gradients and norm with one process. Exits with 0 if they match, 1 if not, and 2 for a "
        "refused layout.",
        epilog="Flags replace a recipe's own layout, and --section.key VALUE any of its keys.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "source",
        metavar="MODEL|RECIPE",
        help="a hub name, a folder, a config.json, or a recipe's file or name",
    )
    parser.add_argument(
        "--world-size", "--nproc", type=int, metavar="N", help="ranks in all: dp takes those that are left"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    for title, flags in (("the mesh", MESH), ("fields of Plan", PLAN), ("fields of Routing", ROUTING)):
        group = parser.add_argument_group(title)
        for name, kind in flags.items():
            word = name.replace("_", "-")
            options = {"help": HELP.get(name)} | ({"nargs": "?", "const": True} if kind is _switch else {})
            group.add_argument(f"--{word}", *_ALSO.get(name, ()), type=kind, metavar=_VALUES[kind], **options)
            if kind is _switch:
                group.add_argument(f"--no-{word}", dest=name, action="store_const", const=False)
    parser.set_defaults(run=run, overrides={})


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The ranks would fight over the cores.
    reports = []

    def work() -> dict[str, Any]:
        reports.append(_check(args))
        return reports[0].as_dict()

    if status := command.reported(work, args.json):
        return status
    if not args.json:
        print(reports[0])
    return 0 if reports[0].passed else 1


def _given(args: argparse.Namespace, names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _check(args: argparse.Namespace) -> Any:
    if command.is_joined() and int(os.environ["WORLD_SIZE"]) > 1:
        raise InputError("The check starts its own ranks. Run it without torchrun.")
    with command.needing_an_extra():
        import transformers
    from torch_5d.recipe.subject import open_subject
    from torch_5d.testing import Mismatch, check

    transformers.logging.set_verbosity_error()  # Its remarks would be about the shrunk copy.
    subject = open_subject(args.source, args.overrides)
    command.warn(subject.warnings)
    mesh, plan = _layout(args, subject.recipe)
    try:
        with command.needing_an_extra():
            return check(subject.config, plan, **mesh, **_recipe_arguments(subject.recipe))
    except Mismatch as mismatch:
        return mismatch.report


def _layout(args: argparse.Namespace, recipe: Any) -> tuple[dict[str, Any], Any]:
    import torch

    from torch_5d.core.mesh import fit
    from torch_5d.expert.routing import Routing
    from torch_5d.plan import Plan
    from torch_5d.recipe.layout import degrees_of, lay_out, world_of

    command.check_ranks("--world-size", args.world_size)
    mesh, plan, sizes = dict.fromkeys(MESH, 1) | {"dp": -1}, Plan(), _given(args, MESH)
    if recipe is not None:
        own = lay_out(recipe, (None if sizes else args.world_size) or world_of(recipe))
        mesh, plan = degrees_of(recipe) if args.world_size else own.mesh, own.plan
        if sizes.get("pp", mesh["pp"]) != mesh["pp"] or args.schedule or args.chunks:
            plan = dataclasses.replace(plan, stage_layers=None, chunks=None)  # They were for other stages.
    mesh = fit(mesh | sizes, args.world_size) if args.world_size else mesh | sizes
    fields = _given(args, PLAN)
    fields |= {name: getattr(torch, value) for name, value in fields.items() if PLAN[name] is _dtype}
    fields |= {name: fields[name].lower() for name in fields if KINDS[name].choices}
    if (schedule := fields.get("schedule")) and not schedule.lower().endswith(".csv"):
        fields["schedule"] = schedule.lower()
    if routing := _given(args, ROUTING):
        fields["routing"] = dataclasses.replace(plan.routing or Routing(), **routing)
    return mesh, dataclasses.replace(plan, **fields)


def _recipe_arguments(recipe: Any) -> dict[str, Any]:
    from torch_5d.recipe.trainable import applied
    from torch_5d.tensor.loss import ZLoss

    if recipe is None:
        return {}
    # Only the model at full size, which is on the meta device, has every layer.
    return {
        "loss_fn": ZLoss(weight) if (weight := recipe.torch_5d.z_loss) else None,
        "adapt": lambda model: applied(model, recipe, shrunk=model.device.type != "meta"),
    }
