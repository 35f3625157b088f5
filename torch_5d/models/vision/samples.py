"""Random images in the form that a model's processor would give them, made without the processor."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.models.vision.spec import arguments, method


class Picture(NamedTuple):
    inputs: dict[str, Tensor]  # Those of several are joined along their first dimension.
    tokens: int


def picture(model: Any, generator: torch.Generator, large: bool = False) -> Picture | None:
    """None if the tower takes no form that is known here. It runs the tower, to count the placeholders."""
    encode, config = method(model, "get_image_features"), getattr(model.config, "vision_config", None)
    if not (encode and hasattr(config, "patch_size") and getattr(model.config, "image_token_id", None)):
        return None
    for shape, others in _forms(config, arguments(encode), large):
        inputs = {"pixel_values": torch.randn(shape, generator=generator), **others}
        with torch.no_grad(), contextlib.suppress(Exception):  # Each tower refuses a form in its own way.
            features = encode(**inputs, return_dict=True).pooler_output
            return Picture(inputs, sum(x.shape[:-1].numel() for x in features))
    return None


def _first(size: Any) -> int:
    return size[0] if isinstance(size, list | tuple) else size


def _forms(config: Any, keys: list[str], large: bool) -> Iterator[tuple[tuple[int, ...], dict[str, Tensor]]]:
    patch = _first(config.patch_size)
    side = _first(getattr(config, "image_size", None) or 4 * patch)
    height, width = 4, 4 if large else 2  # in patches, where pictures keep their own size
    flat = 3 * patch**2
    if "image_grid_thw" in keys:
        grid = {"image_grid_thw": torch.tensor([[1, height, width]])}
        grid |= {"image_merge_sizes": torch.tensor([2])} if "image_merge_sizes" in keys else {}
        for entry in (
            (2 * flat,),
            (flat,),
            (3, patch, patch),
            (2, patch, patch, 3),
            (2 * patch, 2 * patch, 3),
        ):
            yield (height * width, *entry), grid
    elif "image_grid_hw" in keys:
        yield (height * width, flat), {"image_grid_hw": torch.tensor([[height, width]])}
    elif "target_sizes" in keys:
        yield (1, 3, patch, 16 * patch), {"target_sizes": torch.tensor([[4, 4]])}
    elif "spatial_shapes" in keys:
        mask = (torch.arange(16) < height * width).long()[None]
        yield (1, 16, flat), {"spatial_shapes": torch.tensor([[height, width]]), "pixel_attention_mask": mask}
    elif "image_position_ids" in keys:
        places = torch.full((1, 16, 2), -1)
        places[0, : height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        yield from (((1, 16, size), {"image_position_ids": places}) for size in (flat, 4 * flat))
    elif "pixel_attention_mask" in keys:
        for mask in ((1, 1, side, side), (1, 1)):
            yield (1, 1, 3, side, side), {"pixel_attention_mask": torch.ones(mask, dtype=torch.bool)}
    else:
        yield (1, 3, side, side), {}
        if "image_sizes" in keys:
            yield (1, 2, 3, side, side), {"image_sizes": torch.tensor([[side, side]])}
            yield (1, 3, side, side), {"image_sizes": torch.tensor([[height * patch, width * patch]])}


def placeholders(config: Any, picture: Picture) -> list[int]:
    """The tokens that stand for it in a row."""
    start = getattr(config, "vision_start_token_id", None)
    return [*([] if start is None else [start]), *[config.image_token_id] * picture.tokens]


def joined(model: Any, pictures: list[Picture], ids: Tensor) -> dict[str, Tensor]:
    """What a processor returns beside `ids`, whose placeholders are those of `pictures` in their order."""
    keys = pictures[0].inputs if pictures else ()
    found = {key: torch.cat([x.inputs[key] for x in pictures]) for key in keys}
    if "target_sizes" in found:  # MiniCPM-V lays all patches side by side.
        found["pixel_values"] = torch.cat(found["pixel_values"].split(1), 3)
    types = (ids == model.config.image_token_id).long()
    if model.config.model_type == "paligemma":  # Its types mark the answer, and the prompt sees both ways.
        types = (types.flip(1).cumsum(1).flip(1) == 0).long()
    return found | {
        key: types for key in arguments(model.forward) if key in ("token_type_ids", "mm_token_type_ids")
    }
