"""`torch-5d data`: shows what a run would train on."""

import argparse
import math
from typing import Any

from torch_5d.recipe import command
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.reader import read_recipe, shipped

MAX_TOKENS = 2**23
_SHOWN = 400  # Characters at either end of a stretch of text.


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "data",
        help="show what a recipe would train on",
        description="Show a recipe's files, records, tokens and first rows. It needs no ranks or weights.",
        epilog="--section.key VALUE overrides a key of the recipe, as in --training.seq_len 4096.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help=f"a TOML file, or one of: {', '.join(shipped())}")
    add("--rows", type=int, default=2, metavar="N", help="rows to show (default: 2)")
    add("--all", action="store_true", help=f"count a whole epoch, and not only {MAX_TOKENS:,} tokens")
    add("--nproc", type=int, metavar="N", help="the run's ranks, if its global batch depends on them")
    add("--json", action="store_true", help="print JSON, with each row's ids and labels")
    parser.set_defaults(run=run, overrides={})


def run(args: argparse.Namespace) -> int:
    return command.reported(lambda: _show(args), args.json)


def _show(args: argparse.Namespace) -> dict[str, Any]:
    recipe, _ = read_recipe(args.recipe, args.overrides)
    if args.rows < 0:
        raise InputError(f"--rows must be at least 0, not {args.rows}.")
    ranks = _data_ranks(recipe, args.nproc)
    with command.needing_an_extra():
        from torch_5d.recipe import architecture, settings
        from torch_5d.train.data import open_data, preview
        from torch_5d.train.schedules import last_step

        rows = settings.rows_of(recipe, ranks) * ranks
        source = architecture.source_of(recipe, weights=False)
        training, validation, warnings = open_data(recipe, source.config, source.tokenizer)
        training, most = preview.fitted(training, source.config), None if args.all else MAX_TOKENS
        command.warn(warnings)
        summary: dict[str, Any] = preview.preview(training, rows, args.rows, most) | {"validation": None}
        epochs = recipe.torch_5d.epochs
        summary["steps"] = recipe.training.steps
        if epochs:
            summary["steps"] = last_step(0, math.ceil(epochs * summary["rows"]), rows, recipe.torch_5d)
        lines = [training.describe(), *_lines(summary, summary["steps"], epochs)]
        if validation:
            rows = recipe.validation.local_batch_size * ranks
            summary["validation"] = preview.preview(validation.like(training), rows, min(args.rows, 1), most)
            lines += ["", validation.describe(), *_lines(summary["validation"], None)]
    if not args.json:
        print("\n".join(map(_printable, lines)))
    return summary


def _data_ranks(recipe: Recipe, nproc: int | None) -> int:
    degrees = recipe.parallelism
    if nproc is None:
        return degrees.data_parallel_replicate_degree * max(degrees.data_parallel_shard_degree, 1)
    from torch_5d.recipe.layout import lay_out

    return lay_out(recipe, command.world(nproc)[0]).data_size


def _lines(found: dict[str, Any], steps: int | None, epochs: float | None = None) -> list[str]:
    more = "" if found["complete"] else "at least "
    padding = 1 - found["tokens"] / (found["rows"] * found["seq_len"])
    table = {
        "records": f"{more}{found['records']:,}",
        "tokens": f"{more}{found['tokens']:,}, of which {found['counted_tokens']:,} count",
        "rows": f"{more}{found['rows']:,} of {found['seq_len']:,} tokens, {padding:.0%} of them padding",
        "steps an epoch": f"{more}{found['steps_per_epoch']:,} of {found['rows_per_step']:,} rows",
    }
    if steps and epochs:
        table["steps"] = f"{more or 'about '}{steps:,} for epochs = {epochs:g}"
    elif steps and found["complete"]:
        table["epochs"] = f"{steps * found['rows_per_step'] / found['rows']:,.2f} in {steps:,} steps"
    for number, one in enumerate(found.get("mixture", ()), 1):
        sizes = f"{one['records']:,} records of {one['tokens']:,} tokens"
        table[f"set {number}"] = sizes if one["complete"] else f"at least {sizes}"
        if steps and found["complete"]:
            total = steps * found["rows_per_step"] / found["rows"] * found["tokens"]
            total = epochs * sum(x["tokens"] for x in found["mixture"]) if epochs else total
            table[f"set {number}"] += f", read {total * one['share'] / one['tokens']:,.2f} times in the run"
    for key in ("cut", "left_out", "empty"):
        table |= {key.replace("_", " "): f"{found[key]:,} of the records"} if found[key] else {}
    lines = [f"  {name:<16}{value}" for name, value in table.items()]
    lines += ["  Only the start was read. --all reads a whole epoch."] * bool(more)
    lines += [f"  {note}" for note in found["notes"]]
    for number, row in enumerate(found["examples"], 1):
        padded = f", then {row['padding']:,} of padding" * bool(row["padding"])
        lines += ["", f"Row {number}, with the tokens that count in ⟦ ⟧{padded}:"]
        lines.append("".join(_marked(**stretch) for stretch in row["stretches"]))
    return lines


def _marked(text: str, counted: bool) -> str:
    if len(text) > 3 * _SHOWN:
        text = f"{text[:_SHOWN]} … {len(text) - 2 * _SHOWN:,} characters … {text[-_SHOWN:]}"
    return f"⟦{text}⟧" if counted else text


def _printable(text: str) -> str:
    """The data may hold what a terminal would take for a command."""
    return "".join(x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in text)
