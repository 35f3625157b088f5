"""The errors that users meet."""

import difflib
from collections.abc import Collection, Iterable


class PlanError(ValueError):
    """The model, mesh and plan cannot run together."""


def one_line(error: Exception) -> str:
    """Another library's message, to quote in one of ours."""
    return " ".join(str(error).split())[:300]


def closest(word: str, known: Iterable[str]) -> str | None:
    """What `word` is a misspelling of: three quarters of the letters agree, or all in another order."""
    word, choices = word.lower(), list(known)
    shuffled = [choice for choice in choices if sorted(choice) == sorted(word)]
    return next(iter(difflib.get_close_matches(word, choices, n=1, cutoff=0.75) + shuffled), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """The way out of a misspelling, as a sentence."""
    choices = list(dict.fromkeys(known))
    close = closest(word, choices)
    return f"Did you mean {close!r}?" if close else f"Use one of: {', '.join(choices)}."


def suggest_key(key: str, known: Iterable[str], unlisted: Collection[str] = ()) -> str:
    """The same for a `section.name`. Each part counts alone, since a long section makes any two look alike.

    A key in `unlisted` is offered only where it is close.
    """
    sections: dict[str, list[str]] = {}
    for other in (*known, *unlisted):
        section, _, name = other.rpartition(".")
        sections.setdefault(section, []).append(name)
    typed, _, name = key.lower().rpartition(".")
    homes = [other for other, names in sections.items() if name in names]
    if len(homes) == 1:
        return f"Did you mean '{homes[0]}.{name}'?"
    section = closest(typed, sections) or ""
    if close := closest(name, sections.get(section, ())):
        return f"Did you mean '{section}.{close}'?"
    listed = {s: [x for x in names if f"{s}.{x}" not in unlisted] for s, names in sections.items()}
    if listed.get(section):
        return f"The keys of [{section}] are: {', '.join(listed[section])}."
    return f"The sections are: {', '.join(s for s, names in listed.items() if names)}."


def nearest(name: str, value: int, working: Iterable[int]) -> str:
    """The working values on either side of `value`, as in "ep=2 or ep=4"."""
    options = sorted(working)
    around = [n for n in options if n < value][-1:] + [n for n in options if n > value][:1]
    return " or ".join(f"{name}={n}" for n in around)


def divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]
