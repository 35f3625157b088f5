"""Batches with all that layouts get wrong: padding, packing, uneven labels and lengths that do not divide."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core.errors import PlanError
from torch_5d.models.spec import ModelSpec
from torch_5d.runtime.batch import IGNORED
from torch_5d.testing import images
from torch_5d.testing.plain import core, is_causal

_LENGTHS = (23, 13, 7)  # The shorter are for a short table of positions.


@dataclass(frozen=True)
class Sample:
    about: str
    batch: Any
    tokens: int | None = None  # If known, the layout accumulates it over two calls.


class Draws:
    def __init__(self, model: nn.Module, spec: ModelSpec | None, rows: int, seed: int) -> None:
        self.model, self.spec, self.rows = core(model), spec, rows
        self.generator = torch.Generator().manual_seed(seed % 2**63)

    def steps(self, takes: Callable[[Any], bool]) -> list[Sample]:
        """For each of two steps, the hardest batch that the model `takes`, or else the plainest."""
        if not is_causal(self.model):
            return [self._encoded(length) for length in (13, 10)]
        padded: Iterable[Sample] = (self._padded(n, left) for n in _LENGTHS for left in (True, False))
        second: Iterable[Sample] = (draw(n - 3) for n in _LENGTHS for draw in (self._packed, self._full))
        if room := images.room_for_one(self.model):
            padded = chain(
                (self._pictured(self._padded(2 * room + 3, left)) for left in (True, False)), padded
            )
            second = chain(
                (self._pictured(draw(2 * room + 5)) for draw in (self._packed, self._full)), second
            )
        return [_first(padded, takes), _first(second, takes)]

    def _pictured(self, text: Sample) -> Sample:
        batch = images.with_images(self.model, text.batch, self.generator)
        placeholders = images.placeholders(self.model, batch["input_ids"])
        if "labels" in batch:
            batch["labels"] = batch["labels"].masked_fill(placeholders, IGNORED)
        tokens = text.tokens and text.tokens - int(placeholders.sum())
        return Sample(f"{text.about}, and images in some rows", batch, tokens)

    def _below(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, (self.rows, *shape), generator=self.generator)

    def _ids(self, length: int) -> Tensor:
        """No special token: one may stand for an image, or shift the positions."""
        spec, settings = self.spec, getattr(getattr(self.model, "config", None), "__dict__", {})
        table = self.model.get_submodule(spec.embedding) if spec else self.model.get_input_embeddings()
        special = [x for key, x in settings.items() if key.endswith(("token_id", "token_index"))]
        usual = torch.tensor([i for i in range(len(table.weight)) if i not in special])
        return usual[self._below(len(usual), length)]

    def _uneven(self, labels: Tensor) -> Tensor:
        """Later rows count fewer, and the third none."""
        counted = self._below(100, labels.size(1)) < torch.linspace(100, 40, self.rows)[:, None]
        counted[2] = False
        return labels.masked_fill(~counted, IGNORED)

    def _mask(self, length: int, left: bool) -> Tensor:
        places = torch.arange(length)
        first = self._below(length // 3, 1) * (torch.arange(self.rows)[:, None] % 2) * left
        return ((places >= first) & (places < length - self._below(length // 3, 1))).long()

    def _padded(self, length: int, left: bool) -> Sample:
        ids, mask = self._ids(length), self._mask(length, left)
        labels = self._uneven(ids).masked_fill((mask == 0) | (mask.cumsum(1) == 1), IGNORED)
        weights = 0.5 + self._below(9, length) / 8
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels, "loss_weights": weights}
        side = "both sides" if left else "the right"
        return Sample(
            f"{self.rows} x {length} tokens, padded on {side}, with uneven labels and weights", batch
        )

    def _packed(self, length: int) -> Sample:
        short = length // 4 + 1
        kinds = [(short, length - short), (length - 2 * short, short, short), (length - short, short)]
        rows = [torch.cat([torch.arange(n) for n in kinds[row % 3]]) for row in range(self.rows)]
        batch = {"input_ids": self._ids(length), "position_ids": torch.stack(rows)}
        batch["input_ids"][1:, : short - 1] = batch["input_ids"][0, : short - 1]  # A prefix to share.
        counted = int(batch["position_ids"].count_nonzero())
        return Sample(f"{self.rows} x {length} tokens in packed documents", batch, counted)

    def _full(self, length: int) -> Sample:
        about = f"{self.rows} x {length} tokens (the model takes no packed documents)"
        return Sample(about, {"input_ids": self._ids(length)}, self.rows * (length - 1))

    def _encoded(self, length: int) -> Sample:
        name, config = type(self.model).__name__, self.model.config
        if name.endswith("ImageClassification"):
            size = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
            pixels = torch.randn(self.rows, config.num_channels, *size, generator=self.generator)
            return Sample(f"{self.rows} images", {"pixel_values": pixels, "labels": self._classes()})
        ids, mask = self._ids(length), self._mask(length, left=False)
        if name.endswith("SequenceClassification"):
            labels = self._classes()
            if (pad := config.get_text_config().pad_token_id) is not None:
                ids = ids.masked_fill(mask == 0, pad)  # A decoder finds a row's last token by it.
        elif name.endswith(("MaskedLM", "TokenClassification")):
            each = self._ids(length) if name.endswith("MaskedLM") else self._below(config.num_labels, length)
            labels = self._uneven(each).masked_fill(mask == 0, IGNORED)
        else:
            raise PlanError(f"The check cannot make up a batch for a {name}. Pass one, as batch=.")
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        return Sample(f"{self.rows} x {length} tokens, padded on the right", batch)

    def _classes(self) -> Tensor:
        config = self.model.config
        if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
            return torch.rand(self.rows, config.num_labels, generator=self.generator)
        return self._below(config.num_labels)


def _first(samples: Iterable[Sample], takes: Callable[[Any], bool]) -> Sample:
    for sample in samples:
        if takes(sample.batch):
            break
    return sample
