"""Plays a tensor rank alone, with the whole run's values in place of collectives."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.comm.autograd_collectives import SEQUENCE
from torch_5d.core.names import inside
from torch_5d.core.patch import Change, Slot, patched
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.models.hf.shared_states import is_shared
from torch_5d.models.trace.forward_trace import LENGTH
from torch_5d.models.trace.stubs import close
from torch_5d.models.verify.block import KEPT, MISFITS, BlockVerifier, Seen, first_tensor
from torch_5d.tensor import Row
from torch_5d.tensor.plan import TPCollectives
from torch_5d.tensor.sliced import InnerRow, Means, part_of
from torch_5d.tensor.split import kv_heads_of

_ALL = slice(None)


def tensor_fault(trial: BlockVerifier, ranks: int, sequence_parallel: bool) -> str | None:
    """What goes wrong in the block under its tensor plan."""
    plan, modules = trial.parts.tensor, trial.modules
    cuts = plan.cuts(ranks, trial.name)
    rows = [name for name in modules if isinstance(plan.linears.get(name), Row)]
    across = [name for name in modules if name in plan.across]
    cut = [name for name in modules if name in plan.regions or name in plan.linears]
    gathers = [n for n in cut if not (n in rows or inside(n, plan.regions) or plan.is_gathered(n))]
    pooled = [name for slices in plan.slices.values() for name in slices.pooled if name in modules]
    whole, seen = trial.watch({*rows, *gathers, *across, *pooled, *trial.gathered()})
    totals = {name: _pooling(modules[name], seen[name][0]) for name in pooled}
    kept = KEPT if sequence_parallel else _ALL

    attends = any(plan.regions[name].heads for name in modules if name in plan.regions)
    handed_on = [trial.wiring.results[i] for i in trial.wiring.handed_on if i < len(trial.wiring.results)]

    def part(x: Tensor, by_head: bool, rank: int) -> Tensor:
        """Of what passes between blocks."""
        if not by_head:
            return x[:, kept].contiguous()
        return x[:, :, list(kv_heads_of(x.size(2), ranks, rank))] if attends else x

    def played(rank: int) -> list[Change]:
        found = [_gathering(name, modules[name], seen[name], kept) for name in gathers]
        for name in rows + across:
            own = _indices(cuts[modules[plan.across.get(name, name)], "weight"], rank)
            summed = plan.is_gathered(name) or isinstance(plan.linears.get(name), InnerRow)
            tokens = _ALL if name in across or summed else kept
            found.append(
                _replaying(name, modules[name], seen[name], own, tokens, own if name in across else _ALL)
            )
        return found + [(vars(modules[name].forward), "total", total) for name, total in totals.items()]

    # Parts grow or shrink with the rank, so the ends show every size.
    for rank in sorted({0, 1, ranks - 1}):
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(patched([_part(slot, cut, rank) for slot, cut in cuts.items()]))
                stack.enter_context(patched(plan.changes(trial.name, ranks, rank, TPCollectives())))
                stack.enter_context(patched(played(rank)))
                if sequence_parallel:
                    stack.enter_context(trial.gathering(seen, local=True))
                own = trial.run(trial.carrying(lambda x: part(x, is_shared(x), rank)))  # noqa: B023
        except MISFITS as error:
            return " ".join(str(error).split()).rstrip(".")
        expected = (part(y, kind.by_head, rank) for y, kind in zip(whole, handed_on, strict=True))
        if not all(close(a, b) for a, b in zip(own, expected, strict=True)):
            return "its output differs"
    return None


def _indices(cut: ShardSpec, rank: int) -> list[int]:
    return [i for span in cut.ranges[rank] for i in span]


def _part(slot: Slot, cut: ShardSpec, rank: int) -> Change:
    table, key = compat.parameters(slot[0]), slot[1]
    return table, key, part_of(table[key], cut, rank)


def _pooling(norm: nn.Module, call: Seen) -> Callable[[Tensor], Tensor]:
    """In place of the sum of the ranks' means."""
    with Means() as means:
        call.arguments.call(norm.forward, {})
    return lambda partial: means.seen[0][0].reshape(partial.shape)


def _gathering(name: str, module: nn.Module, calls: list[Seen], kept: slice) -> Change:
    inner, left = module.forward, list(calls)

    def forward(*args: Any, **kwargs: Any) -> Any:
        x, whole = first_tensor(args, kwargs), left.pop(0).x.clone()
        if not close(x.flatten(), _tokens(whole, kept).flatten()):
            raise ValueError(f"the input of {name} is wrong")
        return inner(
            *(whole if a is x else a for a in args), **{k: whole if a is x else a for k, a in kwargs.items()}
        )

    return vars(module), "forward", forward


def _replaying(
    name: str, module: nn.Module, calls: list[Seen], own: list[int], tokens: slice, features: Any
) -> Change:
    """A module that takes its `own` features of what it took before, and gives part of what it gave."""
    left = list(calls)

    def forward(x: Tensor) -> Tensor:
        call = left.pop(0)
        if not close(x, call.x[..., own]):
            raise ValueError(f"the input of {name} is wrong")
        return _tokens(call.results[0], tokens)[..., features].clone(memory_format=torch.contiguous_format)

    return vars(module), "forward", forward


def _tokens(x: Tensor, kept: slice) -> Tensor:
    """The kept tokens of [batch, length, h], or of [batch x length, h]."""
    if x.size(SEQUENCE) == LENGTH or kept == _ALL:
        return x[..., kept, :]
    return x.unflatten(0, (-1, LENGTH))[:, kept].flatten(0, 1)
