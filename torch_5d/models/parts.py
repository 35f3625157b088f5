"""A model's parts, found by its spec."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core import compat, linear
from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside, matching
from torch_5d.core.patch import parameter_slots
from torch_5d.core.segments import ENTRY
from torch_5d.expert.layer import expert_count
from torch_5d.models import hf
from torch_5d.models.adapter import Adapter
from torch_5d.models.spec import ModelSpec, registered
from torch_5d.tensor.plan import TensorPlan


class Parts:
    """Finding them changes nothing."""

    def __init__(self, model: nn.Module, spec: ModelSpec | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise PlanError(f"The model is a {type(model).__name__}, not an nn.Module.")
        if not isinstance(spec, ModelSpec | None):
            raise PlanError(f"spec is a {type(spec).__name__}, not a ModelSpec.")
        if any(isinstance(p, DTensor) for p in model.parameters()) or "consumed_by_parallelize" in vars(
            model
        ):
            raise PlanError("The model is already parallel. Pass one that was freshly built or loaded.")
        spec = spec or registered(model)
        known = spec is None and hf.is_transformers(model) and hf.is_known(model)
        self.model, self.spec = model, (spec := hf.spec(model) if known else spec or _no_spec(model))
        self.known = known
        self.embedding: Any = self._one(spec.embedding, "embedding")
        self.head: Any = self._one(spec.head, "head")
        self.norm = self._one(spec.norm, "norm") if spec.norm else None
        self.container = self._one(spec.blocks, "blocks")
        self.blocks: dict[str, nn.Module] = {
            f"{spec.blocks}.{key}": block for key, block in compat.children(self.container).items()
        }
        self.exit = len(self.blocks) + 1
        names = matching(model, spec.experts, "The spec's experts") if spec.experts else []
        self.experts = {name: model.get_submodule(name) for name in names}
        self.expert_counts = [expert_count(module, name) for name, module in self.experts.items()]
        self._check()
        ends = [spec.embedding, spec.head, spec.norm or spec.head]
        self.tensor = TensorPlan(model, spec.tensor_plan, list(self.blocks), ends)

    def _one(self, name: str, field: str) -> nn.Module:
        found = matching(self.model, name, f"The spec's {field}")
        if found != [name]:
            raise PlanError(f"The spec's {field} is the pattern {name!r}. Give one module's name.")
        return self.model.get_submodule(name)

    def _check(self) -> None:
        if not self.blocks:
            raise PlanError(f"{self.spec.blocks} holds no blocks. Name the ModuleList that does.")
        if not isinstance(self.embedding, nn.Embedding) or not linear.is_plain(self.head):
            raise PlanError(
                f"The embedding must be an nn.Embedding and the head an nn.Linear, but they are a "
                f"{type(self.embedding).__name__} and a {type(self.head).__name__}."
            )
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding) and (
                module.max_norm or module.scale_grad_by_freq or module.sparse
            ):
                raise PlanError(f"{name} uses max_norm, scale_grad_by_freq or sparse. Turn that off.")
            if isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
                raise PlanError(f"{name} is a batch norm, whose result would depend on the layout.")
        for name in self.experts:
            if not inside(name, self.blocks):
                raise PlanError(f"The spec's experts match {name}, which is not inside a block.")

    def adapter(self) -> Adapter:
        if hf.is_transformers(self.model) and getattr(self.model, "_supports_attention_backend", False):
            return hf.TransformersAdapter(self.model, verified=self.known)
        return Adapter(self.model)

    def segment(self, name: str) -> int:
        """Which segment the parameter or buffer `name` belongs to."""
        if name.startswith(prefix := f"{self.spec.blocks}."):
            return self._segments.get(name.removeprefix(prefix).partition(".")[0], ENTRY)
        return self.exit if inside(name, (self.spec.norm or "", self.spec.head)) else ENTRY

    @cached_property
    def _segments(self) -> dict[str, int]:
        return {key: i + 1 for i, key in enumerate(compat.children(self.container))}

    def costs(self, experts_per_token: int) -> dict[int, float]:
        """Each segment's multiplications for a token, by its weights."""
        share = {
            module: min(1.0, experts_per_token / count)
            for module, count in zip(self.experts.values(), self.expert_counts, strict=True)
        }
        costs: dict[int, float] = defaultdict(float)
        for name, (module, _), weight in parameter_slots(self.model):
            if not isinstance(module, nn.Embedding):
                costs[self.segment(name)] += weight.numel() * share.get(module, 1.0)
        return costs


def _no_spec(model: nn.Module) -> ModelSpec:
    raise PlanError(
        f"There is no spec for {type(model).__name__}. Describe it with register({type(model).__name__}, "
        f"ModelSpec(...)). These causal language models in transformers need none: {', '.join(hf.FAMILIES)}."
    )


def sharding_plan(model: nn.Module) -> dict[str, ParallelStyle]:
    """The model's tensor plan, for upstream's `parallelize_module`. Its logits stay whole."""
    return Parts(model).tensor.styles()
