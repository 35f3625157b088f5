"""Finds the prefixes that documents share.

Sorted by their tokens, documents are the leaves of their prefix tree in depth-first order, and what each
shares with the one before it says all about the tree: any two share the least of what lies between them.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from torch_5d.runtime.repack.documents import NeededTokens

# A shorter prefix, such as a lone BOS token, would cost attention more in calls than it saves.
_LEAST_TOKENS, _LEAST_SHARE = 32, 64  # It takes this many tokens, or one in so many of its document.
_WORTH = 0.005  # of the batch's tokens, which all its prefixes together must save
_BYTES = 8


class PrefixTree(NamedTuple):
    order: list[int]  # the documents, depth first
    shared: list[int]  # the tokens that each of those shares with the one before it

    @classmethod
    def unshared(cls, documents: int) -> "PrefixTree":
        return cls(list(range(documents)), [0] * documents)

    def split(self, part_of: Sequence[int], parts: int) -> list["PrefixTree"]:
        """The trees that are left when each document goes to one of `parts`."""
        trees, last = [PrefixTree([], []) for _ in range(parts)], [-1] * parts
        if not any(self.shared):
            for document in self.order:
                trees[part_of[document]].order.append(document)
            return [PrefixTree(order, [0] * len(order)) for order, _ in trees]
        at: list[int] = []  # The least that is shared from any place up to here is at the next of these.
        least: list[int] = []
        for i, (document, shared) in enumerate(zip(self.order, self.shared, strict=True)):
            while least and least[-1] >= shared:
                del at[-1], least[-1]
            at.append(i)
            least.append(shared)
            part = part_of[document]
            order, sharing = trees[part]
            order.append(document)
            sharing.append(least[bisect_right(at, last[part])])
            last[part] = i
        return trees


def find(needed: NeededTokens) -> PrefixTree:
    starts, stops = ((x * _BYTES).tolist() for x in (needed.starts, needed.stops))
    if len(starts) < 2:
        return PrefixTree.unshared(len(starts))
    stream = _identities(needed)
    texts = [bytes(stream[start:stop]) for start, stop in zip(starts, stops, strict=True)]
    order = sorted(range(len(texts)), key=texts.__getitem__)
    shared = [0, *(_common(texts[a], texts[b]) for a, b in pairwise(order))]
    worth = sum(shared) * _BYTES >= _WORTH * sum(map(len, texts))
    return PrefixTree(order, shared) if worth else PrefixTree.unshared(len(texts))


def _identities(needed: NeededTokens) -> memoryview:
    """All that makes a token what it is, as bytes, which Python compares at the speed of memory."""
    source, places = needed.source, needed.places
    tensors = source.ids, source.positions, source.padding if needed.padded else None
    ids, positions, padding = (x if x is None or places is None else x.take(places) for x in tensors)
    assert ids is not None and positions is not None
    stream = bytearray(ids.numel() * _BYTES)
    keys = torch.add(ids, positions, alpha=2**32, out=torch.frombuffer(stream, dtype=torch.long).view_as(ids))
    if padding is not None:
        keys.add_(padding, alpha=2**31)
    if source.images:
        own = source.images.unlike_text(source.positions)
        (at,) = (own if places is None else own.take(places)).flatten().nonzero().unbind(1)
        keys.view(-1)[at] = -1 - at
    return memoryview(stream)


def _common(before: bytes, text: bytes) -> int:
    """The tokens that both start with, or 0 if they are too few."""
    tokens = len(text) // _BYTES
    low = min(_LEAST_TOKENS, -(-tokens // _LEAST_SHARE))
    if not before.startswith(text[: low * _BYTES]):
        return 0
    step = 1  # It doubles until it passes the first difference, and then halves.
    growing = True
    while step:
        start = low * _BYTES
        if low + step <= tokens and before.startswith(text[start : start + step * _BYTES], start):
            low += step
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return low
