"""Every private name of transformers, PEFT and datasets that the package uses.

None of them is imported until a function needs it.
"""

import inspect
import sys
from typing import Any

MODELS = "transformers.models."  # the package with each family's own code
LOSS_FUNCTION = "_loss_function"  # where a model keeps a loss that the user assigned
FROM_MODEL_CONFIG = "_from_model_config"  # marks a generation config that is derived from config.json
INITIALISED = "_is_hf_initialized"
USES_KERNELS = "_use_kernels"  # whether `train()` and `eval()` give modules the hub's kernels anew
INIT_WEIGHTS = "_init_weights"
GEMMA_NORM = "_norm"  # the method that normalises, before the weight
LAST_TOKEN = "last_non_pad_token"  # the variable by which a decoder's forward picks a row's score
ADAPTER_SWITCHES = "_disable_adapters", "_active_adapter"  # which of a PEFT layer's adapters run
RWKV_RESCALE = "_rescale_layers"
GEMMA_LAST_TOKENS = "_maybe_slice_kv_shared_inputs"  # between blocks, keeps those whose logits are wanted

# Where the libraries' own hooks and wrappers come from. These collect outputs only when asked, or make the
# embeddings require a gradient.
IDLE_HOOKS = "transformers.utils.", "transformers.modeling_utils", "peft.peft_model", "peft.utils."
ACTIVATIONS = {
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}
_CLASSES = {
    "PreTrainedModel": ("transformers.modeling_utils", "PreTrainedModel"),
    "PeftModel": ("peft.peft_model", "PeftModel"),
    "BaseTunerLayer": ("peft.tuners.tuners_utils", "BaseTunerLayer"),
    "LoraLinear": ("peft.tuners.lora", "Linear"),
    "TrainableTokensLayer": ("peft.tuners.trainable_tokens", "TrainableTokensLayer"),
    "TrainableTokensWrapper": ("peft.utils.other", "TrainableTokensWrapper"),
    "ModulesToSaveWrapper": ("peft.utils.other", "ModulesToSaveWrapper"),
}


def is_a(module: object, kind: str) -> bool:
    """Nothing can be an instance of a class that was never imported, so this imports nothing."""
    place, name = _CLASSES[kind]
    return isinstance(module, getattr(sys.modules.get(place), name, ()))


def modeling_module(family: str) -> str:
    return f"{MODELS}{family}.modeling_{family}"


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return model_class._from_config(config, **options)


def multimodal_classes() -> tuple[Any, ...]:
    """Tables from a model_type to the name of its class that generates text from more than text."""
    from transformers.models.auto import modeling_auto as auto

    return auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES


def tower_output(**fields: Any) -> Any:
    """What a model's `get_image_features` returns."""
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    return BaseModelOutputWithPooling(**fields)


def stock_loss(loss_type: str) -> Any:
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(loss_type, LOSS_MAPPING["ForCausalLM"])


def supports_attention_backend(model: Any) -> bool:
    return getattr(model, "_supports_attention_backend", False)


def names_attention(config: Any) -> bool:
    return hasattr(config, "_attn_implementation")


def attention(config: Any) -> str | None:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def deepseek_expansion() -> Any:
    """The method that makes keys and values of MLA's latents, if this release has it."""
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

    return getattr(DeepseekV3Attention, "expand_kv", None)


def torch_fallback(kernel: Any) -> Any:
    """The plain function inside a modeling file's kernel, which `kernels` makes a module of."""
    if inspect.isfunction(forward := getattr(type(kernel), "forward", None)):
        kernel = inspect.getclosurevars(forward).nonlocals.get("func", kernel)
    return inspect.unwrap(kernel)


def has_own_gate(experts: Any) -> bool:
    gate = getattr(experts, "_apply_gate", None)
    return gate is not None and gate.__name__ != "_default_apply_gate"


def apply_gate(experts: Any, x: Any) -> Any:
    return experts._apply_gate(x)


def apply_post_expert_norm(experts: Any, y: Any, chosen: Any) -> Any:
    return experts._apply_post_expert_norm(y, chosen)


def was_loaded(model: Any) -> bool:
    """Whether `from_pretrained` made it."""
    return hasattr(model, "_weight_conversions")


def always_fp32(model: Any) -> list[str]:
    """Patterns of the weights that stay in fp32 beside any 16-bit dtype."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def fp32_beside_fp16(model: Any) -> list[str]:
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def never_saved(model: Any) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


def optional_keys(model: Any) -> list[str]:
    """Patterns of the names that a checkpoint may lack."""
    return list(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def ignored_keys(model: Any) -> list[str]:
    """Patterns of the names that a checkpoint may have besides the model's."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def drop_ignored_keys(model: Any, report: Any) -> None:
    model._adjust_missing_and_unexpected_keys(report)


def model_loading() -> Any:
    """The module that renames and converts stored weights."""
    from transformers import core_model_loading

    return core_model_loading


def conversion_mapping(model: Any, **options: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, **options)


def chat_template_renderer() -> Any:
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def open_dataset_file(url: str) -> Any:
    """With the hub's token, and its retries."""
    from datasets.utils.file_utils import xopen

    return xopen(url, "rb")
