"""A user's hook on a module runs on what this rank has. This finds one whose effect depends on that."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import activation_checkpointing, compat
from torch_5d.core.gradients import accumulator_of
from torch_5d.models.trace.stubs import close, seeded
from torch_5d.models.verify.alterations import Hook

# Besides those that torch tags as pointwise.
_ELEMENTWISE = {
    compat.TO_COPY,
    "alias",
    "clone",
    "copy_",
    "detach",
    "fill_",
    "lift_fresh",
    "scalar_tensor",
    "zero_",
}


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in compat.tree_leaves(tree) if isinstance(x, Tensor)]


class _Operations(compat.TorchDispatchMode):
    """What a hook does to the tensors that it is `given`."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.known = {id(x): x for x in given}
        self.given = {compat.storage_id(x) for x in given}
        self.writes = False
        self.across: set[str] = set()  # operators that are not element-wise
        self.trained: Tensor | None = None  # a tensor that wants a gradient, and is not the model's
        self.error: Exception | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        for x in _tensors((args, kwargs)):
            if x.requires_grad and id(x) not in self.known and accumulator_of(x) is None:
                self.trained = x
        if not (torch.Tag.pointwise in func.tags or name in _ELEMENTWISE or name.endswith("_like")):
            self.across.add(name)
        written = _tensors(compat.written_arguments(func, args, kwargs))
        self.writes |= not self.given.isdisjoint(map(compat.storage_id, written))
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            self.error = error
            raise
        self.known |= {id(x): x for x in _tensors(result)}
        return result


class _WithoutRandomness(compat.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for x in _tensors(result) if torch.Tag.nondeterministic_seeded in func.tags else ():
            x.fill_(x.is_floating_point() or x.dtype == torch.bool)  # 0 is an index into anything.
        return result


def _appended(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b])


def _spliced(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a[: len(a) // 2], b[len(b) // 2 :]])


def _mixes_rows(hook: Callable[..., Any], given: tuple[Any, ...]) -> bool:
    """Whether two batches that are joined get other results from it than they do apart.

    They are spliced if it cannot take more rows, as when it has a mask for this batch.
    """
    leaves, form = compat.flatten(given)
    tensors = [x for x in _tensors(leaves) if x.ndim and len(x)]
    by_row = {id(x) for x in tensors if len(x) % len(tensors[0]) == 0}

    def run(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        copies = [change(x) if id(x) in by_row else x.clone() if isinstance(x, Tensor) else x for x in leaves]
        with _WithoutRandomness():
            result = hook(*compat.unflatten(copies, form))
        return [x for x in _tensors((result, copies)) if x.ndim]

    def other(x: Tensor) -> Tensor:
        return 3 * x.flip(-1) + x.abs().max() + 1 if x.is_floating_point() else x.flip(-1)

    def joined(join: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        return join(x, other(x))

    for join in (_appended, _spliced):
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            results = run(partial(joined, join)), run(torch.clone), run(other)
            pairs = [(both, join(a, b)) for both, a, b in zip(*results, strict=True)]
            return any(x.shape == y.shape and not close(x.nan_to_num(), y.nan_to_num()) for x, y in pairs)
    return False


@dataclass
class HookState:
    """What all checked hooks of a model share."""

    report: Callable[[Exception], None] | None = None  # takes a fault, while a stage runs
    attached: bool = False  # whether the call's result will join the user's autograd graph
    rows_split: bool = False  # whether the call's rows are divided between data ranks or microbatches
    repacked: bool = False  # whether they are, as when the first stage's ranks have no hooks
    _seen: list[tuple[str, "weakref.ref[Tensor]"]] = field(default_factory=list)

    def fail(self, fault: Exception) -> None:
        if self.report is not None:
            self.report(fault)

    def note(self, about: str, x: Tensor) -> None:
        """A hook may keep an activation for a loss, whose gradient the stages would never see."""
        if x.requires_grad:
            x.register_hook(partial(self._outside_a_stage, about))
        elif x.is_floating_point():
            self._seen.append((about, weakref.ref(x)))

    def guard_kept(self) -> None:
        """After the forward pass. Without this, such a loss would silently be a constant."""
        while self._seen:
            about, kept = self._seen.pop()
            if (x := kept()) is not None:
                x.requires_grad_().register_hook(partial(self._outside_a_stage, about))

    def _outside_a_stage(self, about: str, grad: Tensor) -> None:
        if self.report is None:
            raise RuntimeError(
                f"{about} kept an activation that the loss uses, but only .loss and .logits of a parallel "
                "model take gradients. Build the loss on those, or detach the activation."
            )


@dataclass
class CheckedHook:
    """Takes the place of a hook. One that only looks may do anything.

    `split` names the dimensions that divide a row's tokens or features between ranks, if any do. A fault
    is reported and not raised, since other ranks are waiting for this one.
    """

    function: Callable[..., Any]
    hook: Hook
    split: str
    state: HookState
    _mixes: dict[frozenset[str], bool] = field(default_factory=dict)  # by the operators that it used

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if self.state.attached:
            for x in _tensors(given[0])[:1] + _tensors(given[-1]) * (self.hook.kind == "forward hook"):
                self.state.note(self._about, x)
        operations = _Operations(tensors := _tensors(given))
        try:
            with operations:
                result = self.function(module, *given)
        except Exception:
            if not (self._sees_a_part and operations.error):
                raise
            self.state.fail(self._split_fault(f"fails on them ({operations.error})"))
            return None
        changes = operations.writes or not {id(x) for x in _tensors(result)} <= {id(x) for x in tensors}
        if changes and (fault := self._fault(operations, module, given)):
            self.state.fail(fault)
            return None
        return result

    @property
    def _sees_a_part(self) -> bool:
        return bool(self.split) or self.state.repacked

    @property
    def _about(self) -> str:
        return f"The {self.hook.kind} of {self.hook.module_name}"

    def _fault(self, operations: _Operations, module: nn.Module, given: tuple[Any, ...]) -> Exception | None:
        if operations.trained is not None:
            return ValueError(
                f"{self._about} uses a trainable tensor of the shape {tuple(operations.trained.shape)} that "
                "is not the module's, so each rank would get only a share of its gradient. Make it a "
                "parameter of that module before parallelize, or detach it."
            )
        if self._sees_a_part and "backward" in self.hook.kind:
            return self._split_fault("changes their gradient, of which a rank has only a share")
        if self._sees_a_part and operations.across:
            return self._split_fault(f"uses more than element-wise operators ({min(operations.across)})")
        if self.state.rows_split and (across := frozenset(operations.across)) and _tensors(given):
            if across not in self._mixes:
                with (
                    torch.no_grad(),
                    seeded(_tensors(given)[0].device),
                    activation_checkpointing.using_saved(None),
                ):
                    self._mixes[across] = _mixes_rows(partial(self.function, module), given)
            if self._mixes[across]:
                return ValueError(
                    f"{self._about} gives a row a result that depends on the other rows, but gets only those "
                    "of one microbatch on one data rank. Make it treat each row alone, or use one of each."
                )
        return None

    def _split_fault(self, what: str) -> Exception:
        if not self.split:
            return ValueError(
                f"{self._about} gets repacked tokens, since the first pipeline stage's ranks have no hook, "
                f"and {what}. Register it on all ranks, or use Plan(repack=False)."
            )
        return ValueError(
            f"{self._about} gets only one rank's tokens or features under {self.split}, and {what}. "
            "Remove it, or use tp=1 and cp=1."
        )
