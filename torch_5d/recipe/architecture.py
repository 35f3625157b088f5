"""The `ModelSource` that a recipe describes."""

import atexit
import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch_5d.config import adapter_base, overrides, source
from torch_5d.config.repository import (
    ADAPTER,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION,
    Repository,
    is_local,
    read_json,
)
from torch_5d.config.source import ModelSource
from torch_5d.core.errors import PlanError
from torch_5d.recipe import command, resuming
from torch_5d.recipe.described import (
    base_values,
    initial_checkpoint,
    origin_of,
    stored_sources,
    uses_flavor,
    weights_name,
)
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.flavors import flavor_values
from torch_5d.recipe.keys import Recipe
from torch_5d.weights.errors import CheckpointError

_ASSETS, _START = "model.hf_assets_path", "checkpoint.initial_load_path"


class WholeConfig(dict[str, Any]):
    """Values for `[torch_5d.config]` that come from a config and not from a person, so none is misspelt."""


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except (PlanError, CheckpointError) as error:
        raise InputError(str(error)) from None


@_as_input_error()
def source_of(
    recipe: Recipe, *, stored: Path | None = None, resumes: Path | None = None, weights: bool = True
) -> ModelSource:
    """Resolves the recipe's names, and fetches what the run will read. Without `weights`, those are left.

    A run that `resumes` from a checkpoint needs neither the hub nor its first folders, if it `stored` them.
    """
    names = _Repositories(recipe, stored if resumes else _stored(recipe))
    config = _config(recipe, names, download=True)
    pretrained, saved = names.pretrained(), origin_of(resumes)
    wanted = weights and pretrained is not None
    if resumes:
        # Older runs built the text model alone, and their checkpoints have no record of their source.
        config.architectures = [saved["class"]] if "class" in saved else config.architectures
        wanted = wanted and "source" not in saved and pretrained is not None and pretrained.has_weights
    elif weights:
        _check_start(recipe, names, config)
    if pretrained and wanted:
        pretrained.weight_files()
    vocabulary = names.vocabulary() if recipe.torch_5d.tokenizer is None else None
    folder = str(pretrained.folder) if pretrained and wanted else None
    if weights and "base" in saved and recipe.torch_5d.lora is not None:
        # The run's copy of its source has no weights, and a name on the hub may have moved on.
        base = pretrained if pretrained and pretrained.has_weights else None
        folder = str(adapter_base.opened(saved["base"], resumes, base, _launchers_store()).folder)
    found = ModelSource(config, pretrained, vocabulary, folder, tuple(names.opened.values()), names.record)
    found.side_files()
    return found


@_as_input_error()
def config_of(recipe: Recipe, *, download: bool = True) -> Any:
    """Without `download`, the hub is asked only for a model that the recipe describes in no other way."""
    return _config(recipe, _Repositories(recipe, _stored(recipe)), download)


@_as_input_error()
def config_from(stored: Mapping[str, Any], typed: Mapping[str, Any]) -> Any:
    return overrides.config_from(stored, typed)


@_as_input_error()
def empty_model(config: Any, dtype: str) -> Any:
    return source.empty_model(config, dtype)


def notes(recipe: Recipe, *, download: bool = True) -> list[str]:
    """Warnings about how the model differs from what the recipe may seem to say."""
    model = recipe.model
    if not (model.name or model.flavor):
        return []
    names, assets = _Repositories(recipe, _stored(recipe)), model.hf_assets_path
    kept = names.assets() if names.is_stored(assets) else None
    if not uses_flavor(recipe, download) or (kept and CONFIG in kept.files):
        return ["The model is the one in config.json or [torch_5d.config], whatever its name and flavor."]
    values = flavor_values(model.name, model.flavor, recipe.training.seq_len)
    routed = any(key.endswith("_experts") for key in values) and recipe.torch_5d.bias_rate is None
    own = "initialiser and router, and without torchtitan's balancing bias" if routed else "initialiser"
    return [f"The model is transformers' {values['model_type']} in that flavor's sizes, with its own {own}."]


def _stored(recipe: Recipe) -> Path | None:
    """Where the run that the recipe would resume keeps what it started from."""
    keys, sources = recipe.checkpoint, stored_sources(recipe)
    if not (keys.enable and sources.is_dir()):
        return None
    saved = resuming.resumed(recipe, Path(recipe.job.dump_folder, keys.folder).expanduser())
    return sources / saved.run.id if saved else None


class _Repositories:
    """Opens each of a recipe's folders and hub models once, when it is first needed."""

    def __init__(self, recipe: Recipe, stored: Path | None = None) -> None:
        self.recipe, self.stored = recipe, stored
        self.opened: dict[str, Repository] = {}
        self.record = (
            read_json(stored / source.RECORD) if stored and (stored / source.RECORD).is_file() else {}
        )

    def assets(self) -> Repository | None:
        return self._open(_ASSETS, self.recipe.model.hf_assets_path)

    def pretrained(self) -> Repository | None:
        keys = self.recipe.checkpoint
        if keys.initial_load_in_hf and not (keys.initial_load_path or self.recipe.model.hf_assets_path):
            raise InputError(f"checkpoint.initial_load_in_hf needs initial_load_path or {_ASSETS}.")
        return self._open(_START if keys.initial_load_path else _ASSETS, weights_name(self.recipe))

    def vocabulary(self) -> Repository | None:
        """Pretrained weights never get a stand-in: with no tokenizer anywhere, loading theirs will fail."""
        start = self.recipe.checkpoint.initial_load_path
        if self.is_stored(start) and self.record.get("tokenizer") == start:
            return self._open(_START, start)
        named = [one for one in (self.assets(), self.pretrained()) if one]
        found = next((one for one in named if one.has_tokenizer), None)
        return self._in_checkpoint(found) or found or next(iter(named), None)

    def _in_checkpoint(self, assets: Repository | None) -> Repository | None:
        """The tokenizer of the checkpoint that the run starts from, or the assets' with its chat template."""
        from torch_5d.checkpoint import carried_state, reader

        path, name = initial_checkpoint(self.recipe), self.recipe.checkpoint.initial_load_path
        if path is None or not (record := origin_of(path).get("source")):
            return None
        texts = {key: record[key].encode() for key in (CONFIG, GENERATION) if key in record}
        found = _temporary(name, carried_state.files_in(reader.Reader(path)) | texts)
        if assets:
            template = found.chat_template()
            if not isinstance(template, str) or template == assets.chat_template():
                return None
            files = {key: x.read_bytes() for key, x in assets.side_files().items()}
            found = _temporary(name, texts | files | {CHAT_TEMPLATE: template.encode()})
        return self.opened.setdefault(name, found) if found.has_tokenizer else None

    def checkpoint_config(self) -> Any:
        """That of the checkpoint that the run starts from, or None."""
        from torch_5d.checkpoint.origin import decoded

        name = self.recipe.checkpoint.initial_load_path
        if values := decoded(origin_of(initial_checkpoint(self.recipe)).get("config")):
            return values
        kept = self._open(_START, name) if initial_checkpoint(self.recipe) and self.is_stored(name) else None
        return kept.read(CONFIG) if kept else None

    def is_stored(self, name: str) -> bool:
        """Whether to read the run's copy: of a hub model, or of a folder that is gone or was emptied."""
        if not self.stored or name not in self.record.get("folders", {}):
            return False
        if not is_local(name) or not (now := Repository.open(name)).folder.is_dir():
            return True
        kept = Repository(name, self.stored / self.record["folders"][name])
        lost = CONFIG in set(kept.files) - set(now.files) or (kept.has_tokenizer and not now.has_tokenizer)
        return lost and not now.has_weights

    def _open(self, key: str, name: str) -> Repository | None:
        if name and name not in self.opened:
            if self.stored and self.is_stored(name):
                found = Repository(name, (self.stored / self.record["folders"][name]).absolute())
            elif not is_local(name):
                found = Repository.open(
                    name, _launchers_store(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
                )
            # A run that resumes does not need its starting weights, though it may have stored nothing.
            elif not (found := Repository.open(name)).folder.is_dir() and not (self.stored and key == _START):
                raise InputError(f"{key} = {name!r} is no folder (looked from {Path.cwd()}).")
            data = [self.recipe.training.dataset_path, self.recipe.validation.dataset_path]
            data += [entry.get("path", "") for entry in self.recipe.torch_5d.mixture]
            private = tuple(os.path.abspath(os.path.expanduser(path)) for path in data if path)
            self.opened[name] = dataclasses.replace(found, private=private)
        return self.opened.get(name)


def _temporary(name: str, files: Mapping[str, bytes]) -> Repository:
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()), ignore_errors=True)
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)
    return Repository(name, folder)


@functools.cache  # Without torchrun's agent, rank 0 hosts the store, which must outlive this call.
def _launchers_store() -> Any:
    if not command.is_joined() or os.environ["WORLD_SIZE"] == "1":
        return None
    import torch.distributed as dist

    return next(dist.rendezvous("env://"))[0]


def _config(recipe: Recipe, names: _Repositories, download: bool) -> Any:
    """`[torch_5d.config]` over the weights' config, else the assets' or the flavor."""
    typed, start = recipe.torch_5d.config, weights_name(recipe)
    if isinstance(typed, WholeConfig):
        return overrides.config_from(typed, {})
    described, origin = _described(recipe, names, download)
    asks = download or described is None or os.path.isdir(os.path.expanduser(start))
    pretrained = names.pretrained() if start and asks else None
    theirs = pretrained.read(CONFIG) if pretrained else None
    if pretrained is None or theirs is None or "model_type" not in theirs:
        if described is None:
            raise InputError(_no_config(recipe))
        return overrides.config_from(described, typed)
    ours = overrides.config_from(described, typed) if described not in (None, theirs) else None
    if ours is not None and _family(ours) != _family(stock := overrides.config_from(theirs, {})):
        _check_agrees(ours, origin, stock, pretrained.name)  # Its keys would be taken for misspelt ones.
    config = overrides.config_from(theirs, {key: x for key, x in typed.items() if key != "model_type"})
    if ours is not None:
        _check_agrees(ours, origin, config, pretrained.name)
    return config


def _family(config: Any) -> str:
    return config.get_text_config().model_type


def _described(recipe: Recipe, names: _Repositories, download: bool) -> tuple[Any, str]:
    """What the recipe says of the model apart from its weights, or None."""
    if "model_type" in recipe.torch_5d.config:
        return {}, "[torch_5d.config]"
    if not names.is_stored(name := recipe.model.hf_assets_path) and (values := base_values(recipe, download)):
        return values, "model.flavor" if uses_flavor(recipe, download) else name
    values = assets.read(CONFIG) if (assets := names.assets()) else None
    if values is not None and "model_type" in values:
        return values, str(assets)
    model = recipe.model
    if model.name or model.flavor:
        return flavor_values(model.name, model.flavor, recipe.training.seq_len), "model.flavor"
    return names.checkpoint_config(), recipe.checkpoint.initial_load_path


def _no_config(recipe: Recipe) -> str:
    key, name = (_ASSETS, x) if (x := recipe.model.hf_assets_path) else (_START, weights_name(recipe))
    if not name:
        return f"The recipe has no model. Set {_ASSETS}, or torch_5d.config.model_type."
    return (
        f"{key} = {name!r} has no config.json with a model_type. Name a folder or hub model that has one, "
        "or describe the model in [torch_5d.config]."
    )


def _check_agrees(ours: Any, origin: str, theirs: Any, name: str) -> None:
    if found := overrides.contradiction(ours, theirs):
        key, value, stored = found
        leave = {
            "[torch_5d.config]": "Take model_type out of it",
            "model.flavor": "Remove model.name and flavor",
        }
        way = leave.get(origin, f"Name a folder with only a tokenizer in {_ASSETS}")
        purpose = "" if key == "model_type" else f" To change it on purpose, set torch_5d.config.{key}."
        raise InputError(
            f"The weights of {name} were trained with {key} = {stored!r}, and {origin} gives {value!r}. "
            f"{way} to use their config.{purpose}"
        )


def _check_start(recipe: Recipe, names: _Repositories, config: Any) -> None:
    keys = recipe.checkpoint
    if (pretrained := names.pretrained()) and ADAPTER in pretrained.files:
        raise InputError(
            f"{pretrained.name!r} holds a PEFT adapter, which would be left out. Merge it with "
            "merge_and_unload or torch-5d export --merge, or name the base model."
        )
    if initial_checkpoint(recipe):
        _check_checkpoint(recipe, config)
    if keys.initial_load_in_hf is not None or keys.initial_load_path or recipe.model.flavor:
        return
    if (assets := names.assets()) and assets.has_weights:
        raise InputError(
            f"{_ASSETS} = {assets.name!r} has weights, and the recipe does not say whether to start from "
            "them. Set checkpoint.initial_load_in_hf = true to fine-tune them, or false for random weights."
        )


def _check_checkpoint(recipe: Recipe, config: Any) -> None:
    """One of our checkpoints has its config too."""
    from torch_5d.checkpoint.origin import decoded

    name = recipe.checkpoint.initial_load_path
    saved, ours = origin_of(initial_checkpoint(recipe)), recipe.torch_5d
    if saved and ("adapters" in saved) != (ours.lora is not None):
        has, flag = ("an", " --merge") if "adapters" in saved else ("no", "")
        raise InputError(
            f"{name} has {has} adapter, unlike the recipe. Turn it into a model with torch-5d export{flag}, "
            "and start from that."
        )
    if (
        (template := saved.get("source", {}).get("chat_template"))
        and ours.tokenizer
        and not ours.chat_template
    ):
        raise InputError(
            f"{name} was trained with torch_5d.chat_template = {template!r}, and torch_5d.tokenizer has no "
            "template. Name it again, or remove torch_5d.tokenizer to use the checkpoint's."
        )
    if values := decoded(saved.get("config")):
        config.architectures = [saved["class"]]
        typed = {key: x for key, x in recipe.torch_5d.config.items() if key != "model_type"}
        if found := overrides.contradiction(config, overrides.config_from(values, typed)):
            raise InputError(
                f"{name} was trained with {found[0]} = {found[2]!r}, and the recipe gives {found[1]!r}. "
                f"Set torch_5d.config.{found[0]} to the one that you mean."
            )
