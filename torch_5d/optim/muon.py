"""Muon on weights that are sharded, reordered or padded."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_5d.core import compat
from torch_5d.optim.whole_matrices import DTYPE, WholeMatrices
from torch_5d.runtime.monitor import Monitor, owner_of
from torch_5d.zero.weight import Weight

Group = dict[str, Any]
Index = tuple[slice | int, ...]


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` for the parameters of a parallel model, with the same arguments and results.

    All ranks call `step` together. A 3-D weight is a stack of matrices, one for each expert. `params` may be
    empty, as on a pipeline rank with no blocks, and may hold plain tensors.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        settings: Any = (lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn)
        nothing: Any = [{"params": []}]
        defaults = torch.optim.Muon(nothing, *settings).defaults  # checked by torch
        self._owners: dict[Tensor, tuple[Monitor, Weight]] = {}
        self._sharings: dict[tuple[Monitor, int], WholeMatrices] = {}
        super().__init__(params if isinstance(params, Tensor) else list(params) or [{"params": []}], defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check(self, group: Group) -> None:
        """Now, since in a step only the rank that works on a matrix would notice."""
        if not 0 <= group["ns_steps"] < 100 or len(group["ns_coefficients"]) != 3:
            raise ValueError(
                f"Muon cannot take ns_steps={group['ns_steps']} with ns_coefficients="
                f"{group['ns_coefficients']}. Use fewer than 100 steps, and three coefficients."
            )
        for p in (p for p in group["params"] if p.numel()):
            owner = owner_of(p)
            name = owner[1].name if owner else "a parameter"
            if p.ndim not in (2, 3) or p.is_complex():
                raise ValueError(
                    f"Muon takes real matrices and stacks of them, but {name} has the shape {list(p.shape)}. "
                    "Give it to another optimizer, such as AdamW."
                )
            if owner:
                self._owners[p] = owner
            elif isinstance(p, DTensor):
                raise ValueError(
                    "Muon got a DTensor that is no parameter of a model from parallelize, so its layout is "
                    "unknown. Use torch.optim.Muon for it."
                )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        shared: dict[tuple[Monitor, int], dict[Weight, Group]] = defaultdict(dict)
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None and p.numel()):
                if "momentum_buffer" not in self.state[p]:
                    self.state[p]["momentum_buffer"] = torch.zeros_like(p)
                momentum = compat.local(self.state[p]["momentum_buffer"])
                momentum.lerp_(compat.local(p.grad), 1 - group["momentum"])
                compat.local(p).mul_(1 - float(group["lr"]) * group["weight_decay"])
                if p in self._owners:
                    monitor, weight = self._owners[p]
                    shared[monitor, weight.domain is monitor.axes.expert][weight] = group
                    continue
                for index in [(i,) for i in range(len(p))] if p.ndim == 3 else [()]:
                    whole = self._direction(p, group, index).to(DTYPE, copy=True)
                    _apply(p, group, index, _orthogonal(whole, group), p.shape)
        for key in sorted(shared, key=lambda key: key[1]):
            with key[0].during("Muon.step"):
                self._step_shared(key, shared[key])
        return loss

    def _direction(self, p: Any, group: Group, index: Index) -> Tensor:
        momentum = compat.local(self.state[p]["momentum_buffer"])[index]
        return (
            compat.local(p.grad)[index].lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        )

    def _step_shared(self, key: tuple[Monitor, int], groups: dict[Weight, Group]) -> None:
        weights = sorted(groups, key=lambda weight: weight.name)
        if key not in self._sharings or self._sharings[key].weights != weights:
            self._sharings[key] = WholeMatrices(weights, weights[0].domain, key[0].axes)
        self._sharings[key].run(
            lambda i, box: self._direction(weights[i].parameter, groups[weights[i]], box),
            lambda i, whole: _orthogonal(whole, groups[weights[i]]),
            lambda i, box, x: _apply(
                weights[i].parameter, groups[weights[i]], box, x, weights[i].layout.shape
            ),
        )


def _orthogonal(matrix: Tensor, group: Group) -> Tensor:
    return compat.orthogonalise(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])


def _apply(p: Any, group: Group, index: Index, update: Tensor, shape: tuple[int, ...]) -> None:
    rate = compat.muon_rate(float(group["lr"]), group["adjust_lr_fn"], torch.Size(shape[-2:]))
    compat.local(p)[index].add_(update.to(p.device), alpha=-rate)
