"""The manifest, whose presence makes a folder a checkpoint. docs/checkpoint-format.md specifies it."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch_5d.weights.errors import CheckpointError, DamageError

NAME = "torch-5d.json"
FORMAT = "torch-5d"
VERSION = 2
SHARD = re.compile(r"rank\d+-([0-9a-f]{12})\.safetensors")
_READ = range(1, VERSION + 1)
_LARGEST = 2**30


def shard_name(rank: int, save_id: str) -> str:
    return f"rank{rank:05d}-{save_id}.safetensors"


def tile_key(key: str, start: Iterable[int]) -> str:
    """A tile is a box of an original tensor."""
    return f"{key}@{','.join(map(str, start))}"


@dataclass(frozen=True)
class Manifest:
    """It holds no path: a rank's file is named by the rank and `id`."""

    id: str
    time: float
    block: int  # bytes that one CRC covers
    files: list[list[Any]]  # for each rank: its file's size and seal
    tilings: list[list[list[int]]]  # each a list of [rank, *corner, *extent]
    tensors: dict[str, dict[str, Any]]  # dtype, shape, and the number of a tiling
    parameters: dict[str, list[str]]  # each with its other names
    buffers: dict[str, list[str]]
    optimizer: dict[str, Any] | None
    random: dict[str, Any]
    extra: Any
    origin: dict[str, Any]  # what an export needs to know of the model

    def encode(self) -> bytes:
        """One JSON object. Its first line holds the version, and the hash of all that follows the line."""
        body = json.dumps(vars(self), allow_nan=False, separators=(",", ":"))[1:].encode() + b"\n"
        head = {"format": FORMAT, "format_version": VERSION, "sha256": hashlib.sha256(body).hexdigest()}
        return json.dumps(head)[:-1].encode() + b",\n" + body

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / NAME
        if not path.is_file():
            raise _absent(folder)
        if (size := path.stat().st_size) > _LARGEST:
            raise DamageError.of(f"{path} has {size:,} bytes, and a manifest at most {_LARGEST:,}")
        raw = path.read_bytes()
        try:
            content = json.loads(raw)
            version = content["format_version"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamageError.of(f"{path} is truncated or corrupt ({error})") from error
        if type(version) is int and version > VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, newer than the {VERSION} that this release of "
                "torch-5d reads. Upgrade torch-5d."
            )
        digest = hashlib.sha256(raw.partition(b"\n")[2]).hexdigest()
        if (content.get("format"), content.get("sha256")) != (FORMAT, digest) or version not in _READ:
            raise DamageError.of(f"{path} does not match its checksum")
        known = [field.name for field in fields(Manifest)]
        if not content.keys() >= set(known) or not SHARD.fullmatch(shard_name(0, content["id"])):
            raise DamageError.of(f"{path} is no manifest of version {version}")
        return Manifest(**{name: content[name] for name in known})

    def checked_file(self, folder: Path, rank: int) -> Path:
        """A rank's file, if it is there and has the right size."""
        path, expected = folder / shard_name(rank, self.id), self.files[rank][0]
        if not path.is_file():
            raise DamageError.of(f"the shard {path} is missing")
        if (size := path.stat().st_size) != expected:
            fault = "truncated" if size < expected else "too long"
            raise DamageError.of(f"{path} is {fault}, with {size:,} bytes in place of {expected:,}")
        return path

    def first_names(self) -> dict[str, str]:
        """For every name of a parameter or buffer, the one that it is stored under."""
        groups = self.parameters | self.buffers
        return {name: first for first, others in groups.items() for name in (first, *others)}


def _absent(folder: Path) -> CheckpointError:
    if not folder.exists():
        return CheckpointError(f"There is no checkpoint at {folder}: it does not exist.")
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    if any(map(SHARD.fullmatch, names)):
        return DamageError.of(f"the manifest {folder / NAME} is missing")
    if inside := [name for name in names if not name.startswith(".") and (folder / name / NAME).is_file()]:
        way = f"Pass one of the checkpoints in it, such as {folder / max(inside, key=lambda n: (len(n), n))}."
    elif "config.json" in names:
        way = "For a Hugging Face folder, use parallelize(..., weights=folder)."
    else:
        way = "Pass a folder that torch_5d.save wrote."
    return CheckpointError(f"{folder} is no checkpoint: it has no {NAME}. {way}")
