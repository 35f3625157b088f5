"""Tries every causal language model type in transformers under each dimension, and writes the docs' table.

    python -m scripts.sweep [TYPE ...] [--images] [--results FILE] [--table FILE]

With `--images`, every image-text-to-text type, on batches with images.
It runs on two ranks. Types that the results file already has are not run again.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import queue
import re
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

import tests.preload  # noqa: F401
import torch_5d._parallelize  # noqa: F401
from tests.models import sweeping, vision_sweeping, vision_zoo, zoo
from tests.models.sweeping import ABSENT, EXACT, LAYOUTS, REFUSED, REPEATED

SECONDS = 60
FAILED, NO_REFERENCE = "FAILED", "no reference"
PACKED, UNPACKED = "packed rows", "no"  # a column beside the dimensions, and a verdict in it
Verdicts = dict[str, list[str]]  # for each dimension, a verdict and its reason


def _line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _verdicts(model_type: str, images: bool) -> Verdicts:
    build, trials = (vision_zoo.build, vision_sweeping) if images else (zoo.build, sweeping)
    try:
        model = build(model_type)
        expected = trials.references(model)
    except Exception as error:
        with contextlib.suppress(Exception):
            if images and (reason := vision_sweeping.refusal(model_type)):
                return {dimension: [REFUSED, reason] for dimension in LAYOUTS}
        return {dimension: [NO_REFERENCE, _line(error)] for dimension in LAYOUTS}
    found = {dimension: [FAILED, ""] for dimension in LAYOUTS}
    packed: list[bool] = []  # whether each layout took packed rows
    options = {} if images else {"packed": packed}
    for dimension in LAYOUTS:
        try:
            found[dimension] = list(trials.judge(model, expected, dimension, **options))
        except Exception as error:
            traceback.print_exc(limit=-4)
            return found | {dimension: [FAILED, _line(error)]}
    return found | ({PACKED: [EXACT if all(packed) else UNPACKED, ""]} if packed else {})


def _rank(rank: int, types: list[str], images: bool, store: str, pipe: Any) -> None:
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timedelta(seconds=SECONDS)
    )
    for name in types:
        verdicts = _verdicts(name, images)
        if rank == 0 or kind(verdicts) == FAILED:
            pipe.put((name, verdicts))
        if kind(verdicts) == FAILED:
            time.sleep(SECONDS)


def sweep(types: list[str], images: bool) -> Iterator[tuple[str, Verdicts]]:
    """After a failure one rank may be left waiting, so the rest get new ranks."""
    context, left = multiprocessing.get_context("fork"), list(types)
    while left:
        with tempfile.TemporaryDirectory() as folder:
            pipe = context.Queue()
            ranks = [
                context.Process(target=_rank, args=(r, left, images, f"{folder}/store", pipe), daemon=True)
                for r in (0, 1)
            ]
            for process in ranks:
                process.start()
            while left:
                try:
                    name, verdicts = pipe.get(timeout=SECONDS)
                except queue.Empty:
                    name, verdicts = left[0], {dimension: [FAILED, "no verdict"] for dimension in LAYOUTS}
                left.remove(name)
                yield name, verdicts
                if kind(verdicts) == FAILED:
                    break
            for process in ranks:
                process.kill()
                process.join()


def kind(verdicts: Verdicts) -> str:
    seen = {verdict for verdict, _ in verdicts.values()}
    return next(x for x in (FAILED, NO_REFERENCE, REFUSED, REPEATED, EXACT) if x in seen)


def _note(verdict: str, reason: str) -> str:
    """A reason in a few words, with no other library's error in them."""
    if verdict == REPEATED:
        return f"repeats {reason}"
    if verdict != NO_REFERENCE:
        first = re.split(r"\. |: (?=[A-Z]|it is \()" if verdict == REFUSED else r"\. ", reason)[0]
        return re.sub(r"^ep=\d+, expert_tp=\d+: ", "", first)[:200]
    if reason.startswith(("ImportError", "ModuleNotFoundError")):
        return "It needs a library that the tests do not install"
    if "no form of image" in reason:
        return "The tests cannot make up images for it"
    if "Cannot shrink" in reason or "validation error" in reason:
        return "Its config rejects our tiny sizes or settings"
    return "The tiny plain model fails in transformers alone"


def _notes(verdicts: Verdicts) -> str:
    alike = defaultdict(list)
    for dimension, (verdict, reason) in verdicts.items():
        if reason:
            alike[_note(verdict, reason)].append(dimension)
    text = "; ".join(
        x if len(where) == len(LAYOUTS) else f"{', '.join(where)}: {x}" for x, where in alike.items()
    )
    return text.translate({ord(c): f"\\{c}" for c in "\\|`*<[]"})


def table(results: dict[str, Verdicts]) -> str:
    marks = {EXACT: "exact", REPEATED: "exact*", ABSENT: "-", NO_REFERENCE: "not run"}
    columns = [*LAYOUTS, PACKED] if any(PACKED in verdicts for verdicts in results.values()) else [*LAYOUTS]
    lines = [f"| type | {' | '.join(columns)} | notes |", "| --- " * (len(columns) + 2) + "|"]
    for name, verdicts in sorted(results.items()):
        cells = [
            marks.get(verdict, verdict) for verdict, _ in (verdicts.get(x, [ABSENT, ""]) for x in columns)
        ]
        lines.append(f"| `{name}` | {' | '.join(cells)} | {_notes(verdicts)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="run these, even if they have results")
    parser.add_argument("--images", action="store_true", help="the image-text-to-text types")
    parser.add_argument("--results", type=Path, help="a JSON file to go on from, and add to")
    parser.add_argument("--table", type=Path, help="a page whose table, at its end, is replaced")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    left = [name for name in (vision_zoo if args.images else zoo).TYPES if name not in results]
    for name, verdicts in sweep(args.types or left, args.images):
        results[name] = verdicts
        cause = verdicts["dp"][1] if kind(verdicts) == NO_REFERENCE else _notes(verdicts)
        print(f"{name}: {kind(verdicts)} {cause}", flush=True)
        if args.results:
            args.results.write_text(json.dumps(results, indent=1))
    counts = Counter(map(kind, results.values()))
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    if not args.images:
        packing = [verdicts for verdicts in results.values() if verdicts.get(PACKED, [""])[0] == EXACT]
        print(f"Of these, on packed rows too: {dict(Counter(map(kind, packing)))}")
    if args.table:
        args.table.write_text(args.table.read_text().partition("| type |")[0] + table(results))
    return int(FAILED in counts)


if __name__ == "__main__":
    sys.exit(main())
