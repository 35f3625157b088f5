"""Train specs under torchtitan's own names, each its own with five hooks replaced."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torchtitan import models
from torchtitan.components.optimizer import build_optimizers
from torchtitan.components.validate import Validator
from torchtitan.distributed.context_parallel import prepare_context_parallel_input
from torchtitan.protocols.train_spec import register_train_spec

from torch_5d.core.errors import PlanError, suggest
from torch_5d.titan.v0_2 import checks, moe, pipeline
from torch_5d.titan.v0_2.families import FAMILIES, family_of
from torch_5d.titan.v0_2.parallelize import parallelize


class Flavors(Mapping[str, Any]):
    """Copies of a model's arguments, which meet our checks when the trainer fits them to the job."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        self.own = own

    def __getitem__(self, flavor: str) -> Any:
        if flavor not in self.own:
            raise PlanError(f"There is no model.flavor {flavor!r}. {suggest(flavor, self.own)}")
        args = copy.deepcopy(self.own[flavor])

        def update(job: Any) -> None:
            del args.update_from_config
            checks.fit_arguments(args, job, dist.get_world_size())

        args.update_from_config = update
        return args

    def __contains__(self, flavor: object) -> bool:
        return flavor in self.own

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)


def _optimizers(parts: Any, config: Any, dims: Any) -> Any:
    ties = parts.schedule.ties if isinstance(parts, pipeline.StageParts) else None
    hidden = [weight for _, head in ties.shadows for weight in head.parameters()] if ties else []
    for weight in hidden:
        weight.requires_grad_(False)
    optimizers = build_optimizers(parts, config, dims)
    for weight in hidden:
        weight.requires_grad_(True)
    if ties:
        ties.copy_to_owners()  # A tied weight starts as the head's initialiser leaves it.
        optimizers.register_step_post_hook(lambda *_: ties.copy_to_shadows())  # Both names are saved.
    optimizers.register_step_pre_hook(lambda *_: moe.update_biases(parts, dims))
    return optimizers


class _Validator(Validator):
    """torchtitan's divides by one context rank's tokens, and makes masks that our attention does not take."""

    def __init__(self, *, parallel_dims: Any, **rest: Any) -> None:
        self.dims = parallel_dims
        # To the count of tokens, context ranks are data ranks.
        seen = SimpleNamespace(
            pp_enabled=parallel_dims.pp_enabled,
            cp_enabled=False,
            dp_enabled=parallel_dims.dp_cp_enabled,
            dp_cp_enabled=parallel_dims.dp_cp_enabled,
            get_mesh=lambda _: parallel_dims.get_mesh("loss"),
            get_optional_mesh=parallel_dims.get_optional_mesh,
        )
        super().__init__(parallel_dims=seen, **rest)

    def post_dataloading_process(self, input_dict: Any, labels: Any, model_parts: Any) -> Any:
        if model_parts[0].model_args.attn_type != "sdpa":
            return super().post_dataloading_process(input_dict, labels, model_parts)
        inputs, kwargs = input_dict["input"], dict[str, Any]()
        if self.dims.cp_enabled:
            inputs, labels, kwargs = prepare_context_parallel_input(
                inputs, labels, kwargs, self.dims.get_mesh("cp"), inputs.device
            )
        return inputs, labels, {}, kwargs


def register() -> None:
    for name, family in FAMILIES.items():
        own = family.package.get_train_spec()
        spec = dataclasses.replace(
            own,
            model_args=Flavors(own.model_args),
            parallelize_fn=parallelize,
            pipelining_fn=pipeline.pipeline,
            build_optimizers_fn=_optimizers,
            build_validator_fn=_Validator,
        )
        register_train_spec(name, spec)
    # Another model would train without the plug-in, and ignore its keys. The tokenizer is built first.
    for name in models._supported_models - FAMILIES.keys():
        register_train_spec(name, dataclasses.replace(spec, build_tokenizer_fn=family_of))
