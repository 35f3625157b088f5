"""Trials of the blocks that our tests do not vouch for.

A wrong spec, or a block that looks across tokens where we cannot follow, is refused before it trains wrongly.
"""

from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change, patched
from torch_5d.models.hf.structure import Task
from torch_5d.models.trace.forward_trace import Setting, passing
from torch_5d.models.trace.wiring import Wiring
from torch_5d.models.verify.block import BlockVerifier, kinds, token_by_token
from torch_5d.models.verify.tensor_parallel import tensor_fault


def check(setting: Setting, wiring: Wiring, cp: int, tp: int, sequence_parallel: bool) -> bool:
    """Refuses a layout that would not be exact. Returns whether we can keep documents and padding apart."""
    parts, maskable = setting.parts, setting.adapter.takes_attention
    if tp > 1 and parts.task is not Task.IMAGE and f"{parts.spec.embedding}.weight" in wiring.read:
        raise PlanError(
            f"The model reads the weight of {parts.spec.embedding} other than by calling it, and tp={tp} "
            "leaves a rank only some of its rows. Use tp=1."
        )
    _check_auxiliary(setting, wiring)
    for trial, _ in () if setting.adapter.verified else kinds(setting, wiring):
        with trial.ready():
            _check_training(trial)
            if parts.derived and not trial.keeps_rows_apart():
                raise PlanError(
                    f"{trial.name} mixes the sequences of a batch, so its result would depend on how the "
                    "batch is split over ranks and microbatches."
                )
            own = trial.maskable()
            maskable &= own
            _check_context(trial, cp, own or parts.derived)
            _check_tensor(trial, tp, sequence_parallel)
    return maskable


def _check_auxiliary(setting: Setting, wiring: Wiring) -> None:
    parts = setting.parts
    if parts.auxiliary and parts.task.by_row:
        raise PlanError(
            f"{next(iter(parts.auxiliary))} adds a loss for each token, but each label is about "
            f"{parts.task.value}. Use a loss_fn."
        )
    for name, twin in parts.twins.items():
        own = wiring.blocks[list(parts.blocks).index(twin)]
        if [x.trailing for x in own.entering] != [parts.head.weight.shape[1:]] or len(own.handed_on) != 1:
            raise PlanError(
                f"{name} is like {twin}, which takes or hands on more than one hidden state of the head's "
                "width, so an auxiliary loss cannot run it. Train the model without that module."
            )


def _check_training(trial: BlockVerifier) -> None:
    """A second run inside the backward pass would not know of the microbatch's masks or ranks."""

    def look() -> None:
        if compat.is_saving_by_hooks() != outside or not torch.is_grad_enabled():
            raise PlanError(
                f"{trial.name} recomputes its attention or experts, or runs them without gradients. "
                "Remove that, and use Plan(recompute=...)."
            )

    def attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        look()
        return token_by_token(q, k, v)

    def experts(*args: Any, **kwargs: Any) -> Tensor:
        look()
        return passing(*args, **kwargs)

    outside, modules = compat.is_saving_by_hooks(), trial.modules.values()
    changes: list[Change] = [(vars(module), "training", True) for module in modules]
    changes += [(vars(m), "forward", experts) for m in modules if m in trial.parts.experts.values()]
    stored = trial.block.state_dict().keys()
    before = {name: x.clone() for name, x in trial.block.named_buffers() if name in stored}
    with patched(changes), torch.enable_grad():
        trial.run(trial.carrying(lambda x: x.detach().requires_grad_(x.is_floating_point())), attention)
    for name, x in before.items() if trial.parts.derived else ():
        if not torch.equal(x, trial.block.get_buffer(name)):
            raise PlanError(
                f"{trial.name} updates its buffer {name} in its forward, which differs between ranks."
            )


def _check_context(trial: BlockVerifier, cp: int, maskable: bool) -> None:
    if cp > 1 and not (maskable and trial.cuttable()):
        raise PlanError(
            f"cp={cp} would change the result of {trial.name}, which mixes tokens outside attention, builds "
            "its own attention mask or numbers its tokens itself. Call scaled_dot_product_attention with no "
            "attn_mask, and take positions or rotary tables as arguments, or use cp=1."
        )


def _check_tensor(trial: BlockVerifier, tp: int, sequence_parallel: bool) -> None:
    regions, wiring = trial.parts.tensor.regions, trial.wiring
    shares = any(getattr(kind, "by_head", False) for kind in (*wiring.entering, *wiring.results))
    if tp > 1 and shares and not any(regions[name].heads for name in trial.modules if name in regions):
        raise PlanError(
            f"{trial.name} shares keys and values with other blocks, and tp={tp} cannot cut its attention by "
            "heads as it does theirs. Use tp=1."
        )
    if tp > 1 and (fault := tensor_fault(trial, tp, False)):
        way_out = (
            "In the tensor plan, give fused layers their `parts`, attention its `heads`, and a module that "
            "counts its heads a Region with `attributes`."
        )
        if trial.parts.derived or trial.parts.known:
            way_out = "Use tp=1, or adapters that are plain LoRA."
        raise PlanError(f"Under tp={tp} {trial.name} does not compute what it does whole: {fault}. {way_out}")
    if tp > 1 and sequence_parallel and (fault := tensor_fault(trial, tp, True)):
        raise PlanError(
            f"{trial.name} needs the whole sequence outside the modules that the tensor plan cuts: {fault}. "
            "Cut its attention too, or use Plan(sequence_parallel=False)."
        )
