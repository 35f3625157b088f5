"""A tensor with a `DeferredTensor` in place of its values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.shard_spec import corner
from torch_5d.weights.boxes import Window, overlap
from torch_5d.weights.deferred_init.deferred_tensor import DeferredTensor


@dataclass
class Cell:
    """What a tensor shares with its views."""

    name: str
    deferred: DeferredTensor
    draws: int = 0


class Placeholder(Tensor):
    """Claims to be on the CPU, because several of `nn.init`'s functions silently skip meta tensors."""

    cell: Cell
    meta: Tensor  # where this view lies in the cell's tensor

    def __new__(cls, cell: Cell, meta: Tensor | None = None) -> "Placeholder":
        if meta is None:
            meta = torch.empty(cell.deferred.shape, dtype=cell.deferred.dtype, device="meta")
        self = compat.tensor_without_data(cls, meta)
        self.cell, self.meta = cell, meta
        return self

    __torch_function__ = compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was called on a tensor that the model's initialiser kept for itself.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.cell.name}, {list(self.shape)})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(
                f"{self.cell.name} changes shape from {list(self.shape)} to {list(values.shape)}"
            )
        self.detach().copy_(values)

    def window(self, *, any_shape: bool = False) -> Window | None:
        """This view as a box. With `any_shape`, only which elements it holds matters."""
        shape = self.cell.deferred.shape
        window = Window.of(self.meta, shape)
        if window is None and any_shape and self.meta.is_contiguous():
            for dim in range(len(shape)):
                rest = torch.Size(shape[dim + 1 :])
                if self.numel() % rest.numel() == 0 and (
                    found := Window.of(self.meta.view(-1, *rest), shape)
                ):
                    return found
        return window

    def fault(self) -> str | None:
        """Why some of this view's values are unknown, if they are."""
        deferred = self.cell.deferred
        if not deferred.blank or not self.numel():
            return None
        window = self.window()
        box = window.box if window else corner(deferred.shape)
        return deferred.why if any(overlap(box, blank) is not None for blank in deferred.blank) else None

    def view_of(self, base: Tensor) -> Tensor:
        return base.as_strided(self.meta.shape, self.meta.stride(), self.meta.storage_offset())
