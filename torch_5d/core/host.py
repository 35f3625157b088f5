"""Between the host and a GPU, without waiting for the work that is queued there.

A plain copy in either direction waits for the current stream, and the GPU then idles until the host has
queued more.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor


def send(x: Tensor, device: torch.device) -> Tensor:
    if x.is_cpu and device.type == "cuda":
        return x.contiguous().pin_memory().to(device, non_blocking=True)
    return x.to(device)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)


def aside(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For work on tensors that are all made inside it. It runs ahead of what is queued."""
    return torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else contextlib.nullcontext()


def read(x: Tensor) -> Any:
    """`x.tolist()`, for use inside `aside`."""
    if x.is_cuda:
        x = x.to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
    return x.tolist()
