"""Turns the operations that an initialiser runs on placeholders into deferred tensors."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.shard_spec import corner
from torch_5d.weights.deferred_init.deferred_tensor import Compute, DeferredTensor, Draw, Operand
from torch_5d.weights.deferred_init.placeholder import Cell, Placeholder

# New tensors up to this size are simply made.
SMALL_ELEMENTS = 2**16
# What cannot be replayed by tiles is computed whole on every rank: this much a tensor, and this much in all.
WHOLE_ELEMENTS = 2**22
WHOLE_BYTES = 2**30

_DRAWS = {"normal_", "uniform_", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "geometric_"}
_OVERWRITES = {"copy_", "fill_", "zero_"}
_REARRANGEMENTS = {"t_", "transpose_", "squeeze_", "unsqueeze_"}
_FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "normal"}


class InitRecorder(compat.TorchDispatchMode):
    """What cannot be recorded spoils the tensor it reaches, which is an error only if that is needed."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._temporaries = itertools.count()
        self._room = WHOLE_BYTES

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        kind = name.removeprefix("new_").removesuffix("_like")
        tensors = _tensors((args, kwargs))
        if kind in _FACTORIES and "out" not in kwargs and not (kind == "normal" and tensors):
            return self._create(kind, func, args, kwargs)
        if not any(isinstance(x, Placeholder) for x in tensors):
            return func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return self._view(func, args, kwargs)
        written = compat.written_arguments(func, args, kwargs)
        pointwise = torch.Tag.pointwise in func.tags or name == compat.TO_COPY
        if not written:
            out = self._out_of_place(func, args, kwargs) if pointwise else None
        elif len(written) == 1 and "out" not in kwargs and written[0] is args[0]:
            out = args[0] if self._in_place(name, pointwise, func, args, kwargs) else None
        else:
            out = None
        return self._run_whole(func, args, kwargs, written) if out is None else out

    def _out_of_place(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        meta = _on_meta(func, args, kwargs)
        if not isinstance(meta, Tensor):
            return None
        out = self._temporary(meta)
        kwargs = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
        return out if self._compute(out, partial(_assign, func), args, kwargs, overwrites=True) else None

    def _in_place(self, name: str, pointwise: bool, func: Any, args: Any, kwargs: Any) -> bool:
        out, rest, overwrites = args[0], args[1:], name in _OVERWRITES
        if not isinstance(out, Placeholder):
            return False
        if name in _DRAWS:
            return not _tensors((rest, kwargs)) and self.draw(out, partial(_sample, func, rest, kwargs))
        return (pointwise or overwrites) and self._compute(out, func, rest, kwargs, overwrites=overwrites)

    def draw(self, out: Placeholder, sample: Callable[..., object]) -> bool:
        """Records random numbers, unless `out` is no box."""
        if not out.numel():
            return True
        if (window := out.window(any_shape=True)) is None:
            return False
        cell = out.cell
        key = f"{self._seed}/{cell.name}/{cell.draws}"
        cell.deferred = cell.deferred.overwritten(Draw(window, sample, key))
        cell.draws += 1
        return True

    def _temporary(self, like: Tensor) -> Placeholder:
        return Placeholder(Cell(f"temporary {next(self._temporaries)}", DeferredTensor.empty(like)))

    def _create(self, kind: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        meta = _on_meta(func, args, kwargs | {"device": torch.device("meta")})
        small = meta.numel() <= SMALL_ELEMENTS
        out = torch.zeros(meta.shape, dtype=meta.dtype, device="cpu") if small else self._temporary(meta)
        if kind.startswith("empty"):
            return out.fill_(math.nan) if small and out.is_floating_point() else out
        with self:
            if kind == "rand":
                return out.uniform_(generator=kwargs.get("generator"))
            if kind in ("randn", "normal"):
                return out.normal_(*args[:2] if kind == "normal" else (), generator=kwargs.get("generator"))
            return out.fill_(args[-1] if kind == "full" else kind == "ones")

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        def wrap(meta: Tensor) -> Placeholder:
            if meta.dtype != args[0].dtype:
                raise NotImplementedError(f"{func} on {args[0].cell.name} cannot be recorded")
            return Placeholder(args[0].cell, meta)

        if func.overloadpacket.__name__ in _REARRANGEMENTS:
            _on_meta(func, args, kwargs)
            return compat.return_and_correct_aliasing(func, args, kwargs, args[0])
        if not func.is_view:
            raise NotImplementedError(f"{func} changes the layout of {args[0].cell.name} in place")
        return compat.tree_map_only(Tensor, wrap, _on_meta(func, args, kwargs))

    def _compute(self, out: Placeholder, run: Any, args: Any, kwargs: Any, *, overwrites: bool) -> bool:
        """Records an element-wise write, unless it or an operand is no box."""
        operands = _tensors((args, kwargs))
        if not out.numel():
            return True
        if not all(x.window() for x in operands if isinstance(x, Placeholder)):
            return False
        if (window := out.window(any_shape=not any(x.ndim for x in operands))) is None:
            return False
        if any(x.ndim > out.ndim for x in operands):
            return False
        for x in operands:
            _meta(x).expand(out.shape)  # raises on a wrong shape, as the real operation would
        cell = out.cell
        if why := self._fault(operands, sum(x.nbytes for x in operands if not isinstance(x, Placeholder))):
            cell.deferred = cell.deferred.spoiled(window.box, why)
        else:
            write = Compute(window, run, *compat.tree_map_only(Tensor, _freeze, (args, kwargs)))
            cell.deferred = cell.deferred.overwritten(write) if overwrites else cell.deferred.updated(write)
        return True

    def _fault(self, operands: list[Tensor], nbytes: int) -> str | None:
        """Why a result of `operands` that takes `nbytes` to remember is unknown, if it is."""
        for x in operands:
            if isinstance(x, Placeholder):
                if why := x.fault():
                    return why
            elif x.is_meta or x.isnan().any():
                return "it is computed from a tensor that has no values"
        if nbytes > self._room:
            return f"the initialiser computes over {WHOLE_BYTES >> 20} MiB of tensors whole"
        self._room -= nbytes
        return None

    def _run_whole(self, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        placeholders = [x for x in _tensors((args, kwargs)) if isinstance(x, Placeholder)]
        cells = {id(x.cell): x.cell for x in placeholders}
        sizes = [(math.prod(cell.deferred.shape), cell.deferred.dtype.itemsize) for cell in cells.values()]
        largest = max(n for n, _ in sizes)
        read: list[Tensor] = [x for x in placeholders if not any(x is w for w in written)]
        why: str | None = (
            f"{func} cannot be replayed by tiles, and {largest:,} elements "
            f"are over the {WHOLE_ELEMENTS:,} that are computed whole"
        )
        if largest <= WHOLE_ELEMENTS:
            why = self._fault(read, sum(n * itemsize for n, itemsize in sizes))
        if why:
            return self._spoil(func, args, kwargs, written, why)
        bases = {key: cell.deferred.compute(corner(cell.deferred.shape)) for key, cell in cells.items()}
        real = compat.tree_map_only(Placeholder, lambda x: x.view_of(bases[id(x.cell)]), (args, kwargs))
        result = func(*real[0], **real[1])
        for x in written:
            if isinstance(x, Placeholder):
                base, old = bases[id(x.cell)], x.cell.deferred
                filled = base.is_floating_point() and not base.isnan().any()
                x.cell.deferred = replace(
                    DeferredTensor.holding(base), blank=() if filled else old.blank, why=old.why
                )
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _spoil(self, func: Any, args: Any, kwargs: Any, written: list[Tensor], why: str) -> Any:
        def spoil(x: Tensor) -> Placeholder:
            if not isinstance(x, Placeholder):
                raise NotImplementedError(why)
            x.cell.deferred = x.cell.deferred.spoiled(corner(x.cell.deferred.shape), why)
            return x

        if written:
            spoiled = [spoil(x) for x in written]
            return spoiled[0] if len(spoiled) == 1 else tuple(spoiled)
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            raise NotImplementedError(why)
        return compat.tree_map_only(Tensor, lambda x: spoil(self._temporary(x)), _on_meta(func, args, kwargs))


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in compat.tree_leaves(tree) if isinstance(x, Tensor)]


def _meta(x: Tensor) -> Tensor:
    return x.meta if isinstance(x, Placeholder) else x.to("meta")


def _on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("meta")}
    args, kwargs = compat.tree_map_only(Tensor, _meta, (args, kwargs))
    return func(*args, **kwargs)


def _freeze(x: Tensor) -> Tensor | Operand:
    """`x` as it is now, whatever the initialiser does to it later."""
    if not isinstance(x, Placeholder):
        return x.detach().to("cpu", copy=True)
    window = x.window()
    assert window is not None
    return Operand(x.cell.deferred, window, tuple(x.shape))


def _assign(func: Any, out: Tensor, *args: Any, **kwargs: Any) -> None:
    out.copy_(func(*args, **kwargs))


def _sample(func: Any, args: Any, kwargs: Any, out: Tensor, generator: torch.Generator) -> None:
    func(out, *args, **kwargs | {"generator": generator})
