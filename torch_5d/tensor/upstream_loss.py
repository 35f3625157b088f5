"""The fused loss under upstream's `parallelize_module`, for a head and for a whole model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core.gradients import Accumulator, attach
from torch_5d.tensor.loss import Head, Targets

IGNORED = -100


class _SummedLoss(torch.autograd.Function):
    """Its gradients are made with the loss, while a chunk's logits exist, and only scaled afterwards."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, ids: Tensor, trains: bool, hidden: Tensor, *weights: Tensor | None
    ) -> Tensor:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        weight, bias = own = [x if x is None else x.detach() for x in weights]
        ctx.sums = [None, None]
        for index, x in enumerate(own):
            if x is not None and trains and ctx.needs_input_grad[4 + index]:
                ctx.sums[index] = Accumulator(x.shape, x.shape, dtype, x.device)
                attach(x.requires_grad_(), ctx.sums[index])
        assert weight is not None
        ones = hidden.new_ones(len(ids), dtype=dtype) if trains else None
        losses, ctx.dhidden = replace(head, weight=weight, bias=bias).losses(
            hidden.to(weight.dtype), Targets(ids), ones
        )
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, ctx.dhidden * grad, *(x and x.view() * grad for x in ctx.sums)


def summed_loss(head: Head, hidden: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of each position of `hidden` [..., h] against its label, summed."""
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"The labels have the shape {tuple(labels.shape)}, and the head's input {tuple(hidden.shape)}. "
            "Give one label for each position."
        )
    counted = (labels != IGNORED).to(hidden.device)
    ids, entries = labels.to(hidden.device)[counted], sum(head.sizes)
    if ((ids < 0) | (ids >= entries)).any():
        raise ValueError(f"A label is outside the vocabulary of {entries}. Use {IGNORED} for no label.")
    with torch.autocast(hidden.device.type, enabled=False):
        return _SummedLoss.apply(head, ids, torch.is_grad_enabled(), hidden[counted], head.weight, head.bias)


@dataclass(kw_only=True)
class WholeModel(ParallelStyle):
    """With a `head`, has the model answer `labels=` with that head's fused loss, and with no logits."""

    head: str | None

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        inner = module.forward

        def checked(*args: Any, **kwargs: Any) -> Any:
            output = inner(*args, **kwargs)
            if isinstance(output, Mapping) and output.get("aux_loss") is not None:
                raise ValueError(
                    "With sequence_parallel or fused_loss, sharding_plan cannot compute the model's balance "
                    "loss. Set output_router_logits=False, or use parallelize."
                )
            return output

        def fused(*args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
            if labels is None or self.head is None:
                return checked(*args, **kwargs, **({} if labels is None else {"labels": labels}))
            targets, count = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
            targets = F.pad(labels[..., 1:], (0, 1), value=IGNORED) if targets is None else targets
            head, sums = module.get_submodule(self.head), []

            def take(_: nn.Module, __: Any, total: Tensor) -> Tensor:
                sums.append(total)
                return total.new_zeros(*targets.shape, 1)  # for what the model does to its logits

            # Hooks, so that the head is called as usual, with FSDP2's work around it.
            with (
                head.register_forward_pre_hook(lambda _, x, __: (x, {"labels": targets}), with_kwargs=True),
                head.register_forward_hook(take),
            ):
                output = checked(*args, **kwargs)
            loss = sums[0] / ((targets != IGNORED).sum() if count is None else count)
            if not isinstance(output, Mapping):
                return loss
            return type(output)(**{key: x for key, x in output.items() if key != "logits"} | {"loss": loss})

        vars(module)["forward"] = fused
        return module
