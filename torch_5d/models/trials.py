"""Trial runs of a block that our tests do not vouch for, on a few tokens and random weights.

Each runs the block whole, and again as a rank would, and compares. So a wrong spec, or a block that
looks across tokens where we cannot follow, is refused before it trains wrongly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat
from torch_5d.core.differentiable import SEQUENCE
from torch_5d.core.errors import PlanError
from torch_5d.core.layout import Cut
from torch_5d.core.mesh import Grid
from torch_5d.core.names import inside
from torch_5d.core.patch import Change, Slot, patched
from torch_5d.models.adapter import Adapter
from torch_5d.models.parts import Parts
from torch_5d.models.probe import LENGTH, block_state, signature
from torch_5d.models.stubs import Arguments, seeded
from torch_5d.models.wiring import BlockWiring, Wiring
from torch_5d.plan import Plan
from torch_5d.tensor import Row

_KEPT = slice(LENGTH - 2, LENGTH)  # the tokens of the rank that a trial plays


def _close(a: Tensor, b: Tensor) -> bool:
    tolerance = 1e-3 if a.element_size() > 2 else 5e-2
    return a.shape == b.shape and bool((a.double() - b.double()).norm() <= tolerance * b.double().norm())


def _token_by_token(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    """In place of attention: it depends on all three, but on no other token."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return v + q[..., :1] - k[..., -1:] + q.mean(-1, keepdim=True) * k.mean(-1, keepdim=True)


class _Trial:
    def __init__(self, parts: Parts, adapter: Adapter, name: str, wiring: BlockWiring) -> None:
        self.parts, self.adapter, self.name, self.wiring = parts, adapter, name, wiring
        self.block = parts.blocks[name]

    def _run(self, arguments: Arguments, attention: Callable[..., Tensor] | None = None) -> list[Tensor]:
        bound = {i: self.adapter.bind(x, attention) for i, x in enumerate(arguments.leaves) if attention}
        with self.adapter.around_block(attention):
            results = compat.flatten(arguments.call(self.block.forward, bound))[0]
        return [results[i] for i in self.wiring.handed_on]

    def _carrying(self, change: Callable[[Tensor], Tensor]) -> Arguments:
        leaves, structure = self.wiring.example
        return Arguments(
            [change(x) if i in self.wiring.carried else x for i, x in enumerate(leaves)], structure
        )

    def _same_for_kept(self, arguments: Arguments) -> bool:
        whole = self._run(self.wiring.example, _token_by_token)
        try:
            other = self._run(arguments, _token_by_token)
        except (RuntimeError, IndexError):
            return False
        return all(_close(a[:, -2:], b[:, _KEPT]) for a, b in zip(other, whole, strict=True))

    def refuse_own_recomputation(self) -> None:
        """A second run inside the backward pass would not know of the microbatch's masks or ranks."""

        def look() -> None:
            if compat.is_saving_by_hooks() != outside or not torch.is_grad_enabled():
                raise PlanError(
                    f"{self.name} recomputes its attention or experts, or runs them without gradients. "
                    "Remove that, and use Plan(recompute=...)."
                )

        def attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
            look()
            return _token_by_token(q, k, v)

        def experts(x: Tensor, *_: Any, **__: Any) -> Tensor:
            look()
            return x

        outside, modules = compat.is_saving_by_hooks(), list(self.block.modules())
        changes: list[Change] = [(vars(module), "training", True) for module in modules]
        changes += [(vars(m), "forward", experts) for m in modules if m in self.parts.experts.values()]
        with patched(changes), torch.enable_grad():
            self._run(
                self._carrying(lambda x: x.detach().requires_grad_(x.is_floating_point()).clone()), attention
            )

    def maskable(self) -> bool:
        """Whether tokens meet only in an attention call that we can take over."""
        others = _KEPT.start
        return self._same_for_kept(
            self._carrying(lambda x: torch.cat([x[:, :others].flip(0), x[:, _KEPT]], 1))
        )

    def cuttable(self) -> bool:
        """Whether, besides, it knows a token's place only from its arguments."""
        (leaves, structure), places = self.wiring.example, torch.arange(LENGTH, device="cpu")[_KEPT]
        return self._same_for_kept(
            Arguments([self.wiring.cut(i, x, places) for i, x in enumerate(leaves)], structure)
        )

    def tensor_fault(self, cuts: dict[Slot, Cut], ranks: int, sequence_parallel: bool) -> str | None:
        """Plays each tensor rank alone, with the whole run's values in place of collectives."""
        plan, modules = self.parts.tensor, dict(self.block.named_modules(prefix=self.name))
        rows = [name for name in modules if isinstance(plan.linears.get(name), Row)]
        cut = [name for name in modules if name in plan.regions or name in plan.linears]
        gathers = [name for name in cut if name not in rows and not inside(name, plan.regions)]
        seen: dict[str, list[tuple[Tensor, Any]]] = {name: [] for name in rows + gathers}
        with patched([_recording(modules[name], calls) for name, calls in seen.items()]):
            whole = self._run(self.wiring.example)
        kept = _KEPT if sequence_parallel else slice(None)
        for rank in range(ranks):
            changes = [_part(slot, cut, rank) for slot, cut in cuts.items() if slot[0] in modules.values()]
            try:
                with patched(changes + plan.changes(ranks, rank, None, None)):
                    played = [_gathering(name, modules[name], seen[name], kept) for name in gathers]
                    played += [_summing(name, modules[name], seen[name], kept, cuts, rank) for name in rows]
                    with patched(played):
                        own = self._run(self._carrying(lambda x: x[:, kept].contiguous()))
            except (RuntimeError, IndexError, ValueError) as error:
                return str(error).rstrip(".")
            if not all(_close(a, b[:, kept]) for a, b in zip(own, whole, strict=True)):
                return "its result is wrong"
        return None


def _first_tensor(args: Any, kwargs: dict[str, Any]) -> Tensor:
    return next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))


def _recording(module: nn.Module, calls: list[tuple[Tensor, Any]]) -> Change:
    def forward(*args: Any, inner: Any = module.forward, **kwargs: Any) -> Any:
        x, y = _first_tensor(args, kwargs).clone(), inner(*args, **kwargs)
        calls.append((x, y.clone() if isinstance(y, Tensor) else None))
        return y

    return vars(module), "forward", forward


def _indices(cut: Cut, rank: int) -> list[int]:
    return [i for span in cut.ranges[rank] for i in span]


def _part(slot: Slot, cut: Cut, rank: int) -> Change:
    table, key = compat.parameters(slot[0]), slot[1]
    return (
        table,
        key,
        torch.cat([table[key].narrow(cut.dim, r.start, len(r)) for r in cut.ranges[rank]], cut.dim),
    )


def _gathering(name: str, module: nn.Module, calls: list[tuple[Tensor, Any]], kept: slice) -> Change:
    inner, left = module.forward, list(calls)

    def forward(*args: Any, **kwargs: Any) -> Any:
        x, (whole, _) = _first_tensor(args, kwargs), left.pop(0)
        if not _close(x.flatten(), _tokens(whole, kept).flatten()):
            raise ValueError(f"the input of {name} is wrong")
        whole = whole.clone()
        return inner(
            *(whole if a is x else a for a in args), **{k: whole if a is x else a for k, a in kwargs.items()}
        )

    return vars(module), "forward", forward


def _summing(
    name: str,
    module: nn.Module,
    calls: list[tuple[Tensor, Any]],
    kept: slice,
    cuts: dict[Slot, Cut],
    rank: int,
) -> Change:
    left = list(calls)

    def forward(x: Tensor) -> Tensor:
        whole, y = left.pop(0)
        if not _close(x, whole[..., _indices(cuts[module, "weight"], rank)]):
            raise ValueError(f"the input of {name} is wrong")
        return _tokens(y, kept).clone()

    return vars(module), "forward", forward


def _tokens(x: Tensor, kept: slice) -> Tensor:
    """The kept tokens of [batch, length, h], or of [batch x length, h]."""
    if x.size(SEQUENCE) == LENGTH or kept == slice(None):
        return x[..., kept, :]
    return x.unflatten(0, (-1, LENGTH))[:, kept].flatten(0, 1)


def check(
    parts: Parts, adapter: Adapter, wiring: Wiring, cuts: dict[Slot, Cut], plan: Plan, grid: Grid
) -> bool:
    """Refuses a layout that would not be exact. Returns whether we can keep documents and padding apart."""
    maskable, tried = True, set()
    for (name, block), block_wiring in zip(parts.blocks.items(), wiring.blocks, strict=True):
        styles = tuple(repr(parts.tensor.linears.get(inner)) for inner, _ in block.named_modules(prefix=name))
        if adapter.verified or (key := (signature(block), styles)) in tried:
            continue
        tried.add(key)
        trial = _Trial(parts, adapter, name, block_wiring)
        with (
            torch.no_grad(),
            seeded(grid.device),
            patched(block_state(parts, block, plan.param_dtype, grid.device)),
        ):
            trial.refuse_own_recomputation()
            maskable &= trial.maskable()
            _check_context(trial, grid.sizes["cp"], maskable)
            _check_tensor(trial, grid.sizes["tp"], cuts, plan.sequence_parallel)
    return maskable


def _check_context(trial: _Trial, cp: int, maskable: bool) -> None:
    if cp > 1 and not (maskable and trial.cuttable()):
        raise PlanError(
            f"cp={cp} would change the result of {trial.name}. It needs a block whose tokens meet only in "
            "scaled_dot_product_attention, with no attn_mask, and that takes positions or rotary tables as "
            "arguments. Change the block, or use cp=1."
        )


def _check_tensor(trial: _Trial, tp: int, cuts: dict[Slot, Cut], sequence_parallel: bool) -> None:
    if tp > 1 and (fault := trial.tensor_fault(cuts, tp, False)):
        raise PlanError(
            f"Under tp={tp} {trial.name} does not compute what it does whole: {fault}. In the tensor plan, "
            "give fused layers their `parts`, attention its `heads`, and a module that counts its heads a "
            "Region with `attributes`."
        )
    if tp > 1 and sequence_parallel and (fault := trial.tensor_fault(cuts, tp, True)):
        raise PlanError(
            f"{trial.name} needs the whole sequence outside the modules that the tensor plan cuts: {fault}. "
            "Cut its attention too, or use Plan(sequence_parallel=False)."
        )
