"""The `ParallelStyle`s of a tensor plan.

`parallelize` reads them as data. Upstream's `parallelize_module` calls their `_apply`.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core.errors import PlanError
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.tensor import split, upstream


@dataclass(kw_only=True)
class _Heads(ParallelStyle):
    heads: int | None = None
    kv_heads: int | None = None

    def __post_init__(self) -> None:
        if self.kv_heads is not None and (not self.heads or self.kv_heads < 1 or self.heads % self.kv_heads):
            raise PlanError(f"heads={self.heads} must be a multiple of kv_heads={self.kv_heads}.")

    def _cut(self, module: Any, dim: int, parts: int | str, ranks: int) -> ShardSpec:
        if getattr(getattr(module, "weight", None), "ndim", 0) != 2:
            raise PlanError(f"a {type(module).__name__} has no 2-D weight to cut. Name a linear layer.")
        return self.cut(dim, module.weight.size(dim), parts, ranks)

    def cut(self, dim: int, length: int, parts: int | str, ranks: int) -> ShardSpec:
        if self.heads is None:
            return split.by_features(dim, length, int(parts), ranks)
        letters = parts if isinstance(parts, str) else "q" * parts
        return split.by_heads(dim, length, letters, self.heads, self.kv_heads or self.heads, ranks)


@dataclass
class Column(_Heads):
    """Cuts a linear layer's outputs. Give `heads` and `kv_heads` to cut only between heads.

    `parts` counts fused projections (2 for gate and up), or with `heads` names them: "k", "qkv".
    `transposed` is for a weight stored as [inputs, outputs].
    """

    parts: int | str = 1
    _: KW_ONLY
    transposed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        named = isinstance(self.parts, str) and self.heads and self.parts and set(self.parts) <= set("qkv")
        if not named and not (type(self.parts) is int and self.parts >= 1):
            raise PlanError(f"parts={self.parts!r} is neither a count nor, with heads=, letters of 'qkv'.")

    def cuts(self, module: nn.Module, ranks: int) -> dict[str, ShardSpec]:
        cut = self._cut(module, int(self.transposed), self.parts, ranks)
        has_bias = getattr(module, "bias", None) is not None
        return {"weight": cut} | ({"bias": ShardSpec(0, cut.ranges)} if has_bias else {})

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        cuts = self.cuts(module, device_mesh.size())
        return upstream.column(module, cuts, device_mesh, self.src_data_rank, self.transposed)


@dataclass(kw_only=True)
class Row(_Heads):
    """Cuts a linear layer's inputs as a `Column` cut its outputs, and sums the ranks' results."""

    transposed: bool = False

    def cuts(self, module: nn.Module, ranks: int) -> dict[str, ShardSpec]:
        return {"weight": self._cut(module, int(not self.transposed), 1, ranks)}

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        cuts = self.cuts(module, device_mesh.size())
        return upstream.row(module, cuts, device_mesh, self.src_data_rank, self.transposed)


@dataclass(kw_only=True)
class Region(_Heads):
    """The module around `Column`s and their `Row`. It gets the whole sequence, gathered once.

    `attributes(heads, kv_heads)` returns the module's attributes that depend on a rank's head counts.
    """

    attributes: Callable[[int, int], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attributes and not self.heads:
            raise PlanError("A Region with attributes= needs heads= too.")

    def settings(self, ranks: int, rank: int) -> Mapping[str, Any]:
        if not (self.attributes and self.heads):
            return {}
        query, kv = split.heads_of(self.heads, self.kv_heads or self.heads, ranks, rank)
        return self.attributes(len(query), len(kv))

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        vars(module).update(self.settings(device_mesh.size(), device_mesh.get_local_rank()))
        return upstream.region(module, device_mesh)


class Vocabulary(ParallelStyle):
    """Cuts an embedding or a head by token. One instance serves both, so that a tie between them holds."""

    def __init__(self, final: tuple[float, float | None] | None = None) -> None:
        self._final = final
        self._done: dict[nn.Parameter, nn.Parameter] = {}

    @staticmethod
    def cuts(module: Any, ranks: int) -> dict[str, ShardSpec]:
        return Column().cuts(module, ranks)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        cuts = self.cuts(module, device_mesh.size())
        return upstream.vocabulary(module, cuts, device_mesh, self.src_data_rank, self._done, self._final)
