"""A recipe as torchtitan's `JobConfig`, read as our own trainer reads it, and checked up front."""

import dataclasses
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from torchtitan.config import ConfigManager, JobConfig

from torch_5d.core.errors import suggest_key
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D
from torch_5d.recipe.reader import KEYS, read_keys
from torch_5d.recipe.values import Typed, checked, chosen
from torch_5d.titan import v0_2
from torch_5d.titan.v0_2 import checks, data, specs
from torch_5d.titan.v0_2.families import FAMILIES, data_sections, family_of

# Our trainer's keys that leave the result as it is. Its others are refused, unless at their defaults.
_HARMLESS = {"sample_prompt", "max_restarts", "max_skipped_steps", "gpu", "world_size", "compare_every"}
_HARMLESS |= {"repack", "image_share"}
_HARMLESS |= {"zero", "sequence_parallel"}
_RESHARD = {2: "never", 3: "always"}


def read(path: Path, overrides: dict[str, str]) -> tuple[Any, list[str]]:
    """The config, and warnings. As in torchtitan, the recipe's own modules are imported."""
    given = read_keys(path) | {key: Typed(value) for key, value in overrides.items()}
    _import(given, "experimental.custom_import")
    kind = ConfigManager._merge_configs(JobConfig, v0_2.JobConfig)
    if module := _import(given, "job.custom_config_module"):
        if not dataclasses.is_dataclass(getattr(module, "JobConfig", None)):
            raise InputError(f"job.custom_config_module: {module.__name__} has no dataclass JobConfig.")
        kind = ConfigManager._merge_configs(kind, module.JobConfig)
    job, warnings = kind(), []
    slots, job.checkpoint.enable = dict(_slots(job)), True
    for key, value in given.items():
        if key not in slots and (plain := key.replace(".no_", ".")) in slots and value == "true":
            key, value = plain, False
        if key in slots:
            section, field = slots[key]
            setattr(section, field.name, _value(key, value, field.type))
        elif key in KEYS or key.startswith(("torch_5d.config.", "torch_5d.lora.")):
            warnings += _not_honoured(key, value)
        else:
            raise InputError(f"Unknown key {key!r}. {suggest_key(key, slots)}")
    if (zero := given.get("torch_5d.zero")) is not None:
        reshard = _RESHARD.get(checked("torch_5d.zero", zero, KEYS["torch_5d.zero"]))
        job.parallelism.fsdp_reshard_after_forward = reshard or job.parallelism.fsdp_reshard_after_forward
    job.job.config_file = str(path)
    job.model.hf_assets_path = job.model.tokenizer_path or job.model.hf_assets_path
    if job.checkpoint.enable and "checkpoint.enable" not in given:
        _check_resuming(job)
    return job, warnings


def _check_resuming(job: Any) -> None:
    """torchtitan's checkpoints do not say whose they are, so a run resumes one only if it is told to."""
    if any((folder := Path(job.job.dump_folder, job.checkpoint.folder)).glob("step-*")):
        raise InputError(
            f"{folder} holds checkpoints, and torchtitan cannot tell whether they are this run's. "
            "Set checkpoint.enable = true to resume from them, or name another job.dump_folder."
        )


def _import(given: dict[str, Any], key: str) -> Any:
    name = checked(key, given.get(key, ""), str)
    try:
        return importlib.import_module(name) if name else None
    except (ImportError, TypeError) as error:
        raise InputError(f"{key} = {name!r} cannot be imported: {error}.") from None


def _slots(section: Any, prefix: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(value := getattr(section, field.name)):
            yield from _slots(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, (section, field)


def _value(key: str, value: Any, kind: Any) -> Any:
    """Our trainer's type for the key also has its range, but may have other choices."""
    kind = KEYS[key] if key in KEYS and get_origin(kind) is not Literal else _with_tuples(kind)
    return _with_lists(checked(key, value, kind))


def _with_tuples(kind: Any) -> Any:
    if get_origin(kind) in (Union, UnionType):
        return _with_tuples(get_args(kind)[0])
    return tuple[_with_tuples(get_args(kind)[0]), ...] if get_origin(kind) is list else kind  # type: ignore[misc]


def _with_lists(value: Any) -> Any:
    return [_with_lists(item) for item in value] if isinstance(value, tuple) else value


def _not_honoured(key: str, value: Any) -> list[str]:
    name = key.removeprefix("torch_5d.")
    if key in KEYS:
        value = checked(key, value, KEYS[key])
        if value == getattr(Torch5D(), name, None) or (name == "zero" and value in _RESHARD):
            return []
    if name in _HARMLESS:
        return [f"{key} has no effect under torchtitan's trainer."]
    raise InputError(
        f"{key} is a key of our own trainer, and torchtitan's would ignore it. "
        "Remove it, or leave out --trainer torchtitan."
    )


def check(job: Any, world_size: int) -> None:
    job.model.name = chosen("model.name", job.model.name, {name: name for name in FAMILIES})
    own = family_of(job).package.get_train_spec()
    job.model.flavor = chosen("model.flavor", job.model.flavor, {name: name for name in own.model_args})
    args = specs.Flavors(own.model_args)[job.model.flavor]
    checks.fit_arguments(args, job, world_size)
    try:
        tokens = own.build_tokenizer_fn(job).get_vocab_size()
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise InputError(
            f"model.hf_assets_path = {job.model.hf_assets_path!r} must be a folder with a tokenizer: "
            f"{str(error).splitlines()[0]}"
        ) from None
    if tokens > args.vocab_size:
        raise InputError(
            f"The tokenizer in {job.model.hf_assets_path} has {tokens:,} tokens, and {job.model.name} "
            f"{job.model.flavor} has {args.vocab_size:,}. Use the model's own tokenizer."
        )
    for name, section in data_sections(job).items():
        data.choose(name, section)
    _check_checkpoints(job.checkpoint, world_size)


def _check_checkpoints(keys: Any, world_size: int) -> None:
    if keys.create_seed_checkpoint and (world_size > 1 or not keys.enable):
        raise InputError("checkpoint.create_seed_checkpoint needs one rank, and checkpoint.enable.")
    if (keys.initial_load_path or keys.initial_load_in_hf) and not keys.enable:
        raise InputError("torchtitan loads initial weights only with checkpoint.enable. Set it.")
    if keys.initial_load_path and not os.path.isdir(keys.initial_load_path):
        raise InputError(f"checkpoint.initial_load_path = {keys.initial_load_path!r} is no folder.")
    if keys.enable and keys.keep_latest_k == 1:
        raise InputError("torchtitan cannot take checkpoint.keep_latest_k = 1. Use 2 or more, or 0 for all.")
