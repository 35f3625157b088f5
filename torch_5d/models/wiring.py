"""What passes between a model's parts: the result of a probe, which every step relies on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.models.stubs import Arguments


class Carried(NamedTuple):
    """A tensor [batch, length, *trailing] that one segment hands to the next."""

    trailing: tuple[int, ...]
    dtype: torch.dtype


class Passed(NamedTuple):
    """A block's result that is one of its arguments, the same for every block."""

    argument: int


@dataclass
class BlockWiring:
    """Numbers index the block's flattened arguments, or its flattened results."""

    carried: dict[int, Carried]  # the arguments that depend on weights
    along: dict[int, tuple[int, ...]]  # for the others, which dimensions run along the sequence
    results: list[Any]  # a Carried, a Passed, or a value that does not matter
    structure: Any
    handed_on: list[int]  # the results that the next segment takes, in its order
    example: Arguments

    def cut(self, index: int, argument: Any, places: Tensor) -> Any:
        """An argument for only the tokens at these places."""
        for dim in (1,) if index in self.carried else self.along.get(index, ()):
            argument = argument.index_select(dim, places.to(argument.device))
        return argument


@dataclass
class Wiring:
    blocks: list[BlockWiring]
    final: Carried  # what the norm takes
    hidden_scale: float  # between the norm and the head
    logit_scale: float
    logit_cap: float | None
    lookups: set[str]  # weights that the entry uses only as embeddings
    positions: int | None  # the length of a table of learned positions
    output: Any  # an example of what the model returns

    def entering(self, block: int) -> list[Carried]:
        """What enters a block, or after the last one the norm."""
        return list(self.blocks[block].carried.values()) if block < len(self.blocks) else [self.final]
