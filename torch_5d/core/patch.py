"""Changes to modules as data, so that they can be tried and undone."""

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import nn

from torch_5d.core import compat

Change = tuple[MutableMapping[Any, Any], Any, Any]  # table[key] = value
Slot = tuple[nn.Module, str]  # where a module keeps a parameter or buffer

_ABSENT = object()


@contextlib.contextmanager
def patched(changes: Iterable[Change]) -> Iterator[None]:
    undo = []
    try:
        for table, key, value in changes:
            undo.append((table, key, table.get(key, _ABSENT)))
            table[key] = value
        yield
    finally:
        for table, key, value in reversed(undo):
            if value is _ABSENT:
                del table[key]
            else:
                table[key] = value


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """An attribute of a module, a class or an instance, which it may inherit or lack."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def commit(changes: Iterable[Change]) -> None:
    """Makes the changes for good."""
    for table, key, value in changes:
        table[key] = value


def home(function: Any) -> str:
    """The module whose code runs when `function` is called. A wrapper copies `__module__`, but no globals."""
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def is_from(function: Any, packages: tuple[str, ...]) -> bool:
    """Whether `function`, and each function that it wraps, is these packages' code."""
    inner = getattr(function, "__wrapped__", None)
    return home(function).startswith(packages) and (inner is None or is_from(inner, packages))


def parameter_slots(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Slot, nn.Parameter]]:
    """Every place that holds a parameter, with its name. A tied parameter comes once for each."""
    for path, owner in module.named_modules(prefix=prefix, remove_duplicate=False):
        for key, value in compat.parameters(owner).items():
            if value is not None:
                yield f"{path}.{key}" if path else key, (owner, key), value
