"""Errors that only some ranks can see, raised on all of them so that none is left waiting."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from torch_5d.core.errors import PlanError


def raise_everywhere(fault: Exception | None, kind: type[Exception] = ValueError) -> None:
    """Raises the lowest rank's fault, if there is any. All ranks call it."""
    texts: list[Any] = [fault and str(fault)] * dist.get_world_size()
    if dist.get_backend() != "fake":
        dist.all_gather_object(texts, texts[0])
    for rank, text in enumerate(texts):
        if text is not None:
            raise kind(text if texts.count(text) == len(texts) else f"On rank {rank}: {text}") from fault


@contextlib.contextmanager
def together(needed: bool = True) -> Iterator[None]:
    """A `PlanError` inside it on any rank is one on all."""
    fault = None
    try:
        yield
    except PlanError as error:
        if not needed:
            raise
        fault = error
    if needed:
        raise_everywhere(fault, PlanError)
