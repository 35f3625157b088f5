"""The meta device, dressed as a GPU, in a world of ranks that do not exist.

Code that asks whether it is on a CPU hears no, and takes a GPU's path. The host's tensors stay real,
but for those that are offloaded.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from torch_5d.core import compat, float8, host_link, patch
from torch_5d.dry_run.kernels import Kernels
from torch_5d.dry_run.meter import Meter
from torch_5d.dry_run.values import Values
from torch_5d.kernels.attention import fused


@contextlib.contextmanager
def fake_rank(rank: int, world_size: int) -> Iterator[Meter]:
    """Everything that it changes in torch is put back when it ends."""
    if dist.is_initialized():
        raise RuntimeError(
            "A dry run makes a world of its own. Run it in a process that has no process group."
        )
    kernels = Kernels()
    changes: list[Any] = [
        patch.replaced(torch, "meta", _module()),
        patch.replaced(torch, "tensor", partial(_tensor, torch.tensor, kernels.values)),
        patch.replaced(torch, "is_autocast_enabled", lambda *_: False),
        patch.replaced(torch.random, "fork_rng", partial(_fork_rng, torch.random.fork_rng)),
        patch.replaced(
            F, "scaled_dot_product_attention", partial(_attention, F.scaled_dot_product_attention)
        ),
        patch.replaced(float8, "has_torchao", lambda: True),
        patch.replaced(float8, "product", lambda device: torch.matmul),  # which keeps what torchao's keeps
        patch.replaced(host_link, "empty", _pinned),
        patch.replaced(F, "dropout", partial(_dropout, F.dropout)),
        patch.patched([(dist.Backend.backend_capability, "fake", ["cpu", "meta"])]),
        *(patch.replaced(owner, name, _nothing) for owner, name in compat.meta_refusals()),
    ]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        dist.init_process_group("fake", store=compat.fake_store(), rank=rank, world_size=world_size)
        stack.callback(dist.destroy_process_group)
        yield Meter(kernels)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _module() -> Any:
    """What `torch.cuda` is to a GPU. The CPU's streams and events do nothing, as these must."""
    ours = {"current_device": lambda: 0, "manual_seed": _nothing}
    return SimpleNamespace(**vars(torch.cpu) | ours)


def _tensor(inner: Any, values: Values, data: Any, *, device: Any = None, **options: Any) -> Tensor:
    """`torch.tensor` drops the numbers for the meta device before any operator has seen them."""
    if device is None or torch.device(device).type != "meta":
        return inner(data, device=device, **options)
    host = inner(data, device="cpu", **options)
    x = torch.empty_like(host, device="meta", requires_grad=host.requires_grad)
    values.set(x, host.detach())
    return x


def _pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What is offloaded has no data either. torch rounds pinned memory up to a power of two."""
    size = math.prod(shape)
    whole = torch.empty(size and 1 << (size - 1).bit_length(), dtype=dtype, device="meta")
    return whole[:size].view(tuple(shape)).detach()


def _fork_rng(inner: Any, devices: Any = None, *_: Any, **__: Any) -> Any:
    return inner([])


def _attention(
    inner: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A GPU picks a fused kernel, where the meta device would store all scores."""
    if has_torch_function((query,)):  # An adapter may be listening for the call.
        options: Any = {
            "attn_mask": attn_mask,
            "dropout_p": dropout_p,
            "is_causal": is_causal,
            "scale": scale,
        }
        return handle_torch_function(
            F.scaled_dot_product_attention, (query,), query, key, value, **options, enable_gqa=enable_gqa
        )
    if not query.is_meta or query.ndim != 4 or query.dtype == torch.float64:
        return inner(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is None and query.size(3) == value.size(3) and fused.has_flash(query, query.size(3)):
        return compat.flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if (copies := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], key.size(2))
    return compat.efficient_attention(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


def _dropout(
    inner: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """A GPU keeps a mask of bytes."""
    if input.is_meta and training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return inner(input, p, training, inplace)
