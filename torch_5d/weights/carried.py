"""What a model carries from its source to its export: side files, unused tensors, names and dtypes.

Nothing is read from the source again, since it may be gone by then. Ranks share the unused tensors out
in host memory, rank 0 holds the files, and every checkpoint has all of it.
"""

import contextlib
import json
import math
import re
import secrets
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_5d.config import quantisation
from torch_5d.config.repository import CONFIG, GENERATION, TOKENIZER, parse_json
from torch_5d.core.shard_spec import corner
from torch_5d.models.hf import mtp, peft_files, provenance, tensor_names
from torch_5d.weights import loaded_from, pretrained
from torch_5d.weights.safetensors_io import DTYPES
from torch_5d.weights.script_identity import script_of
from torch_5d.weights.stored_tensor import StoredTensor
from torch_5d.weights.tiled import Tiled, as_tensor

UNUSED, SIDE = "unused.", "side."
_NUMBERED = re.compile(r"(.*?\.)(\d+)(\..*)")

_CARRIED: weakref.WeakKeyDictionary[nn.Module, "CarriedState"] = weakref.WeakKeyDictionary()


@dataclass
class CarriedState:
    """`record` is the checkpoint's `origin.source`, which docs/checkpoint-format.md specifies."""

    run: str = field(default_factory=lambda: secrets.token_hex(8))  # An export replaces only its own run's.
    record: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    unused: dict[str, Tiled] = field(default_factory=dict)
    script: list[str] | None = None  # See `script_of`.
    unmarked: bool = False  # Whether the run is older than its id, so that its earlier export lacks it.
    weight_files: list[Path] = field(default_factory=list)  # Those that this model was loaded from.
    base: dict[str, str] | None = None  # Their name and fingerprint, if checkpoints hold only the adapter.

    def add_files(self, new: Mapping[str, bytes]) -> None:
        """The two configs are small, and an export may have to change them, so they go in the record."""
        for name, content in new.items():
            if name in (CONFIG, GENERATION):
                # As in transformers, a broken one is absent.
                with contextlib.suppress(ValueError, TypeError):
                    values = dict(parse_json(content))
                    self.record[name] = content.decode("utf-8-sig")
                    if quantisation.settings(values) and quantisation.is_readable(values):
                        plain = quantisation.unmarked(json.loads(self.record[name]))
                        self.record[name] = json.dumps(plain, indent=2) + "\n"
            else:
                self.files[name] = content
        self.record["files"] = {name: zlib.crc32(content) for name, content in self.files.items()}

    def values(self, name: str) -> dict[str, Any] | None:
        """Of one of the two configs."""
        return parse_json(self.record[name].encode()) if name in self.record else None

    def drop_tokenizer(self) -> None:
        self.files = {name: x for name, x in self.files.items() if not TOKENIZER.fullmatch(name)}
        self.add_files({})

    def unused_tensors(self) -> dict[str, Tiled]:
        return {UNUSED + key: Tiled(x.dtype, x.shape, list(x.tiles)) for key, x in self.unused.items()}

    def file_tensors(self) -> dict[str, Tiled]:
        contents = enumerate(self.files.values())
        return {f"{SIDE}{number}": Tiled.whole(as_tensor(x), True) for number, x in contents if x}


def of(model: nn.Module) -> CarriedState:
    """A model that has met neither `parallelize` nor `load` is alone in its process."""
    if model not in _CARRIED:
        attach(model, take(model, None, None, 0, 1))
    return _CARRIED[model]


def attach(model: nn.Module, carried: CarriedState) -> None:
    _CARRIED[model] = carried


def take(
    model: nn.Module,
    stored: Mapping[str, StoredTensor] | None,
    side_files: Mapping[str, Path] | None,
    rank: int,
    size: int,
) -> CarriedState:
    """From the files that the model is about to read, else from those that `from_pretrained` read."""
    base, carried = peft_files.base(model), CarriedState()
    if stored is None and model in _CARRIED:  # It was loaded or saved as a plain model.
        return _shared_out(_CARRIED[model], rank, size)
    config = base.config if tensor_names.is_transformers(base) else None
    if config is not None and stored is None:
        stored, side_files = loaded_from.find(base)
    paths = sorted(map(Path, {piece.file for x in (stored or {}).values() for piece in x.pieces}))
    carried.weight_files = paths
    carried.script = script_of(
        weights=[str(path.resolve()) for path in paths],
        shapes={name: x.shape for name, x in model.named_parameters()},
        config=config and provenance.digest(config.to_dict()),
    )
    if config is None or side_files is None:
        return carried
    carried.add_files({name: x.read_bytes() for name, x in side_files.items() if rank == 0 or name == CONFIG})
    carried.record["folder"] = str(paths[0].parent.resolve()) if paths else None
    values = carried.values(CONFIG) or {}
    theirs = provenance.config_like(base, values)
    old, new = (provenance.vocabulary(x) for x in (theirs or base.config, base.config))
    carried.record["vocab_size"] = old
    if not provenance.is_same_model(base, values):
        for name in (CONFIG, GENERATION):
            carried.record.pop(name, None)
        return carried
    carried.record["settings"] = theirs and provenance.digest(theirs.to_dict())
    if stored:
        state = {
            key: x for name, x in model.state_dict().items() if (key := peft_files.base_name(model, name))
        }
        stored = mtp.under_our_names(stored, state)
        carried.record["tensors"] = {key: [x.pieces[0].dtype, list(x.shape)] for key, x in stored.items()}
        unused = tensor_names.unused_keys(base, stored, state)
        depths = (provenance.depth(x) for x in (theirs or base.config, base.config))
        for number, (key, name) in enumerate(_renumbered(unused, stored.keys() - unused, *depths).items()):
            carried.unused[name] = _read(stored[key], old, new, wanted=number % size == rank)
    return carried


def _shared_out(whole: CarriedState, rank: int, size: int) -> CarriedState:
    unused = {
        key: Tiled(x.dtype, x.shape, x.tiles if number % size == rank else [])
        for number, (key, x) in enumerate(whole.unused.items())
    }
    return replace(whole, unused=unused)


def _renumbered(unused: list[str], used: set[str], old: int, new: int) -> dict[str, str]:
    """Each key with its name in the export. Blocks that were cut off go, and later ones follow the last."""
    if old == new:
        return {key: key for key in unused}
    numbered = {key: found.groups() for key in (*unused, *used) if (found := _NUMBERED.fullmatch(key))}
    stacks = {numbered[key][0] for key in used & numbered.keys()}
    names = {}
    for key in unused:
        if key not in numbered or (parts := numbered[key])[0] not in stacks:
            names[key] = key
        elif (number := int(parts[1])) >= old:
            names[key] = f"{parts[0]}{number - old + new}{parts[2]}"
        elif number < new:
            names[key] = key
    return names


def _read(stored: StoredTensor, old_vocabulary: int | None, vocabulary: int | None, wanted: bool) -> Tiled:
    """A multi-token prediction block has an embedding and a head of its own, which follow the model's."""
    dtype, values = DTYPES[stored.pieces[0].dtype], pretrained.Resized(stored, stored.shape)
    if vocabulary and stored.ndim == 2 and stored.shape[0] == old_vocabulary:
        values = pretrained.Resized(stored, (vocabulary, stored.shape[1]))
    if not wanted or 0 in values.shape:
        return Tiled(dtype, values.shape, [])
    values.fill(corner(values.shape), out := torch.empty(values.shape, dtype=dtype, device="cpu"))
    return Tiled.whole(out, True)


def main_dtype(record: Mapping[str, Any]) -> torch.dtype | None:
    """That of most of the source's numbers."""
    counts: Counter[str] = Counter()
    for dtype, shape in record.get("tensors", {}).values():
        counts[dtype] += math.prod(shape) * DTYPES[dtype].is_floating_point
    return DTYPES[counts.most_common(1)[0][0]] if counts else None
