"""A trial runs one block on a few tokens and random weights: whole, and again as a rank would."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.patch import Change, patched
from torch_5d.models.trace.forward_trace import LENGTH, ROWS, Setting, signature
from torch_5d.models.trace.probe import is_by_token
from torch_5d.models.trace.stubs import Arguments, close, forgetting, seeded
from torch_5d.models.trace.wiring import BlockWiring, Wiring
from torch_5d.tensor.gathered import Span, Spans, mark, spanning

KEPT = slice(LENGTH - 2, LENGTH)  # the tokens of the rank that a trial plays
PLACES = torch.arange(LENGTH, device="cpu")[KEPT]
MISFITS = (RuntimeError, IndexError, ValueError, AssertionError)  # what a module raises for a wrong shape

Attend = Callable[..., Tensor]


class Seen(NamedTuple):
    """One call of a module."""

    arguments: Arguments
    x: Any  # a copy of its first tensor
    results: list[Any]  # copies too


def token_by_token(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    """In place of attention: it depends on all three, but on no other token."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return v + q[..., :1] - k[..., -1:] + q.mean(-1, keepdim=True) * k.mean(-1, keepdim=True)


def with_other_past(x: Tensor) -> Tensor:
    return torch.cat([x[:, : KEPT.start].flip(0), x[:, KEPT]], 1)


def first_tensor(args: Any, kwargs: dict[str, Any]) -> Any:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)


def _copy(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, Tensor) else x


def _recording(module: nn.Module, calls: list[Seen]) -> Change:
    def forward(*args: Any, inner: Any = module.forward, **kwargs: Any) -> Any:
        x, y = _copy(first_tensor(args, kwargs)), inner(*args, **kwargs)
        calls.append(Seen(Arguments(*compat.flatten((args, kwargs))), x, [*map(_copy, compat.flatten(y)[0])]))
        return y

    return vars(module), "forward", forward


def _answering_once(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Later calls get the first one's result, so that nothing passes through the module."""
    results: list[Any] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        results.extend([] if results else [inner(*args, **kwargs)])
        return compat.tree_map_only(Tensor, _copy, results[0])

    return forward


class BlockVerifier:
    def __init__(self, setting: Setting, name: str, wiring: BlockWiring) -> None:
        self.setting, self.parts, self.name, self.wiring = setting, setting.parts, name, wiring
        self.block = self.parts.blocks[name]
        self.modules = dict(self.block.named_modules(prefix=name))

    @contextlib.contextmanager
    def ready(self) -> Iterator["BlockVerifier"]:
        """Gives the block the same random weights each time."""
        with (
            torch.no_grad(),
            seeded(self.setting.device),
            forgetting(self.block),
            patched(self.setting.block_state(self.block)),
        ):
            yield self

    def run(self, arguments: Arguments, attention: Attend | None = None) -> list[Tensor]:
        adapter, leaves = self.setting.adapter, arguments.leaves
        changed = {i: adapter.bind(x, attention) for i, x in enumerate(leaves) if attention}
        changed |= {i: leaves[i].clone() for i in self.wiring.carried}
        with adapter.around_block(attention):
            results = compat.flatten(arguments.call(self.block.forward, changed))[0]
        return [results[i] for i in self.wiring.handed_on if i < len(results)]

    def watch(
        self, names: Iterable[str], attention: Attend | None = None
    ) -> tuple[list[Tensor], dict[str, list[Seen]]]:
        """The whole block's results, and the calls of these modules on the way."""
        seen: dict[str, list[Seen]] = {name: [] for name in names}
        with patched([_recording(self.modules[name], calls) for name, calls in seen.items()]):
            return self.run(self.wiring.example, attention), seen

    def carrying(self, change: Callable[[Tensor], Tensor]) -> Arguments:
        leaves, structure = self.wiring.example
        carried = self.wiring.carried
        return Arguments([change(x) if i in carried else mark(x, x) for i, x in enumerate(leaves)], structure)

    def _same_for_kept(self, whole: list[Tensor], arguments: Arguments) -> bool:
        try:
            other = self.run(arguments, token_by_token)
        except MISFITS:
            return False
        return all(close(a[:, -2:], b[:, KEPT]) for a, b in zip(other, whole, strict=True))

    def keeps_rows_apart(self) -> bool:
        whole = self.run(self.wiring.example)
        other = self.run(self.carrying(lambda x: torch.cat([x[:1], x[:1].flip(1)])))
        return all(close(a[0], b[0]) for a, b in zip(other, whole, strict=True))

    def maskable(self) -> bool:
        """Whether tokens meet only in an attention call that we can take over, or one document at a time."""
        apart = [self.modules[name] for name in self.setting.adapter.apart if name in self.modules]
        with patched([(vars(module), "forward", _answering_once(module.forward)) for module in apart]):
            whole = self.run(self.wiring.example, token_by_token)
            return self._same_for_kept(whole, self.carrying(with_other_past))

    def cuttable(self) -> bool:
        """Whether it computes a rank's tokens from them and their arguments, outside what is gathered."""
        wiring, (leaves, structure) = self.wiring, self.wiring.example
        whole, seen = self.watch(self.gathered(), token_by_token)
        cut = [wiring.cut(i, x, PLACES) for i, x in enumerate(leaves)]
        cut = [x if i in wiring.carried else mark(x, leaves[i]) for i, x in enumerate(cut)]
        with self.gathering(seen, local=False):
            return self._same_for_kept(whole, Arguments(cut, structure))

    def gathered(self) -> list[str]:
        return [name for name in self.modules if name in self.parts.tensor.whole | self.parts.tensor.local]

    @contextlib.contextmanager
    def gathering(self, seen: dict[str, list[Seen]], local: bool) -> Iterator[None]:
        """Has the gathered modules find the other ranks' tokens among what they were `seen` to take."""
        calls = [call for name in self.gathered() for call in seen[name]]
        taken = [x for call in calls for x in (call.x, *call.arguments.leaves) if is_by_token(x)]

        def gather(own: Tensor) -> Tensor:
            if own.shape[:2] != (ROWS, len(PLACES)):
                return own
            if (x := next((x for x in taken if close(own, x[:, KEPT])), None)) is None:
                raise ValueError("a module that runs on all-gathered tokens gets a wrong input")
            return x.clone()

        span = Span(gather, lambda y: y[:, KEPT].contiguous() if is_by_token(y) else y)
        spans = Spans(span if local else Span(lambda x: x, lambda y: y), span)
        with patched(self.parts.tensor.gathering(self.name)), spanning(spans):
            yield


def kinds(setting: Setting, wiring: Wiring) -> list[tuple[BlockVerifier, list[str]]]:
    """A trial for each kind of block, with the names of the blocks that it stands for."""
    found: dict[Any, tuple[BlockVerifier, list[str]]] = {}
    for (name, block), own in zip(setting.parts.blocks.items(), wiring.blocks, strict=True):
        styles = (setting.parts.tensor.linears.get(inner) for inner, _ in block.named_modules(prefix=name))
        key = signature(block, own.example), tuple(map(repr, styles))
        found.setdefault(key, (BlockVerifier(setting, name, own), []))[1].append(name)
    return list(found.values())
