"""Refuses torch's own optimizers where our shards would make them silently wrong."""

from collections.abc import Sequence

import torch

from torch_5d.zero.weight import Weight


def refuse_if_wrong(optimizer: torch.optim.Optimizer, weights: Sequence[Weight]) -> None:
    """The order of rows is nothing to them, but padding and copied KV heads would count as rows."""
    if not isinstance(optimizer, torch.optim.Muon | torch.optim.Adafactor):
        return
    muon = isinstance(optimizer, torch.optim.Muon)
    for weight in weights:
        layout = weight.layout
        if layout.dtensor_shape != layout.shape:
            reason = f"is stored as {list(layout.dtensor_shape)} but is {list(layout.shape)}"
        elif not muon and (layout.shards > 1 or any(cut and size > 1 for cut, size, _ in layout.cuts)):
            reason = "is sharded"
        else:
            continue
        way = "Use torch_5d.Muon." if muon else "Use an element-wise optimizer, or zero=0 without tp or ep."
        raise ValueError(f"{type(optimizer).__name__} cannot step {weight.name}, which {reason}. {way}")
