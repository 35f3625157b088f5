"""Finds the files that `from_pretrained` read. A model notes their name, but no revision or subfolder."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch_5d.config import hub
from torch_5d.config.repository import CONFIG, GENERATION, TOKENIZER, Repository, is_local
from torch_5d.core.errors import PlanError
from torch_5d.models.hf import provenance, tensor_names
from torch_5d.weights import weight_files
from torch_5d.weights.stored_tensor import StoredTensor

_COMPARED, _CORNER = 64, 16  # tensors, and elements along each of their dimensions


def find(model: Any) -> tuple[Mapping[str, StoredTensor], Mapping[str, Path] | None]:
    """The stored tensors, and the side files or None. Of several that it may be, the nearest to `model`."""
    name = provenance.loaded_from(model)
    if not (found := _candidates(name) if name else []):
        if name and not is_local(name):
            _warn(
                f"{name} is no folder, and not in the Hugging Face cache", "its unused tensors and side files"
            )
        return {}, None
    if len(found) > 1:
        distances = [_distance(model, one) for one in found]
        found = [one for one, distance in zip(found, distances, strict=True) if distance == min(distances)]
    paths, *others = map(_side_files, found)
    # An export states how the model's configs differ from these two, so either of them will do.
    unsure = {x for other in others for x in _differing(paths, other)} - {CONFIG, GENERATION}
    if any(map(TOKENIZER.fullmatch, unsure)):
        _warn(f"{' and '.join(map(str, found))} have the same weights and other tokenizers", "a tokenizer")
        unsure |= set(filter(TOKENIZER.fullmatch, paths))
    return _tensors(found[0]), {x: path for x, path in paths.items() if x not in unsure}


def _warn(reason: str, lacking: str) -> None:
    warnings.warn(
        f"{reason}, so the model's export will lack {lacking}. To say where it came from, pass "
        "parallelize weights='owner/model@revision', or a folder.",
        stacklevel=1,
    )


def _candidates(name: str) -> list[Repository]:
    if is_local(name):
        roots = [Repository.open(name)]
    else:
        roots = [Repository(name, hub.snapshot(name, x.commit), x) for x in hub.cached_commits(name)]
    inner = [x.parent for root in roots for x in sorted(root.folder.glob(f"[!.]*/{CONFIG}"))]
    found = [*roots, *(Repository(str(folder), folder) for folder in inner)]
    return [one for one in found if CONFIG in one.files and one.has_weights]


def _tensors(source: Repository) -> Mapping[str, StoredTensor]:
    try:
        return weight_files.tensors_of(source)
    except PlanError:  # transformers also reads pickles, and other kinds of quantisation.
        return {}


def _distance(model: Any, source: Repository) -> tuple[float, bool, int]:
    """By the weights, then the config, then the generation config."""
    state = {name: x for name, x in model.state_dict().items() if not x.is_meta}
    try:
        stored = tensor_names.convert(model, dict(_tensors(source)), state)
        values, generation = source.read(CONFIG) or {}, source.read(GENERATION)
    except PlanError:
        return math.inf, True, 0
    names, gaps = [x for x in state if x in stored and stored[x].shape == state[x].shape], []
    for name in names[:: len(names) // _COMPARED + 1]:
        box = tuple(slice(0, min(n, _CORNER)) for n in stored[name].shape)
        theirs = stored[name].read(box, state[name].dtype)
        gaps.append(float((theirs.double() - state[name][box].cpu().double()).abs().nansum()))
    config = provenance.config_like(model, values)
    differs = not config or provenance.digest(config.to_dict()) != provenance.digest(model.config.to_dict())
    changes = provenance.generation_changes(model, generation, values)
    return sum(gaps) / len(gaps) if gaps else math.inf, differs, len(changes)


def _side_files(source: Repository) -> Mapping[str, Path]:
    if source.listing:  # The cache may lack files that nothing has asked for yet.
        with contextlib.suppress(PlanError):
            return weight_files.open_weights(str(source)).side_files()
    return source.side_files()


def _differing(one: Mapping[str, Path], other: Mapping[str, Path]) -> set[str]:
    return {name for name in one.keys() & other.keys() if one[name].read_bytes() != other[name].read_bytes()}
