"""Gives dispatch the counts of an even load, since fake tokens choose nothing."""

import contextlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import patch
from torch_5d.core.shard_spec import chunk
from torch_5d.expert.dispatch import AllToAll
from torch_5d.expert.even_load import EvenLoad, share_reaching


def evenly_loaded(groups: int, reach: int) -> contextlib.AbstractContextManager[Any]:
    """A token may use `reach` of the `groups`. Every rank has as many tokens as this one."""
    inner = AllToAll.exchange_counts

    def exchange_counts(self: AllToAll, experts: Tensor) -> Tensor:
        inner(self, experts)
        load = EvenLoad(len(self.owner) - 1, experts.size(1), groups, reach)
        return _counts(load, len(experts), self.size, self.width, self.per_node, self.group.rank())

    return patch.replaced(AllToAll, "exchange_counts", exchange_counts)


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
