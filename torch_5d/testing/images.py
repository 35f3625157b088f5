"""Images in the check's batches: made up for a model, and taken out for some of a batch's tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_5d.core.errors import PlanError
from torch_5d.models.vision import media, samples
from torch_5d.models.vision.spec import Modality, is_about_video, method
from torch_5d.runtime.batch import KEYS

_ROOM = 2  # tokens of text on either side of an image


def has_images(batch: Mapping[str, Any]) -> bool:
    return "input_ids" in batch and any(media.is_pixels(key) and x is not None for key, x in batch.items())


def _by_token(key: str) -> bool:
    return key in KEYS or key.endswith("token_type_ids")


def inputs_of(model: Any, batch: Mapping[str, Any], chosen: Tensor) -> dict[str, Any]:
    """What the processor would return beside the tokens, for only the `chosen` ones of [rows, length]."""
    given = {key: x for key, x in batch.items() if not _by_token(key) and x is not None}
    if chosen.all():
        return given
    found: dict[str, Any] = {}
    for name, token in _tokens(model).items():
        keys = [key for key in given if is_about_video(key) == (name == "video")]
        placeholders = batch["input_ids"] == token
        whole = media.read(Modality(name, token, method(model, "forward"), keys, 0), given, placeholders)
        if whole and len(numbers := chosen[placeholders].nonzero().flatten()):
            own = whole.images_of(numbers).unique().tolist()
            if sum(map(whole.count, own)) != len(numbers):
                raise PlanError(f"The check cannot tell which rows the batch's {name}s are of. Pass one row.")
            found |= whole.select(own, keys)
    return found


def _tokens(model: Any) -> dict[str, int]:
    found = {"image": "image_token_id", "video": "video_token_id"}
    return {name: x for name, key in found.items() if (x := getattr(model.config, key, None)) is not None}


def placeholders(model: Any, ids: Tensor) -> Tensor:
    return torch.isin(ids, torch.tensor(list(_tokens(model).values())))


def share(
    model: Any, batch: Mapping[str, Any], rank: int, size: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What lies by token, still whole, and the rest for one of `size` data ranks."""
    chosen = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    chosen.tensor_split(size)[rank].fill_(True)
    return {key: x for key, x in batch.items() if _by_token(key)}, inputs_of(model, batch, chosen)


def room_for_one(model: Any) -> int | None:
    """The tokens that a document needs to get an image. None if no image can be made up."""
    picture = samples.picture(model, torch.Generator())
    return len(samples.placeholders(model.config, picture)) + 2 * _ROOM if picture else None


def with_images(model: Any, batch: dict[str, Tensor], generator: torch.Generator) -> dict[str, Tensor]:
    """An image takes the place of some text in each document that has room, but not in the last two rows."""
    ids, pictures = batch["input_ids"].clone(), list[samples.Picture]()
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    documents = (batch["position_ids"] == 0).cumsum(1) if "position_ids" in batch else torch.ones_like(ids)
    answers = torch.ones_like(real)
    for row in range(len(ids) - 2):
        for document in documents[row].unique():
            places = (real[row] & (documents[row] == document)).nonzero().flatten()[_ROOM:-_ROOM]
            picture = samples.picture(model, generator, (samples.LARGE, samples.SMALL)[len(pictures) % 2])
            if picture and len(tokens := samples.placeholders(model.config, picture)) <= len(places):
                ids[row, places[: len(tokens)]] = torch.tensor(tokens)
                answers[row, places[0] - _ROOM : places[len(tokens) - 1] + 1] = False
                pictures.append(picture)
    found = batch | {"input_ids": ids} | samples.joined(model, pictures, ids)
    if model.config.model_type == "paligemma":  # Its types mark the answer.
        found["token_type_ids"] = answers.long()
    return found
