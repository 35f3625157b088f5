"""Checks a recipe's value against the type that its key declares."""

import json
import math
import tomllib
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from torch_5d.core.errors import suggest
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import NumberRange

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


class Typed(str):
    """A value from the command line, where text has no quotes."""

    def parsed(self) -> Any:
        """What TOML makes of it, else the text."""
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        for source in (self, f"0{self}"):  # TOML has no `.5`.
            try:
                return tomllib.loads(f"value = {source}")["value"]
            except tomllib.TOMLDecodeError:
                continue
        return str(self)


def checked(key: str, value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # TOML cannot spell None.
        return checked(key, value, arguments[0])
    if origin is Annotated:
        return _in_range(key, checked(key, value, arguments[0]), arguments[1])
    if origin is Literal:
        return chosen(key, checked(key, value, str), {choice: choice for choice in arguments})
    if origin is dict or is_typeddict(kind):
        return _table(key, value.parsed() if isinstance(value, Typed) else value, kind)
    if origin is tuple:
        if isinstance(value, Typed) and (get_origin(arguments[0]) is tuple or is_typeddict(arguments[0])):
            value = value.parsed()
        elif isinstance(value, Typed):
            value = [Typed(item.strip(" \"'")) for item in value.strip("[]").split(",") if item.strip()]
        if not isinstance(value, list):
            raise InputError(f"{key} must be a list, not {_shown(value)}.")
        return tuple(checked(key, item, arguments[0]) for item in value)
    return _scalar(key, value, kind)


def chosen(key: str, value: str, meanings: dict[str, str]) -> str:
    """What `value` means, in any letter case."""
    lower = {name.lower(): meaning for name, meaning in meanings.items()}
    if value.strip().lower() not in lower:
        raise InputError(f"{key} cannot be {value!r}. {suggest(value, lower)}")
    return lower[value.strip().lower()]


def _table(key: str, value: Any, kind: Any) -> dict[str, Any] | None:
    """A table whose keys are another library's can also be switched on, with its defaults, or off."""
    if isinstance(value, bool) and not is_typeddict(kind):
        return {} if value else None
    if not isinstance(value, dict):
        raise InputError(f"{key} needs a table, not {_shown(value)}.")
    if not is_typeddict(kind):
        return value
    known = kind.__annotations__
    if unknown := [name for name in value if name not in known]:
        raise InputError(f"{key} has an unknown key {unknown[0]!r}. {suggest(unknown[0], known)}")
    return {name: checked(f"{key}.{name}", x, known[name]) for name, x in value.items()}


def _scalar(key: str, value: Any, kind: type) -> Any:
    if isinstance(value, Typed):
        value = str(value) if kind is str else value.parsed()
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise InputError(f"{key} must be {_WORDS[kind]}, not {_shown(value)}.")
    return value


def _in_range(key: str, value: float, allowed: NumberRange) -> float:
    if value == allowed.also or (allowed.low <= value <= allowed.high and value != math.inf):
        return value
    span = f"from {allowed.low} to {allowed.high}"
    if allowed.high == math.inf:
        span = f"finite and at least {allowed.low}"
    also = "" if allowed.also is None else f", or {allowed.also}"
    raise InputError(f"{key} must be {span}{also}, not {value}.")


def _shown(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:80]
