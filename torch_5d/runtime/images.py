"""A batch's images, checked and tied to its tokens. No collective happens here."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.health.fingerprint import sampled
from torch_5d.models.vision import media as formats
from torch_5d.models.vision.media import Media
from torch_5d.models.vision.spec import ROTARY_AXES, SpanRule, Vision, arguments

NONE = -1


@dataclass
class Images:
    """The tensors are [rows, length, ...], and are cut with the rows. `media` stays whole."""

    media: list[Media]
    features: Tensor  # for each of `media`, the number of the token's feature, or NONE
    spans: Tensor | None  # ids of the runs that see themselves both ways, or NONE
    rotary: Tensor | None  # several positions a token

    def __getitem__(self, rows: slice) -> "Images":
        return self._with(lambda x: x[rows])

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Images":
        changed: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return dataclasses.replace(self, **changed)

    def take(self, origin: Tensor) -> "Images":
        """For repacked rows, whose tokens were at these flat places."""
        return self._with(lambda x: x.flatten(0, 1)[origin])

    def lengthened(self, more: int) -> "Images":
        return self._with(lambda x: F.pad(x, (*(0, 0) * (x.ndim - 2), 0, more), value=NONE))

    def unlike_text(self, positions: Tensor) -> Tensor:
        """The tokens of which an id and a position do not say all, so that no other row may share them."""
        found = self.marked
        return found if self.rotary is None else found | (self.rotary != positions[..., None]).any(2)

    @property
    def marked(self) -> Tensor:
        """The placeholders, and the tokens in spans."""
        return self.placeholders if self.spans is None else self.placeholders | (self.spans != NONE)

    @property
    def placeholders(self) -> Tensor:
        return (self.features != NONE).any(2)

    def checksum(self) -> int:
        inputs = (x for media in self.media for _, x in sorted(media.inputs.items()))
        return hash(tuple(sampled(x) for x in (self.spans, self.rotary, *inputs) if isinstance(x, Tensor)))


def set_aside(batch: Mapping[str, Any], vision: Vision) -> tuple[dict[str, Any], dict[str, Any]]:
    """The batch as one of text, and what else it has. Several rows of positions leave one, for documents."""
    text = {key: x for key, x in batch.items() if key not in vision.keys}
    rest = {key: x for key, x in batch.items() if key in vision.keys and x is not None}
    positions, ids = text.get("position_ids"), text.get("input_ids")
    if vision.rotary and isinstance(positions, Tensor) and isinstance(ids, Tensor) and positions.ndim == 3:
        shapes = [(rows, *ids.shape) for rows in (ROTARY_AXES, ROTARY_AXES + 1)]
        if positions.shape not in shapes or positions.is_floating_point():
            raise ValueError(
                f"position_ids is {positions.dtype} of the shape {tuple(positions.shape)}. Use integers of "
                f"{tuple(ids.shape)}, {shapes[0]} or {shapes[1]}."
            )
        positions = positions.to("cpu", torch.long)
        rest["position_ids"] = positions[-ROTARY_AXES:].permute(1, 2, 0)
        if len(positions) == ROTARY_AXES:  # A document starts where all its positions are 0.
            places = torch.arange(positions.size(2), device="cpu")
            text["position_ids"] = places - (places * ~positions.any(0)).cummax(1).values
        else:
            text["position_ids"] = positions[0]
    return text, rest


def read(
    given: Mapping[str, Any],
    vision: Vision,
    ids: Tensor,
    positions: Tensor,
    starts: Tensor,
    padding: Tensor | None,
) -> Images | None:
    """`given` is what `set_aside` took. `starts` is true at each document's first token."""
    if not given:
        return None
    real = torch.ones_like(starts) if padding is None else ~padding
    for key, x in given.items():
        if key.endswith("token_type_ids") and not (isinstance(x, Tensor) and x.shape == ids.shape):
            raise ValueError(f"{key} must be a tensor shaped like input_ids, {tuple(ids.shape)}.")
    media, features = [], ids.new_empty(*ids.shape, 0)
    for modality in vision.modalities:
        if modality.fault and any(formats.is_pixels(key) and key in given for key in modality.keys):
            raise ValueError(f"This model cannot take {modality.name}s here: {modality.fault}.")
        if found := formats.read(modality, given, placeholders := ids == modality.token):
            media.append(found)
            numbers = (placeholders.flatten().cumsum(0) - 1).view_as(ids).masked_fill(~placeholders, NONE)
            features = torch.cat([features, numbers[..., None]], 2)
    rule, images = vision.spans, Images(media, features, None, given.get("position_ids"))
    if rule and rule.key in given:
        images.spans = _spans(rule, given[rule.key].cpu(), starts, real)
    elif (fault := vision.modalities[0].fault) and any(key.endswith("token_type_ids") for key in given):
        raise ValueError(f"This model cannot take token types here: {fault}.")
    if vision.rotary and media and images.rotary is None:
        images.rotary = _rotary(vision, images, given.get("mm_token_type_ids"), ids, positions, starts, real)
    return images if media or images.spans is not None or images.rotary is not None else None


def _spans(rule: SpanRule, types: Tensor, starts: Tensor, real: Tensor) -> Tensor | None:
    inside = torch.isin(types, torch.tensor(rule.types, device="cpu"))
    first = inside & (starts | ~F.pad(inside, (1, -1)))
    runs = first.flatten().cumsum(0).view_as(types)
    inside &= torch.isin(runs, runs[inside & real])
    if not inside.any():
        return None
    documents = starts.flatten().cumsum(0).view_as(types)[first & inside]
    if rule.joined and len(documents.unique()) < len(documents):
        raise ValueError(
            f"In this model all tokens of {rule.key}={rule.types[0]} see each other, which is supported only "
            "while they lie side by side. Give each document one image, or one prefix."
        )
    return runs.masked_fill(~inside, NONE)


def _rotary(
    vision: Vision, images: Images, types: Any, ids: Tensor, positions: Tensor, starts: Tensor, real: Tensor
) -> Tensor:
    """The positions that the model gives each document alone, from the document's first position on."""
    assert vision.rotary is not None
    taken, found = arguments(vision.rotary), ids.new_zeros(*ids.shape, ROTARY_AXES)
    if types is None:
        types = sum((ids == x.modality.token) * (1 + (x.modality.name == "video")) for x in images.media)
    for row, marks in enumerate(starts):
        for start, stop in pairwise([*marks.nonzero().flatten().tolist(), len(marks)]):
            places = start + real[row, start:stop].nonzero().flatten()
            given: dict[str, Any] = {}
            for media, numbers in zip(images.media, images.features[row, places].unbind(1), strict=True):
                own = media.images_of(numbers := numbers[numbers != NONE]).unique().tolist()
                if sum(map(media.count, own)) != len(numbers):
                    raise ValueError(
                        f"A document in row {row} has {len(numbers)} placeholders, which are not those of "
                        f"whole {media.modality.name}s. Pass what the processor returns, and cut no image."
                    )
                given |= media.select(own, taken) if own else {}
            own_positions = torch.arange(len(places), device="cpu")[:, None]
            if given:
                given |= {"input_ids": ids[row, places][None], "attention_mask": ids.new_ones(1, len(places))}
                given["mm_token_type_ids"] = types[row].cpu()[places][None]
                try:
                    result = vision.rotary(**{key: x for key, x in given.items() if key in taken})[0]
                except Exception as error:  # Each family fails in its own way.
                    raise ValueError(
                        f"The model finds no positions for the images of row {row} ({type(error).__name__}: "
                        f"{error}). Pass the grids and token types that the processor returns."
                    ) from error
                own_positions = result[:, 0].T.long()
            found[row, places] = own_positions + positions[row, places[:1], None]
    return found
