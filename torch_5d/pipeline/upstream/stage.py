"""An upstream `PipelineStage` as the executor's `Stage`.

Note [Announced shapes]
    A receive needs its shape before the sender has run. In a step whose inputs have new shapes, each
    forward pass announces its outputs just before sending them, and the receiver waits for that: slower,
    but in the same order of messages, and with no trial run of the model. Later steps reuse the shapes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torch_5d.core import compat
from torch_5d.core.comm import collectives
from torch_5d.core.gradients import Queue, run_deferred
from torch_5d.pipeline.table import Action, Table
from torch_5d.pipeline.upstream.deferral import Deferral
from torch_5d.pipeline.upstream.mirror import gradient


class TensorShape(NamedTuple):
    size: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, x: Tensor) -> "TensorShape":
        return cls(tuple(x.shape), x.dtype, x.requires_grad)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.size, dtype=self.dtype, device=device)


@dataclass
class ScheduleCall:
    """One `step` or `eval`, shared by a rank's stages. The lists are by microbatch."""

    table: Table
    args: Sequence[tuple[Any, ...]]
    kwargs: Sequence[dict[str, Any]]
    loss: Callable[[Any, int], Tensor] | None
    scale: float
    keeps_outputs: bool
    announces: bool
    shapes: dict[tuple[int, int], list[TensorShape]]  # of the inputs of (stage, microbatch)
    losses: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Any] = field(default_factory=dict)


class StageAdapter:
    call: ScheduleCall

    def __init__(self, stage: PipelineStage) -> None:
        self.stage, self.index, self.device = stage, stage.stage_index, torch.device(stage.device)
        self.replicas = (
            stage.submod.process_group if isinstance(stage.submod, DistributedDataParallel) else None
        )
        self.module: nn.Module = stage.submod.module if self.replicas else stage.submod  # type: ignore[assignment]
        self.sharded = [m for m in self.module.modules() if isinstance(m, FSDPModule)]
        # With no root to hold them back, FSDP2's modules reduce their gradients before a W adds to them.
        defers = not stage.dw_builder and (not self.sharded or isinstance(self.module, FSDPModule))
        self.deferral = Deferral(self.module if defers else nn.Identity())
        self.saved: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # inputs and outputs with gradients
        self.queues: dict[int, Queue] = {}
        self.ran = False

    @contextlib.contextmanager
    def running(self, call: ScheduleCall) -> Iterator[None]:
        """Leaves the gradients reduced over the stage's data-parallel ranks, once."""
        self.call, self.ran = call, False
        if call.table.trains and isinstance(self.module, FSDPModule):
            self.stage.has_backward = True  # From torch 2.15 on, a stage without it reduces nothing.
            if finalise_by_hand := getattr(self.module, "set_manual_backward_finalization", None):
                finalise_by_hand(True)
            else:
                self.module.set_is_last_backward(False)
            self.module.set_reshard_after_backward(False)
            self.module.set_requires_gradient_sync(False)
        try:
            with self.deferral.installed():
                yield
        finally:
            del self.call
            self.saved, self.queues = {}, {}
        if call.table.trains and self.ran and isinstance(self.module, FSDPModule):
            self.stage.perform_reduce_grad(1)
        if call.table.trains and self.replicas:
            self._average()
        for module in self.sharded:
            module.reshard()

    def input_buffers(self, microbatch: int) -> list[Tensor]:
        if self.call.announces:
            shapes: list[Any] = [None]
            peer = self.call.table.rank_of[Action(self.index - 1, "F", microbatch)]
            dist.recv_object_list(shapes, group_src=peer, **self._link())
            self.call.shapes[self.index, microbatch] = shapes[0]
        return [shape.empty(self.device) for shape in self.call.shapes[self.index, microbatch]]

    def gradient_buffers(self, microbatch: int) -> list[Tensor]:
        return [TensorShape.of(y).empty(self.device) for y in self.saved[microbatch][1]]

    def forward(self, microbatch: int, inputs: list[Tensor]) -> list[Tensor]:
        call, self.ran = self.call, True
        shapes = call.shapes.get((self.index, microbatch), ())
        leaves = [x.requires_grad_() for x, shape in zip(inputs, shapes, strict=True) if shape.requires_grad]
        result = self.module(*(inputs if self.index else call.args[microbatch]), **call.kwargs[microbatch])
        outputs = self._end(microbatch, result) if self.stage.is_last else self._hand_on(microbatch, result)
        if call.table.trains:
            self.saved[microbatch] = (leaves, [y for y in outputs if y.requires_grad])
        return [] if self.stage.is_last else outputs

    def backward(self, microbatch: int, grads: list[Tensor], split: bool) -> list[Tensor]:
        leaves, outputs = self.saved.pop(microbatch)
        if self.stage.is_last:
            # Scaling here, and not `.grad` afterwards, leaves earlier steps' gradients as they are.
            grads = [torch.full_like(loss, self.call.scale) for loss in outputs]
        queue = self.queues[microbatch] = []
        if outputs:
            with self.deferral.onto(queue if split else None):
                torch.autograd.backward(outputs, grads)
        if self.stage.dw_builder:
            queue.append(self.stage.dw_builder())
        if not split:
            self.weights(microbatch)
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]

    def weights(self, microbatch: int) -> None:
        run_deferred(self.queues.pop(microbatch))

    def _end(self, microbatch: int, result: Any) -> list[Tensor]:
        call = self.call
        if call.keeps_outputs:
            leaves, structure = compat.flatten(result)
            detached = [x.detach() if isinstance(x, Tensor) else x for x in leaves]
            call.outputs[microbatch] = compat.unflatten(detached, structure)
        if call.loss is None:
            return []
        loss = call.loss(result, microbatch)
        if call.table.trains and loss.numel() != 1:
            raise ValueError(f"loss_fn returned shape {tuple(loss.shape)}. It must return one number.")
        call.losses[microbatch] = loss.detach()
        return [loss]

    def _hand_on(self, microbatch: int, result: Any) -> list[Tensor]:
        """See Note [Announced shapes]."""
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if odd := [type(y).__name__ for y in outputs if not isinstance(y, Tensor) or isinstance(y, DTensor)]:
            raise ValueError(
                f"Stage {self.index} returned a {odd[0]}. Stages hand on plain tensors, one or a tuple; "
                "for a DTensor, return its to_local()."
            )
        call, key, shapes = self.call, (self.index + 1, microbatch), [TensorShape.of(y) for y in outputs]
        peer = call.table.rank_of[Action(self.index + 1, "F", microbatch)]
        if peer == self.stage.group_rank:
            call.shapes[key] = shapes
        elif call.announces:
            call.shapes[key] = shapes
            dist.send_object_list([shapes], group_dst=peer, **self._link())
        elif call.shapes[key] != shapes:
            raise ValueError(
                f"Stage {self.index} returned {shapes}, but for inputs of the same shapes it returned "
                f"{call.shapes[key]} before. After changing the model, make a new schedule."
            )
        return outputs

    def _link(self) -> dict[str, Any]:
        # Batched, so that NCCL puts them in the same queue as the executor's messages.
        return {"group": self.stage.group, "device": self.device, "use_batch": True}

    def _average(self) -> None:
        assert self.replicas is not None
        grads = [gradient(weight) for weight in self.module.parameters() if weight.requires_grad]
        collectives.start_sum([grad.div_(self.replicas.size()) for grad in grads], self.replicas).wait()
