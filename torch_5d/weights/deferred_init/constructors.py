"""Finds initialisation that only a constructor does, and that the meta device has therefore lost."""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor, nn

_LIBRARIES = ("torch.", "transformers.", "peft.", "torch_5d.")
_HARMLESS = {"requires_grad_", "share_memory_", "detach_"}


def _writes(name: str) -> bool:
    """Whether code that uses this name changes a tensor in place, or gets ready to."""
    in_place = name.endswith("_") and not name.startswith("_") and name not in _HARMLESS
    return name in ("data", "no_grad") or (in_place and (hasattr(Tensor, name) or hasattr(nn.init, name)))


def _names(code: CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def constructor_writes(module: nn.Module) -> bool:
    """Whether its own `__init__` does, as that of GPT-2's Conv1D."""
    code = getattr(inspect.unwrap(type(module).__init__), "__code__", None)
    return code is not None and any(map(_writes, _names(code)))


def _writers(kind: type[nn.Module]) -> dict[CodeType, str]:
    """The user's functions that the class's constructors reach, and that write, each with how."""
    found, seen = {}, set[Any]()
    todo: list[Any] = [vars(base).get("__init__") for base in kind.__mro__]
    while todo:
        function = inspect.unwrap(todo.pop())
        if (
            not isinstance(function, FunctionType)
            or function in seen
            or function.__module__.startswith(_LIBRARIES)
        ):
            continue
        seen.add(function)
        names = _names(function.__code__)
        if writes := sorted(filter(_writes, names), key=lambda name: (not name.endswith("_"), name)):
            found[function.__code__] = f"{function.__qualname__} uses {writes[0]}"
        todo += [inspect.getattr_static(kind, name, None) for name in names]
        nearby = (function.__globals__.get(name) for name in names)
        todo += [x for x in nearby if isinstance(x, FunctionType)]
    return found


class Constructors:
    """Of the modules that hold one of the parameters `names`."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        needed = {name for name, _ in model.named_parameters(remove_duplicate=False)} & set(names)
        paths = {".".join(name.split(".")[:end]) for name in needed for end in range(name.count(".") + 1)}
        kinds = dict.fromkeys(type(model.get_submodule(path)) for path in sorted(paths))
        self.not_repeated = {code: how for kind in kinds for code, how in _writers(kind).items()}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the initialiser. A function that it calls too has lost nothing."""

        def note(frame: FrameType, *_: Any) -> None:
            self.not_repeated.pop(frame.f_code, None)

        before = sys.gettrace()
        if self.not_repeated:
            sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(before)
