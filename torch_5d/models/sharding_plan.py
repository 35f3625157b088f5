"""A model's tensor plan, for upstream's `parallelize_module`."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core.errors import PlanError
from torch_5d.models.analysis import analyse
from torch_5d.models.hf.structure import Task
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace.wiring import Wiring
from torch_5d.plan import Plan
from torch_5d.tensor.styles import Vocabulary
from torch_5d.tensor.upstream_loss import WholeModel
from torch_5d.tensor.upstream_sequence import SequenceParallelBlock


def sharding_plan(
    model: nn.Module, *, sequence_parallel: bool = False, fused_loss: bool = False
) -> dict[str, ParallelStyle]:
    """The styles that cut the model, by the names of its modules.

    Args:
        sequence_parallel: Between what is cut, each rank holds only its share of the tokens.
        fused_loss: Given `labels=`, the model and its head return a loss, and never make whole logits.
    """
    parts = ModelParts(model)
    if parts.wrapped:
        raise PlanError("sharding_plan takes no model with adapters. Use parallelize.")
    if not (parts.derived or sequence_parallel or fused_loss):
        return parts.tensor.styles(Vocabulary())
    plan = Plan(sequence_parallel=sequence_parallel)
    wiring = analyse(parts, plan, {"cp": 1, "tp": 2}, torch.device("cpu")).wiring
    if fused_loss and parts.task is not Task.NEXT:
        raise PlanError("fused_loss is for models that predict the next token. Leave it out.")
    styles = parts.tensor.styles(Vocabulary((wiring.logit_scale, wiring.logit_cap) if fused_loss else None))
    if sequence_parallel:
        _check_divisible(parts, wiring, styles)
        for index, name in enumerate(parts.blocks, start=1):
            styles[name] = SequenceParallelBlock(first=index == 1, last=index == len(parts.blocks))
    if sequence_parallel or fused_loss:
        styles[""] = WholeModel(head=parts.spec.head if fused_loss else None)
    return styles


def _check_divisible(parts: ModelParts, wiring: Wiring, styles: dict[str, ParallelStyle]) -> None:
    plan = parts.tensor
    whole = plan.whole | plan.local | plan.narrowed | (plan.regions.keys() - styles.keys())
    whole |= {name for name, x in zip(parts.blocks, wiring.blocks, strict=True) if list(x.handed_on) != [0]}
    if whole:
        raise PlanError(
            f"{min(whole)} needs more than a rank's own tokens and heads, which sharding_plan cannot give it "
            "under sequence parallelism. Leave sequence_parallel out, or use parallelize."
        )
