"""Skips a step whose gradient is not finite, on all ranks.

`clip_grad_norm_` sees it in the norm. For loops that do not clip, each backward pass ends by starting to sum
one number over the ranks, and the first optimizer to step waits for it. Either then drops every gradient,
and an optimizer leaves a parameter that has none alone.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Pending
from torch_5d.expert.balance import Routed
from torch_5d.expert.routing import BIAS
from torch_5d.zero.weight import Weight


class NaNGuard:
    def __init__(self, weights: Sequence[Weight], routers: Sequence[Routed], device: torch.device) -> None:
        self.weights, self.routers, self.device = weights, routers, device
        self._sum: Tensor | None = None
        self._flying: list[Pending] = []
        self._biases: list[tuple[Tensor, Tensor]] = []  # with their values before the last call
        weakref.finalize(self, _land, self._flying)

    def _grads(self) -> list[Tensor]:
        found = (w.parameter.grad for w in self.weights if w.parameter is not None)
        return [compat.local(grad) for grad in found if grad is not None]

    def start(self) -> None:
        """After a backward pass. It looks at `.grad`, so the earlier calls of a step count too."""
        device, grads = self.device, [grad for grad in self._grads() if grad.numel()]
        wide = torch.float64 if any(x.dtype == torch.float64 for x in grads) else torch.float32
        # A CPU sums much faster than it takes a norm, and an accelerator takes all norms in one kernel.
        on_cpu = not grads or grads[0].is_cpu
        parts = [x.sum(dtype=wide) for x in grads] if on_cpu else compat.norms(grads, wide)
        self._wait()
        total = torch.stack(parts).double().sum() if parts else torch.zeros((), dtype=torch.float64)
        self._sum = total.to(device)[None]
        self._flying.append(collectives.start_sum([self._sum], mesh.world()))

    def _wait(self) -> None:
        while self._flying:
            self._flying.pop().wait()

    def spoilt(self) -> bool:
        """Whether the last backward pass left a NaN or an infinity on any rank."""
        self._wait()
        return self._sum is not None and not math.isfinite(float(self._sum))

    def may_move_biases(self) -> bool:
        """A step that will be skipped must not move the balancing bias either."""
        routers = [routed for routed in self.routers if routed.routing.bias_rate]
        held = (getattr(routed.module, BIAS) for routed in routers)
        self._biases = [(bias, bias.clone()) for bias in held if bias is not None]
        return bool(routers) and not self.spoilt()

    def settle(self, skip: bool, calls: int, metrics: dict[str, Any]) -> None:
        """Ends a step."""
        self._wait()
        biases, self._biases, self._sum = self._biases, [], None
        metrics["skipped"] = skip
        if not skip:
            return
        for weight in self.weights:
            if weight.parameter is not None:
                weight.parameter.grad = None
        for bias, before in biases:
            bias.copy_(before)
        warnings.warn(
            f"The gradient is not finite after call {calls}, so all ranks skip this step. "
            "If that recurs, lower the learning rate or look at the batch.",
            stacklevel=4,
        )

    @property
    def open(self) -> bool:
        """Whether a backward pass has run since the last step ended."""
        return self._sum is not None


def _land(flying: list[Pending]) -> None:
    """gloo's thread aborts the process if it frees a tensor while the interpreter shuts down."""
    with contextlib.suppress(RuntimeError):
        for pending in flying:
            pending.wait()
