"""The `torch-5d` command.

Each subcommand is a module whose `add_parser(subparsers)` sets the default `run`, a function from the parsed
arguments to the exit status. One that takes `--section.key VALUE` also sets the default `overrides`.
"""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version

from torch_5d.core import versions
from torch_5d.recipe.command import failed

COMMANDS = ("train", "launch", "data", "check", "dry_run", "plan", "calibrate", "schedule", "export")
INTERRUPTED = 130
_OVERRIDE = re.compile(r"--([\w-]+(?:\.[\w-]+)+)(?:=(.*))?", re.DOTALL)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a failed check or run, and 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="torch-5d", description="Train one unmodified model over five kinds of parallelism at once."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('torch-5d')}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for command in COMMANDS:
        importlib.import_module(f"torch_5d.cli.{command}").add_parser(subparsers)
    words = list(sys.argv[1:] if argv is None else argv)
    plain, overrides = (words, {}) if words[:1] == ["launch"] else split_overrides(words)
    args = parser.parse_args(plain)
    if overrides and "overrides" not in args:
        parser.error(f"unrecognized arguments: --{next(iter(overrides))}")
    args.overrides = overrides
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may lie outside the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for package in () if args.command == "schedule" else versions.RELEASES:
            versions.require(package)
        status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader has left, as `head` does, and Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except versions.VersionError as error:
        return failed(error, getattr(args, "json", False))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--section.key VALUE`, whose value argparse would mistake for a positional argument."""
    plain, overrides, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not (match := _OVERRIDE.fullmatch(word)):
            plain.append(word)
            continue
        key, value = match.groups()
        if value is None:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        overrides[key.replace("-", "_")] = value
    return plain, overrides
