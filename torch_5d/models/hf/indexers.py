"""Indexers, which select each query's keys, as in DeepSeek-V3.2: each rank runs only its own queries.

An indexer's tokens meet where it lays its keys out for scoring. So it runs twice: up to there, for the keys,
which are all-gathered; and then on a few queries at a time, as if the rest of their document were cached.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.context import sparse
from torch_5d.context.sequences import Run, Sequences
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing, compat, host
from torch_5d.core.comm import collectives
from torch_5d.core.patch import Change
from torch_5d.models.hf import seams
from torch_5d.models.hf.masks import MaskRule
from torch_5d.models.hf.seams import Handler, Seam, Situation
from torch_5d.models.trace.stubs import Arguments, Enough
from torch_5d.tensor import gathered

_PAIRS, _LEAST = 2**22, 16  # the most queries x keys that are scored at once, and the fewest queries
_TRIAL = 2  # queries at once, and keys for each: so few that a trial's tokens show a wrong choice
_OF_GROUP = "for_tensor_group"


class SelectedKeys(NamedTuple):
    """What attention gets in place of a mask."""

    indices: Tensor

    def of_group(self) -> Tensor:
        """For all of the tensor group's tokens. An earlier block hands on only the rank's own."""
        known = getattr(self.indices, _OF_GROUP, None)
        return gathered.local().gather(self.indices) if known is None else known


def _few(seam: Seam, now: Situation, scores: Tensor, budget: int, *args: Any, **kwargs: Any) -> Any:
    return seam.function(scores, min(budget, _TRIAL) if now.trial else budget, *args, **kwargs)


def _keys(seam: Seam, now: Situation, keys: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    def lay_out(keys: Tensor, mask: Any) -> Any:
        return seam.function(keys, mask, *args, **kwargs)

    return now.keys(keys, lay_out) if now.keys else lay_out(keys, mask)


def _selection(seam: Seam, now: Situation, config: Any, topk_indices: Tensor, *_: Any, **__: Any) -> Any:
    return SelectedKeys(topk_indices)


TRIAL_HANDLERS: dict[str, Handler] = {"select_topk_indices": _few}
HANDLERS: dict[str, Handler] = {
    "create_compression_mask": lambda *_, **__: MaskRule(True, None, indexed=True),
    "prepare_indexer_keys|prepare_compression_groups": _keys,
    "build_attention_mask_from_topk": _selection,
}


def changes(model: nn.Module) -> list[Change]:
    indexers = (module for module in model.modules() if type(module).__name__.endswith("Indexer"))
    return [(vars(module), "forward", functools.partial(_select, module.forward)) for module in indexers]


@torch.compiler.disable
@torch.no_grad()
def _select(inner: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Takes the place of an indexer's `forward`. Indices are places in the row, for the rank's own tokens."""
    now, arguments = seams.situation(), Arguments(*compat.flatten((args, kwargs)))
    if now is None or not any(isinstance(x, MaskRule) and x.indexed for x in arguments.leaves):
        return inner(*args, **kwargs)
    indexer = _Indexer(inner, arguments, now)
    if now.stand_in:
        return indexer.nothing(indexer.local)
    indices = activation_checkpointing.save_or_reuse(indexer.run)
    own = gathered.local().keep(indices).detach()
    vars(own)[_OF_GROUP] = indices
    return own


class _Indexer:
    def __init__(self, inner: Callable[..., Tensor], arguments: Arguments, now: Situation) -> None:
        self.inner, self.arguments, self.now = inner, arguments, now
        like = next(x for x in arguments.leaves if isinstance(x, Tensor))
        self.rows, self.local = like.shape[:2]
        self.device = like.device
        self.tp = now.tp if now.tp and now.tp.size > 1 else None
        self.share = -(-self.local // self.tp.size) if self.tp else self.local
        start = self.share * self.tp.rank if self.tp else 0
        self.own = range(self.local)[start : start + self.share]

    @functools.cached_property
    def sequences(self) -> Sequences:
        return Sequences.of(self.now.tokens or Tokens(None, self.local), self.device)

    def _call(self, rows: slice, tokens: slice, mask: Any, keys: Callable[..., Any]) -> Tensor:
        replacing = {}
        for i, x in enumerate(self.arguments.leaves):
            if isinstance(x, MaskRule):
                replacing[i] = mask
            elif isinstance(x, Tensor) and x.shape[1:2] == (self.local,):
                replacing[i] = x[rows if len(x) == self.rows else slice(None), tokens]
        self.now.keys = keys
        try:
            return self.arguments.call(self.inner, replacing)
        finally:
            self.now.keys = None

    def _of_group(self, x: Tensor) -> Tensor:
        """[b, s/cp/tp, n] -> [b, s/cp, n]"""
        if self.tp is None:
            return x
        return collectives.all_gather(F.pad(x, (0, 0, 0, self.share - x.size(1))), 1, self.tp.group)[
            :, : self.local
        ]

    def _keys(self) -> Tensor:
        """[b, s, n]"""
        found = []

        def note(keys: Tensor, _: Any) -> None:
            found.append(keys)
            raise Enough

        with contextlib.suppress(Enough):
            start = min(self.own.start, self.local - 1)  # A rank with no token still needs the shape.
            self._call(slice(None), slice(start, start + self.share), None, note)
        return sparse.gathered(self._of_group(found[0]), self.sequences)

    def _select(self, run: Run, keys: Tensor) -> Tensor:
        padding, rows = self.sequences.padding, slice(run.row, run.row + 1)
        document = slice(run.document.start, run.document.stop)
        real = (
            torch.ones(1, len(run.document), device="cpu")
            if padding is None
            else ~padding[rows, document].cpu()
        )
        counts = host.send(
            F.pad(real.long().cumsum(1), (1, 0)), self.device
        )  # transformers' form of the mask
        laid_out: list[Any] = []

        def of_document(_: Tensor, lay_out: Callable[..., Any]) -> Any:
            laid_out.extend([] if laid_out else [lay_out(keys[rows, document], counts)])
            return laid_out[0]

        most = _TRIAL if self.now.trial else max(_PAIRS // len(run.document), _LEAST)
        parts = [
            self._call(rows, part.own, counts[:, : part.places.stop - document.start + 1], of_document)[0]
            for part in run.parts(most)
        ]
        indices = torch.cat(parts)
        return indices + (indices >= 0) * document.start

    def nothing(self, tokens: int) -> Tensor:
        """No key for any query. One token alone shows how many a query may have."""
        counts = torch.arange(2, device=self.device)[None]
        like = self._call(slice(1), slice(1), counts, lambda keys, lay_out: lay_out(keys, counts))
        return like.new_full((self.rows, tokens, like.size(2)), -1)

    def run(self) -> Tensor:
        with activation_checkpointing.using_saved(None):
            keys, indices = self._keys(), self.nothing(self.share)
            for run in self.sequences.runs(self.rows, self.own):
                indices[run.row, run.local - self.own.start :][: len(run.places)] = self._select(run, keys)
        return self._of_group(indices)
