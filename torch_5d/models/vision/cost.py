"""What a vision tower costs, from the config and the shapes of its weights. A meta model will do."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from torch_5d.core.names import inside
from torch_5d.models.vision.spec import SOUND

IMAGE_SHARE = 0.25  # of a batch's tokens, unless the plan says
_FROZEN = 1 / 3  # of a step's work is the forward pass
# Each is how many patches along a side become one token, or the inverse of that.
_MERGES = (
    "spatial_merge_size|merge_size|scale_factor|pooling_kernel_size|merge_kernel_size|downsample_factor"
    "|downsample_ratio|pixel_shuffle_ratio"
)


class TowerCost(NamedTuple):
    parameters: int
    patches: float  # for each image token
    multiplications: float  # for each image token, in the forward pass
    trains: bool  # whether its blocks do

    def of_token(self, image_share: float | None) -> float:
        """For any token of a batch, beside the forward pass of a block that trains."""
        share = IMAGE_SHARE if image_share is None else image_share
        return share * self.multiplications * (1 if self.trains else _FROZEN)


def tower_cost(model: Any, names: Collection[str] | None = None) -> TowerCost:
    """Of the weights with these `names`, or else of all that are neither the decoder's nor for sound."""
    if names is None:
        text = {*map(id, model.get_decoder().parameters()), id(model.get_output_embeddings().weight)}
        names = {name for name, x in model.named_parameters() if id(x) not in text and not SOUND.search(name)}
    weights = {name: x for name, x in model.named_parameters() if name in names}
    stacks = {name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    stacks = {name for name in stacks if not re.search("merger|project|adapter|connector", name)}
    stacked = [x for name, x in weights.items() if inside(name, stacks)]
    tower = getattr(model.config, "vision_config", None)
    by_patch, total = sum(x.numel() for x in stacked), sum(x.numel() for x in weights.values())
    depth = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 0)
    attention = 2 * depth * getattr(tower, "hidden_size", 0) * _patches_of_image(tower)
    patches = _patches_of_token(model.config, tower)
    multiplications = patches * (by_patch + attention) + total - by_patch
    return TowerCost(total, patches, multiplications, any(x.requires_grad for x in stacked))


def _side(size: Any) -> float:
    return (size[0] if isinstance(size, list | tuple) else size) or 0


def _patches_of_image(tower: Any) -> float:
    """Where pictures keep their own size, a usual one is taken."""
    image, patch = (_side(getattr(tower, name, None)) for name in ("image_size", "patch_size"))
    return (image // patch) ** 2 if image and patch else 1024


def _patches_of_token(config: Any, tower: Any) -> float:
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return _patches_of_image(tower) / tokens
    sides = (_side(getattr(part, name, None)) for part in (config, tower) for name in _MERGES.split("|"))
    return next((max(side, 1 / side) ** 2 for side in sides if side), 1)
