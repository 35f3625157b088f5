"""AdamW whose moments take less of the device: they lie in the host's memory, or in bf16, or both."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from torch_5d.core import compat, host_link

MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECE = 2**26  # numbers of each moment that are on the device, and widened, at once
_GOLDEN = 40503  # 2**16 over the golden ratio. Its multiples fill 16 bits evenly

_PLACED: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # A loaded one is not.


class PiecewiseAdamW(torch.optim.Optimizer):
    """Copies a piece of the moments, runs fused AdamW on it and stores it. Checkpoints are AdamW's."""

    offload: bool
    moments_dtype: torch.dtype | None = None  # by default the weight's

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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"offload": self.offload}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if any(group["amsgrad"] for group in self.param_groups):
            raise ValueError(f"{type(self).__name__} has no amsgrad. Use torch.optim.AdamW.")
        devices = set()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
                    devices.add(parameter.device)
        for device in devices:
            if self.offload and device.type == "cuda":  # The host may read the moments next.
                torch.cuda.current_stream(device).synchronize()
        return loss

    def _placed(self, moment: Tensor | None, shard: Tensor) -> Tensor:
        if moment is not None and id(moment) in _PLACED:
            return moment
        dtype = self.moments_dtype or shard.dtype
        placed = (
            host_link.empty(shard.shape, dtype, shard.device)
            if self.offload
            else shard.new_empty(shard.shape, dtype=dtype)
        )
        _PLACED[id(placed)] = placed
        return placed.zero_() if moment is None else placed.copy_(compat.local(moment))

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state, shard = self.state[parameter], compat.local(parameter)
        for name in MOMENTS:
            state[name] = self._placed(state.get(name), shard)
        steps = float(state.get("step", 0))
        values = shard.contiguous()  # The fused kernel pairs numbers by their places in memory.
        tensors = (values, compat.local(parameter.grad).contiguous(), *(state[name] for name in MOMENTS))
        pieces = zip(*(x.view(-1).split(_PIECE) for x in tensors), strict=True)
        for weight, grad, *moments in pieces if shard.numel() else ():
            near = [self._fetched(x, weight).to(weight.dtype) for x in moments]
            _adamw(weight, grad, near, steps, group)
            for stored, x in zip(moments, near, strict=True):
                x = x if x.dtype == stored.dtype else _dithered(x, int(steps))
                (host_link.to_host if self.offload else Tensor.copy_)(stored, x)
        if values is not shard:
            shard.copy_(values)
        state["step"] = torch.tensor(steps + 1, dtype=torch.float32, device="cpu")

    def _fetched(self, moment: Tensor, weight: Tensor) -> Tensor:
        if not self.offload:
            return moment
        return host_link.to_device(torch.empty_like(weight, dtype=moment.dtype), moment)


class OffloadedAdamW(PiecewiseAdamW):
    """`torch.optim.AdamW(fused=True)` with 8 bytes a weight less on the device, and the same results."""

    offload = True


class BF16AdamW(PiecewiseAdamW):
    """AdamW that stores its moments in bf16, as DeepSeek-V3's did: with `offload`, in the host's memory."""

    moments_dtype = torch.bfloat16

    def __init__(self, params: Any, *args: Any, offload: bool = False, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        self.offload = offload


def _dithered(x: Tensor, step: int) -> Tensor:
    """Rounds to bf16, up or down by turns so that the mean is right.

    Rounded to the nearest, a second moment could never decay by beta2=0.999, which is less than half a
    unit in its last place. Unlike random rounding, this gives every replica and layout the same bits.
    """
    bits = x.float().view(torch.int32)
    bits.add_(step * _GOLDEN % 2**16).bitwise_and_(-(2**16))
    return bits.view(torch.float32).bfloat16()


def _adamw(weight: Tensor, grad: Tensor, moments: list[Tensor], steps: float, group: dict[str, Any]) -> None:
    count = torch.full((), steps, dtype=torch.float32, device=weight.device)
    options = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
    options["beta1"], options["beta2"] = group["betas"]
    adamw([weight], [grad], moments[:1], moments[1:], [], [count], fused=True, **options)
