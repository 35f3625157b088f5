"""Values for the few tensors on the meta device that a step reads back: counts, flags and norms.

A tensor has values if the host made it from numbers, if it is tiny, or if it follows from such tensors
alone. All else reads as zeros.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_5d.core import compat

TINY, SMALL = 64, 2**22  # numbers


class Values:
    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    def known(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._twins

    def on_host(self, x: Tensor, keep: bool = False) -> Tensor:
        """The values of `x`. With `keep`, what is written to them stays."""
        if not x.is_meta:
            return x
        storage = x.untyped_storage()
        if keep and storage not in self._twins and storage.nbytes() <= 8 * SMALL:
            self._twins[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
        if (raw := self._twins.get(storage)) is None:
            return torch.zeros(x.shape, dtype=x.dtype, device="cpu")
        twin = torch.empty(0, dtype=x.dtype, device="cpu")
        return twin.set_(raw.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    def set(self, x: Tensor, values: Tensor) -> None:
        self.on_host(x, keep=True).copy_(values)

    def follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Repeats the operator on the host."""
        written = {id(x) for x in compat.written_arguments(op, args, kwargs)}
        args, kwargs = compat.tree_map_only(
            Tensor, lambda x: self.on_host(x, id(x) in written), (args, kwargs)
        )
        # Zeros in the place of real values may be no valid index or divisor.
        with contextlib.suppress(RuntimeError, IndexError):
            found = op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
            for x, values in zip(compat.tree_leaves(result), compat.tree_leaves(found), strict=False):
                if isinstance(x, Tensor) and x.is_meta:
                    self.set(x, values.nan_to_num(0, 0, 0) if values.is_floating_point() else values)
