"""One number that stands for a tensor's bits."""

import torch
from torch import Tensor

_SAMPLED = 2**18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_ROW, _RUN = 1021, 2**12  # Sums are widened to 64 bits, which may copy: so `_RUN` rows at a time.


def fingerprint(x: Tensor) -> Tensor:
    """Changes with any one bit, and with nearly any other change."""
    bits = x.detach().contiguous().view(-1).view(_INTEGERS[x.element_size()])
    whole = len(bits) - len(bits) % _ROW
    sums = torch.cat([*(run.sum(1) for run in bits[:whole].view(-1, _ROW).split(_RUN)), bits[whole:].long()])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=x.device)).sum() if len(sums) else sums.sum()


def sampled(x: Tensor) -> int:
    """Of a part of `x` if it is large, as a teacher's logits are."""
    flat = x.reshape(-1)
    return int(fingerprint(flat[:: len(flat) // _SAMPLED | 1]))
