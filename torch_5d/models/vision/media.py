"""A processor's tensors for a whole batch, cut into the images that can be encoded apart."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.models.vision.spec import Modality


@dataclass(eq=False)
class Media:
    """Image i has the entries `edges[key][i : i + 2]` of each tensor, and the tokens `tokens[i : i + 2]`.

    An image may be one tile of a picture. Tokens count the batch's placeholders, row by row. Where the
    format does not say which entries belong together, all are one image, which is exact but saves no work.
    """

    modality: Modality
    inputs: dict[str, Any]
    edges: dict[str, list[int]]
    tokens: list[int]

    def __len__(self) -> int:
        return len(self.tokens) - 1

    def count(self, image: int) -> int:
        return self.tokens[image + 1] - self.tokens[image]

    def images_of(self, tokens: Tensor) -> Tensor:
        return torch.bucketize(tokens, torch.tensor(self.tokens[1:], device="cpu"), right=True)

    def select(self, images: Sequence[int], keys: Collection[str]) -> dict[str, Any]:
        found = {key: x for key, x in self.inputs.items() if key in keys}
        for key in found.keys() & self.edges.keys() if len(images) < len(self) else ():
            x, edges, dim = found[key], self.edges[key], along(key, self.inputs)
            found[key] = torch.cat([x.narrow(dim, edges[i], edges[i + 1] - edges[i]) for i in images], dim)
        return found


def is_pixels(key: str) -> bool:
    return key.startswith(("pixel_values", "image_patches"))


def along(key: str, inputs: Mapping[str, Any]) -> int:
    """The dimension along which images follow each other. MiniCPM-V lays all patches side by side."""
    return -1 if is_pixels(key) and "target_sizes" in inputs else 0


def read(modality: Modality, batch: Mapping[str, Any], placeholders: Tensor) -> Media | None:
    """None if the batch has no pixels. `placeholders` is true at their tokens."""
    inputs = {key: _tensor(batch[key], key) for key in modality.keys if key in batch}
    pixels = next((key for key in inputs if is_pixels(key)), None)
    if pixels is None:
        return None
    if inputs[pixels].ndim == 5 and "pixel_attention_mask" in modality.keys:
        inputs = _without_padding(inputs, pixels)
    total, empty = int(placeholders.sum()), not inputs[pixels].numel()
    if empty and not total:
        return None
    if empty or not total:
        raise ValueError(
            f"The batch has {pixels} of the shape {tuple(batch[pixels].shape)} and {total} placeholders "
            f"(token {modality.token}) in input_ids. Pass the {modality.name}s of these rows and no others, "
            "as the processor returns them, and do not truncate the rows."
        )
    tensors = {key: x for key, x in inputs.items() if isinstance(x, Tensor) and x.ndim}
    images = min(len(x) for key, x in tensors.items() if not along(key, inputs))
    sizes, counts = _sizes(tensors, images), _counts(tensors, pixels, images, placeholders)
    if sizes is None or counts is None:
        return Media(modality, inputs, {}, [0, total])
    edges = {key: list(accumulate(x, initial=0)) for key, x in sizes.items()}
    return Media(modality, inputs, edges, list(accumulate(counts, initial=0)))


def joined(each: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """What a processor returns for several samples, from what it returns for each. It pads with zeros."""
    found = {}
    for key in dict.fromkeys(key for inputs in each for key in inputs):
        parts = [torch.as_tensor(inputs[key]) for inputs in each if key in inputs]
        if dim := along(key, each[0]):
            found[key] = torch.cat(parts, dim)
            continue
        sizes = [max(along) for along in zip(*(x.shape[1:] for x in parts), strict=True)]
        found[key] = parts[0].new_zeros(sum(map(len, parts)), *sizes)
        for x, target in zip(parts, found[key].split([len(x) for x in parts]), strict=True):
            target[tuple(map(slice, x.shape))] = x
    return found


def _tensor(x: Any, key: str) -> Any:
    if isinstance(x, list | tuple) and not is_pixels(key):
        try:
            x = torch.tensor(x, device="cpu")
        except (TypeError, ValueError):
            raise ValueError(f"{key} is a list, and not one of numbers. Pass a tensor.") from None
    if is_pixels(key) and not (isinstance(x, Tensor) and x.ndim > 1):
        found = f"has the shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise ValueError(f'{key} {found}. Pass what the processor returns with return_tensors="pt".')
    if not isinstance(x, Tensor):
        return x
    return x.detach() if is_pixels(key) else x.cpu()


def _without_padding(inputs: dict[str, Any], pixels: str) -> dict[str, Any]:
    """[rows, tiles, ...] -> [real tiles, 1, ...]. Idefics and its kin pad each row with tiles of zeros."""
    shape = inputs[pixels].shape[:2]
    real = inputs[pixels].flatten(2).any(2)
    return {
        key: x[real.to(x.device)][:, None] if isinstance(x, Tensor) and x.shape[:2] == shape else x
        for key, x in inputs.items()
    }


def _sizes(tensors: Mapping[str, Tensor], images: int) -> dict[str, list[int]] | None:
    """Each image's entries in each tensor: one, or as many as its grid has patches."""
    grid = next((x for key, x in tensors.items() if "grid" in key and x.ndim == 2), None)
    patches = [] if grid is None or len(grid) != images else grid.prod(1).tolist()
    sizes = {}
    for key, x in tensors.items():
        if along(key, tensors):
            sizes[key] = (tensors["target_sizes"].prod(1) * x.size(-2)).tolist()
            continue
        if "num_" in key and not (len(x) == images and (x == 1).all()):  # It groups the others' entries.
            return None
        if len(x) not in (images, sum(patches)):
            return None
        sizes[key] = [1] * images if len(x) == images else patches
    return sizes


def _counts(tensors: Mapping[str, Tensor], pixels: str, images: int, tokens: Tensor) -> list[int] | None:
    """Each image's tokens, which the tower confirms when it runs."""
    steps = F.pad(tokens.long(), (1, 1)).diff().flatten()
    runs = (steps < 0).nonzero() - (steps > 0).nonzero()
    if len(runs) == images:
        return runs.flatten().tolist()
    shares = torch.ones(images, dtype=torch.long, device="cpu")
    for key, x in tensors.items():
        if key.endswith("position_ids"):
            shares = (x >= 0).all(-1).sum(-1)
        elif x.ndim == 2 and not x.is_floating_point() and "mask" not in key:
            # With a stack of tiles for each image, as in LLaVA-NeXT, its tokens do not follow its area.
            if tensors[pixels].ndim == 5 and len(x.unique(dim=0)) > 1:
                return None
            shares = x.long().prod(1)
    scaled, whole = shares * tokens.sum(), int(shares.sum())
    return None if shares.min() < 1 or (scaled % whole).any() else (scaled // whole).tolist()
