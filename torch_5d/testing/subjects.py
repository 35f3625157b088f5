"""From what the user has to a model that is small enough to check."""

import copy
import math
import warnings
from typing import Any

import torch
from torch import nn

from torch_5d._parallelize import validate
from torch_5d.config.source import build_model
from torch_5d.core.errors import PlanError, one_line
from torch_5d.expert.routing import Routing
from torch_5d.models import inventory
from torch_5d.models.adapter import ModelAdapter
from torch_5d.models.hf.shrink import shrink
from torch_5d.models.hf.structure import head_of
from torch_5d.models.parts import ModelParts
from torch_5d.models.spec import ModelSpec
from torch_5d.plan import resolve
from torch_5d.runtime.stage_plan import StagePlan, cut_stages
from torch_5d.testing.layouts import CheckedLayout

MAX_PARAMETERS = 20_000_000
MAX_BLOCKS = 24


def count(model: nn.Module) -> int:
    return sum(x.numel() for x in model.parameters())


def stages_of(model: nn.Module, spec: ModelSpec | None, layout: CheckedLayout) -> StagePlan:
    """Refuses what `parallelize` would for the model's sizes, which a shrunk copy may not share."""
    parts, mesh = ModelParts(model, spec), layout.mesh
    # Deriving a spec at full size takes up to a minute. The copy has the same one, unless it gains heads.
    if parts.derived and mesh["tp"] <= _heads(parts.core):
        plan = resolve(layout.plan, mesh, layout.ranks)
        inventory.parameters(parts, {}, plan)
        return cut_stages(plan, mesh["pp"], parts.costs(ModelAdapter.experts_per_token), len(parts.blocks))
    with warnings.catch_warnings(action="ignore"):  # The ranks will give them.
        return validate(model, layout.mesh, layout.without("param_dtype").plan, spec).stages


def _heads(model: Any) -> float:
    return getattr(model.config.get_text_config(), "num_attention_heads", None) or math.inf


def copied(model: nn.Module) -> nn.Module:
    if (size := count(model)) > MAX_PARAMETERS:
        raise PlanError(
            f"The model has {size:,} parameters, and the check takes {MAX_PARAMETERS:,}. Build a narrow one "
            "with a few blocks, or for a model in transformers pass its config, which is shrunk."
        )
    if any(x.is_meta for x in (*model.parameters(), *model.buffers())):
        raise PlanError(
            "The model is on the meta device, where one process cannot run it. Build it on the CPU."
        )
    if not any(x.requires_grad for x in model.parameters()):
        raise PlanError("No weight of the model has requires_grad, so there is no gradient to compare.")
    return copy.deepcopy(model).to("cpu").float().eval()


def build(config: Any, device: str) -> Any:
    """The encoder or the generating model that the config names, or else its causal language model."""
    import transformers

    with torch.device(device), torch.random.fork_rng([]):
        if not (head := head_of(config.architectures or ())):
            return build_model(config, torch.float32)
        auto = getattr(transformers, f"AutoModel{head}")
        try:
            return auto.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)
        except Exception as error:  # Each class fails in its own way.
            raise PlanError(
                f"transformers cannot build this {config.model_type}: {one_line(error)}"
            ) from None


def shrunk(
    config: Any, spec: ModelSpec | None, stages: StagePlan, layout: CheckedLayout
) -> tuple[nn.Module, CheckedLayout]:
    """A small model for `layout`, which runs in place of the one that has `stages` at full size."""
    plan, tp = layout.plan, layout.mesh["tp"]
    layers = list(plan.stage_layers or ())
    least = min((n for n in layers if n), default=0)
    layers = [min(n, 1 + (n > least)) for n in layers]
    uneven = layout.mesh["pp"] * (stages.plan.chunks or 1) + 1
    blocks = sum(layers) or min(uneven, MAX_BLOCKS, sum(stages.layers))
    vocabulary = 96 + (getattr(config.get_text_config(), "vocab_size", 0) or 0) % tp
    routing = plan.routing or Routing()  # Its nodes must divide the experts, and leave a token two.
    nodes = routing.nodes or 1
    groups = math.lcm(plan.ep, nodes * (2 if routing.reach == 1 < nodes else 1))
    model = build(shrink(config, blocks=blocks, tp=tp, ep=groups, vocabulary=vocabulary), "cpu")
    if layers:  # The copy has a block of each kind, which may be more than was asked for.
        layers[layers.index(max(layers))] += len(ModelParts(model, spec).blocks) - blocks
        layout = layout.replace(stage_layers=layers)
    return copied(model), layout
