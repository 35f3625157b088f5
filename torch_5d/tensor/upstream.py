"""The styles under upstream's `parallelize_module`: DTensor parameters, and no sequence parallelism.

There every rank computes the same loss, so gradients arrive whole. A region turns them into equal
shares on the way in and sums them on the way out, which is right for any weight inside it that is
not cut, before or after its `Row`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core import collectives, compat, linear
from torch_5d.core.autograd_collectives import AutogradCollective, total
from torch_5d.core.dtensor_parameters import cut_parameters, distribute
from torch_5d.core.patch import parameter_slots, patched
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.tensor.embedding import Lookups, lookup
from torch_5d.tensor.loss import gather_vocabulary
from torch_5d.tensor.region import RegionForward

# Read when the module runs, because a plan's entries are applied in any order.
_IN_REGION = "in_tensor_region"


def column(
    module: nn.Module, cuts: dict[str, ShardSpec], mesh: DeviceMesh, source: int | None, transposed: bool
) -> nn.Module:
    product, enter = (
        linear.LinearForward(module, transposed=transposed),
        total(mesh.get_group(), forward=False),
    )

    def forward(x: Tensor) -> Tensor:
        return product(x if _IN_REGION in vars(module) else enter(x))

    return distribute(module, cuts, mesh, source, forward)


def row(
    module: nn.Module, cuts: dict[str, ShardSpec], mesh: DeviceMesh, source: int | None, transposed: bool
) -> nn.Module:
    leave = AutogradCollective(
        lambda y: collectives.all_reduce(y, mesh.get_group()),
        lambda grad: grad * mesh.size() if _IN_REGION in vars(module) else grad,
    )
    return distribute(
        module, cuts, mesh, source, linear.LinearForward(module, transposed=transposed, then=leave)
    )


def region(module: nn.Module, mesh: DeviceMesh) -> nn.Module:
    enter = total(mesh.get_group(), forward=False)
    into_shares = AutogradCollective(Tensor.detach, lambda grad: grad / mesh.size())
    inner = RegionForward(module.forward, enter)

    def forward(*args: Any, **kwargs: Any) -> Any:
        whole = [
            (compat.parameters(owner), key, enter(weight))
            for _, (owner, key), weight in parameter_slots(module)
            if key not in cut_parameters(owner)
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
) -> nn.Module:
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

    def project(x: Tensor) -> Tensor:
        return whole(inner(total(group, forward=False)(x)))

    return distribute(
        module, cuts, mesh, source, embed if isinstance(module, nn.Embedding) else project, done
    )
