"""Runs a function that treats each token alone on one tile of tokens after another.

It keeps only its inputs. The backward pass computes each tile again, so the function's temporaries are
those of one tile, however long the row is. Its weight gradients are made at once, and none waits for a W.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import activation_checkpointing, compat, hook_reach, tile_sizes
from torch_5d.core.gradients import accumulator_of
from torch_5d.core.hook_reach import HookReach
from torch_5d.core.operators import Operator, Options, handle
from torch_5d.core.patch import patched
from torch_5d.core.shard_spec import even

_RECOMPUTING = ContextVar("recomputing", default=False)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """Around a block that runs again for its graph alone: nothing reads its results."""
    token = _RECOMPUTING.set(True)
    try:
        yield
    finally:
        _RECOMPUTING.reset(token)


class TokenTiles:
    """`function` maps [n, h] tokens, and other tensors with a row for each, to [n, h].

    Args:
        width: The numbers in a row of its widest temporary.
        recomputed: Whether blocks are recomputed whole anyway.
        added: Whether its result is only added to the block's. No gradient depends on that sum, so a
            recomputation of the block leaves the function out.
    """

    def __init__(self, function: Callable[..., Tensor], width: int, recomputed: bool, added: bool) -> None:
        self.function, self.width, self.added = function, width, added
        self.free = recomputed and added
        self.handle = handle(self)

    def suit(self, rows: int, x: Tensor) -> bool:
        return tile_sizes.is_tiled(rows * self.width * x.element_size(), x.device.type == "cpu", self.free)

    def count(self, x: Tensor, *others: Tensor) -> int:
        return tile_sizes.token_tiles(len(x), self.width * x.itemsize, x.is_cpu)

    def run(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        """`weights` are all that the function trains."""
        return _Tiles.run(self, (len(inputs),), *inputs, *weights)[0]

    def each(self, inputs: Sequence[Tensor], seed: int) -> Iterator[slice]:
        """Each tile's tokens. Its dropout is the same in both passes, and no other draw depends on it."""
        count, device = self.count(*inputs), inputs[0].device
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device]),
            activation_checkpointing.using_saved(None),
        ):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            for tile in (even(len(inputs[0]), count, index) for index in range(count)):
                yield slice(tile.start, tile.stop)


class _Tiles(Operator):
    """Option 0 is the number of inputs, which the weights follow."""

    label = "token_tiles"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        return tensors[:1]

    @staticmethod
    def saved(options: Any, *tensors: Any) -> Sequence[int]:
        return range(options[0])

    @staticmethod
    def accumulated(options: Any, *tensors: Any) -> Sequence[int]:
        return range(options[0], len(tensors))

    @staticmethod
    def forward(ctx: Any, tiles: TokenTiles, options: Any, *tensors: Tensor) -> tuple[Tensor]:
        inputs, x = tensors[: options[0]], tensors[0]
        ctx.save_for_backward(*inputs)
        ctx.tiles, ctx.seed = tiles, int(torch.randint(2**62, (), device="cpu"))
        ctx.accumulators = [total for weight in tensors[len(inputs) :] if (total := _accumulator(weight))]

        @torch.no_grad()
        def compute() -> Tensor:
            y = x.new_empty(x.shape)
            for tile in tiles.each(inputs, ctx.seed):
                y[tile] = tiles.function(*(z[tile] for z in inputs))
            return y

        if not tiles.added or hook_reach.includes(HookReach.BLOCKS):  # A hook may read the result.
            return (activation_checkpointing.save_or_reuse(compute).detach(),)
        return (x.new_zeros(()).expand(x.shape).detach() if _RECOMPUTING.get() else compute(),)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        grads = [x.new_empty(x.shape) if needed else None for x, needed in zip(inputs, needs, strict=False)]
        with patched([(vars(total), "queue", None) for total in ctx.accumulators]):
            for tile in ctx.tiles.each(inputs, ctx.seed):
                leaves = [x[tile].detach().requires_grad_(needs[i]) for i, x in enumerate(inputs)]
                with torch.enable_grad():
                    y = ctx.tiles.function(*leaves)
                if y.requires_grad:
                    compat.backward((y,), (dy[tile],))
                for grad, leaf in zip(grads, leaves, strict=True):
                    if grad is not None:
                        grad[tile] = 0 if leaf.grad is None else leaf.grad
        return None, None, *grads, *[None] * (len(needs) - len(inputs))


def _accumulator(weight: Tensor) -> Any:
    """A compiled graph may pass on an alias of the weight."""
    enrolled = vars(weight.untyped_storage()).get("accumulators", {})
    return accumulator_of(weight) or enrolled.get(weight.storage_offset())
