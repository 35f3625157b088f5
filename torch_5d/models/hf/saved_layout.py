"""How transformers lays a model out on disk: its config, its ties, and the reverse of its weight mapping."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from torch_5d.core import hf_compat

# transformers acts on these while it builds a model, and may then download code.
_ACTIVE = ("attn_implementation", "experts_implementation", "quantization_config", "distributed_config")


def classes(class_name: str, model_type: Any) -> tuple[Any, Any]:
    """transformers' own classes of model and config, or None. A name from a file imports nothing else."""
    import transformers

    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    config = transformers.CONFIG_MAPPING[model_type] if known else None
    model = getattr(transformers, class_name, None) if config else None
    is_model = isinstance(model, type) and issubclass(model, transformers.PreTrainedModel)
    return model if is_model else None, config


def config_of(config_class: Any, settings: dict[str, Any]) -> Any:
    return config_class.from_dict(_inert(settings))


def _inert(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _inert(x) for key, x in settings.items() if not str(key).endswith(_ACTIVE)}


def skeleton(model_class: Any, config_class: Any, settings: dict[str, Any]) -> Any:
    """The model that `from_pretrained` will build, on the meta device. None if a config is not enough."""
    parameters = list(inspect.signature(model_class).parameters.values())[1:]
    if any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        return None
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return hf_compat.from_config(
            model_class, config_of(config_class, settings), attn_implementation="eager"
        )


def generation_json(settings: dict[str, Any]) -> str:
    from transformers import GenerationConfig

    return GenerationConfig.from_dict(_inert(settings)).to_json_string(keys_to_pop=["compile_config"])


def stays_in_fp32(model: Any, name: str) -> bool:
    return any(re.search(key, name) for key in hf_compat.always_fp32(model))


def is_saved(model: Any, name: str) -> bool:
    return name not in hf_compat.never_saved(model)


def conversion_groups(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The names that must be converted together. The first group needs only renaming."""
    loading = hf_compat.model_loading()
    mapping = hf_compat.conversion_mapping(model, add_legacy=False)[::-1]
    converters: list[Any] = [x.reverse_transform() for x in mapping if isinstance(x, loading.WeightConverter)]
    groups: dict[str | None, list[str]] = defaultdict(list, {None: []})
    for name in names:
        key, pattern = loading.apply_converters(name, converters)
        groups[None if pattern is None else key].append(name)
    return list(groups.values())


def revert(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """As `save_pretrained` writes them. The values need only act like tensors."""
    return hf_compat.model_loading().revert_weight_conversion(model, tensors)


def limit_nodes(config: Any, nodes: int, reach: int, top_k: int, has_bias: bool) -> bool:
    """Makes `config` choose experts as a `Routing` did, if it can."""
    config = config.get_text_config()
    has_groups = hasattr(config, "n_group") and hasattr(config, "topk_group")
    if reach >= min(nodes, top_k):  # The best experts then lie within reach anyway.
        if has_groups and (config.topk_group or 1) < (config.n_group or 1):
            config.n_group = config.topk_group = 1
        return True
    # The families with a bias score a group by its best two experts.
    if expressible := has_groups and has_bias and -(-top_k // reach) == 2:
        config.n_group, config.topk_group = nodes, reach
    return expressible
