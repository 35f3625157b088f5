"""Subclasses of torchtitan's models, whose `pipeline` is ours."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torchtitan.distributed.spmd_types import set_current_spmd_mesh
from torchtitan.models.deepseek_v3.model import DeepSeekV3Model
from torchtitan.models.llama3.model import Llama3Model
from torchtitan.models.qwen3.model import Qwen3Model

from torch_5d.titan import release, stages, weights
from torch_5d.titan.settings import Settings
from torch_5d.titan.v0_4 import moe, pipeline


@dataclass
class Extras:
    """What the model needs of `extend`'s arguments and of the trainer's config."""

    settings: Settings = field(default_factory=Settings)
    schedule: str | None = None
    seed: int | None = None
    loss: Any = None


def _extended(base: Any) -> Any:
    class Model(base):
        @dataclass(kw_only=True, slots=True)
        class Config(base.Config):
            torch_5d: Extras = field(default_factory=Extras)

        def parallelize(self, *, parallelism_context: Any, whole: Any = None, **options: Any) -> Any:
            if release.device_type() == "cpu" and dist.get_world_size() > 1:
                self.whole = [whole or copy.deepcopy(self)]  # In a list, or it would be a submodule.
            with parallelism_context.activate_spmd():
                for module in self.modules():
                    if isinstance(module, moe.Dispatched):
                        module.connect()
            super().parallelize(parallelism_context=parallelism_context, **options)
            weights.sum_gradients(self)
            return self

        def init_weights(self, **options: Any) -> None:
            super().init_weights(**options)
            for whole in getattr(self, "whole", ()):
                weights.initialise_as_one_process(
                    self, partial(_initialised, whole), self.config.torch_5d.seed
                )

        def pipeline(self, *, device: Any, model_config: Any, loss_fn: Any, **options: Any) -> Any:
            """Every rank claims the first and the last stage, and so has the inputs and the loss."""
            context, extras = options["parallelism_context"], self.config.torch_5d
            table, names = pipeline.plan(
                options["parallelism"], len(self.layers), extras.schedule, extras.settings
            )
            group = context.get_mesh("pp").get_group()
            held = [s for s, ranks in enumerate(table.placement) if group.rank() in ranks]
            parts: dict[int, Any] = {s: stages.cut(self, names[s]) for s in held}
            for part in parts.values():
                part.parallelize(whole=self, **options)
            schedule = pipeline.Schedule(table, parts, loss_fn, group, device)
            schedule.configure(extras.loss.build(), context)
            return schedule, schedule.owns, True, True

    Model.__name__, Model.Config.__qualname__ = base.__name__, base.Config.__qualname__
    return Model


def _initialised(model: Any) -> nn.Module:
    whole = copy.deepcopy(model).to_empty(device="cpu")
    with set_current_spmd_mesh(None):
        whole.init_weights()
    return whole


MODELS = {base.Config: _extended(base) for base in (Llama3Model, Qwen3Model, DeepSeekV3Model)}
