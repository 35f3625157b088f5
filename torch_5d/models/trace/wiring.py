"""What passes between a model's parts: the result of a probe, which every step relies on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.core import compat, host
from torch_5d.models.trace.stubs import Arguments


class CarriedTensor(NamedTuple):
    """A tensor [batch, length, *trailing] that one segment hands to the next."""

    trailing: tuple[int, ...]
    dtype: torch.dtype
    by_head: bool = False  # keys or values that blocks share: tp cuts their heads, and not their tokens


class Passed(NamedTuple):
    """A block's result that is one of its arguments, the same for every block."""

    argument: int


@dataclass
class BlockWiring:
    """A block's segment takes `entering`, and hands on some of the block's results and of those inputs.

    Numbers index the block's flattened arguments or results, or `entering`.
    """

    entering: list[CarriedTensor]
    carried: dict[int, int]  # the arguments that depend on weights, and which input each is
    along: dict[int, tuple[int, ...]]  # for the others, which dimensions run along the sequence
    results: list[Any]  # a Carried, a Passed, or a value that does not matter
    structure: Any
    handed_on: list[int]  # what the next segment takes, in its order: of the results, and then the inputs
    example: Arguments
    overwrites: bool  # whether it changes an input in place
    adds: int | None = None  # an input that is added to its result: deep-stack features of images

    def cut(self, index: int, argument: Any, places: Tensor) -> Any:
        """An argument for only the tokens at these places."""
        for dim in (1,) if index in self.carried else self.along.get(index, ()):
            argument = (
                None if argument is None else argument.index_select(dim, host.send(places, argument.device))
            )
        return argument

    def answer(self, arguments: Arguments, like: Tensor, real: Sequence[Tensor] = ()) -> Any:
        """What a stub returns for the [rows, length] of `like`: zeros, but for a `real` handed on."""
        results = [self._blank(x, arguments, like) for x in self.results]
        for index, x in zip(self.handed_on, real, strict=False):
            results[index] = x
        return compat.unflatten(results, self.structure)

    @staticmethod
    def _blank(result: Any, arguments: Arguments, like: Tensor) -> Any:
        if isinstance(result, CarriedTensor):
            return like.new_zeros((), dtype=result.dtype).expand(*like.shape, *result.trailing)
        return arguments.leaves[result.argument] if isinstance(result, Passed) else result


@dataclass
class Wiring:
    blocks: list[BlockWiring]
    entry: list[tuple[int, int]]  # for each input of the first block's segment, a block and its argument
    leaving: list[CarriedTensor]  # what the last segment takes
    hidden_scale: float  # between the norm and the head
    logit_scale: float
    logit_cap: float | None
    lookups: set[str]  # weights that the entry uses only as embeddings
    read: set[str]  # and those that it uses in other ways
    positions: int | None  # how many a table of learned positions has
    output: Any  # an example of what the model returns
    ends_whole: bool = False  # whether what follows the last block looks across tokens

    @property
    def final(self) -> CarriedTensor:
        return self.leaving[0]

    def entering(self, block: int) -> list[CarriedTensor]:
        """What enters a block's segment, or after the last one the norm."""
        return self.blocks[block].entering if block < len(self.blocks) else self.leaving
