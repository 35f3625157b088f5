"""Modules whose tokens meet in a way of their own. They get whole rows, or else each document alone."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.context.sequences import Sequences
from torch_5d.context.tokens import Tokens
from torch_5d.core import compat
from torch_5d.core.patch import Change
from torch_5d.models.hf import seams


def changes(model: nn.Module, names: Iterable[str]) -> list[Change]:
    modules = map(model.get_submodule, sorted(names))
    return [(vars(module), "forward", _AsWritten(module.forward)) for module in modules]


class _AsWritten:
    """Takes the place of a module's `forward`. Its kernels are told of no other rank or document."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner = inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (now := seams.situation()) is None:
            return self.inner(*args, **kwargs)
        seams.enter(seams.Situation(trial=now.trial, tp=now.tp))
        try:
            if now.tokens is not None and now.packed:
                return self._by_document(now.tokens, args, kwargs)
            return self.inner(*args, **kwargs)
        finally:
            seams.enter(now)

    @torch.compiler.disable
    def _by_document(self, tokens: Tokens, args: Any, kwargs: Any) -> Any:
        leaves, structure = compat.flatten((args, kwargs))
        like = next(x for x in leaves if isinstance(x, Tensor))
        rows, length = like.shape[:2]
        lengths = Sequences.of(tokens, like.device).lengths(length)
        parts = {
            i: x.expand(rows, *x.shape[1:]).flatten(0, 1)[None].split(lengths, 1)
            for i, x in enumerate(leaves)
            if isinstance(x, Tensor) and x.shape[:2] in ((rows, length), (1, length))
        }
        results = []
        for document in range(len(lengths)):
            own = [parts[i][document] if i in parts else x for i, x in enumerate(leaves)]
            own_args, own_kwargs = compat.unflatten(own, structure)
            result, returned = compat.flatten(self.inner(*own_args, **own_kwargs))
            results.append(result)
        # What follows the first, such as a final state, is for generation.
        joined = torch.cat([result[0] for result in results], 1)[0].unflatten(0, (rows, length))
        return compat.unflatten([joined, *[None] * (len(result) - 1)], returned)
