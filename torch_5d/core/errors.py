"""The errors that users meet."""

import difflib
from collections.abc import Iterable


class PlanError(ValueError):
    """The model, mesh and plan cannot run together."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The way out of a misspelling, as a sentence."""
    choices = list(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(choices)}."


def nearest(name: str, value: int, working: Iterable[int]) -> str:
    """The working values on either side of `value`, as in "ep=2 or ep=4"."""
    options = sorted(working)
    around = [n for n in options if n < value][-1:] + [n for n in options if n > value][:1]
    return " or ".join(f"{name}={n}" for n in around)


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]
