"""Attention over a sharded sequence, as one operator."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from torch_5d.context import checks, head_groups, latents, lending
from torch_5d.context.online_softmax import Kernel
from torch_5d.context.sharding import true_length
from torch_5d.context.tokens import Tokens
from torch_5d.context.ulysses import Trade
from torch_5d.core import activation_checkpointing, tile_sizes
from torch_5d.core.comm import groups
from torch_5d.core.operators import Operator, Options
from torch_5d.kernels.attention import backends, fused
from torch_5d.kernels.attention.call import KernelCall, Scoring, autocasts
from torch_5d.kernels.attention.masks import SPANS, Band


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup,
    length: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    transport: str = "ring",
    ranks_per_node: int | None = None,
) -> Tensor:
    """Exact attention over a sequence that `torch_5d.context.shard` has cut over `group`.

    Args:
        q, k, v: [batch, heads, local length, head size]. k and v may have fewer heads, and v another size.
        length: The length before padding. It defaults to that of `documents`, or else to no padding.
        window: A query sees the last `window` keys, itself included. If not causal, as many ahead too.
        documents: [batch, length] ids in natural order, the same on every rank. A token sees only its
            own id. A negative id is padding, which no query sees and whose output is zero.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: [heads] logits that join each softmax and have no value. As for any weight, each rank gets
            a part of their gradient, to be summed over the group.
        transport: "ring", "all-gather", "ulysses" or "ulysses-ring", which needs `ranks_per_node`.
    """
    checks.check_tensors(q, k, v, sinks)
    checks.check_options(window, softcap)
    local = q.shape[2]
    if documents is not None:
        length = checks.check_documents(documents, q, group.size(), length)
    length = true_length(local, group.size(), length)

    def run() -> Tensor:
        layout: Any = {"transport": transport, "ranks_per_node": ranks_per_node}
        tokens = Tokens(group, length, multiple=local, documents=documents, **layout)
        return attend(
            q, k, v, tokens, causal=causal, scale=scale, window=window, softcap=softcap, sinks=sinks
        )

    # Describing the tokens reads the documents' values, which no graph can hold.
    return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tokens: Tokens,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    spans: str | None = "windowed",
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int = 0,
    draws: bool = False,
    up: Tensor | None = None,
) -> Tensor:
    """`ring_attention` for described `tokens`. The result's `transpose(1, 2)` is contiguous.

    With `chunk`, a query sees only its own chunk of its document, as in Llama 4. Within the spans of `tokens`
    it sees all that is ahead, and behind either what the window shows ("windowed", as in Gemma 3) or all
    ("whole"). `spans=None` ignores them.

    Dropout draws from `seed` alone, to which `draws` adds a number from the host's generator. With `up`, k
    and v are MLA's latents and rotary keys, as `latents` has them. A query that sees no key, or lies past
    the length, gives zeros. Compiled code reads nothing of the batch in `tokens`.
    """
    # Autograd's own nodes cost the host least, where one kernel does it all and nothing saves its result.
    direct = not torch.compiler.is_compiling() and tokens.size == 1 and tokens.lending is None
    direct = direct and not head_groups.wanted(q)
    direct = direct and not activation_checkpointing.is_using_saved()
    direct = direct and sinks is None and up is None and not dropout
    plain = direct and tokens.plain and window is None and not softcap
    plain = plain and (chunk is None or chunk >= tokens.length)
    if plain and _suits_torch(q, v, tokens.length, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    if autocasts(q):
        dtype = q.dtype if q.dtype == torch.float64 else torch.get_autocast_dtype(q.device.type)
        q, k, v, up = q.to(dtype), k.to(dtype), v.to(dtype), None if up is None else up.to(dtype)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if up is not None and tokens.inner > 1:  # Ulysses deals out heads, so it needs them.
        (k, v), up = latents.expand(q, k, v, up), None
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    options: Any = (tokens.inner > 1, causal, window or 0, chunk or 0, SPANS.index(spans))
    run = _in_groups if head_groups.wanted(q) else _Attention.run  # Compiled, the answer is a symbol.
    options += (scale, softcap or 0.0, dropout, seed, draws, run is _in_groups)
    if direct:
        kernel = _kernel(tokens, options, q, k, v, None)
        if (call := kernel.route.only) is not None and call.differentiable:
            return _alone(call, kernel.scoring, q, k, v)[0].transpose(1, 2)
    return run(tokens, options, q, k, v, up, sinks)[0].transpose(1, 2)


def _suits_torch(q: Tensor, v: Tensor, length: int, causal: bool) -> bool:
    """Whether torch's own call is one fused kernel with the right layout."""
    _, heads, queries, size = q.shape
    return (
        queries == length == v.shape[2]
        and size == v.shape[3]
        and q.stride()[1:] == (size, heads * size, 1)
        and not q.is_meta
        and (not causal or length <= backends.CPU.triangle if q.is_cpu else fused.has_flash(q, size))
    )


def _alone(call: KernelCall, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """One call that takes all tokens, with no sum around it."""
    if call.rows is not None:
        out, lse = call.alone(q, k, v, scoring)
        return _like(out, q).contiguous(), lse
    out, lse = call.alone(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), scoring)
    return out.unflatten(0, q.shape[:2]).contiguous(), lse


def _alone_backward(call: KernelCall, scoring: Scoring, lse: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
    """`tensors` are the output's gradient, q, k, v and the output."""
    flat = call.rows is None
    grad, q, k, v, out = (x.flatten(0, 1) for x in tensors) if flat else tensors
    grads = call.backward(grad, q, k, v, out, lse, scoring)
    return [x.unflatten(0, tensors[0].shape[:2]) for x in grads] if flat else grads


def _like(x: Tensor, q: Tensor) -> Tensor:
    return x if x.dtype == q.dtype else x.to(q.dtype)  # Even a `to` that does nothing costs microseconds.


def _v_size(q: Tensor, v: Tensor, up: Tensor | None) -> int:
    return v.shape[3] if up is None else latents.value_size(q, v, up)


def _kernel(tokens: Tokens, options: Any, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None) -> Kernel:
    _, causal, window, chunk, spans, scale, softcap, dropout, seed, draws, _ = options
    if not q.shape[1] == k.shape[1] == tokens.local_length:
        raise ValueError(
            f"This rank holds {tokens.local_length} tokens, but attention got {q.shape[1]} queries and "
            f"{k.shape[1]} keys. Only self-attention without a cache is supported."
        )
    if q.is_cuda and tokens.group is not None:  # A mask may leave some ranks out of a turn.
        groups.connect(tokens.group, q.device)
    if dropout and draws:
        seed += int(torch.randint(2**62, (), device="cpu"))
    band = Band.of(tokens.length, causal, window or None, chunk, spans)
    return Kernel.of(q, _v_size(q, v, up), tokens, band, Scoring(scale, softcap, dropout, seed))


def _transport(tokens: Tokens, options: Any, q: Tensor) -> ModuleType:
    """Loans are planned for one kind of layer, which lender and helper must both compute in one group."""
    _, causal, window, chunk, _, _, _, dropout, _, _, grouped = options
    if (loans := tokens.lending) and loans.window == (window or None) and causal and not (chunk or dropout):
        largest = loans.most_tokens * q.shape[2] * q.shape[3] * q.itemsize
        if not grouped and not tile_sizes.is_tiled(largest, q.is_cpu):
            return lending
    return lending.own_transport(tokens)


class _Attention(Operator):
    """On q, k and v as [batch, tokens, heads, size], `up` and sinks. Option 0 says if heads travel."""

    label = "attention"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> list[Tensor]:
        q, _, v, up, _ = tensors
        return [q.new_empty(*q.shape[:3], _v_size(q, v, up))]

    @staticmethod
    def saved(options: Options, *tensors: Any) -> tuple[int, ...]:
        return () if options[0] else (0, 1, 2, 5)

    @staticmethod
    def forward(ctx: Any, tokens: Tokens, options: Options, *tensors: Any) -> tuple[Tensor]:
        q, k, v, up, sinks = tensors
        kernel = _kernel(tokens, options, q, k, v, up)
        trade = Trade(tokens, q.shape[2], k.shape[2]) if tokens.inner > 1 else None
        transport = _transport(tokens, options, q)
        call = kernel.route.only if up is None and sinks is None and transport is not lending else None
        ctx.kernel, ctx.trade, ctx.call, ctx.transport = kernel, trade, call, transport
        if call is not None:
            out, lse = activation_checkpointing.save_or_reuse(lambda: _alone(call, kernel.scoring, q, k, v))
            saved = [q, k, v, out, lse]
        elif trade is not None:
            out, *saved = activation_checkpointing.save_or_reuse(
                lambda: _traded_forward(kernel, trade, transport, q, k, v, sinks)
            )
        else:
            out, lse = activation_checkpointing.save_or_reuse(
                lambda: transport.forward(kernel, q, k, v, up, sinks)
            )
            saved = [q, k, v, out, lse]
        ctx.save_for_backward(*saved, up, sinks)
        return (out,)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, up, sinks = ctx.saved_tensors
        kernel, trade = ctx.kernel, ctx.trade
        if trade is not None:
            (grad,) = trade.to_heads(grad)
        if ctx.call is not None:
            sums = _alone_backward(ctx.call, kernel.scoring, lse, grad, q, k, v, out)
        else:
            sums = ctx.transport.backward(kernel, grad, q, k, v, up, out, lse) if q.shape[2] else (q, k, v)
        grads = [_like(x, q) for x in sums]
        d_up, d_sinks = None if up is None else grads.pop(), None
        if ctx.needs_input_grad[6]:
            heads = slice(None) if trade is None else trade.heads
            d_sinks = torch.zeros_like(sinks)
            d_sinks[heads] = -((sinks[heads] - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum((0, 1))
        return None, None, *(grads if trade is None else trade.to_tokens(*grads)), d_up, d_sinks


_in_groups = head_groups.in_groups(_Attention, seed=8)


def _traded_forward(
    kernel: Kernel, trade: Trade, transport: ModuleType, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, ...]:
    """The output, and then what backward needs, which stays cut by heads."""
    q, k, v = trade.to_heads(q, k, v)
    if q.shape[2]:
        out, lse = transport.forward(kernel, q, k, v, None, None if sinks is None else sinks[trade.heads])
    else:
        out, lse = v, q.new_empty(q.shape[:3])
    return *trade.to_tokens(out), q, k, v, out, lse
