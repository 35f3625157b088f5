"""FlexAttention, for soft caps. A call gives each query one range of keys, and skips the other blocks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import compat, host
from torch_5d.kernels import forms
from torch_5d.kernels.attention.call import Gradients, KernelCall, Scoring
from torch_5d.kernels.attention.slices import MaskSlice, extent

BLOCK = 128  # tokens. Calls are padded to whole blocks, so that one compiled kernel serves all lengths.

# torch's own tiles take 148 KiB of shared memory for heads of 256, and about 96 for heads of 128. An A100
# has 163, but an L40S or an RTX card 99.
_AMPLE_SHARED_MEMORY = 160 * 2**10
_SMALL_TILES = {"num_stages": 2, "num_warps": 4} | {
    f"BLOCK_{side}": 32 for side in ("M", "N", "M1", "N1", "M2", "N2")
}


def supports(q: Tensor, v_size: int) -> bool:
    """Its kernels are Triton's, whose matmuls take no side under 16."""
    return min(q.shape[-1], v_size) >= 16 and forms.is_fused(q)


@functools.cache
def _needs_small_tiles(device: torch.device, size: int) -> bool:
    if size <= 64:
        return False
    properties: Any = torch.cuda.get_device_properties(device)  # Its type stub lacks the field.
    return properties.shared_memory_per_block_optin < _AMPLE_SHARED_MEMORY


def plan(slices: list[MaskSlice], queries: int, keys: int, device: torch.device) -> list[KernelCall]:
    """As few calls as can hold these flattened slices of `queries` and `keys` tokens."""
    groups: list[list[MaskSlice]] = []
    for piece in sorted(slices, key=lambda x: x.queries.start):
        free = next((group for group in groups if group[-1].queries.stop <= piece.queries.start), None)
        if free is None:
            groups.append([piece])
        else:
            free.append(piece)
    return [FlexCall(group, queries, keys, device) for group in groups]


class FlexCall(KernelCall):
    def __init__(self, slices: list[MaskSlice], queries: int, keys: int, device: torch.device) -> None:
        q = extent([piece.queries for piece in slices], queries)
        super().__init__(None, q, extent([piece.keys for piece in slices], keys))
        self.slices, self.device = slices, device

    def _key_ranges(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """Each query's first key, and the one after its last. With none, they are `keys` and 0."""
        runs, at, q_at, k_at = [], self.q.start, self.q.start, self.k.start
        for _, q, k, low, high in self.slices:
            edges = low + q_at - k_at, high + q_at - k_at
            runs += [(q.start - at, keys, 0, 0, 0), (len(q), k.start - k_at, k.stop - k_at, *edges)]
            at = q.stop
        runs.append((q_at + queries - at, keys, 0, 0, 0))
        table = torch.tensor(runs, device="cpu")
        start, stop, low_edge, high_edge = table[:, 1:].repeat_interleave(table[:, 0], 0).unbind(1)
        query = torch.arange(queries, device="cpu")
        return start.maximum(query + low_edge).int(), stop.minimum(query + high_edge + 1).int()

    @functools.cached_property
    def block_mask(self) -> Any:
        from torch.nn.attention.flex_attention import BlockMask  # slow to import

        queries, keys = (_whole_blocks(x.stop - x.start) for x in (self.q, self.k))
        first, end = (x.view(-1, BLOCK) for x in self._key_ranges(queries, keys))
        blocks = torch.arange(0, keys, BLOCK, device="cpu")
        some = (blocks + BLOCK > first.amin(1, True)) & (blocks < end.amax(1, True))
        full = (blocks >= first.amax(1, True)) & (blocks + BLOCK <= end.amin(1, True))
        tables = [
            x for kind in (some & ~full, full) for x in (kind.sum(1), (~kind).argsort(dim=1, stable=True))
        ]
        first, end = (host.send(x.flatten(), self.device) for x in (first, end))

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (first[query] <= key) & (key < end[query])

        a, b, c, d = (host.send(x.int()[None, None], self.device) for x in tables)
        return BlockMask.from_kv_blocks(a, b, c, d, BLOCK, sees, (queries, keys))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        assert scoring.softcap
        factors = _factors(scoring.scale, scoring.softcap, q.device)
        tensors = (_padded(x).transpose(0, 1)[None] for x in (q, k, v))
        if q.is_meta:
            out, lse = _Shapes.apply(*tensors)
        else:
            small = _needs_small_tiles(q.device, max(q.shape[-1], v.shape[-1]))
            config: Any = torch.compiler.config
            # Past its limit the compiler gives up, and each dtype, head and mode counts.
            with compat.ordinary_dispatch(), config.patch(recompile_limit=64):
                out, lse = _compiled()(*tensors, self.block_mask, *factors, small)
        return out[0, :, : len(q)].transpose(0, 1), lse[0, :, : len(q)].T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> Gradients:
        """Flex has no backward that takes another `lse`. So forward runs again, and is weighed as merged."""
        with compat.ordinary_dispatch(), torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            part, part_lse = self.forward(q, k, v, scoring)
            with torch.no_grad():
                d_part = grad * (part_lse - lse).exp().unsqueeze(-1)
                d_lse = (d_part * (part.to(lse.dtype) - out)).sum(-1)
            dq, dk, dv = torch.autograd.grad([part, part_lse], [q, k, v], [d_part.to(part.dtype), d_lse])
        return dq, dk, dv


def _whole_blocks(tokens: int) -> int:
    return -(-tokens // BLOCK) * BLOCK


def _padded(x: Tensor) -> Tensor:
    return (F.pad(x, (0, 0, 0, 0, 0, -len(x) % BLOCK)) if len(x) % BLOCK else x).contiguous()


@functools.cache
@torch.inference_mode(False)
def _factors(scale: float, softcap: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """As tensors, since the compiler makes a float that changes symbolic, and flex takes no such."""
    inner, outer = (torch.full((), x, dtype=torch.float32, device=device) for x in (scale / softcap, softcap))
    return inner, outer


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(capped_attention(), fullgraph=True)


def capped_attention() -> Callable[..., tuple[Tensor, Tensor]]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention  # slow to import

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, inner: Tensor, cap: Tensor, small: bool) -> Any:
        def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return torch.tanh(score * inner) * cap

        tiles: Any = _SMALL_TILES if small else None
        out, aux = flex_attention(
            q, k, v, capped, mask, 1.0, True, kernel_options=tiles, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse

    return attention


class _Shapes(torch.autograd.Function):
    """Flex has no meta kernel. This allocates and saves what it does."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        rows, heads, tokens, _ = q.shape
        out = q.new_empty(rows, tokens, heads, v.shape[3]).transpose(1, 2)
        lse = q.new_empty(rows, heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(x) for x in ctx.saved_tensors[:3])
