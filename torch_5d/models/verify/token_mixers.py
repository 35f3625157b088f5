"""Finds the modules of a block that look across tokens, or count them, other than by our attention."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_5d.core import compat
from torch_5d.core.names import inside
from torch_5d.core.patch import patched
from torch_5d.models.hf.heads import Heads
from torch_5d.models.trace.forward_trace import LENGTH
from torch_5d.models.trace.probe import is_by_token
from torch_5d.models.trace.stubs import close
from torch_5d.models.verify.block import KEPT, MISFITS, PLACES, BlockVerifier, Seen, token_by_token


@dataclass
class Mixers:
    whole: list[str] = field(default_factory=list)  # need the whole sequence
    attending: list[str] = field(default_factory=list)  # call our attention
    placed: list[str] = field(default_factory=list)  # take a block's argument that runs along the sequence
    scanning: list[str] = field(default_factory=list)  # call a scan or a convolution that we can divide
    recurrent: dict[str, Heads | None] = field(default_factory=dict)  # the layers that do, with their heads


class _Counting(TorchFunctionMode):
    """Notices a module that numbers its tokens, whose effect may show only in a long sequence."""

    counts = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.counts |= func is torch.arange and len(result) == LENGTH
        return result


def _sublayers(trial: BlockVerifier, name: str) -> Iterator[str]:
    """The modules that a block calls, and for one with experts, those that it calls."""
    for key, module in trial.modules[name].named_children():
        if (inner := f"{name}.{key}") not in trial.modules or module in trial.parts.experts.values():
            continue
        holds_experts = any(inside(experts, {inner}) for experts in trial.parts.experts)
        opened = holds_experts or isinstance(module, nn.ModuleList | nn.ModuleDict)
        yield from _sublayers(trial, inner) if opened else [inner]


def _along(trial: BlockVerifier) -> dict[int, int]:
    """By id, the number of each argument of the block that runs along the sequence."""
    return {id(trial.wiring.example.leaves[i]): i for i, dims in trial.wiring.along.items() if dims}


def _is_by_token(trial: BlockVerifier, module: nn.Module, call: Seen) -> bool:
    along, leaves = _along(trial), call.arguments.leaves
    first = next(i for i, x in enumerate(leaves) if isinstance(x, Tensor))
    with _Counting() as counting:
        call.arguments.call(module.forward, {first: call.x.clone()})
    cut = {i: x[:, KEPT].clone() for i, x in enumerate(leaves) if is_by_token(x)}
    cut |= {i: trial.wiring.cut(along[id(x)], x, PLACES) for i, x in enumerate(leaves) if id(x) in along}
    try:
        results, _ = compat.flatten(
            call.arguments.call(module.forward, cut | {first: call.x[:, KEPT].clone()})
        )
    except MISFITS:
        return False
    pairs = [(a, b) for a, b in zip(results, call.results, strict=False) if is_by_token(b) and b.ndim > 2]
    # Attention weights are [rows, heads, length, length], and nobody needs them.
    return not counting.counts and all(close(a, b[:, KEPT]) for a, b in pairs if b.shape[2:] != (LENGTH,) * 2)


def _find_recurrent(trial: BlockVerifier, found: Mixers) -> None:
    """A layer is the innermost module around a kernel's call that has linear layers."""
    stack, sublayers = list[str](), set(_sublayers(trial, trial.name))

    def entering(name: str, inner: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            stack.append(name)
            result = inner(*args, **kwargs)
            stack.pop()
            return result

        return forward

    def observer(heads: Heads, is_scan: bool) -> None:
        found.scanning += [name for name in stack if name in sublayers and name not in found.scanning]
        layers = [n for n in stack if any(isinstance(m, nn.Linear) for m in trial.modules[n].modules())]
        if layers and (is_scan or layers[-1] not in found.recurrent):
            found.recurrent[layers[-1]] = heads if is_scan else None

    inner = ((name, module) for name, module in trial.modules.items() if name != trial.name)
    changes = [(vars(module), "forward", entering(name, module.forward)) for name, module in inner]
    with patched([*changes, (vars(trial.setting.adapter), "observer", observer)]):
        trial.run(trial.wiring.example)


def find(trial: BlockVerifier) -> Mixers:
    attended = []

    def attention(*tensors: Tensor, **options: Any) -> Tensor:
        attended.append(True)
        return token_by_token(*tensors, **options)

    found, along = Mixers(), _along(trial)
    if trial.setting.adapter.seams:
        _find_recurrent(trial, found)
    for name, calls in trial.watch(_sublayers(trial, trial.name), attention)[1].items():
        if not calls or not is_by_token(calls[0].x):
            continue
        attended.clear()
        module = trial.modules[name]
        # Such a table follows the largest position that the module is given.
        stretches = trial.setting.adapter.reads_longest and any(
            hasattr(m, "inv_freq") for m in module.modules()
        )
        with trial.setting.adapter.around_block(attention):
            found.whole += [name] * (not _is_by_token(trial, module, calls[0]) or stretches)
        found.attending += [name] * bool(attended)
        found.placed += [name] * any(id(x) in along for x in calls[0].arguments.leaves)
    return found
