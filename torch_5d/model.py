"""What `parallelize` returns."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.describe import describe
from torch_5d.pipeline.trace import Trace
from torch_5d.plan import Plan
from torch_5d.runtime import autograd_call
from torch_5d.runtime.batch import Batch, InputSpec
from torch_5d.runtime.call import Request, Runner
from torch_5d.runtime.loss_heads import Loss
from torch_5d.runtime.program import Program
from torch_5d.runtime.scores import LogProbs, by_name
from torch_5d.runtime.state import ModelState
from torch_5d.tensor.loss import STATISTICS, LossFn
from torch_5d.zero import state_dict
from torch_5d.zero.grad_norm import clip_

# Arguments of a model's forward that ask for what happens anyway.
_IDLE = {"use_cache": False, "return_dict": True, "output_attentions": False, "output_hidden_states": False}
# What accelerate, transformers' Trainer and TRL's trainers first ask of a model that they are handed.
_ASKED_BY_TRAINERS = ("hf_device_map", "is_loaded_in_4bit")


class ParallelModel(nn.Module):
    """A model laid over a mesh. All ranks call its methods together, in the same order.

    Attributes:
        config: The original model's.
        mesh, plan: What it was made with, and our choices for what the plan left open.
        data_rank, data_size: Which share of the data this rank reads. Ranks with the same `data_rank`
            pass the same batch, whole.
        metrics: About the last call.
    """

    def __init__(self, program: Program, mesh: DeviceMesh) -> None:
        super().__init__()
        model = program.parts.model
        compat.share_contents(model, self)
        vars(model)["consumed_by_parallelize"] = True
        self.training = model.training
        self.config = program.adapter.config
        self.mesh = mesh
        self._runner = Runner(program)
        self._monitor, self._state = self._runner.monitor, program.state
        widest = max((weight.dtype for weight in program.zero.everything), key=lambda dtype: dtype.itemsize)
        masters = program.plan.master_dtype or torch.promote_types(widest, torch.float32)
        self.plan: Plan = dataclasses.replace(
            program.plan, timeout=self._monitor.timeout, master_dtype=masters
        )
        self.data_rank, self.data_size = program.axes.data_rank, program.axes.data_size
        self._program = program
        nothing = DTensor.from_local(torch.empty(0, device=program.axes.device), program.axes.dense.mesh)
        self._stand_in = [nn.Parameter(nothing)]
        self._trace: Trace | None = None
        state_dict.guard(program.zero.weights)

    def __getattr__(self, name: str) -> Any:
        if name in _ASKED_BY_TRAINERS:
            raise PlanError(
                "A parallel model cannot go to accelerate, or to transformers' or TRL's own trainers, which "
                "take every rank for a data rank. Import the trainer from torch_5d.trainers and pass it the "
                "plain model, with mesh= and plan=, or call forward_backward in a loop of your own."
            )
        return super().__getattr__(name)

    @property
    def metrics(self) -> dict[str, Any]:
        return self._monitor.metrics

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """A rank that owns no weight yields an empty stand-in, since optimizers refuse to get none."""
        return iter(list(super().parameters(recurse)) or self._stand_in[:recurse])

    def train(self, mode: bool = True) -> "ParallelModel":
        self._state.module.training = mode
        return super().train(mode)

    def forward_backward(
        self, batch: Batch, *, loss_fn: LossFn | None = None, tokens: float | Tensor | None = None
    ) -> Tensor:
        """Adds this batch's gradients to `.grad`, fully reduced, and returns the loss on every rank.

        The loss is the sum over the counted tokens of the global batch, divided by their number, or by
        `tokens` if several calls make up one batch. `loss_fn(logits, targets, **extras)` returns a loss
        for each token, in place of cross-entropy.
        """
        return forward_backward_scores(self, batch, loss_fn=loss_fn, tokens=tokens)[0]

    def evaluate(
        self, batch: Batch, *, loss_fn: LossFn | None = None, tokens: float | Tensor | None = None
    ) -> Tensor:
        """The loss of `forward_backward`, with no dropout, no gradients and no change of state."""
        with self._monitor.during("evaluate"), _evaluating(self):
            call = self._runner.prepare(self, Request(batch, loss_fn, tokens))
            call.run(Loss(call.outcome, loss_fn, call.scale, fused=False), backward=False)
        self._monitor.metrics = call.metrics
        return call.loss

    def log_probs(
        self, batch: Batch, *, temperature: float = 1.0, entropy: bool = False, grad: bool = False
    ) -> Any:
        """Each label's log-probability as [rows, length], 0 where ignored. A list of batches gives a list.

        Logits are divided by `temperature`. With `entropy` it returns a pair, whose second has the entropy
        of each distribution. With `grad` both are differentiable, and the model runs in its own mode: every
        rank then calls `backward()` once, and gradients are averaged over data ranks.
        """
        found = token_scores(
            self, batch, temperature=temperature, grad=grad, stats=["entropy"] * bool(entropy)
        )
        return (found["log_probs"], found["entropy"]) if entropy else found["log_probs"]

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scales the gradients to at most `max_norm`, and returns the whole model's norm before that.

        If that is not finite it drops them on every rank, so that the optimizer's step does nothing.
        """
        if not max_norm >= 0:
            raise ValueError(f"max_norm={max_norm} is no norm. Use float('inf') to measure without clipping.")
        with self._monitor.during(f"clip_grad_norm_ (call {self._state.calls})"):
            norm = clip_(self._program.zero, max_norm)
            self._monitor.clipped(norm)
        return norm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the original model: `.loss` with `labels`, and else whole logits.

        Under a pipeline it gives only a classifier's logits.
        """
        return self._forward(args, kwargs, torch.compiler.is_compiling())

    @torch.compiler.disable
    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool) -> Any:
        program = self._program
        if traced:
            warnings.warn(
                "torch.compile leaves a parallel model as it is. Use Plan(compile=True).", stacklevel=2
            )
        given = dict(zip(program.adapter.arguments, args, strict=False)) | kwargs
        batch = {key: x for key, x in given.items() if x is not None and _IDLE.get(key) is not x}
        if program.adapter.arguments[0] in batch:
            batch[program.inputs.keys[0]] = batch.pop(program.adapter.arguments[0])
        labelled = "labels" in batch
        scores = program.inputs.classifies and not labelled
        if program.axes.pp.size > 1 and not scores:
            how = " with labels. Leave them out, or use" if program.inputs.classifies else ". Use"
            raise PlanError(
                f"A pipelined model cannot be called{how} forward_backward, evaluate or log_probs."
            )
        batch, attached = batch if labelled else program.inputs.unlabelled(batch), dict[str, Tensor]()
        with self._monitor.during(f"forward (call {self._state.calls + 1})"):
            self._monitor.compare_if_due()
            request = Request(batch, trains=torch.is_grad_enabled(), called=True, scores=scores)
            call = self._runner.prepare(self, request)
            if scores:
                result, attached = autograd_call.class_scores(call)
            else:
                result = autograd_call.loss(call) if labelled else autograd_call.logits(call)
        self._state.calls += self.training
        self._monitor.metrics = call.metrics | attached
        if labelled:
            return program.adapter.output(program.wiring.output, result, None)
        if not (scores or len(rows := call.given.parts[0])):  # Other ranks still wait for its backward pass.
            result = result[:0].expand(*rows.ids.shape[: result.ndim - 1], result.size(-1))
        return program.adapter.output(program.wiring.output, None, result)

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes the pipeline actions of the `forward_backward` calls inside it as a Chrome trace."""
        axes = self._program.axes
        self._trace = trace = Trace()
        try:
            yield
        finally:
            self._trace = None
        if axes.stage.rank == 0:
            trace.write(path, axes.pp.group)

    def __repr__(self) -> str:
        return describe(self._program, self.mesh)


def program_of(model: Any) -> Program:
    if not isinstance(model, ParallelModel):
        raise ValueError(f"Pass the model that parallelize returned, not a {type(model).__name__}.")
    return model._program


def state_of(model: Any) -> ModelState:
    return program_of(model).state


def inputs_of(model: Any) -> InputSpec:
    return program_of(model).inputs


def token_scores(
    model: ParallelModel,
    batch: Batch,
    *,
    temperature: float = 1.0,
    grad: bool = False,
    stats: Collection[str] = (),
) -> dict[str, Any]:
    """As `log_probs`, by name: "log_probs", those of `STATISTICS` in `stats`, and "balance_loss"."""
    trains = bool(grad) and torch.is_grad_enabled()
    with (
        model._monitor.during(f"log_probs (call {model._state.calls + 1})" if grad else "log_probs"),
        contextlib.nullcontext() if grad else _evaluating(model),
        torch.set_grad_enabled(trains),
    ):
        if grad:
            model._monitor.compare_if_due()
        call = model._runner.prepare(
            model, Request(batch, trains=trains, log_probs=True, temperature=temperature)
        )
        divisor = 1.0 if call.given.fault else temperature  # A rank at fault only keeps step.
        head = LogProbs(call.places(len(STATISTICS) if stats else 1), divisor)
        found, attached = autograd_call.scores(call, head)
    model._state.calls += bool(grad) and model.training
    model._monitor.metrics = call.metrics | attached
    return by_name(call.given, found, stats) | {"balance_loss": found.new_zeros(())} | attached


def forward_backward_scores(
    model: ParallelModel,
    batch: Batch,
    *,
    stats: Collection[str] | None = None,
    loss_fn: LossFn | None = None,
    tokens: float | Tensor | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """The loss of `forward_backward`. With `stats`, the same pass also gives what `token_scores` does."""
    if not model.training and model._state.calls == 0 and _has_dropout(model):
        warnings.warn("The model is in eval mode, so its dropout is off. Call model.train().", stacklevel=3)
    with model._monitor.during(f"forward_backward (call {model._state.calls + 1})"):
        model._monitor.compare_if_due()
        call = model._runner.prepare(model, Request(batch, loss_fn, tokens, trains=True))
        head = Loss(call.outcome, loss_fn, call.scale, fused=True)
        head.statistics = None if stats is None else call.places(len(STATISTICS))
        call.run(head, backward=True, trace=model._trace)
        call.move_biases(call.outcome.routers.load)
        found = (
            {} if head.statistics is None else by_name(call.given, call.collect(head.statistics), stats or ())
        )
    model._state.calls += 1
    model._monitor.metrics = call.metrics | {"skipped": False}
    return call.loss, found


@contextlib.contextmanager
def _evaluating(model: ParallelModel) -> Iterator[None]:
    modes = {module: module.training for module in (model, *model._state.module.modules())}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _has_dropout(model: ParallelModel) -> bool:
    rates = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
    return any(rates) or bool(getattr(model.config, "attention_dropout", 0))


def watched(model: Any, what: str) -> contextlib.AbstractContextManager[None]:
    """Around collectives outside the model's methods, so that a rank that is lost in them is named too."""
    program_of(model)
    return model._monitor.during(what)
