"""The styles under upstream's `parallelize_module`, where parameters are DTensors.

There every rank computes the same loss, so gradients arrive whole. A region turns them into equal
shares on the way in and sums them on the way out, which is right for any weight inside it that is
not cut, before or after its `Row`. `upstream_sequence` says what differs under sequence parallelism.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core import compat, linear
from torch_5d.core.comm import collectives
from torch_5d.core.comm.autograd_collectives import AutogradCollective, gather, scatter_sum, total
from torch_5d.core.dtensor_parameters import cutting_ranks, distribute
from torch_5d.core.mesh import Axis
from torch_5d.core.patch import parameter_slots, patched
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.tensor.embedding import Lookups, lookup
from torch_5d.tensor.loss import Head, gather_vocabulary
from torch_5d.tensor.region import RegionForward
from torch_5d.tensor.upstream_loss import summed_loss

# Read when the module runs, because a plan's entries are applied in any order.
_IN_REGION, BY_SEQUENCE = "in_tensor_region", "sequence_parallel_block"


def column(
    module: nn.Module, cuts: dict[str, ShardSpec], mesh: DeviceMesh, source: int | None, transposed: bool
) -> nn.Module:
    product, group = linear.LinearForward(module, transposed=transposed), mesh.get_group()
    shared, gathered = total(group, forward=False), gather(group)

    def forward(x: Tensor) -> Tensor:
        enter = gathered if BY_SEQUENCE in vars(module) else shared
        return product(x if _IN_REGION in vars(module) else enter(x))

    return distribute(module, cuts, mesh, source, forward)


def row(
    module: nn.Module, cuts: dict[str, ShardSpec], mesh: DeviceMesh, source: int | None, transposed: bool
) -> nn.Module:
    leave = AutogradCollective(
        lambda y: collectives.all_reduce(y, mesh.get_group()),
        lambda grad: grad * mesh.size() if _IN_REGION in vars(module) else grad,
    )
    summing, scattering = (
        linear.LinearForward(module, transposed=transposed, then=then)
        for then in (leave, scatter_sum(mesh.get_group()))
    )
    return distribute(
        module, cuts, mesh, source, lambda x: (scattering if BY_SEQUENCE in vars(module) else summing)(x)
    )


def region(module: nn.Module, mesh: DeviceMesh) -> nn.Module:
    enter = total(mesh.get_group(), forward=False)
    into_shares = AutogradCollective(Tensor.detach, lambda grad: grad / mesh.size())
    inner, gathering = (RegionForward(module.forward, way) for way in (enter, gather(mesh.get_group())))

    def forward(*args: Any, **kwargs: Any) -> Any:
        if BY_SEQUENCE in vars(module):
            return gathering(*args, **kwargs)
        whole = [
            (compat.parameters(owner), key, enter(weight))
            for _, (owner, key), weight in parameter_slots(module)
            if not cutting_ranks(owner, key)
        ]
        with patched(whole):
            outputs, structure = compat.flatten(inner(*args, **kwargs))
        outputs = [into_shares(y) if torch.is_tensor(y) and y.requires_grad else y for y in outputs]
        return compat.unflatten(outputs, structure)

    for inside in module.modules():
        vars(inside)[_IN_REGION] = True
    vars(module)["forward"] = forward
    return module


def vocabulary(
    module: nn.Module,
    cuts: dict[str, ShardSpec],
    mesh: DeviceMesh,
    source: int | None,
    done: dict[nn.Parameter, nn.Parameter],
    final: tuple[float, float | None] | None,
) -> nn.Module:
    """With `final`, the scale and cap of the model's logits, a head takes `labels`."""
    group, inner, cut = mesh.get_group(), module.forward, cuts["weight"]
    (rows,) = cut.ranges[mesh.get_local_rank()]
    whole = AutogradCollective(
        lambda logits: gather_vocabulary(logits, cut.sizes, group),
        lambda grad: grad[..., rows.start : rows.stop],
    )

    def find(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        return total(group, backward=False)(lookup(ids, weight, padding, rows))

    def embed(*args: Any, **kwargs: Any) -> Tensor:
        with Lookups(find):
            return inner(*args, **kwargs)

    def project(x: Tensor, labels: Tensor | None = None) -> Tensor:
        x = total(group, forward=False)(x)
        if labels is None:
            return whole(inner(x))
        if final is None:
            raise TypeError("The head takes labels only with sharding_plan(model, fused_loss=True).")
        weight, bias = (linear.parameter(module, key) for key in ("weight", "bias"))
        return summed_loss(
            Head(weight, bias, Axis(group, group.size(), group.rank()), cut.sizes, *final), x, labels
        )

    return distribute(
        module, cuts, mesh, source, embed if isinstance(module, nn.Embedding) else project, done
    )
