"""What a checkpoint records of the model besides its tensors, so that it can be told apart and exported."""

from typing import Any

from torch_5d.checkpoint import values
from torch_5d.checkpoint.local_state import LocalState
from torch_5d.config.repository import CONFIG, GENERATION
from torch_5d.expert.routing import BIAS, Router
from torch_5d.models.hf import peft_files, provenance, tensor_names
from torch_5d.weights import carried
from torch_5d.weights.safetensors_io import DTYPE_NAMES

# With any of these changed, tensors of the same names and shapes mean something else.
_MEANING = ("model_type", "num_attention_heads", "num_key_value_heads")


def describe(own: LocalState) -> dict[str, Any]:
    base = peft_files.base(own.module)
    carries = carried.of(own.module)
    found: dict[str, Any] = {"class": type(base).__name__, "run": carries.run}
    if carries.script:
        found["script"] = carries.script
    if carries.unmarked:
        found["unmarked"] = True
    widened = [
        (x.name, x.weight.model_dtype) for x in own.held if x.weight and x.weight.model_dtype != x.dtype
    ]
    if widened:
        found["dtypes"] = {name: DTYPE_NAMES[dtype] for name, dtype in widened}
    tokens = carries.record.get("vocab_size")
    resized = bool(tokens) and tokens != provenance.vocabulary(base.config)
    if carries.record:
        found["source"] = carries.record | {"resized": resized}
    if tensor_names.is_transformers(base):
        found["meaning"] = _meaning(own.config)
        found["config"] = _encoded(own.config.to_dict())
        if (generation := getattr(base, "generation_config", None)) is not None:
            found["generation_config"] = _encoded(generation.to_diff_dict())
            stored, config = carries.values(GENERATION), carries.values(CONFIG) or {}
            found["generation_changes"] = _encoded(provenance.generation_changes(base, stored, config))
    if own.parallel is not None:
        theirs = [x for x in own.parallel.routers if not x.own_choice and not isinstance(x.module, Router)]
        for routed in theirs[:1]:
            routing = routed.routing
            found["routing"] = {
                "nodes": routing.nodes or 1,
                "reach": routing.reach,
                "top_k": routed.rule.top_k,
            }
    if base is not own.module:
        trained = [x.name for x in own.held if x.weight and x.weight.trainable]
        trained += [x.name for x in own.held if x.tensor is not None and x.tensor.requires_grad]
        if own.parallel is not None and any(x.routing.bias_rate for x in own.parallel.routers):
            trained += [x.name for x in own.held if x.name.endswith(BIAS)]
        forms = {name: (x.dtype, x.layout.shape) for x in own.held for name in x.names}
        found["adapters"] = _encoded(peft_files.adapters(own.module, forms, resized))
        found["trained"] = sorted(set(trained))
        if carries.base:
            found["base"] = carries.base
    return found


def adapter_names(own: LocalState) -> set[str]:
    """Of a PEFT model's tensors apart from its frozen base, with any that its adapters' files hold."""
    found = describe(own)
    names = {name for adapter in decoded(found["adapters"]).values() for name in adapter["tensors"].values()}
    names.update(found["trained"])
    own_names = (x for x in own.held if not (x.is_parameter and peft_files.base_name(own.module, x.name)))
    return {x.name for x in own.held if names.intersection(x.names)} | {x.name for x in own_names}


def _encoded(settings: dict[str, Any]) -> Any:
    """A setting that JSON cannot hold stops an export, and must not stop a checkpoint."""
    try:
        encoded = values.encode(settings, "config", tensors := dict[str, Any]())
    except ValueError:
        return None
    return None if tensors else encoded


def decoded(value: Any) -> Any:
    return values.decode(value, dict[str, Any]().__getitem__)


def _meaning(config: Any) -> dict[str, Any]:
    return {key: x for key in _MEANING if isinstance(x := getattr(config, key, None), str | int)}


def difference(saved: dict[str, Any], config: Any) -> str | None:
    theirs = saved.get("meaning", {})
    for key, value in _meaning(config).items():
        if theirs.get(key, value) != value:
            return f"it has {key}={theirs[key]!r}, and this model {value!r}"
    return None
