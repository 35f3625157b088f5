"""What makes a run the same run: its starting weights, config, adapter, tokenizer and data."""

import functools
import re
import secrets
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from torch_5d.checkpoint import origin
from torch_5d.checkpoint.lineage import extra_item
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.config.overrides import HARMLESS, config_from, flattened
from torch_5d.core.errors import PlanError

RANDOM = "random"
_KEY = "run"  # In a checkpoint's `extra`.
# Keys of a config that say how a model is trained or used, and not what its weights mean.
_SETTINGS = re.compile(rf"(.*\.)?({HARMLESS}|\w*_loss_coef)")


@dataclass(frozen=True)
class RunIdentity:
    """Every checkpoint holds its run's. None stands for what is not known, and is not compared."""

    config: dict[str, Any]
    start: str | None = None  # `RANDOM`, or the name of the starting weights as the recipe has it.
    weights: str | None = None  # Their fingerprint, unless they are random or gone.
    seed: int | None = None
    tokenizer: str | None = None  # Fingerprints.
    data: str | None = None
    learnt_tokenizer: str | None = None  # As JSON, since other data would teach other ids.
    lora: dict[str, Any] = field(default_factory=dict)  # The adapter's settings, if it has one.
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    def as_extra(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @staticmethod
    def of(record: Manifest) -> "RunIdentity":
        """A checkpoint without one tells only its config."""
        if not isinstance(stored := extra_item(record, _KEY), dict):
            return RunIdentity(flattened(origin.decoded(record.origin.get("config")) or {}), id=record.id)
        return RunIdentity(
            **{key.name: stored[key.name] for key in fields(RunIdentity) if key.name in stored}
        )

    def differences(self, saved: "RunIdentity", new_data: bool) -> list[str]:
        """Why this recipe's run is not the saved one. Other data may come with another seed."""
        found = []
        if not self._starts_as(saved):
            now = "those weights have changed since" if self.start == saved.start else None
            found.append(f"it started from {_named(saved)}, and {now or f'this one from {_named(self)}'}")
        elif self.start == RANDOM and _differ(self.seed, saved.seed) and not new_data:
            found.append(f"its weights were drawn with debug.seed = {saved.seed}, not {self.seed}")
        found += _config_changes(self.config, saved.config)
        if bool(self.lora) != bool(saved.lora):
            found.append(f"it trained {'a' if saved.lora else 'no'} LoRA adapter")
        found += saved.adapter_differences(self.lora)
        if _differ(self.tokenizer, saved.tokenizer):
            found.append("it has another tokenizer or chat template")
        return found

    def adapter_differences(self, other: dict[str, Any]) -> list[str]:
        """A key that only one side has comes from another release of PEFT."""
        changed = [key for key, value in self.lora.items() if other.get(key, value) != value]
        return [f"its adapter has {key} = {self.lora[key]!r}, not {other[key]!r}" for key in changed]

    def has_other_data(self, saved: "RunIdentity") -> bool:
        return _differ(self.data, saved.data)

    def continuing(self, saved: "RunIdentity") -> "RunIdentity":
        return replace(
            self,
            id=saved.id,
            weights=self.weights or saved.weights,
            tokenizer=self.tokenizer or saved.tokenizer,
        )

    def _starts_as(self, saved: "RunIdentity") -> bool:
        if self.weights and saved.weights:
            return self.weights == saved.weights
        return not _differ(self.start, saved.start)


def _config_changes(ours: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    if ours == saved:
        return []
    # An older run may have built the text model alone.
    part = "text_config." * (saved.get("model_type", "") == ours.get("text_config.model_type"))
    then, today = ({part + key: x for key, x in one.items()} for one in (saved, _as_read_today(saved)))
    # A key that only one side has comes from another release of transformers.
    return [
        f"it is another model, with {key} = {then[key]!r}, not {value!r}"
        for key, value in ours.items()
        if value not in (then.get(key, value), today.get(key, then.get(key))) and not _SETTINGS.fullmatch(key)
    ]


def _as_read_today(config: dict[str, Any]) -> dict[str, Any]:
    """A newer transformers renames values, and fills in some that were None."""
    nested: dict[str, Any] = {}
    for key, value in config.items():
        *tables, name = key.split(".")
        functools.reduce(lambda table, inner: table.setdefault(inner, {}), tables, nested)[name] = value
    try:
        return flattened(config_from(nested, {}).to_dict())
    except PlanError:
        return config


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


def _named(run: RunIdentity) -> str:
    return "random weights" if run.start == RANDOM else f"the weights of {run.start}"
