"""What a run would train on, found by running its stream in one process."""

import itertools
import math
from dataclasses import asdict, replace
from typing import Any

from transformers import PreTrainedConfig

from torch_5d._parallelize import validate
from torch_5d.core.errors import PlanError
from torch_5d.models.hf.shrink import shrink
from torch_5d.runtime.batch import InputSpec
from torch_5d.testing.subjects import build
from torch_5d.train.data.corpus import Files
from torch_5d.train.data.encoder import IGNORED
from torch_5d.train.data.mixture import MixedData
from torch_5d.train.data.rows import Batch
from torch_5d.train.data.stream import Data

_TOKENS_AT_ONCE = 2**16
_IMAGE_WORK = 2**8  # Tokens of text that take as long to make as one of an image.


def fitted(data: Data, config: PreTrainedConfig) -> Data:
    """As `Data.for_model`, by a small copy of the model."""
    if data.packing is False:
        return data
    try:
        parts, found, *_ = validate(build(shrink(config), "cpu"), {}, None)
    except PlanError:  # `torch-5d check` tells why. The rows are then shown packed.
        return data
    return data.within(InputSpec.of(parts, found.adapter, found.wiring, found.maskable))


def preview(data: Data, rows_a_step: int, shown: int, most_tokens: int | None) -> dict[str, Any]:
    """Of the first epoch, or of its first rows if they hold `most_tokens`."""
    sets = []
    if isinstance(data, MixedData):
        sets = [preview(part, rows_a_step, 0, most_tokens) for part in data.parts]
        sets = [one | {"share": share} for one, share in zip(sets, data.shares, strict=True)]
        stream = replace(data, epochs=1, epoch_tokens=sum(one["tokens"] for one in sets)).stream()
    else:
        stream = replace(data, repeat=False, epochs=None).stream()
    stream.with_pixels = False
    rows = tokens = counted = images = 0
    at_once = _TOKENS_AT_ONCE // (16 if data.encoder.processor else 1)
    examples: list[dict[str, Any]] = []
    while batch := stream.take(max(at_once // data.length, 1)):
        size = len(batch["input_ids"])
        examples += [_example(data, batch, index) for index in range(min(shown - len(examples), size))]
        tokens += sum(_length(batch, index) for index in range(size))
        rows, counted = rows + size, counted + int((batch["labels"] != IGNORED).sum())
        images += _image_tokens(data, batch)
        if most_tokens is not None and rows * data.length + _IMAGE_WORK * images >= most_tokens:
            break
    complete = batch is None and all(one["complete"] for one in sets)
    notes, statistics = stream.notes(), asdict(stream.statistics)
    if sets:  # Each once, though the mixture has read some of them again.
        notes = list(dict.fromkeys(note for one in sets for note in one["notes"]))
        statistics = {name: sum(one[name] for one in sets) for name in statistics}
    corpora = [part.corpus for part in data.parts]
    left_out = [entry for corpus in corpora if isinstance(corpus, Files) for entry in corpus.left_out]
    return {
        "files": [name for corpus in corpora for name in corpus.names],
        "files_left_out": {str(path): reason for path, reason in left_out},
        "complete": complete,
        **statistics,
        "tokens": tokens,
        "counted_tokens": counted,
        "seq_len": data.length,
        "packing": data.packing is not False,
        "rows": rows,
        "rows_per_step": rows_a_step,
        "steps_per_epoch": math.ceil(rows / rows_a_step),
        "notes": notes,
        "examples": examples,
    } | ({"mixture": sets} if sets else {})


def first_rows(data: Data, most: int) -> Batch:
    """Those with which a run starts. Training data that has fewer starts over."""
    stream = replace(data, epochs=None).stream()
    stream.with_pixels = False
    batch = stream.take(most)
    assert batch is not None
    return batch


def image_share(data: Data, rows: int) -> float:
    """Of the tokens in its first `rows`."""
    batch = first_rows(data, rows)
    return _image_tokens(data, batch) / sum(map(sum, document_lengths(batch)))


def _image_tokens(data: Data, batch: Batch) -> int:
    return int((batch["input_ids"] == data.encoder.processor.token).sum()) if data.encoder.processor else 0


def document_lengths(batch: Batch) -> list[tuple[int, ...]]:
    """For each row, without its padding."""
    found = []
    for index in range(len(batch["input_ids"])):
        end = _length(batch, index)
        starts = [0] if end else []
        if "position_ids" in batch:
            starts = (batch["position_ids"][index, :end] == 0).nonzero().flatten().tolist()
        found.append(tuple(stop - start for start, stop in itertools.pairwise([*starts, end])))
    return found


def _length(batch: Batch, index: int) -> int:
    """Of a row without its padding, which in a packed row is a last document of zeros with no labels."""
    if "attention_mask" in batch:
        return int(batch["attention_mask"][index].sum())
    ids, labels = batch["input_ids"][index], batch["labels"][index]
    last = len(ids) - 1 - int(batch["position_ids"][index, -1])
    return last if not ids[last:].any() and (labels[last:] == IGNORED).all() else len(ids)


def _example(data: Data, batch: Batch, index: int) -> dict[str, Any]:
    """A row, and its text in stretches that count or do not."""
    row = {name: values[index].tolist() for name, values in batch.items()}
    ids, labels = row["input_ids"], row["labels"]
    length = _length(batch, index)
    stretches = []
    for counts, run in itertools.groupby(range(length), lambda place: labels[place] != IGNORED):
        tokens = [ids[place] for place in run]
        text = "".join(f"{token} " for token in tokens)
        if data.encoder.needs_tokenizer:
            text = data.tokenizer.backend.decode(tokens, skip_special_tokens=False)
        stretches.append({"text": text, "counted": counts})
    return row | {"stretches": stretches, "padding": len(ids) - length}
