"""`torch-5d schedule`: draws and scores a pipeline schedule."""

import argparse
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from torch_5d.pipeline import picture, simulator
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules import auto, registry
from torch_5d.pipeline.table import Table
from torch_5d.recipe import command


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "schedule",
        help="draw and score a pipeline schedule",
        description="Simulates a pipeline schedule, and draws one step of it.",
    )
    add = parser.add_argument
    add("name", metavar="NAME", help=f"{', '.join(registry.NAMES)}, or a CSV file with a table of your own")
    add("--ranks", type=int, metavar="P", help="pipeline ranks")
    add("--microbatches", type=int, metavar="M", help="microbatches a step")
    add("--chunks", type=int, metavar="V", help="stages a rank, for interleaved (2) and auto (its choice)")
    add("--depth", type=int, metavar="N", help="microbatches a round, for interleaved: P (default) to M")
    add("--costs", default="1,1,1", metavar="F,I,W", help="times for 1/P of the model (default: 1,1,1)")
    add("--comm", type=float, default=0.0, metavar="C", help="time of one hop between ranks (default: 0)")
    add("--overhead", type=float, default=0.0, metavar="O", help="a sender's own time a message (default: 0)")
    add("--memory", type=float, metavar="A", help="most activations of 1/P of the model on a rank (auto: P)")
    add("--svg", type=Path, metavar="FILE", help="also write the timeline to this file")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--csv", action="store_true", help="print only the table, in upstream's notation")
    output.add_argument("--json", action="store_true", help="print the table and its scores as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        _show(args)
    except ValueError as error:
        return command.failed(error, args.json)
    return 0


def _show(args: argparse.Namespace) -> None:
    costs = _costs(args)
    table = _read(args, costs) if _is_file(args.name) else _build(args, costs)
    if args.csv and not args.svg:
        print(table.to_csv(), end="")
        return
    timeline = simulator.simulate(table)
    scores = _scores(args.name, timeline)
    counts = f"{table.ranks} ranks, {table.stages} stages, {table.microbatches} microbatches"
    heading = f"{args.name}: {counts}, simulated"
    if args.svg:
        title = f"{heading}. Idle {timeline.idle:.1%}, peak activations {scores['peak_activations']:g}."
        try:
            args.svg.write_text(picture.svg(timeline, title), encoding="utf-8")
        except OSError as error:
            raise ValueError(f"Cannot write {args.svg}: {error.strerror}.") from None
    if args.csv:
        print(table.to_csv(), end="")
    elif args.json:
        print(json.dumps(scores))
    else:
        print(heading, _report(timeline, scores), sep="\n\n")


def _costs(args: argparse.Namespace) -> Costs:
    try:
        f, i, w = map(float, args.costs.split(","))
    except ValueError:
        raise ValueError(f"--costs {args.costs} must be three numbers F,I,W, as in --costs 2,2,1.") from None
    if f == i == w == 0:
        raise ValueError("--costs are all 0. Give at least one a positive time.")
    return Costs(f, i, w, args.comm, args.overhead)


def _is_file(name: str) -> bool:
    return name not in registry.NAMES and (name.lower().endswith(".csv") or os.path.exists(name))


def _build(args: argparse.Namespace, costs: Costs) -> Table:
    if args.ranks is None or args.microbatches is None:
        raise ValueError("A schedule by name needs --ranks and --microbatches.")
    if args.name == "auto" and args.depth is None:
        return auto.choose(args.ranks, args.microbatches, costs, args.memory, args.chunks)
    costs = costs.scaled(args.ranks / len(registry.layout(args.name, args.ranks, args.chunks)))
    return registry.build(
        args.name,
        args.ranks,
        args.microbatches,
        args.chunks,
        costs=costs,
        memory=args.memory,
        depth=args.depth,
    )


def _read(args: argparse.Namespace, costs: Costs) -> Table:
    table = Table.from_file(args.name)
    found = {
        "ranks": table.ranks,
        "microbatches": table.microbatches,
        "chunks": _chunks(table),
        "depth": None,
    }
    for flag, value in found.items():
        if (given := getattr(args, flag)) not in (None, value):
            raise ValueError(
                f"--{flag} {given} does not match {args.name}, which has {value or 'none'}. Leave it out."
            )
    simulator.check_memory(table, args.memory)
    return Table(table.rows, table.placement, costs.scaled(table.ranks / table.stages))


def _chunks(table: Table) -> int:
    return max(Counter(rank for ranks in table.placement for rank in ranks).values())


def _scores(name: str, timeline: simulator.Timeline) -> dict[str, Any]:
    table, period = timeline.table, simulator.period(timeline.table)
    return {
        "schedule": name,
        "ranks": table.ranks,
        "stages": table.stages,
        "chunks": _chunks(table),
        "microbatches": table.microbatches,
        "time": timeline.time,
        "bubble": timeline.bubble,
        "idle": timeline.idle,
        "steady_time": period,
        "steady_idle": max(1 - timeline.work / period, 0.0) if period else 0.0,
        "peak_activations": simulator.memory(table),
        "messages": len(simulator.remote_sources(table)),
        "placement": table.placement,
        "rows": [[str(cell) for cell in row] for row in table.rows],
    }


def _report(timeline: simulator.Timeline, scores: dict[str, Any]) -> str:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    lines = [
        picture.text(timeline, shutil.get_terminal_size((120, 24)).columns, colour),
        "",
        picture.legend(timeline.table, colour),
        "",
        f"one step          {scores['time']:.6g}, of which idle {scores['idle']:.1%}",
        f"steady state      {scores['steady_time']:.6g}, of which idle {scores['steady_idle']:.1%}",
        f"peak activations  {scores['peak_activations']:g} (of 1/{scores['ranks']} of the model)",
        f"messages          {scores['messages']}",
    ]
    return "\n".join(lines)
