"""Attention on one group of heads after another, for long rows.

Heads know nothing of each other, so the result is the same. The sums in fp32, the messages and the kernels'
workspaces are then those of one group.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torch_5d.context.tokens import Tokens
from torch_5d.context.ulysses import deal_heads
from torch_5d.core import tile_sizes
from torch_5d.core.operators import Operator, Options
from torch_5d.kernels.attention.call import wide

Index = tuple[slice, ...]
_ALL = slice(None)
_OUT = -1


def wanted(q: Tensor) -> bool:
    return tile_sizes.is_tiled(q.numel() * q.element_size(), q.device.type == "cpu")


class _Group:
    """The `ctx` of the inner operator, on the parts of the tensors that `places` pick."""

    def __init__(self, places: dict[int, Index], needs: Sequence[bool]) -> None:
        self.places, self.needs_input_grad = places, needs
        self.saved_tensors: Sequence[Tensor | None] = ()
        self.sources: list[int | None] = []  # for each of those, the whole tensor that it is a part of

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def part(self, tensors: Sequence[Any], index: int) -> Any:
        x = tensors[index]
        return x[self.places[index]].contiguous() if index in self.places and x is not None else x


def _places(tokens: Tokens, q: Tensor, k: Tensor, up: Tensor | None) -> list[dict[int, Index]]:
    """For each group, its part of q, k, v, `up`, the sinks and the output. MLA's latents serve all heads."""
    heads, kv_heads = q.size(2), (k if up is None else q).size(2)
    count = tile_sizes.head_groups(q.nbytes, heads, kv_heads, tokens.inner, q.is_cpu)
    found = []
    for own, kv in deal_heads(heads, kv_heads, count):
        places: dict[int, Index] = {0: (_ALL, _ALL, own), 4: (own,), _OUT: (_ALL, _ALL, own)}
        if up is None:
            places[1] = places[2] = (_ALL, _ALL, kv)
        else:
            places[3] = (slice(own.start * len(up) // heads, own.stop * len(up) // heads),)
        found += [places] * (own.stop > own.start)
    return found


def in_groups(inner: type[Operator], seed: int) -> Callable[..., tuple[Tensor, ...]]:
    """The `run` of an operator like `inner`, whose tensors start with q, k, v, `up` and the sinks.

    Option number `seed` is dropout's, which each group varies.
    """

    class InGroups(Operator):
        label = "grouped_" + inner.label
        fake = staticmethod(inner.fake)

        @staticmethod
        def saved(options: Options, *tensors: Any) -> Sequence[int]:
            return inner.saved(options, *tensors)

        @staticmethod
        def forward(ctx: Any, tokens: Tokens, options: Options, *tensors: Any) -> tuple[Tensor]:
            (out,) = inner.fake(options, *tensors)
            wholes, others = [*tensors, out], []
            q, k, _, up = tensors[:4]
            ctx.groups = [_Group(x, ctx.needs_input_grad) for x in _places(tokens, q, k, up)]
            for index, group in enumerate(ctx.groups):
                own = (*options[:seed], options[seed] + index * 2**32, *options[seed + 1 :])
                parts = [group.part(tensors, i) for i in range(len(tensors))]
                (result,) = inner.forward(group, tokens, own, *parts)
                out[group.places[_OUT]] = result
                # A part of a whole tensor is cut again later, and is not kept beside it.
                known = {id(x): i for i, x in enumerate(parts) if x is not None} | {id(result): _OUT}
                group.sources = [known.get(id(x)) for x in group.saved_tensors]
                others += [x for x, i in zip(group.saved_tensors, group.sources, strict=True) if i is None]
                group.saved_tensors = ()
            needed = {i % len(wholes) for group in ctx.groups for i in group.sources if i is not None}
            ctx.save_for_backward(*(x if i in needed else None for i, x in enumerate(wholes)), *others)
            ctx.shapes = [None if x is None else x.shape for x in tensors]
            return (out,)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            saved, count = ctx.saved_tensors, len(ctx.shapes) + 1
            wholes, others = saved[:count], iter(saved[count:])
            totals: list[Tensor | None] = [None] * len(ctx.shapes)
            for group in ctx.groups:
                group.saved_tensors = [
                    next(others) if i is None else group.part(wholes, i) for i in group.sources
                ]
                for i, part in enumerate(inner.backward(group, group.part([grad], _OUT))[2:]):
                    if part is not None:
                        if (total := totals[i]) is None:
                            total = totals[i] = _zeros(
                                part, ctx.shapes[i], [x.places.get(i) for x in ctx.groups]
                            )
                        total[group.places.get(i, ())].add_(part)
                group.saved_tensors = ()
            return None, None, *totals

    return InGroups.run


def _zeros(part: Tensor, shape: torch.Size, places: Sequence[Index | None]) -> Tensor:
    """Where groups share a KV head or the latents, their gradients are summed in fp32."""
    shared = any(a == b for a, b in pairwise(places))
    return part.new_zeros(shape, dtype=wide(part) if shared else part.dtype)
