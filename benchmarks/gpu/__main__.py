"""Checks and times the CUDA path on one GPU, with no network. It prints a JSON line for each check.

    make gpu-check                                   all parts, the most valuable first
    make gpu-check ARGS="kernels speed"              these parts
    python -m benchmarks.gpu --device cpu --small    only shows that this program runs

Each part has its own processes, and ends within 8 minutes. It exits with 1 if any check fails.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path

from benchmarks.gpu import suites, watchdog
from benchmarks.gpu.processes import ROOT, run_checks

PARTS = {
    "kernels": partial(run_checks, "benchmarks.gpu.kernels"),
    "attention": partial(run_checks, "benchmarks.gpu.attention"),
    "steps": partial(run_checks, "benchmarks.gpu.steps"),
    "speed": partial(run_checks, "benchmarks.gpu.speed"),
    "offload": partial(run_checks, "benchmarks.gpu.offload"),
    "ranks-2": partial(run_checks, "benchmarks.gpu.distributed", size=2),
    "compiled": partial(run_checks, "benchmarks.gpu.compiled"),
    "tests-2": partial(suites.run, 2),
    "watchdog": watchdog.run,
    "ring": partial(run_checks, "benchmarks.gpu.scale"),
    "ranks-4": partial(run_checks, "benchmarks.gpu.distributed", size=4),
    "tests-4": partial(suites.run, 4),
}


def _parse(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {' '.join(PARTS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, and no Inductor on a CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="the checks whose names have this")
    parser.add_argument("--plant", choices=["nan", "scale"], help="spoil weights' gradients, to see it fail")
    parser.add_argument("--seconds", type=float, default=450, help="the limit for a part")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels", help="from `make gpu-wheels`")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "outputs/gpu-check", help="for results and profiles"
    )
    options = parser.parse_args(words)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Use any of: {' '.join(PARTS)}.")
    return options


def _unpack(wheels, folder):
    """Ahead of the host's own packages, for the processes that this one starts."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def _passes(part, options):
    began, records = time.monotonic(), []
    for record in PARTS[part](options, began + options.seconds):
        records.append(record)
        print(line := json.dumps({"part": part, **record}), flush=True)
        with open(options.out / "results.jsonl", "a") as results:
            print(line, file=results)
    failed = [record["check"] for record in records if "failed" in record]
    passed, seconds = len(records) - len(failed), round(time.monotonic() - began)
    print(json.dumps({"part": part, "passed": passed, "failures": failed, "took_s": seconds}), flush=True)
    return passed > 0 and not failed


def main(words=None):
    options = _parse(words)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if wheels := sorted(options.wheels.glob("*.whl")):
            _unpack(wheels, folder)
        failed = [part for part in options.parts or PARTS if not _passes(part, options)]
    print(json.dumps({"failed parts": failed}))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
