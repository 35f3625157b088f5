"""`ModelSource`: what a run starts from, and what its export is with new weights."""

import copy
import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch_5d.config.overrides import flattened
from torch_5d.config.repository import CONFIG, GENERATION, TOKENIZER, Repository, read_header
from torch_5d.core import hf_compat
from torch_5d.core.errors import PlanError, one_line

RECORD = "source.json"
_SAMPLED_BYTES, _PIECE = 2**28, 2**10  # read for a fingerprint: in all, and at least from each place


@dataclass(frozen=True)
class ModelSource:
    """A config, a tokenizer, weights and side files. Each name was resolved once, at one revision."""

    config: Any
    pretrained: Repository | None = None  # The model that the run goes on from.
    vocabulary: Repository | None = None  # Where the tokenizer is.
    weights: str | None = None  # The folder to read them from, unless they are random or a checkpoint's.
    opened: tuple[Repository, ...] = ()
    remembered: Mapping[str, Any] = field(default_factory=dict)  # What `save` wrote, if the run resumes.

    @property
    def tokenizer(self) -> str:
        """A local folder, or empty."""
        return str(self.vocabulary.folder) if self.vocabulary else ""

    @property
    def origins(self) -> dict[str, str]:
        """For people."""
        return {
            "weights": self._shown(self.pretrained) or "random",
            "tokenizer": self._shown(self.vocabulary),
        }

    def _shown(self, one: Repository | None) -> str:
        return self.remembered.get("shown", {}).get(one.name, str(one)) if one else ""

    def side_files(self) -> dict[str, Path]:
        """The pretrained model's, with the tokenizer of the run and the stop tokens that go with it."""
        files = self.pretrained.side_files() if self.pretrained else {}
        if self.vocabulary and self.vocabulary != self.pretrained:
            theirs = self.vocabulary.side_files()
            files = {name: path for name, path in files.items() if not TOKENIZER.fullmatch(name)}
            files |= {
                name: x for name, x in theirs.items() if TOKENIZER.fullmatch(name) or name == GENERATION
            }
        return files

    def identity(self) -> dict[str, Any]:
        """JSON that is the same wherever the files lie, and however the weights are cut into shards."""
        return {"weights": self._fingerprint, "config": flattened(self.config.to_dict())}

    @cached_property
    def _fingerprint(self) -> str | None:
        if self.pretrained is None or not self.pretrained.has_weights:
            return self.remembered.get("weights") if self.pretrained else None
        return fingerprint([self.pretrained.folder / name for name in self.pretrained.weight_files()])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Keeps all but the weights, so that the run resumes without the hub or the folders that it named."""
        folder, places = Path(folder), {one.name: str(number) for number, one in enumerate(self.opened)}
        (folder / RECORD).unlink(missing_ok=True)
        for one in self.opened:
            if (target := (folder / places[one.name]).absolute()) != one.folder:
                shutil.rmtree(target, ignore_errors=True)
                for name, path in one.side_files().items():
                    if name in (CONFIG, GENERATION) or one in (self.pretrained, self.vocabulary):
                        (target / name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(path, target / name)
        shown = {one.name: self._shown(one) for one in self.opened}
        folder.mkdir(parents=True, exist_ok=True)
        record: dict[str, Any] = {"folders": places, "shown": shown, "weights": self._fingerprint}
        record["tokenizer"] = self.vocabulary.name if self.vocabulary else None
        (unfinished := folder / f".{RECORD}").write_text(json.dumps(record, indent=2) + "\n")
        unfinished.replace(folder / RECORD)


def model_class(config: Any) -> Any:
    """The class that a checkpoint's config names, if it generates text. Else None, for the causal one."""
    import transformers

    generating = hf_compat.multimodal_classes()
    name = (config.architectures or [None])[0]
    named = name and any(names.get(config.model_type) == name for names in generating)
    return getattr(transformers, name) if named and not config.is_encoder_decoder else None


def build_model(config: Any, dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(config)  # transformers writes its choices into it.
    try:
        if named := model_class(config):
            return hf_compat.from_config(named, config, dtype=dtype)
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # Each class fails in its own way.
        raise PlanError(f"transformers cannot build this {config.model_type}: {one_line(error)}") from None


def empty_model(config: Any, dtype: str) -> Any:
    """The model on the meta device."""
    import torch

    with torch.device("meta"):
        return build_model(config, getattr(torch, dtype))


def fingerprint(files: list[Path]) -> str:
    """Of each tensor's name, form and bytes. A large model gives four samples of each tensor."""
    headers = {path: read_header(path) for path in files}
    spans = [entry["data_offsets"] for header in headers.values() for entry in header.tensors.values()]
    whole = sum(stop - start for start, stop in spans) <= _SAMPLED_BYTES
    piece, digests = max(_SAMPLED_BYTES // 4 // max(len(spans), 1), _PIECE), {}
    for path, (offset, _, tensors) in headers.items():
        with path.open("rb") as file:
            for key, entry in tensors.items():
                start, stop = entry["data_offsets"]
                size = stop - start if whole else min(piece, stop - start)
                digest = hashlib.sha256(f"{entry['dtype']}{entry['shape']}".encode())
                for place in sorted({start + (stop - start - size) * i // 3 for i in range(4)}):
                    digest.update(os.pread(file.fileno(), size, offset + place))
                digests[key] = digest.hexdigest()
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]
