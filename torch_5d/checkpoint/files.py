"""Finds the safetensors files that `weights` means, and lists their tensors."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from torch_5d.checkpoint.stored import Stored
from torch_5d.core.errors import PlanError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NO_PICKLES = "Pickles can run code and are never opened: convert the weights to safetensors."
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def list_tensors(weights: str | os.PathLike[str]) -> dict[str, Stored]:
    """Every stored tensor by its key. Only headers are read."""
    if not isinstance(weights, str | os.PathLike) or weights == "":
        got = "an empty string" if isinstance(weights, str) else type(weights).__name__
        raise PlanError(f"weights must be a folder, a .safetensors file or a hub name, not {got}.")
    path = Path(weights).expanduser().absolute()
    if path.is_file():
        if path.suffix in _PICKLES:
            raise PlanError(f"{path} is no safetensors file. {_NO_PICKLES}")
        return _header(path)
    if path.is_dir():
        return _folder(path)
    if (
        isinstance(weights, str)
        and _HUB_NAME.fullmatch(weights)
        and path.suffix not in (".safetensors", *_PICKLES)
    ):
        return _folder(_download(weights))
    raise PlanError(f"{path} does not exist. Pass a folder, a .safetensors file or a hub name as weights.")


def _folder(folder: Path) -> dict[str, Stored]:
    if (folder / "config.json").is_file() and _json(folder / "config.json").get("quantization_config"):
        raise PlanError(f"{folder} is quantised, says its config.json. Use the unquantised checkpoint.")
    if (folder / _SINGLE).is_file():
        return _header(folder / _SINGLE)
    if (folder / _INDEX).is_file():
        return _sharded(folder)
    if any(file.suffix in _PICKLES for file in folder.glob("*")) and not any(folder.glob("*.safetensors")):
        raise PlanError(f"{folder} holds only pickled weights. {_NO_PICKLES}")
    raise PlanError(
        f"{folder} has neither {_SINGLE} nor {_INDEX}. "
        "Pass a folder that save_pretrained wrote, or one .safetensors file."
    )


def _sharded(folder: Path) -> dict[str, Stored]:
    index = _index(folder)
    headers = {}
    for shard in sorted(set(index.values())):
        if not (folder / shard).is_file():
            raise PlanError(f"{folder / _INDEX} names {shard}, which is missing. Copy or download it again.")
        headers[shard] = _header(folder / shard)
    for key, shard in index.items():
        if key not in headers[shard]:
            raise PlanError(
                f"{folder / _INDEX} puts {key} in {shard}, which does not hold it. "
                "Use an index and shards from the same save."
            )
    return {key: headers[shard][key] for key, shard in index.items()}


def _index(folder: Path) -> dict[str, str]:
    index = _json(folder / _INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise PlanError(f"{folder / _INDEX} has no weight_map from tensors to files. Save the model again.")
    for shard in set(index.values()):
        # By name and not by resolving, because the hub's cache is made of links that leave the folder.
        if Path(shard).anchor or ".." in Path(shard).parts:
            raise PlanError(
                f"{folder / _INDEX} names {shard}, outside its folder. Keep the shards beside it."
            )
        if not shard.endswith(".safetensors"):
            raise PlanError(f"{folder / _INDEX} names {shard}, which is no safetensors file. {_NO_PICKLES}")
    return index


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PlanError(f"{path} cannot be read as JSON ({error}). Copy or download it again.") from error
    if not isinstance(content, dict):
        raise PlanError(f"{path} holds no JSON object. Copy or download it again.")
    return content


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, framework="pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: Stored.of(str(path), key, s.get_dtype(), s.get_shape()) for key, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise PlanError(
            f"{path} is truncated, unreadable or no safetensors file ({error}). Copy or download it again."
        ) from error


def _download(name: str) -> Path:
    """Only the files that the index names: repositories often hold the weights in several formats."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise PlanError(
            f"There is no folder {name}. If it is a hub name, install huggingface_hub to download it."
        ) from error

    def fetch(files: list[str], revision: str | None = None) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=files, revision=revision))
        except Exception as error:  # the hub's and its HTTP client's errors have no common base
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise PlanError(
                f"There is no folder {name}, and the hub did not serve a model of that name ({cause}). "
                "Check the name, the connection and your login."
            ) from error

    folder = fetch([_SINGLE, _INDEX])
    if (folder / _SINGLE).is_file():
        return folder
    if not (folder / _INDEX).is_file():
        raise PlanError(f"{name} on the hub has neither {_SINGLE} nor {_INDEX}. {_NO_PICKLES}")
    return fetch(sorted(set(_index(folder).values())), revision=folder.name)
