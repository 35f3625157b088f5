"""AdamW whose moments lie in the host's memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from torch_5d.core import compat

MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECE = 2**26  # numbers of each moment that are on the device at once


class OffloadedAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW(fused=True)` with 8 bytes a weight less on the device, and the same results.

    Each step brings the moments to the device and back, a piece at a time. Its checkpoints are AdamW's.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        stock = torch.optim.AdamW([torch.empty(0)], lr, betas, eps, weight_decay)  # checks the values
        super().__init__(params, stock.defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if any(group["amsgrad"] for group in self.param_groups):
            raise ValueError("OffloadedAdamW has no amsgrad. Use torch.optim.AdamW.")
        devices = set()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
                    devices.add(parameter.device)
        for device in devices:
            if device.type == "cuda":  # The host may read the moments next.
                torch.cuda.current_stream(device).synchronize()
        return loss

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state, shard = self.state[parameter], compat.local(parameter)
        for name in MOMENTS:  # A loaded state may be anywhere.
            moment = compat.local(state[name]) if name in state else torch.zeros_like(shard, device="cpu")
            state[name] = moment.cpu().pin_memory() if shard.is_cuda else moment.cpu()
        steps = float(state.get("step", 0))
        tensors = (shard, compat.local(parameter.grad).contiguous(), *(state[name] for name in MOMENTS))
        whole = not all(x.is_contiguous() for x in tensors)
        pieces = zip(*([x] if whole else x.view(-1).split(_PIECE) for x in tensors), strict=True)
        for weight, grad, *moments in pieces if shard.numel() else ():
            near = [x.to(shard.device, non_blocking=True, copy=True) for x in moments]
            _adamw(weight, grad, near, steps, group)
            for far, x in zip(moments, near, strict=True):
                if not x.is_meta:  # as in a dry run
                    far.copy_(x, non_blocking=True)
        state["step"] = torch.tensor(steps + 1, dtype=torch.float32, device="cpu")


def _adamw(weight: Tensor, grad: Tensor, moments: list[Tensor], steps: float, group: dict[str, Any]) -> None:
    count = torch.full((), steps, dtype=torch.float32, device=weight.device)
    options = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
    options["beta1"], options["beta2"] = group["betas"]
    adamw([weight], [grad], moments[:1], moments[1:], [], [count], fused=True, **options)
