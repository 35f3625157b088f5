"""Refuses what a user did to a model that a stage would not repeat: some hooks, and computed weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_5d.core import compat, hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside
from torch_5d.core.patch import parameter_slots
from torch_5d.models.parts import ModelParts
from torch_5d.plan import Plan

_COMPUTES_WEIGHT = "torch.nn.utils."


class Hook(NamedTuple):
    module_name: str
    kind: str
    table: dict[int, Any]
    key: int


def hooks(model: nn.Module) -> Iterator[Hook]:
    """The user's own."""
    for name, module in model.named_modules():
        for kind, table in compat.hook_tables(module).items():
            for key, function in table.items():
                if not _defined_in(function, *hf_compat.IDLE_HOOKS, _COMPUTES_WEIGHT):
                    yield Hook(name, kind, table, key)


def _defined_in(function: Any, *packages: str) -> bool:
    return str(getattr(function, "__module__", "")).startswith(packages)


def global_hook_fault() -> str | None:
    """torch's own, as of `FlopCounterMode`, only note which module is running."""
    if (hook := next((x for x in compat.global_hooks() if not _defined_in(x, "torch.")), None)) is None:
        return None
    return (
        f"{getattr(hook, '__qualname__', type(hook).__name__)} is a global module hook, which would not run "
        "on the head or around the blocks. Register it on the blocks, or on modules inside them."
    )


def hook_fault(parts: ModelParts, plan: Plan, hook: Hook) -> str | None:
    """Why the hook would not run as it does in the plain model."""
    name = hook.module_name
    about = f"{name or 'The model'} has a {hook.kind}"
    if name in parts.bypassed:
        return (
            f"{about}, which would not run: stages call the blocks themselves, and the head is fused with "
            "the loss. Put it on a block, the embedding or the final norm, or change the logits in a loss_fn."
        )
    parent, _, own = name.rpartition(".")
    beside_shared = parts.known and hasattr(parts.model.get_submodule(parent), "shared_experts")
    of_input = hook.kind in ("forward pre-hook", "backward hook")
    sent_ahead = of_input and beside_shared and own in ("experts", "shared_experts")
    if inside(name, parts.experts) and name not in parts.experts:
        return f"{about}, which would not run: stacked experts are computed as one. Put it on their module."
    if sent_ahead and plan.ep * plan.expert_tp > 1:
        return (
            f"{about}, but shared experts start on the routed ones' input while it travels. Put it on "
            f"{parent}, or on a layer inside the shared experts."
        )
    if plan.compile and (name in parts.blocks or inside(name, parts.blocks)):
        return f"{about}, but all blocks share one compiled graph. Remove it, or use Plan(compile=False)."
    return None


def gradient_hook_fault(name: str, weight: Tensor) -> str | None:
    if not compat.has_gradient_hooks(weight):
        return None
    return (
        f"{name} has a hook on its gradient, which would not run: gradients are summed and sharded outside "
        "autograd. Remove it, and change .grad after forward_backward."
    )


def check(parts: ModelParts, plan: Plan, tp: int) -> None:
    faults = [global_hook_fault(), *(hook_fault(parts, plan, hook) for hook in hooks(parts.model))]
    faults += [gradient_hook_fault(name, weight) for name, _, weight in parameter_slots(parts.model)]
    if fault := next(filter(None, faults), None):
        raise PlanError(fault)
    for name, module in parts.model.named_modules():
        for key, x in (*vars(module).items(), *compat.buffers(module).items()):
            if isinstance(x, Tensor) and x.requires_grad and x.is_leaf:
                raise PlanError(
                    f"{f'{name}.{key}'.lstrip('.')} requires a gradient but is no parameter, so each rank "
                    "would get only a share of it. Make it an nn.Parameter, or detach it."
                )
        if key := _computed(module):
            _check_computed(parts, plan, tp, name, key)


def _computed(module: nn.Module) -> str | None:
    """Which of a layer's tensors is made from others, as by weight_norm, pruning or a parametrization."""
    made = {*compat.children(module).get("parametrizations", ())}
    made |= {key for key, x in vars(module).items() if isinstance(x, Tensor)}
    return next((key for key in ("weight", "bias") if key in made), None)


def _check_computed(parts: ModelParts, plan: Plan, tp: int, name: str, key: str) -> None:
    about = f"{name}.{key} is computed from other tensors, as by weight_norm or pruning"
    way_out = "Make it a plain parameter (prune.remove, remove_parametrizations, remove_weight_norm)"
    if name in (parts.spec.embedding, parts.spec.head):
        raise PlanError(f"{about}, which the embedding and the head do not support. {way_out}.")
    if tp > 1 and (name in parts.tensor.linears or (parts.derived and inside(name, parts.blocks))):
        raise PlanError(f"{about}, so tp={tp} cannot cut it. {way_out}, or use tp=1.")
    if plan.compile and inside(name, parts.blocks):
        raise PlanError(f"{about}, which a compiled block does not support. {way_out}, or use compile=False.")
