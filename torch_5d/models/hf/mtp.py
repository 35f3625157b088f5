"""Multi-token prediction, as DeepSeek-V3 trained it (arXiv 2412.19437, section 2.2), and its stored names.

Its tensors are named as in transformers' `MtpModel`, which drafts with them. Files have one of two layouts:

    appended    layers.61.{enorm, hnorm, eh_proj, shared_head.norm} and the block's own, after the last block
    apart       mtp.{pre_fc_norm_embedding, pre_fc_norm_hidden, fc, norm}, and the block in mtp.layers.0
"""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_5d.config.limits import MTP_DEPTHS
from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.models.auxiliary import AuxiliaryLoss, LossContext
from torch_5d.models.hf import structure

T = TypeVar("T")

NAME = "mtp"
_OURS = re.compile(r"mtp\.layers\.(\d+)\.(enorm|hnorm|eh_proj|post_norm|mtp_block)\.(.*)")
_APPENDED = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
_APART = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
}
_COPIES = "embed_tokens.weight", "shared_head.head.weight"  # of the model's, in an appended layer


class PredictionLayer(nn.Module):
    def __init__(self, block: nn.Module, norm: nn.Module, width: int, configs: dict[int, Any]) -> None:
        super().__init__()
        self.enorm, self.hnorm, like = copy.deepcopy(norm), copy.deepcopy(norm), next(block.parameters())
        self.eh_proj = nn.Linear(2 * width, width, bias=False, device=like.device, dtype=like.dtype)
        self.mtp_block, self.post_norm = copy.deepcopy(block, dict(configs)), copy.deepcopy(norm)

    def forward(self, hidden: Tensor, embeddings: Tensor, context: LossContext) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        return self.post_norm(context.run_block(self.mtp_block, joined))


class MultiTokenPrediction(AuxiliaryLoss):
    """Layer k joins the hidden state at t to the embedding of token t + k, and predicts token t + k + 1.

    `weight` multiplies the mean of the layers' losses, and may be changed between steps.
    """

    uses_embeddings = True

    def __init__(self, model: Any, weight: float, depth: int) -> None:
        super().__init__()
        self.weight, self.head_passes = weight, depth
        block, norm = _like(model)
        configs = {id(x): x for module in model.modules() if (x := vars(module).get("config")) is not None}
        width = model.get_output_embeddings().weight.size(1)
        self.layers = nn.ModuleList(PredictionLayer(block, norm, width, configs) for _ in range(depth))
        self.requires_grad_().train(model.training)

    def forward(self, hidden: Tensor, context: LossContext) -> None:
        for ahead, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, context.embeddings(ahead), context)
            context.add_cross_entropy(hidden, ahead, self.weight / len(self.layers))


def _like(model: Any) -> tuple[nn.Module, nn.Module]:
    """The last block that attends as the config says that these layers do, and the final norm."""
    config, name = model.config.get_text_config(), structure.spec(model).blocks
    if hasattr(config, "mtp_hidden_states_first"):
        raise PlanError(
            f"{type(model).__name__} has a multi-token prediction of another build than DeepSeek-V3's, so "
            "transformers would misread the export. Write that as an AuxiliaryLoss of your own."
        )
    blocks, kinds = model.get_submodule(name), getattr(config, "layer_types", None) or ()
    wanted = (getattr(config, "mtp_layer_types", None) or ["full_attention"])[0]
    fitting = [block for block, kind in zip(blocks, kinds, strict=False) if kind == wanted]
    beside = list(model.get_submodule(name.rpartition(".")[0]).children())
    if not (norms := [module for module in beside if "norm" in type(module).__name__.lower()]):
        raise PlanError(
            f"{type(model).__name__} has no final norm beside {name} for the multi-token prediction to copy. "
            "Write that as an AuxiliaryLoss of your own."
        )
    return (fitting or blocks)[-1], getattr(model.get_submodule(name.rpartition(".")[0]), "norm", norms[-1])


def initialise(model: Any) -> None:
    """By the language model's initialiser, which that of a model with images around it cannot replace."""
    decoder = model.get_decoder()
    write = getattr(decoder if hasattr(decoder, hf_compat.INIT_WEIGHTS) else model, hf_compat.INIT_WEIGHTS)
    for module in reversed(list(getattr(model, NAME).modules())):
        write(module)
        vars(module)[hf_compat.INITIALISED] = True


def stated_depth(config: Any) -> int:
    return next(filter(None, (getattr(config.get_text_config(), key, 0) for key in MTP_DEPTHS)), 0)


def state_depth(model: Any, depth: int) -> None:
    """So that what reads the export looks for its layers."""
    config = model.config.get_text_config()
    if stated_depth(config) != depth:
        usual = MTP_DEPTHS[2] if _is_apart(model) else MTP_DEPTHS[1]
        for key in [key for key in MTP_DEPTHS if hasattr(config, key)] or [usual]:
            setattr(config, key, depth)


def _is_apart(model: Any) -> bool:
    return any(NAME in pattern for pattern in hf_compat.ignored_keys(model))


def is_ours(name: str) -> bool:
    return bool(_OURS.fullmatch(name))


def depth_in(names: Iterable[str]) -> int:
    """How many layers a model with these names of tensors has, whatever PEFT puts before them."""
    return len({found[1] for name in names if (found := _OURS.search(name))})


def under_our_names(stored: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
    """The stored layers that a model with these `names` has, renamed. Their copies of its weights go."""
    depth = depth_in(names)
    ends = (key.removesuffix("enorm.weight") for key in stored if re.search(r"\.\d+\.enorm\.weight$", key))
    appended = sorted(ends, key=lambda prefix: int(prefix.split(".")[-2]))[:depth]
    starts: dict[str, str] = {}  # the longest first
    for number, prefix in enumerate(appended):
        ours = f"{NAME}.layers.{number}."
        starts |= {f"{prefix}{theirs}.": f"{ours}{part}." for part, theirs in _APPENDED.items()}
        starts |= dict.fromkeys((prefix + copied for copied in _COPIES), "") | {prefix: f"{ours}mtp_block."}
    if depth and not appended:
        starts = {f"{NAME}.{theirs}.": f"{NAME}.layers.0.{part}." for part, theirs in _APART.items()}
        starts[f"{NAME}.layers.0."] = f"{NAME}.layers.0.mtp_block."
    found = {}
    for key, x in stored.items():
        start = None if is_ours(key) else next((start for start in starts if key.startswith(start)), None)
        if start is None or starts[start]:
            found[key if start is None else starts[start] + key.removeprefix(start)] = x
    return found


def as_stored(model: Any, tensors: Mapping[str, T]) -> tuple[dict[str, T], dict[str, str]]:
    """`tensors` in the layout of `model`'s family, and for each copy that it has, the model's own name."""
    parts = {key: found.groups() for key in tensors if (found := _OURS.fullmatch(key))}
    numbers, apart = sorted({int(number) for number, _, _ in parts.values()}), _is_apart(model)
    if not numbers or (apart and len(numbers) > 1):  # Its layout has a place for one layer.
        return dict(tensors), {}
    spec = structure.spec(model)
    blocks = len(model.get_submodule(spec.blocks))

    def stored(number: str, part: str, rest: str) -> str:
        if apart:
            return f"{NAME}.{_APART.get(part, 'layers.0')}.{rest}"
        return ".".join(filter(None, (spec.blocks, str(blocks + int(number)), _APPENDED.get(part), rest)))

    copies = {
        f"{spec.blocks}.{blocks + number}.{copied}": f"{module}.weight"
        for number in numbers * (not apart)
        for copied, module in zip(_COPIES, (spec.embedding, spec.head), strict=True)
    }
    return {stored(*parts[key]) if key in parts else key: x for key, x in tensors.items()}, copies
