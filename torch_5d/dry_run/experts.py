"""Gives dispatch the counts of an even load, since fake tokens choose nothing."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import patch
from torch_5d.core.shard_spec import chunk
from torch_5d.expert.dispatch import AllToAll
from torch_5d.expert.even_load import EvenLoad, share_reaching
from torch_5d.expert.tiled import ExpertTiles


@contextlib.contextmanager
def evenly_loaded(groups: int, reach: int) -> Iterator[None]:
    """A token may use `reach` of the `groups`. Every rank has as many tokens as this one."""
    inner, chosen = AllToAll.exchange_counts, {}  # of a rank's experts, by each token that arrives

    def exchange_counts(self: AllToAll, experts: Tensor) -> Tensor:
        inner(self, experts)
        load = EvenLoad(len(self.owner) - 1, experts.size(1), groups, reach)
        counts = _counts(load, len(experts), self.size, self.width, self.per_node, self.group.rank())
        chosen[self] = int(counts[1, 0, 0]) / max(int(counts[1, 0, 2 + self.place]), 1)
        return counts

    def pairs(self: Any, experts: Tensor) -> int:
        return round(len(experts) * chosen[self.layer.dispatch])

    with (
        patch.replaced(AllToAll, "exchange_counts", exchange_counts),
        patch.replaced(ExpertTiles, "pairs", pairs),
    ):
        yield


@cache
def _counts(load: EvenLoad, tokens: int, size: int, width: int, per_node: int, rank: int) -> Tensor:
    held = [chunk(load.experts, size // width, peer // width) for peer in range(size)]
    told = []
    for peer, own in enumerate(held):
        node = held[peer - peer % per_node :][:per_node]
        spans = [range(node[0].start, node[-1].stop), *node]
        reaching = [round(tokens * share_reaching(load, span)) for span in spans]
        told.append([round(tokens * load.top_k * len(own) / load.experts), *reaching])
    return torch.tensor([told, [told[rank]] * size], device="cpu")
