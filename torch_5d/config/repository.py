"""A model's files: a folder, or one commit of a model on the hub."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch_5d.config import hub, quantisation
from torch_5d.core.errors import PlanError

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
NO_PICKLES = "Pickles can run code and are never opened: convert the weights to safetensors."
MAX_JSON_BYTES = 2**27
TOKENIZER = re.compile(
    r"(tokenizer|special_tokens|added_tokens|vocab|merges|chat_template|tekken|additional_chat_templates).*"
    r"|.*\.(model|tiktoken|spm)"
)
_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.json|vocab\.txt|.*\.(model|tiktoken|spm)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w-]*([./][\w-]+)*)?")
_TEMPLATES = "additional_chat_templates"
# Weights in any format, data, and what another training left: none of it describes the exported model.
_NOT_SIDE = re.compile(
    r"\..*|.*\.(safetensors|bin|pt|pth|ckpt|pkl|h5|msgpack|ot|onnx(_data)?|gguf|tflite|nemo|npy|npz|idx)"
    r"|.*\.(index\.json|jsonl|ndjson|parquet|arrow|csv|tsv|gz|zst|zstd|bz2|xz|zip|tar|toml|log)"
    r"|(trainer_state|\w+_results|adapter_config|torch-5d)\.json|events\.out\..*"
)


def is_local(source: str) -> bool:
    """As against a name on the hub."""
    return bool(source) and (os.path.exists(os.path.expanduser(source)) or not _HUB_NAME.fullmatch(source))


@dataclass(frozen=True)
class Repository:
    name: str  # as the user gave it
    folder: Path  # A hub model's holds the files that have been fetched.
    listing: hub.Listing | None = None
    private: tuple[str, ...] = ()  # Patterns of absolute paths that are no part of the model, such as data.

    @staticmethod
    def open(name: str, store: Any = None, attempt: str = "") -> "Repository":
        """A folder, or `owner/model` with an optional `@revision`. Ranks agree on that through `store`."""
        if is_local(name):
            return Repository(name, Path(os.path.abspath(os.path.expanduser(name))))
        model, _, revision = name.partition("@")
        try:
            listing = hub.resolve(model, revision or "main", store, attempt)
        except ModuleNotFoundError as error:
            raise PlanError(
                f"There is no folder {name}. If it is a hub name, install {error.name} to download it."
            ) from error
        return Repository(name, hub.snapshot(model, listing.commit), listing)

    def __str__(self) -> str:
        return f"{self.name.partition('@')[0]}@{self.listing.commit}" if self.listing else self.name

    @property
    def files(self) -> list[str]:
        if self.listing:
            return self.listing.files
        paths = [*self.folder.glob("*"), *self.folder.glob(f"{_TEMPLATES}/*")]
        return sorted(str(path.relative_to(self.folder)) for path in paths if path.is_file())

    @property
    def has_weights(self) -> bool:
        """In any format."""
        return any(re.fullmatch(r"(pytorch_)?model.*\.(safetensors|bin)", name) for name in self.files)

    @property
    def has_tokenizer(self) -> bool:
        return any(map(_VOCABULARY.fullmatch, self.files))

    def fetch(self, names: Iterable[str]) -> None:
        if self.listing:
            hub.fetch(self.name.partition("@")[0], self.listing.commit, list(names))

    def read(self, name: str) -> dict[str, Any] | None:
        """A JSON file's values, if there is such a file."""
        if name not in self.files:
            return None
        self.fetch([name])
        return read_json(self.folder / name)

    def chat_template(self) -> Any:
        """From the first of the places where transformers looks, or None."""
        if CHAT_TEMPLATE in self.files:
            self.fetch([CHAT_TEMPLATE])
            return (self.folder / CHAT_TEMPLATE).read_text(encoding="utf-8", errors="replace")
        configs = (self.read(name) or {} for name in ("tokenizer_config.json", "chat_template.json"))
        return next(filter(None, (values.get("chat_template") for values in configs)), None)

    def side_files(self) -> dict[str, Path]:
        """Fetches all that lies beside the weights: configs, tokenizer, processor, code, card and licence."""
        names = [
            x for x in self.files if os.path.dirname(x) in ("", _TEMPLATES) and not _NOT_SIDE.fullmatch(x)
        ]
        names = [x for x in names if not any(map((self.folder / x).match, self.private))]
        self.fetch(names)
        return {x: self.folder / x for x in names if (self.folder / x).stat().st_size <= hub.MAX_SIDE_BYTES}

    def weight_files(self) -> list[str]:
        """Fetches only those that the index names: a model often has its weights in several formats."""
        quantisation.check(self.read(CONFIG) or {}, self.name)
        files = self.files
        if SINGLE not in files and INDEX not in files:
            raise PlanError(self._no_weights(files))
        names = [SINGLE] if SINGLE in files else sorted(set(self.index().values()))
        self.fetch(names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise PlanError(
                f"{self.folder / INDEX} names {missing[0]}, which is missing. Copy or download it again."
            )
        return names

    def index(self) -> dict[str, str]:
        """The shard of each tensor."""
        index, path = (self.read(INDEX) or {}).get("weight_map"), self.folder / INDEX
        if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            raise PlanError(f"{path} has no weight_map from tensors to files. Save the model again.")
        for shard in set(index.values()):
            # By name and not by resolving, because the hub's cache is made of links that leave the folder.
            if Path(shard).anchor or ".." in Path(shard).parts:
                raise PlanError(f"{path} names {shard}, outside its folder. Keep the shards beside it.")
            if not shard.endswith(".safetensors"):
                raise PlanError(f"{path} names {shard}, which is no safetensors file. {NO_PICKLES}")
        return index

    def _no_weights(self, files: list[str]) -> str:
        if self.listing and self.listing.unreachable:
            return f"The weights of {self.name} cannot be downloaded: {self.listing.unreachable}"
        suffixes = {Path(name).suffix for name in files}
        if suffixes & set(PICKLES) and ".safetensors" not in suffixes:
            return f"{self.name!r} holds only pickled weights. {NO_PICKLES}"
        return f"{self.name!r} has neither {SINGLE} nor {INDEX}."


def read_json(path: Path) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise PlanError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}.")
        values = parse_json(path.read_bytes())
    except PlanError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise PlanError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(values, dict):
        raise PlanError(f"{path} holds no JSON object. Copy or download it again.")
    return values


class SafetensorsHeader(NamedTuple):
    """Of a safetensors file."""

    size: int
    metadata: dict[str, str]
    tensors: dict[str, Any]  # in the file's order


def read_header(path: Path) -> SafetensorsHeader:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            tensors = dict(json.loads(file.read(min(length, MAX_JSON_BYTES))))
        except (ValueError, TypeError):
            raise PlanError(f"{path} is truncated or no safetensors file. Copy it again.") from None
    return SafetensorsHeader(8 + length, tensors.pop("__metadata__", None) or {}, tensors)


def parse_json(text: bytes) -> Any:
    """transformers writes an infinity as a table."""
    return json.loads(text, object_hook=lambda x: float(x["__float__"]) if x.keys() == {"__float__"} else x)
