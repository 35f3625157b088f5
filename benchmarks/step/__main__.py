"""Times a training step on two CPU ranks, ours against every peer that runs the same layout.

    make bench
    make bench ARGS="--models wide moe --layouts zero3 tp --tokens 8192 --precisions bf16 --rounds 7"
    make bench ARGS="--real"

With no choice but --precisions and --compile it runs the dense cases of docs/benchmarks.md, and with none at
all the real batches first. With any other, it runs every combination of the five, and one that is left out
takes all its values.
"""

import argparse
import gc
import itertools
import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from benchmarks.step import link, meters

_CHOICES = {
    "models": ("smollm2", "wide", "moe", "long"),
    "layouts": ("zero1", "zero2", "zero3", "tp", "cp", "ep", "pp"),
    "tokens": (2048, 8192),
    "precisions": ("fp32", "bf16"),
    "links": ("loopback", "limited"),
}
_REAL = ("chat", "pairs", "answers", "dp", "cp", "pp")


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, values in _CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, type=type(values[0]))
    parser.add_argument(
        "--compile", action="store_true", help="every contender compiles its blocks and its loss"
    )
    parser.add_argument("--real", nargs="*", choices=_REAL, help="only real batches: these, or all")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", help="default: 3 to 7")
    parser.add_argument(
        "--results", type=Path, help="a JSON Lines file to add to. Its cases are not run again"
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--prepared", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def _cases(args):
    from benchmarks.step.cases import COMPILED_SUITE, SUITE, Case

    cases = [case for case in SUITE if case.precision in (args.precisions or _CHOICES["precisions"])]
    if args.compile:
        cases = [case._replace(precision=x) for case in COMPILED_SUITE for x in args.precisions or ["fp32"]]
    if any(getattr(args, name) for name in _CHOICES if name != "precisions"):
        *chosen, links = (getattr(args, name) or values for name, values in _CHOICES.items())
        cases = [case for one in itertools.product(*chosen) if (case := Case(*one, tuple(links))).possible]
    if not cases:
        sys.exit("No such case can run: ep needs the model moe, and the model long needs tp or cp.")
    return [case._replace(compiled=case.compiled or args.compile) for case in cases]


def _bf16_slowdown():
    import torch

    def seconds(x):
        return min(timeit.repeat(lambda: x @ x, number=1, repeat=3))

    return seconds(torch.ones(512, 512, dtype=torch.bfloat16)) / seconds(torch.ones(512, 512))


def main():
    args = _arguments()
    if args.prepared:
        if args.real is not None or not (args.compile or any(getattr(args, name) for name in _CHOICES)):
            _run_real(args)
        return _run(args) if args.real is None else None
    command = [sys.executable, "-m", "benchmarks.step", *sys.argv[1:], "--prepared"]
    if args.real is None and "limited" in (args.links or _CHOICES["links"]):
        command = link.isolated(command)
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(command, env=meters.preloaded(folder)).returncode


def _run_real(args):
    from benchmarks.step import real

    gc.freeze()
    print(real.HEADER, flush=True)
    for name in args.real or _REAL:
        print(*real.run(real.CASES[name], args.rounds), sep="\n", flush=True)
    print()


def _run(args):
    from transformers.utils import logging

    from benchmarks.step import contest, report

    cases, modules, rows = _cases(args), contest.peer_modules(), []
    kept = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    done = {(*x["case"]["links"], *(x["case"] | {"links": ()}).values()): x for x in map(json.loads, kept)}
    found = {case: [done.get((name, *case._replace(links=()))) for name in case.links] for case in cases}
    if any(case.precision == "bf16" and None in found[case] for case in cases) and _bf16_slowdown() > 5:
        sys.exit(
            "This CPU has no bf16 instructions, so those cases would take days and time only their "
            "emulation. Add --precisions fp32."
        )
    logging.disable_progress_bar()
    gc.freeze()
    print(report.HEADER, flush=True)
    for case, results in found.items():
        if None in results:
            results = contest.Contest(case, modules).run(args.rounds)
            if args.results:
                with args.results.open("a") as file:
                    file.writelines(json.dumps(result) + "\n" for result in results)
        for name, reason in results[0]["left_out"].items():
            print(f"{name} cannot run {case.model} under {case.layout}: {reason}", file=sys.stderr)
        for result in results:
            rows.append(report.Row(result))
            print(rows[-1], flush=True)
    print(f"\n{report.summary(rows)}")
    if args.chart:
        args.chart.write_text(report.chart(rows))


if __name__ == "__main__":
    sys.exit(main())
