"""Random images in the form that a model's processor would give them, made without the processor."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.models.vision import media
from torch_5d.models.vision.spec import arguments, method

SMALL, LARGE = (4, 2), (4, 4)  # patches, for a shrunk tower


class Picture(NamedTuple):
    inputs: dict[str, Tensor]  # Those of several are joined along their first dimension.
    tokens: int


def picture(
    model: Any, generator: torch.Generator | None, patches: tuple[int, int] = LARGE
) -> Picture | None:
    """None if the tower takes no form that is known here. It runs the tower, to count the placeholders.

    `patches` are its height and width, where pictures keep their own size.
    """
    config, token = (
        getattr(getattr(model, "config", None), x, None) for x in ("vision_config", "image_token_id")
    )
    if not (hasattr(config, "patch_size") and token and (encode := method(model, "get_image_features"))):
        return None
    for shape, others in _forms(config, arguments(encode), *patches):
        inputs = {"pixel_values": torch.randn(shape, generator=generator, device="cpu"), **others}
        given = {
            k: x.to(model.device, model.dtype if x.is_floating_point() else None) for k, x in inputs.items()
        }
        with torch.no_grad(), contextlib.suppress(Exception):  # Each tower refuses a form in its own way.
            features = encode(**given, return_dict=True).pooler_output
            return Picture(inputs, sum(x.shape[:-1].numel() for x in features))
    return None


def _first(size: Any) -> int:
    return size[0] if isinstance(size, list | tuple) else size


def _forms(
    config: Any, keys: list[str], height: int, width: int
) -> Iterator[tuple[tuple[int, ...], dict[str, Tensor]]]:
    patch = _first(config.patch_size)
    side = _first(getattr(config, "image_size", None) or 4 * patch)
    flat, most = 3 * patch**2, max(height * width, 16)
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
        yield (1, 3, patch, height**2 * patch), {"target_sizes": torch.tensor([[height, height]])}
    elif "spatial_shapes" in keys:
        mask = (torch.arange(most) < height * width).long()[None]
        yield (
            (1, most, flat),
            {"spatial_shapes": torch.tensor([[height, width]]), "pixel_attention_mask": mask},
        )
    elif "image_position_ids" in keys:
        places = torch.full((1, most, 2), -1)
        places[0, : height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        yield from (((1, most, size), {"image_position_ids": places}) for size in (flat, 4 * flat, 9 * flat))
    elif "pixel_attention_mask" in keys:
        for shape in ((1, 1, side, side), (1, 1)):
            yield (1, 1, 3, side, side), {"pixel_attention_mask": torch.ones(shape, dtype=torch.bool)}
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
    found = media.joined([x.inputs for x in pictures])
    types = (ids == model.config.image_token_id).long()
    if model.config.model_type == "paligemma":  # Its types mark the answer, and the prompt sees both ways.
        types = (types.flip(1).cumsum(1).flip(1) == 0).long()
    return found | {
        key: types for key in arguments(model.forward) if key in ("token_type_ids", "mm_token_type_ids")
    }
