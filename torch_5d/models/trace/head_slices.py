"""Finds how to cut a recurrent layer, from what each rank's heads depend on.

Its last linear layer takes the heads' results. The gradient of one rank's heads is exactly zero on whatever
they do not read: rows of a fused projection, a convolution's channels, other heads' decays. The rank holds
the rest. As any cut, that is only a guess until a trial has passed it.
"""

import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside
from torch_5d.core.patch import Change, patched
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.models.hf.heads import Heads
from torch_5d.models.trace.data_flow import Guess
from torch_5d.models.verify.block import BlockVerifier, Seen
from torch_5d.tensor import Column, Row, split
from torch_5d.tensor.sliced import InnerRow, Means, SlicedColumn, Slices

# Attributes that count heads or their groups, and those that stay though a tensor of their size is cut.
_BY_HEAD = re.compile(r"(num|n)_(v_|value_|attention_)?heads|(value|qkv)_dim|intermediate_size")
_BY_GROUP = re.compile(r"(num|n)_((k|key)_heads|groups)|key_dim")
_FIXED = re.compile(r"head_|state|kernel|chunk|hidden|layer|idx|rank|block|group_size|dilation")


def guess(trial: BlockVerifier, region: str, heads: Heads | None, tp: int) -> Guess | None:
    """Without `heads`, each channel is one."""
    modules = {name: module for name, module in trial.modules.items() if inside(name, {region})}
    modules[region] = trial.modules[region]
    seen = {name: calls[0] for name, calls in trial.watch(modules)[1].items() if calls}
    taken, leaves = _differentiated(trial, region, modules, seen)
    if len(taken) < 2:
        return None
    *earlier, row = taken
    width = taken[row].size(-1)
    heads = heads or Heads(width, width)
    try:
        own = Row(**heads.keywords).cuts(modules[row], tp)["weight"]
    except PlanError:
        return None
    cuts = _needed(taken[row], own, leaves, set(taken))
    # Copies are summed shard against shard, so they must lie at the same place in each.
    if any(cut.overlaps and len(set(cut.sizes)) > 1 for cut in cuts.values()):
        return None
    linears: dict[str, Column | Row] = {row: Row(**heads.keywords)}
    for name in earlier:
        if name in cuts:
            linears[name] = SlicedColumn(ranges=cuts[name].ranges)
        elif taken[name].requires_grad and taken[name].size(-1) == width:
            linears[name] = InnerRow(**heads.keywords)
    slices = Slices(own, {name: cut for name, cut in cuts.items() if name not in taken})
    for name, module in modules.items():
        if (
            name in seen
            and not any(module.children())
            and getattr(seen[name].x, "shape", ())[-1:] == (width,)
        ):
            size = _mean_size(module, seen[name])
            slices.pooled |= {name: size} if any(part % size for part in own.sizes) else {}
        if not isinstance(module, nn.Linear):
            slices.settings[name] = [_settings(module, heads, cuts, tp, rank) for rank in range(tp)]
        if name in slices.pooled and "group_size" in vars(module):
            for settings, part in zip(slices.settings[name], own.sizes, strict=True):
                settings["group_size"] = part
    return Guess(linears, region, slices=slices)


def _differentiated(
    trial: BlockVerifier, region: str, modules: dict[str, nn.Module], seen: dict[str, Seen]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What each linear layer takes, in order, and the graph's leaves: their results, and all other tensors.

    A norm's mean is left out of the graph, since ranks can pool it.
    """
    taken, leaves, changes = dict[str, Tensor](), dict[str, Tensor](), list[Change]()

    def tap(name: str, inner: Any) -> Any:
        def forward(x: Tensor) -> Tensor:
            taken[name], leaves[name] = x, inner(x.detach()).requires_grad_()
            return leaves[name].clone()

        return forward

    for name, module in modules.items():
        if isinstance(module, nn.Linear) and name in seen:
            changes.append((vars(module), "forward", tap(name, module.forward)))
            continue
        for table in compat.parameters(module), compat.buffers(module):
            for key, x in table.items():
                if x is not None and x.is_floating_point():
                    leaves[f"{name}.{key}"] = leaf = x.detach().clone().requires_grad_()
                    changes.append((table, key, leaf))
    around = trial.setting.adapter.around_block(None)
    with patched(changes), around, torch.enable_grad(), Means(lambda mean, _: mean.detach()):
        seen[region].arguments.call(modules[region].forward, {})
    return taken, leaves


def _needed(x: Tensor, own: ShardSpec, leaves: dict[str, Tensor], linears: set[str]) -> dict[str, ShardSpec]:
    """The leaves of which some rank's features of `x` need only a part."""
    reached: dict[str, list[Tensor]] = {name: [] for name in leaves}
    noise = torch.randn(x.shape, device="cpu").to(x)
    for (span,) in own.ranges:
        grad = torch.zeros_like(x)
        grad[..., span.start : span.stop] = noise[..., span.start : span.stop]
        grads = torch.autograd.grad(x, list(leaves.values()), grad, retain_graph=True, allow_unused=True)
        for name, found in zip(leaves, grads, strict=True):
            reached[name] += [] if found is None else [found.ne(0).cpu()]
    cuts = {}
    for name, masks in reached.items():
        dims = range(leaves[name].ndim) if masks else range(0)
        for dim in dims[-1:] if name in linears else dims:
            holders = torch.stack([mask.movedim(dim, 0).reshape(mask.size(dim), -1).any(1) for mask in masks])
            if (holders != holders[0]).any():
                cuts[name] = ShardSpec(dim, _ranges(holders | ~holders.any(0)))
                break
    return cuts


def _ranges(holders: Tensor) -> tuple[tuple[range, ...], ...]:
    """[ranks, features] -> each rank's runs of features that have the same holders."""
    edges = (holders[:, 1:] != holders[:, :-1]).any(0).nonzero()[:, 0] + 1
    runs = [range(*ends) for ends in itertools.pairwise([0, *edges.tolist(), holders.size(1)])]
    return tuple(tuple(run for run in runs if held[run.start]) for held in holders)


def _mean_size(module: nn.Module, call: Seen) -> int:
    with Means() as means:
        call.arguments.call(module.forward, {})
    return max((size for _, size in means.seen), default=1)


def _settings(
    module: nn.Module, heads: Heads, cuts: dict[str, ShardSpec], tp: int, rank: int
) -> dict[str, int]:
    own, groups = split.heads_of(heads.query, heads.kv, tp, rank)
    lengths = {
        max(spans[-1].stop for spans in cut.ranges): cut.sizes[rank] for cut in reversed(cuts.values())
    }
    found = {}
    for key, value in vars(module).items():
        if type(value) is not int:
            continue
        if _BY_HEAD.fullmatch(key):
            found[key] = value * len(own) // heads.query
        elif _BY_GROUP.fullmatch(key):
            found[key] = max(1, value * len(groups) // heads.kv)
        elif value in lengths and not _FIXED.search(key):
            found[key] = lengths[value]
    return found
