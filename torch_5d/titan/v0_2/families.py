"""torchtitan's three models, and the steps of their own `parallelize_fn` that we keep."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torchtitan.models import deepseek_v3, llama3, qwen3
from torchtitan.models.deepseek_v3.infra import parallelize as deepseek_steps
from torchtitan.models.llama3.infra import parallelize as llama_steps
from torchtitan.models.qwen3.infra import parallelize as qwen_steps

from torch_5d.core.errors import PlanError, suggest
from torch_5d.titan.settings import Settings


@dataclass(frozen=True)
class Family:
    package: ModuleType
    steps: ModuleType
    apply_tp: Callable[..., None]  # to all but the layers of experts
    balances: bool = False  # whether torchtitan moves its experts' bias


FAMILIES = {
    "llama3": Family(llama3, llama_steps, llama_steps.apply_tp),
    "qwen3": Family(qwen3, qwen_steps, partial(qwen_steps.apply_non_moe_tp, enable_async_tp=False)),
    "deepseek_v3": Family(deepseek_v3, deepseek_steps, deepseek_steps.apply_non_moe_tp, balances=True),
}


def family_of(job: Any) -> Family:
    if (name := job.model.name) not in FAMILIES:
        raise PlanError(f"The torch-5d plug-in has no model.name {name!r}. {suggest(name, FAMILIES)}")
    return FAMILIES[name]


def settings_of(job: Any) -> Settings:
    """A recipe with no `job.custom_config_module` has no section of ours."""
    return getattr(job, "torch_5d", None) or Settings()


def data_sections(job: Any) -> dict[str, Any]:
    return {"training": job.training} | ({"validation": job.validation} if job.validation.enable else {})


def has_experts(args: Any) -> bool:
    return bool(getattr(args, "moe_enabled", args.n_layers > getattr(args, "n_dense_layers", args.n_layers)))
