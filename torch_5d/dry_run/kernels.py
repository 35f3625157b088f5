"""Runs operators on the meta device, quickly.

Most meta kernels are written in Python, and take a hundred times as long as the dispatch. A step repeats
few distinct calls, so each runs once, and its results' shapes are remembered.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.dry_run import quick_matmul
from torch_5d.dry_run.values import SMALL, TINY, Values

_META = torch.device("meta")
_aten = torch.ops.aten
Arguments = tuple[Any, ...]


class _Known(NamedTuple):
    """One call's results."""

    make: Callable[[list[Tensor]], Any] | None  # from its tensors. None if the kernel must run
    largest: int  # of its tensors and results, in numbers


def _key(x: Any, tensors: list[Tensor]) -> Any:
    """By exact types, since `isinstance` on torch's classes is slow. 1, 1.0 and True must differ."""
    if (kind := type(x)) is Tensor or kind is torch.nn.Parameter:
        tensors.append(x)
        return x.shape, x.stride(), x.dtype, x.is_meta
    if kind is list or kind is tuple:
        return tuple([y if type(y) is int else _key(y, tensors) for y in x])
    return kind if kind is torch.Generator else (kind, x)


def _maker(result: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any] | None:
    """What makes such a result again, unless it is a view or lies on the host."""
    if result is None:
        return lambda _: None
    if isinstance(result, list | tuple):
        kind, parts = type(result), [_maker(x, tensors) for x in result]
        makers = [part for part in parts if part is not None]
        return None if None in parts else lambda given: kind([make(given) for make in makers])
    if type(result) not in (Tensor, torch.nn.Parameter) or not result.is_meta:
        return None
    for place, x in enumerate(tensors):
        if x is result:
            return lambda given: given[place]
    if any(compat.storage_id(x) == compat.storage_id(result) for x in tensors):
        return None
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=_META)


class Kernels:
    def __init__(self) -> None:
        self.values = Values()
        self._known: dict[Any, _Known] = {}
        self._handlers: dict[Any, Callable[..., Any]] = {
            compat.READ: lambda op, args, kwargs: op(self.values.on_host(args[0])),
            compat.COPY_TO: self._copy_to,
            compat.GROUPED_MM: _grouped_mm,
            _aten.mm.default: self._product,
            _aten.bmm.default: self._product,
            _aten.addmm.default: self._product,
            _aten.addmm.dtype_out: lambda op, args, kwargs: kwargs["out"],  # Not every torch has it on meta.
            _aten.copy_.default: self._copy,
            _aten.is_set_to.default: _is_set_to,
            _aten.equal.default: lambda op, args, kwargs: op(*map(self.values.on_host, args)),
        }

    def __call__(self, op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if (handler := self._handlers.get(op)) is None:
            plain = op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"
            handler = self._handlers[op] = (
                self._collective if op.namespace == "c10d" else _plainly if plain else self._remembered
            )
        return handler(op, args, kwargs)

    def _remembered(self, op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        key = op, _key(args, tensors), _key(tuple(kwargs.items()), tensors) if kwargs else None
        if (known := self._known.get(key)) is None:
            shapes, result = [x.shape for x in tensors], _first_run(op, args, kwargs)
            every = [*tensors, *(x for x in compat.tree_leaves(result) if isinstance(x, Tensor))]
            on_host = not any(x.is_meta for x in every)
            resized = shapes != [x.shape for x in tensors]
            make = None if on_host or resized else _maker(result, tensors)
            blank = "empty" in op.__name__ or "zeros" in op.__name__  # They read as zeros anyway.
            largest = SMALL + 1 if on_host or blank else max(x.numel() for x in every)
            known = self._known[key] = _Known(make, largest)
        else:
            result = known.make(tensors) if known.make else op(*args, **kwargs)
        if known.largest <= TINY or (known.largest <= SMALL and self._follows_from_values(tensors)):
            self.values.follow(op, args, kwargs, result)
        return result

    def _follows_from_values(self, tensors: list[Tensor]) -> bool:
        larger = [x for x in tensors if x.is_meta and x.numel() > TINY]
        return bool(larger) and all(map(self.values.known, larger))

    def _product(self, op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return (self._remembered if args[-1].is_meta else quick_matmul.product)(op, args, kwargs)

    def _copy_to(self, op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if args[0].is_meta and kwargs.get("device", _META) != _META:
            return op(self.values.on_host(args[0]), **kwargs)
        return self._remembered(op, args, kwargs)

    def _copy(self, op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if args[0].is_meta:
            return self._remembered(op, args, kwargs)
        return op(args[0], self.values.on_host(args[1]) if isinstance(args[1], Tensor) else args[1])

    def _collective(self, op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """Every peer is as this rank. A sum or a receive leaves its tensor as it is."""
        if op.overloadpacket.__name__ == compat.ALL_GATHER_BASE:
            out, own = args[:2]
            if not own.is_meta or own.numel() <= TINY or self.values.known(own):
                self.values.set(
                    out, self.values.on_host(own).flatten().repeat(out.numel() // own.numel()).view(out.shape)
                )
        work, results = compat.finished_work(), len(compat.schema(op).returns)
        return (args[0], work) if results == 2 else work if results else None


def _first_run(op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or torch.Tag.dynamic_output_shape in op.tags:
            raise PlanError(
                f"The model calls {op}, whose result cannot be known without data, so it has no dry run. "
                "torch-5d plan estimates its memory."
            ) from error
        raise


def _plainly(op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _is_set_to(op: Any, args: Arguments, kwargs: dict[str, Any]) -> bool:
    a, b = ((compat.storage_id(x), x.storage_offset(), x.shape, x.stride()) for x in args)
    return a == b


def _grouped_mm(op: Any, args: Arguments, kwargs: dict[str, Any]) -> Tensor:
    """The meta kernel takes only bf16, where a GPU takes fp32 too."""
    a, b, ends = args[:3]
    if not a.is_meta:
        return op(*args, **kwargs)
    return a.new_empty((len(a), b.size(2)) if b.ndim == 3 else (len(ends), len(a), b.size(1)))
