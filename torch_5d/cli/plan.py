"""`torch-5d plan`."""

import argparse
import json
from pathlib import Path
from typing import Any

from torch_5d.config.options import HELP, KINDS, PINS
from torch_5d.core import garbage
from torch_5d.core.errors import PlanError
from torch_5d.recipe import command

_FIXED = {
    "dp_replicate": "a factor of dp over which ZeRO does not shard (default: 1)",
    "expert_tp": f"{HELP['expert_tp']} (default: 1)",
    "context": HELP["context"],
    "param_dtype": f"{HELP['param_dtype']} (default: the hardware's, bfloat16 on a GPU)",
}
_OFFLOADS = ("offload_activations", "offload_weights")
_WORDS = [name for name, kind in KINDS.items() if kind.reads in ("str", "dtype")]
_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="find the fastest layout that fits",
        description="Predict memory, traffic and step time, and rank the layouts that fit. It needs no GPU "
        "or weights. A recipe brings its own sizes, and pins its own layout unless you pass --search.",
        epilog="--section.key VALUE overrides a key of the recipe. The exit status is 1 if nothing fits.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder, a config.json, or a recipe")
    add("--gpus", type=int, metavar="N", help="GPUs in all")
    add("--gpu", metavar="NAME", help="a100, a100-40gb, h100 (default), h800, h200, b200, or a TOML file")
    add("--seq-len", type=int, metavar="S", help="tokens in a sequence")
    add("--max-seq-len", action="store_true", help="find the longest sequence that fits, and plan for it")
    add("--global-batch", type=int, metavar="B", help="sequences in a step")
    add("--tokens", type=count, metavar="T", help="a budget to report days for, as in 15T or 3e11")
    add("--search", action="store_true", help="search, in place of a recipe's own layout")
    add("--top", type=int, default=10, metavar="K", help="layouts to list (default: 10)")
    add("--json", action="store_true", help="print one JSON document")
    add("--recipe", type=Path, metavar="FILE", help="write the best layout as a recipe")
    add("--html", type=Path, metavar="FILE", help="write a page with a heatmap, memory bars and the schedule")
    for title, flags in (("choices to pin", PINS), ("settings that are not searched", _FIXED)):
        group = parser.add_argument_group(title)
        for name, meaning in flags.items():
            kind: Any = str.lower if name in _WORDS else int
            group.add_argument(
                f"--{name.replace('_', '-')}",
                type=kind,
                metavar="NAME" if name in _WORDS else "N",
                help=meaning,
            )
        for name in _OFFLOADS if flags is PINS else ():
            group.add_argument(
                f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, help=HELP[name]
            )
    parser.set_defaults(run=run, overrides={})


def count(word: str) -> float:
    suffix = word[-1:].lower()
    return float(word[:-1] + _SUFFIXES[suffix] if suffix in _SUFFIXES else word)


def run(args: argparse.Namespace) -> int:
    from torch_5d import planner

    sizes = ("gpus", "gpu", "seq_len", "max_seq_len", "global_batch", "tokens")
    names = (*sizes, "top", "search", "overrides", *PINS, *_OFFLOADS, *_FIXED)
    try:
        # A search makes millions of tuples and few cycles, and collecting costs a quarter of it.
        with garbage.collection_paused():
            report = planner.plan(args.model, **{name: getattr(args, name) for name in names})
            if args.recipe and report.layouts:
                report.write_recipe(args.recipe)
            if args.html:
                report.write_html(args.html)
    except PlanError as error:
        return command.failed(error, args.json)
    command.warn(report.warnings)
    print(json.dumps(report.as_dict(), indent=2) if args.json else report)
    return 0 if report.layouts else 1
