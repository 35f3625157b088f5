"""Cut weights as DTensors that a module holds itself, for use under upstream's `parallelize_module`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from torch_5d.core import compat
from torch_5d.core.comm import collectives
from torch_5d.core.comm.autograd_collectives import AutogradCollective
from torch_5d.core.mesh import only_group
from torch_5d.core.patch import patched
from torch_5d.core.shard_spec import ShardLayout, ShardSpec, corner

_CUT = "cut_parameters"


def cutting_ranks(module: nn.Module, key: str) -> frozenset[int]:
    """The ranks that hold the parts of a parameter. There are none if it is whole."""
    return vars(module).get(_CUT, {}).get(key, frozenset())


def _part(whole: Tensor, layout: ShardLayout) -> Tensor:
    part = whole.new_zeros(layout.padded_shape)
    for piece in layout.pieces:
        part[piece.local] = whole[piece.original]
    return part


def _sum_copies(layout: ShardLayout, mesh: DeviceMesh) -> AutogradCollective:
    def backward(grad: Tensor) -> Tensor:
        whole = grad.new_zeros(layout.shape)
        for piece in layout.pieces:
            whole[piece.original] = grad[piece.local]
        return _part(collectives.all_reduce(whole, mesh.get_group()), layout)

    return AutogradCollective(Tensor.detach, backward)


def distribute(
    module: nn.Module,
    cuts: dict[str, ShardSpec],
    mesh: DeviceMesh,
    source: int | None,
    forward: Callable[..., Any],
    done: dict[nn.Parameter, nn.Parameter] | None = None,
) -> nn.Module:
    """Cuts the module's parameters, and has it run `forward` on this rank's parts as plain tensors.

    `source` is the rank whose values count. `done` remembers what was cut, for tied weights.
    """
    group = only_group(mesh)
    table, done, layouts = compat.parameters(module), {} if done is None else done, {}
    for key, cut in cuts.items():
        whole = table[key]
        layout = layouts[key] = ShardLayout(tuple(whole.shape), ((cut, mesh.size(), mesh.get_local_rank()),))
        if whole not in done:
            if source is not None and not whole.is_meta:
                values = whole.detach().to(mesh.device_type).contiguous()
                dist.broadcast(values, group=group, group_src=source)
            else:
                values = whole.detach()
            like = torch.empty(layout.dtensor_shape, device="meta")
            part = DTensor.from_local(
                _part(values, layout), mesh, [Shard(cut.dim)], shape=like.shape, stride=like.stride()
            )
            done[whole] = nn.Parameter(part, whole.requires_grad)
        table[key] = done[whole]

    def local(key: str) -> Tensor:
        part, layout = table[key].to_local(), layouts[key]
        part = _sum_copies(layout, mesh)(part) if cuts[key].overlaps else part
        return part[corner(layout.part_shape)] if cuts[key].padded else part

    def on_parts(*args: Any, **kwargs: Any) -> Any:
        with patched([(table, key, local(key)) for key in cuts]):
            return forward(*args, **kwargs)

    ranks = frozenset(dist.get_process_group_ranks(group))
    vars(module).update({_CUT: dict.fromkeys(cuts, ranks), "forward": on_parts})
    return module
