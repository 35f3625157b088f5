"""`extend`: a trainer's config with our parts in it."""

import copy
from typing import Any

from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config.transform import convert_config_type
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common.attention import Attention
from torchtitan.models.common.moe import BatchWiseLoadBalanceLoss, MoE

from torch_5d.core.errors import PlanError, suggest
from torch_5d.titan import release
from torch_5d.titan.settings import OPTIONS, Settings
from torch_5d.titan.v0_4 import moe, pipeline, ring
from torch_5d.titan.v0_4.model import MODELS, Extras


def extend(config: Any, *, schedule: str | None = None, **keys: Any) -> Any:
    """A copy of a finished `Trainer.Config`, with our ring, dispatch and schedules.

    Args:
        schedule: One of ours, in the place of `parallelism.pipeline_parallel_schedule`.
        keys: As in a recipe's `[torch_5d]`: `context`, `ranks_per_node`, `chunks`, `stage_layers`,
            `schedule_depth` and `schedule_memory`.
    """
    for key in keys.keys() - OPTIONS:  # Node limits and balancing are keys of the model's own config.
        raise PlanError(f"extend takes no {key}. {suggest(key, OPTIONS)}")
    if type(config.model) not in MODELS:
        raise PlanError(
            f"The plug-in extends a plain llama3, qwen3 or deepseek_v3, once. This is {type(config.model)}."
        )
    (settings := Settings(**keys)).check()
    config = copy.deepcopy(config)
    if config.debug.spmd_typechecking or config.dist_moe_runtime is not None:
        raise PlanError("The plug-in takes neither debug.spmd_typechecking nor dist_moe_runtime. Unset them.")
    config.training.disable_cuda_graphs = True  # Tiles, counts and messages are decided on the host.
    model = config.model = convert_config_type(config.model, MODELS[type(config.model)])
    model.torch_5d = Extras(settings, schedule, config.debug.seed, config.loss)
    sharded = config.parallelism.context_parallel_degree > 1
    if sharded:
        config.parallelism.context_parallel_load_balancer = HeadTailCPLoadBalancer.Config()
    if sharded or release.device_type() == "cpu":
        for _, attention, _, _ in list(model.traverse(Attention.Config)):
            attention.inner_attention = ring.replacing(attention.inner_attention, settings, sharded)
    for _, layer, _, _ in list(model.traverse(MoE.Config)):
        layer.routed_experts = moe.replacing(layer.routed_experts, settings)
    if config.parallelism.pipeline_parallel_degree > 1:
        _pipe(config, schedule, settings)
    return config


def _pipe(config: Any, schedule: str | None, settings: Settings) -> None:
    table, _ = pipeline.plan(config.parallelism, len(config.model.layers), schedule, settings)
    if any(len(ranks) > 1 for ranks in table.placement) and (
        config.training.enable_cpu_offload or any(config.model.traverse(BatchWiseLoadBalanceLoss.Config))
    ):
        raise PlanError(
            "dualpipe takes neither CPU offloading nor a batch-wise balance loss. Use dualpipe-v."
        )
    # The schedule builds the real loss. The trainer would tie a chunked one to a head that it may not hold.
    config.loss = CrossEntropyLoss.Config()
