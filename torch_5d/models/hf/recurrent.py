"""The kinds of recurrent layer in transformers, by the kernels through which their tokens meet.

Everything else in such a layer treats tokens apart, which a trial has to show. The kernel itself stays the
model's own, and so is the fast one where that is installed.
"""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_5d.context.recurrent import Boundaries, Scans
from torch_5d.core import compat, hf_compat
from torch_5d.core.operators import Operator, Options
from torch_5d.core.patch import Change
from torch_5d.models.hf.heads import Heads
from torch_5d.models.hf.seams import Handler, Seam, Seams, Situation

_TRIAL_CHUNK = 8  # tokens: a kernel pads a trial's few to a whole chunk
_ALIGNMENT = 8  # elements, which causal-conv1d asks of the strides of rows and tokens


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A kernel's arguments, by name. Tokens lie along `dim`, and heads along the other of 1 and 2."""

    positional: tuple[str, ...]
    by_token: tuple[str, ...]  # The result is shaped like the first, and is zero where all of that is.
    by_head: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()  # those by token that all channels read
    dim: int = 1
    boundaries: str | None = None  # the keyword by which its fast form takes packed documents
    pair: bool = False  # whether a final state follows the result

    def __call__(self, seam: Seam, now: Situation, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.positional, args, strict=False)) | kwargs
        if torch.compiler.is_compiling():
            if now.tokens is None and self is CONVOLUTION:
                return seam.function(_aligned(args[0].mT).mT, *args[1:], **kwargs)
            first = self.by_token[0]
            names = (first, *[k for k, x in given.items() if k != first and isinstance(x, Tensor)])
            settings = [(k, x) for k, x in given.items() if k not in names]
            number = _number(seam.place, len(args), names, tuple(settings))
            (result,) = _Recurrent.run(now.tokens, (number,), *(given[name] for name in names))
        else:
            result = _Call(self, seam.function, len(args), given).run(now)
        return (result, None) if self.pair else result

    def compute(self, function: Any, positional: int, given: dict[str, Any]) -> Tensor:
        """Fast forms give other names to the arguments that the model passes by position."""
        names = self.positional[:positional]
        result = function(
            *(given[name] for name in names), **{k: x for k, x in given.items() if k not in names}
        )
        return result[0] if self.pair else result


DELTA_RULE = Recurrence(
    positional=("query", "key", "value", "g", "beta", "chunk_size"),
    by_token=("value", "query", "key", "g", "beta"),
    boundaries="cu_seqlens",
    pair=True,
)
MAMBA_2 = Recurrence(
    positional=("hidden_states", "dt", "A", "B", "C", "chunk_size", "D"),
    by_token=("hidden_states", "dt", "B", "C", "z"),
    by_head=("A", "D", "dt_bias"),
    boundaries="seq_idx",
)
MAMBA = Recurrence(
    positional=("hidden_states", "dt", "A", "B", "C", "D", "z", "delta_bias"),
    by_token=("hidden_states", "dt", "B", "C", "z"),
    by_head=("A", "D", "delta_bias"),
    shared=("B", "C"),
    dim=2,
)
CONVOLUTION = Recurrence(
    positional=("hidden_states", "weight", "bias", "activation", "dilation"),
    by_token=("hidden_states",),
    by_head=("weight", "bias"),
    dim=2,
    boundaries="seq_idx",
)


def _aligned(x: Tensor) -> Tensor:
    """[b, s, channels]. As a part of Mamba-2's fused projection it has that one's strides, which tp cuts."""
    fits = x.stride(2) == 1 and not (x.stride(0) % _ALIGNMENT or x.stride(1) % _ALIGNMENT)
    return x if fits else x.contiguous()


def _whole_layer(seam: Seam, now: Situation, *args: Any, **kwargs: Any) -> Any:
    """Mamba's kernel for all of a layer. Given None, the layer calls its convolution and its scan."""
    if now.trial or args[0].is_meta or (now.tp and now.tp.size > 1) or torch.compiler.is_compiling():
        return None
    plain = now.tokens is None or Scans.of(now.tokens, args[0].device).plain
    return seam.function(*args, **kwargs) if plain else None


def without_whole_layers(seams: Seams | None) -> list[Change]:
    """Such a kernel reads the weights of the layer's projections, and would leave their adapters out."""
    table = seams.handlers if seams else {}
    return [(table, key, lambda *_, **__: None) for key, handler in table.items() if handler is _whole_layer]


HANDLERS: dict[str, Handler] = {
    r"\w*chunk_\w*delta_(rule|attention)": DELTA_RULE,
    "mamba2_chunk_scan": MAMBA_2,
    "mamba_selective_scan": MAMBA,
    "causal_conv1d_fn": CONVOLUTION,
    "mamba2_split_conv1d_scan_combined|mamba_inner_fn": _whole_layer,
}


@functools.cache
def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(hf_compat.torch_fallback(function)).parameters)


class _Call:
    def __init__(self, kind: Recurrence, function: Any, positional: int, given: dict[str, Any]) -> None:
        self.kind, self.function, self.positional, self.given = kind, function, positional, given
        self.names = [name for name in kind.by_token if given.get(name) is not None]
        tensors = [given[name].movedim(kind.dim, 1) for name in self.names]
        self.tensors = [
            x[:, :, None] if n in kind.shared else x for n, x in zip(self.names, tensors, strict=True)
        ]

    def kernel(self, tensors: Sequence[Tensor], heads: slice, boundaries: Boundaries | None) -> Tensor:
        kind, given = self.kind, dict(self.given)
        for name, x in zip(self.names, tensors, strict=True):
            x = _aligned(x) if kind is CONVOLUTION else x
            given[name] = (x[:, :, 0] if name in kind.shared else x).movedim(1, kind.dim)
        if tensors[0].size(2) < self.tensors[0].size(2):
            given |= {name: given[name][heads] for name in kind.by_head if given.get(name) is not None}
        if boundaries is not None and kind.boundaries:
            given[kind.boundaries] = getattr(boundaries, kind.boundaries)
        return kind.compute(self.function, self.positional, given).movedim(kind.dim, 1)

    def run(self, now: Situation) -> Tensor:
        kind, like, everything = self.kind, self.tensors[0], slice(None)
        others = _parameters(self.function) - {*kind.by_token, *kind.by_head}
        unknown = [name for name, x in self.given.items() if name in others and isinstance(x, Tensor)]
        if now.trial:
            self.function = hf_compat.torch_fallback(self.function)
            self.given |= {"chunk_size": _TRIAL_CHUNK} if "chunk_size" in others else {}
        if now.observer and not unknown:
            now.observer(Heads(like.size(2), min(x.size(2) for x in self.tensors)), kind is not CONVOLUTION)
        scans = now.tokens and Scans.of(now.tokens, like.device)
        if now.stand_in and not unknown:
            alone = [x.flatten(0, 1)[:, None] for x in self.tensors]
            result = self.kernel(alone, everything, None).reshape(like.shape)
        elif not scans or scans.plain:
            result = self.kernel(self.tensors, everything, None)
        elif unknown:
            raise ValueError(f"A recurrent layer passes {unknown[0]} to its kernel, which cannot be divided.")
        elif kind is CONVOLUTION:
            reach = (self.given["weight"].size(-1) - 1) * self.given.get("dilation", 1)
            result = scans.convolve(self.kernel, like, reach, self._takes_boundaries(scans))
        else:
            result = scans.scan(self.kernel, self.tensors, self._takes_boundaries(scans))
        return result.movedim(1, kind.dim)

    def _takes_boundaries(self, scans: Scans) -> bool:
        like = self.tensors[0]
        if scans.boundaries is None or self.kind.boundaries is None:
            return False
        if like.is_meta:  # A dry run stands in for the fast kernels.
            return True
        key = self.function, like.device, like.dtype, like.shape[2:], self.given.get("dilation")
        if key not in _keeps_apart:
            _keeps_apart[key] = self._keeps_documents_apart()
        return _keeps_apart[key]

    @torch.no_grad()
    def _keeps_documents_apart(self) -> bool:
        """transformers drops a keyword that a kernel lacks. So a document of zeros follows a large one."""
        tensors = [x.new_full((1, 16, *x.shape[2:]), -0.125) for x in self.tensors]
        tensors[0][:, :8], tensors[0][:, 8:] = 64, 0
        weights = {n: x for n in self.kind.by_head if (x := self.given.get(n)) is not None}
        given = self.given | {n: torch.full_like(x, -0.125 * (n != "bias")) for n, x in weights.items()}
        test = _Call(self.kind, self.function, self.positional, given)
        try:
            result = test.kernel(tensors, slice(None), Boundaries([8, 8], tensors[0].device))
        except (ValueError, TypeError, NotImplementedError):  # The torch fallback refuses.
            return False
        return bool(result[:, :8].any() & ~result[:, 8:].any())


_keeps_apart: dict[Any, bool] = {}
_CALLS: list[tuple[Any, ...]] = []


@torch.compiler.assume_constant_result
def _number(*call: Any) -> int:
    """An operator's options are numbers, so this one stands for all of a call but its tensors."""
    if call not in _CALLS:
        _CALLS.append(call)
    return _CALLS.index(call)


class _Recurrent(Operator):
    """In a compiled block, a kernel with its transfers. It keeps an autograd graph of its own."""

    label = "recurrence"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> list[Tensor]:
        return [tensors[0].new_empty(tensors[0].shape)]

    @staticmethod
    def forward(ctx: Any, tokens: Any, options: Options, *tensors: Tensor) -> tuple[Tensor]:
        place, positional, names, settings = _CALLS[int(options[0])]
        seam: Any = Seam.at(*place)
        needs = ctx.needs_input_grad[2:]
        # The compiler may reuse an input's memory, and the inner graph would not know.
        inputs = [x.detach().clone().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)]
        call = dict(settings) | dict(zip(names, inputs, strict=True))
        with compat.ordinary_dispatch(), torch.enable_grad():
            result = _Call(seam.handler, seam.function, positional, call).run(Situation(tokens=tokens))
            ctx.graph = inputs, result.to(tensors[0].dtype)
        return (ctx.graph[1].detach().clone(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, result), ctx.graph = ctx.graph, None
        with compat.ordinary_dispatch():
            result.backward(grad)
        return None, None, *(x.grad for x in inputs)
