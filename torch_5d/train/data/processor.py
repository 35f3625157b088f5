"""A model's own processor, which gives a conversation's images their tokens and their pixels."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_5d.core.errors import one_line, suggest
from torch_5d.models.vision import media
from torch_5d.recipe.errors import InputError
from torch_5d.train.data import pictures
from torch_5d.train.data.sources import BadRecord


class RecordImages(NamedTuple):
    """Pixels are large, and most records that a rank measures are not its own. So they are made again."""

    token: int  # the placeholder
    end: int  # the place after the last one
    types: dict[str, np.ndarray]  # of each token
    pixels: Callable[[], dict[str, Any]]


class Processor:
    """It is loaded for the first record with an image, since text needs none."""

    def __init__(self, folder: str, token: int, options: Mapping[str, Any]) -> None:
        self.folder, self.token, self.options = folder, token, options
        self._last: tuple[object, dict[str, Any]] = None, {}

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoProcessor

        try:
            loaded = AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
            known = list(loaded.image_processor.valid_kwargs.__annotations__)
        except Exception as error:  # A missing file or library shows in many ways.
            raise InputError(
                f"The data has images, and transformers loads no processor for them from {self.folder} "
                f"({one_line(error)}). Name the model's own files in model.hf_assets_path."
            ) from None
        for name in self.options.keys() - known:
            raise InputError(f"Unknown key 'torch_5d.image_processor.{name}'. {suggest(name, known)}")
        return loaded

    def expand(
        self, text: str, ids: list[int], counted: np.ndarray, sources: Sequence[Any], folders: list[Path]
    ) -> tuple[list[int], np.ndarray, RecordImages]:
        """From the `ids` of a template's `text`, in which an image is one token, to the processor's own."""
        record = object()

        def run() -> dict[str, Any]:
            if self._last[0] is not record:
                self._last = record, self._run(text, [pictures.load(x, folders) for x in sources])
            return self._last[1]

        def pixels() -> dict[str, Any]:
            return {key: x for key, x in run().items() if key not in ("input_ids", "attention_mask", *types)}

        whole = run()["input_ids"][0].tolist()
        if "labels" in run():  # PaliGemma's. The answer would be a part of the prompt, and see itself.
            raise InputError(
                f"{type(self.loaded).__name__} takes an answer apart from its prompt, not a conversation. "
                "Call it in a loop of your own, and pass what it returns to forward_backward."
            )
        if self.token not in whole:
            raise BadRecord(
                f"the processor gives its images no placeholder (token {self.token} in the config)."
            )
        types = {key: x[0].numpy() for key, x in run().items() if key.endswith("token_type_ids")}
        end = len(whole) - whole[::-1].index(self.token)
        return whole, _carried_over(counted, ids, whole), RecordImages(self.token, end, types, pixels)

    def _run(self, text: str, images: list[Any]) -> dict[str, Any]:
        begin = self.loaded.tokenizer.bos_token
        options = {"add_special_tokens": False} if begin and text.startswith(begin) else {}  # as in serving
        try:
            return dict(
                self.loaded(text=[text], images=[images], return_tensors="pt", **options, **self.options)
            )
        except Exception as error:  # Each processor refuses in its own way.
            raise BadRecord(
                f"the processor refuses the conversation and its {len(images)} images "
                f"({type(error).__name__}: {one_line(error)}). No message may hold an image's token as text."
            ) from None


def _carried_over(counted: np.ndarray, ids: list[int], whole: list[int]) -> np.ndarray:
    """Images change no answer. So if one is the third run of its tokens in `ids`, it is so in `whole`."""
    before, after = ("".join(map(chr, x)) for x in (ids, whole))
    found, start = np.zeros(len(whole), bool), 0
    for counts, run in itertools.groupby(counted):
        stop = start + len(list(run))
        if counts:
            pattern = re.compile(f"(?={re.escape(before[start:stop])})")
            old, new = ([x.start() for x in pattern.finditer(text)] for text in (before, after))
            if len(old) != len(new):
                raise BadRecord("the processor changes the tokens of an answer, so its place cannot be told.")
            found[(place := new[old.index(start)]) : place + stop - start] = True
        start = stop
    return found


class BatchImages:
    """Collects what the records of a batch have for their images."""

    def __init__(self, shape: tuple[int, int], with_pixels: bool) -> None:
        self.shape, self.with_pixels = shape, with_pixels
        self.types: dict[str, Tensor] = {}
        self.pixels: list[dict[str, Any]] = []

    def add(self, images: RecordImages, row: int, start: int, part: slice) -> None:
        for key, types in images.types.items():
            table = self.types.setdefault(key, torch.zeros(self.shape, dtype=torch.long))
            table[row, start : start + len(types[part])] = torch.from_numpy(types[part])
        if self.with_pixels:
            self.pixels.append(images.pixels())

    def tensors(self) -> dict[str, Tensor]:
        return self.types | media.joined(self.pixels)
