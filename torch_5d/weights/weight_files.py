"""Finds the safetensors files that `weights` means, and lists their tensors."""

import os
from pathlib import Path

from safetensors import SafetensorError, safe_open

from torch_5d.config import quantisation
from torch_5d.config.repository import CONFIG, INDEX, NO_PICKLES, PICKLES, SINGLE, Repository, is_local
from torch_5d.core.comm.consistency import job_store
from torch_5d.core.errors import PlanError
from torch_5d.weights.quantised import dequantised
from torch_5d.weights.stored_tensor import StoredTensor


def open_weights(weights: str | os.PathLike[str]) -> Repository:
    """One file counts as a folder with nothing else in it."""
    if not isinstance(weights, str | os.PathLike) or weights == "":
        got = "an empty string" if isinstance(weights, str) else type(weights).__name__
        raise PlanError(f"weights must be a folder, a .safetensors file or a hub name, not {got}.")
    path = Path(weights).expanduser().absolute()
    if path.is_file() and path.suffix in PICKLES:
        raise PlanError(f"{path} is no safetensors file. {NO_PICKLES}")
    if path.exists():
        return Repository(os.fspath(weights), path)
    if not isinstance(weights, str) or is_local(weights) or path.suffix in (".safetensors", *PICKLES):
        raise PlanError(
            f"{path} does not exist. Pass a folder, a .safetensors file or a hub name as weights."
        )
    return Repository.open(weights, job_store())


def tensors_of(model: Repository) -> dict[str, StoredTensor]:
    return dequantised(_as_stored(model), quantisation.settings(model.read(CONFIG) or {}))


def _as_stored(model: Repository) -> dict[str, StoredTensor]:
    if model.folder.is_file():
        return _header(model.folder)
    headers = {name: _header(model.folder / name) for name in model.weight_files()}
    if SINGLE in headers:
        return headers[SINGLE]
    index = model.index()
    for key, shard in index.items():
        if key not in headers[shard]:
            raise PlanError(
                f"{model.folder / INDEX} puts {key} in {shard}, which does not hold it. "
                "Use an index and shards from the same save."
            )
    return {key: headers[shard][key] for key, shard in index.items()}


def _header(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, framework="pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: StoredTensor.of(str(path), key, s.get_dtype(), s.get_shape())
                for key, s in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise PlanError(
            f"{path} is truncated, unreadable or no safetensors file ({error}). Copy or download it again."
        ) from error
