"""Layers that are cut by the features that each rank's heads were seen to need, as recurrent ones are."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_5d.core import compat
from torch_5d.core.patch import Change, patched
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.tensor.styles import Column, Row


@dataclass(kw_only=True)
class SlicedColumn(Column):
    """Each rank has these `ranges` of the outputs, such as its heads' and a copy of their group's."""

    ranges: tuple[tuple[range, ...], ...] = ()

    def cut(self, dim: int, length: int, parts: int | str, ranks: int) -> ShardSpec:
        return ShardSpec(dim, self.ranges)


class InnerRow(Row):
    """Inside a region, so every rank gets its sum for all tokens."""


@dataclass
class Slices:
    """What is cut in a region besides its linear layers. Keys are names within the model."""

    heads: ShardSpec  # the features that its last layer takes
    tensors: dict[str, ShardSpec] = field(default_factory=dict)  # parameters and buffers
    settings: dict[str, list[dict[str, int]]] = field(default_factory=dict)  # each rank's attributes
    pooled: dict[str, int] = field(default_factory=dict)  # norms over several ranks, with a mean's features

    def renamed(self, rename: Callable[[str], str]) -> "Slices":
        """`rename` takes the name of a module."""
        paths = {name: name.rpartition(".") for name in self.tensors}
        return dataclasses.replace(
            self,
            tensors={f"{rename(path)}.{key}": self.tensors[name] for name, (path, _, key) in paths.items()},
            settings={rename(name): x for name, x in self.settings.items()},
            pooled={rename(name): x for name, x in self.pooled.items()},
        )

    def changes(self, model: nn.Module, rank: int, total: Any) -> list[Change]:
        """`total` sums a tensor over the ranks."""
        module = model.get_submodule
        found: list[Change] = []
        for name, settings in self.settings.items():
            found += [(vars(module(name)), *item) for item in settings[rank].items()]
            own = {
                key: cut for key in compat.buffers(module(name)) if (cut := self.tensors.get(f"{name}.{key}"))
            }
            inner = _WithOwnBuffers(module(name), own, rank) if own else module(name).forward
            if name in self.pooled:
                inner = PooledNorm(inner, self.heads, rank, self.pooled[name], total)
            found += [(vars(module(name)), "forward", inner)] if own or name in self.pooled else []
        return found


def part_of(x: Tensor, cut: ShardSpec, rank: int) -> Tensor:
    return torch.cat([x.narrow(cut.dim, span.start, len(span)) for span in cut.ranges[rank]], cut.dim)


class Means(TorchFunctionMode):
    """Passes each mean, with its number of features, through `change`, or else notes both."""

    def __init__(self, change: Callable[[Tensor, int], Tensor] | None = None) -> None:
        super().__init__()
        self.change = change
        self.seen: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.mean or func is torch.mean:
            if self.change:
                return self.change(result, args[0].size(-1))
            self.seen.append((result.clone(), args[0].size(-1)))
        return result


class PooledNorm:
    """Takes the place of the `forward` of a norm whose mean is over the features of several ranks."""

    def __init__(
        self, inner: Callable[..., Tensor], heads: ShardSpec, rank: int, size: int, total: Any
    ) -> None:
        (own,) = heads.ranges[rank]
        self.inner, self.total, self.width, self.size = inner, total, len(own), size
        self.group, self.groups = own.start // size, sum(heads.sizes) // size

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with Means(self._pool):
            return self.inner(*args, **kwargs)

    def _pool(self, mean: Tensor, features: int) -> Tensor:
        if features != self.width or mean.size(-1) != 1:
            raise ValueError("a norm does not take its mean over the rank's features")
        partial = F.pad(mean * (self.width / self.size), (self.group, self.groups - self.group - 1))
        return self.total(partial)[..., self.group : self.group + 1]  # [..., groups] +tp -> [..., 1]


class _WithOwnBuffers:
    """Takes the place of a module's `forward`. Buffers are stored whole, and it sees the rank's part."""

    def __init__(self, module: nn.Module, cuts: dict[str, ShardSpec], rank: int) -> None:
        self.module, self.inner, self.cuts, self.rank = module, module.forward, cuts, rank

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        table = compat.buffers(self.module)
        with patched([(table, key, part_of(table[key], cut, self.rank)) for key, cut in self.cuts.items()]):
            return self.inner(*args, **kwargs)
