"""Refuses bad arguments to `ring_attention` before any message is sent."""

import math

from torch import Tensor

from torch_5d.context import zigzag
from torch_5d.kernels.attention.call import autocasts


def check_tensors(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    shapes = f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
    if any(x.ndim != 4 or not x.numel() for x in (q, k, v)):
        raise ValueError(f"{shapes}. Each must be [batch, heads, local length, head size], and not empty.")
    if k.shape[:3] != v.shape[:3] or (len(q), *q.shape[2:]) != (len(k), *k.shape[2:]):
        raise ValueError(
            f"{shapes}. All must agree in batch and length, k and v in heads, and q and k in head size."
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{k.shape[1]} KV heads do not divide {q.shape[1]} query heads.")
    mixed = len({x.dtype for x in (q, k, v)}) > 1 and not autocasts(q)
    if mixed or not q.is_floating_point() or len({x.device for x in (q, k, v)}) > 1:
        kinds = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        raise ValueError(f"q, k and v are {kinds}. Give them one floating-point dtype and one device.")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"sinks is {list(sinks.shape)}. Pass one logit for each of {q.shape[1]} heads.")


def check_options(window: int | None, softcap: float | None) -> None:
    if window is not None and (not isinstance(window, int) or window < 1):
        raise ValueError(f"window={window!r} counts the query itself. Pass an integer from 1 up, or None.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap={softcap} is no bound on a score. Pass a positive number, or None.")


def check_documents(documents: Tensor, q: Tensor, size: int, length: int | None) -> int:
    """Returns the true length."""
    if documents.is_floating_point():
        raise ValueError(f"documents is {documents.dtype}. Pass integer ids.")
    local = q.shape[2]
    if documents.ndim == 2 and len(documents) == len(q):
        given = documents.shape[1]
        if given == length or (length is None and zigzag.local_length(given, size) == local):
            return given
    raise ValueError(
        f"documents is {list(documents.shape)}. Pass the ids of the whole sequence, unsharded, "
        f"as [{len(q)}, {length or local * size}]."
    )
