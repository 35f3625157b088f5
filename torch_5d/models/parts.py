"""A model's parts, found by its spec."""

import dataclasses
from collections import defaultdict
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from torch_5d.core import compat, hf_compat, linear, versions
from torch_5d.core.errors import PlanError
from torch_5d.core.names import inside, matching
from torch_5d.core.patch import Slot, is_from, parameter_slots, patched
from torch_5d.core.segments import ENTRY
from torch_5d.expert.expert_formats import expert_count
from torch_5d.models import auxiliary
from torch_5d.models.adapter import ModelAdapter
from torch_5d.models.hf import families, lora, precision, structure
from torch_5d.models.hf.adapter import OURS, TransformersAdapter
from torch_5d.models.hf.structure import Task
from torch_5d.models.spec import ModelSpec, registered
from torch_5d.models.vision.spec import Vision
from torch_5d.tensor.plan import TensorPlan

_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "torch_5d.")


class ModelParts:
    """Finding them changes nothing.

    A spec is the user's, or that of a family that we have `known` to be exact, or else `derived`. Then
    `derive` still has to find the tensor plan, and the probe which weights are `late` or `unused`.
    """

    def __init__(self, model: nn.Module, spec: ModelSpec | None = None) -> None:
        _check_given(model, spec)
        self.model, (prefix, self.core) = model, lora.core(model)
        spec, from_transformers = spec or registered(self.core), families.is_transformers(self.core)
        if from_transformers:
            versions.require("transformers")
        self.known = spec is None and from_transformers and families.is_known(self.core)
        self.derived = spec is None and from_transformers and not self.known
        self.task = structure.task(self.core) if self.derived or self.known else Task.NEXT
        self.late: set[str] = set()  # used after the last block, though in neither the norm nor the head
        self.unused = lora.replaced(model)  # weights that the forward never reads
        self.vision: Vision | None = None  # how it takes images, once that has been tried
        self._kept: dict[torch.dtype | None, set[Slot]] = {}
        self.wrapped = bool(unwrapped := lora.unwrapped(model))
        with patched(unwrapped):
            if spec is None:
                spec = (families.spec if self.known else structure.spec if self.derived else _no_spec)(
                    self.core
                )
            spec = _prefixed(spec, prefix)
            ends = [self._one(getattr(spec, key), key) for key in ("embedding", "head", "blocks")]
            ends += [self._one(spec.norm, "norm")] if spec.norm else []
            experts = matching(model, spec.experts, "The spec's experts") if spec.experts else []
            experts = structure.experts(model, spec.blocks) if self.derived else experts
            blocks = [f"{spec.blocks}.{key}" for key in compat.children(model.get_submodule(spec.blocks))]
            self.auxiliary = auxiliary.find(model, spec.blocks)
            self.twins = auxiliary.twins(self.auxiliary, {name: model.get_submodule(name) for name in blocks})
            experts = list(auxiliary.mirrored(dict.fromkeys(experts), self.twins))
            # Those with twins are changed first, since their styles read the twins' attributes.
            self.tensor = TensorPlan(model, spec.tensor_plan, [*self.twins, *blocks], [*ends[:2], *ends[3:]])
        self.outer_embedding = ends[0]
        embedding, head = (lora.inner_name(model, name) for name in ends[:2])
        self.spec = dataclasses.replace(spec, embedding=embedding, head=head)
        self.embedding: Any = model.get_submodule(embedding)
        self.head: Any = model.get_submodule(head)
        self._outer_head, self.head_adapters = lora.around(model, head)
        self.norm = model.get_submodule(spec.norm) if spec.norm else None
        self.container = model.get_submodule(spec.blocks)
        self.blocks = {name: model.get_submodule(name) for name in blocks}
        self.exit = len(self.blocks) + 1
        self.experts = {
            name: model.get_submodule(name) for name in (lora.inner_name(model, n) for n in experts)
        }
        self.expert_counts = [expert_count(module, name) for name, module in self.experts.items()]
        self._check()
        self.tensor.vocabulary = [embedding] * (self.task is not Task.IMAGE) + [head] * self.cuts_head
        self.adapt_tensor_plan()
        self.tensor.input_columns = families.input_columns(model, self.tensor.regions) if self.known else {}

    @property
    def cuts_head(self) -> bool:
        """A classifier may have fewer classes than there are ranks, and is small."""
        return self.task is Task.NEXT or self.core.get_output_embeddings() is not None

    @cached_property
    def outputs(self) -> int:
        """The head's rows. PEFT builds a tied head with `out_features` and `in_features` swapped."""
        return len(self.head.weight)

    @cached_property
    def bypassed(self) -> list[str]:
        """The modules that a stage never calls to the end: the head, and all around it or the blocks."""
        paths = [name.split(".") for name in (self.spec.blocks, self.spec.head)]
        paths += [self.spec.norm.split(".")[:-1]] if self.spec.norm else []
        return sorted({".".join(path[:end]) for path in paths for end in range(len(path) + 1)})

    def adapt_tensor_plan(self) -> None:
        """From the names of the model without LoRA layers to those with them, and to blocks with twins."""
        model, plan = self.model, self.tensor
        tables = {key: x for key, x in vars(plan).items() if isinstance(x, dict | set)}
        vars(plan).update({key: auxiliary.mirrored(x, self.twins) for key, x in tables.items()})
        plan.linears = {n: s for item in plan.linears.items() for n, s in lora.styles(model, *item).items()}
        plan.regions = {lora.inner_name(model, name): style for name, style in plan.regions.items()}
        plan.slices = {name: x.renamed(partial(lora.inner_name, model)) for name, x in plan.slices.items()}
        plan.across = {lora.inner_name(model, a): lora.inner_name(model, b) for a, b in plan.across.items()}

    def _one(self, name: str, field: str) -> str:
        if matching(self.model, name, f"The spec's {field}") != [name]:
            raise PlanError(f"The spec's {field} is the pattern {name!r}. Give one module's name.")
        return name

    def _check(self) -> None:
        if not self.blocks:
            raise PlanError(f"{self.spec.blocks} holds no blocks. Name the ModuleList that does.")
        plain = linear.is_plain(self.head) or (self.derived and structure.is_linear(self.head))
        if not (plain and (self.task is Task.IMAGE or isinstance(self.embedding, nn.Embedding))):
            raise PlanError(
                f"The embedding must be an nn.Embedding and the head an nn.Linear, but they are a "
                f"{type(self.embedding).__name__} and a {type(self.head).__name__}"
                f"{' whose forward was replaced' * ('forward' in vars(self.head))}."
            )
        if not all(map(lora.trains_tokens, self.head_adapters)):
            raise PlanError(
                f"The head {self._outer_head} has an adapter, which the fused loss would miss. Take it out "
                "of target_modules. To train it, name it in modules_to_save."
            )
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding) and (
                module.max_norm or module.scale_grad_by_freq or module.sparse
            ):
                raise PlanError(f"{name} uses max_norm, scale_grad_by_freq or sparse. Turn that off.")
            # Towers for images or sound never run on text.
            runs = not self.derived or self.task is Task.IMAGE or inside(name, self.blocks)
            if runs and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm):
                raise PlanError(f"{name} is a batch norm, whose result would depend on the layout.")
        for name in self.experts:
            if not inside(name, {*self.blocks, *self.twins}):
                raise PlanError(f"The spec's experts match {name}, which is not inside a block.")

    def adapter(self, attention: str | None = OURS) -> ModelAdapter:
        """`attention` names an implementation for a model in transformers. None leaves it its own."""
        seam = families.is_transformers(self.core) and hf_compat.supports_attention_backend(self.core)
        if not (seam or self.derived):
            return ModelAdapter(self.core)
        adapter = TransformersAdapter(self.core, attention, self.task, self.embedding)
        adapter.by_token, adapter.verified = self.known, self.known and self._has_stock_blocks()
        return adapter

    def _has_stock_blocks(self) -> bool:
        """Whether the user has put no module or forward of their own into them."""
        return lora.is_plain(self.model) and not any(
            "forward" in vars(module) or not is_from(type(module).forward, _LIBRARIES)
            for module in self.container.modules()
        )

    def kept_in_fp32(self, dtype: torch.dtype | None) -> set[Slot]:
        if dtype not in self._kept:
            self._kept[dtype] = precision.kept_in_fp32(self.model, dtype)
        return self._kept[dtype]

    def segment(self, name: str) -> int:
        """Which segment the parameter or buffer `name` belongs to."""
        if name.startswith(prefix := f"{self.spec.blocks}."):
            return self._segments.get(name.removeprefix(prefix).partition(".")[0], ENTRY)
        last = name in self.late or inside(name, (self.spec.norm or "", self._outer_head, *self.auxiliary))
        return self.exit if last else ENTRY

    def segments(self, name: str) -> set[int]:
        """Those that use the parameter `name`."""
        embeds = any(module.uses_embeddings for module in self.auxiliary.values())
        return {self.segment(name), *[self.exit] * (embeds and inside(name, {self.outer_embedding}))}

    def twin_of(self, block: nn.Module) -> int | None:
        """For a block in an auxiliary loss, the number of the model's block that it is like."""
        names = (twin for name, twin in self.twins.items() if self.model.get_submodule(name) is block)
        return next(map(list(self.blocks).index, names), None)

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
            if not isinstance(module, nn.Embedding) and name not in self.unused:
                costs[self.segment(name)] += weight.numel() * share.get(module, 1.0)
        costs[self.exit] += self.head.weight.numel() * sum(x.head_passes for x in self.auxiliary.values())
        return costs


def _check_given(model: Any, spec: Any) -> None:
    if not isinstance(model, nn.Module):
        raise PlanError(f"The model is a {type(model).__name__}, not an nn.Module.")
    if not isinstance(spec, ModelSpec | None):
        raise PlanError(f"spec is a {type(spec).__name__}, not a ModelSpec.")
    if any(isinstance(p, DTensor) for p in model.parameters()) or "consumed_by_parallelize" in vars(model):
        raise PlanError("The model is already parallel. Pass one that was freshly built or loaded.")


def _prefixed(spec: ModelSpec, prefix: str) -> ModelSpec:
    """A spec may name the parts of the model inside a PeftModel."""
    if spec.blocks.startswith(prefix):
        return spec
    names = {key: prefix + x for key, x in vars(spec).items() if isinstance(x, str)}
    plan = {prefix + pattern: style for pattern, style in spec.tensor_plan.items()}
    return ModelSpec(**names, tensor_plan=plan)


def _no_spec(model: nn.Module) -> ModelSpec:
    raise PlanError(
        f"There is no spec for {type(model).__name__}. Describe it with register({type(model).__name__}, "
        "ModelSpec(...)). Models from transformers need none."
    )
