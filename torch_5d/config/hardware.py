"""Hardware as data: a shipped preset, or a user's TOML file."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch_5d.config.text_files import read_toml
from torch_5d.core.errors import PlanError, suggest

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send")
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
_PRESETS = Path(__file__).parent / "presets"

_RATE, _TIME, _SHARE = (1e-6, 1e9), (0.0, 1e9), (0.0, 1.0)
_RANGES = {"_tflops": _RATE, "_gb_per_s": _RATE, "_us": _TIME, "_gib": _TIME, "overlap": _SHARE}
_RANGES |= {
    "_microbatches": _TIME,
    "jitter": _SHARE,
    "fragmentation": (0.0, 0.5),
    "varlen_share": (0.01, 1.0),
}
_CHOICES = {"dtype": tuple(DTYPE_BYTES), "backend": ("nccl", "gloo"), "collective": COLLECTIVES}


class MeasuredCollective(NamedTuple):
    """One collective, timed on groups of `ranks` that lie `stride` apart."""

    collective: str
    ranks: int
    stride: int
    latency_us: float  # of the whole call
    link_gb_per_s: float  # in bytes that one rank sends


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A cluster of equal nodes. Rates are one GPU's, as reached and not as advertised, but for the peak."""

    name: str
    memory_gib: float
    peak_tflops: float
    matmul_tflops: float
    attention_tflops: float
    elementwise_gb_per_s: float
    memory_gb_per_s: float
    node_gb_per_s: float
    network_gb_per_s: float
    gpus_per_node: int = 8
    host_gib: float = 0.0  # of a node. With none, nothing is offloaded
    host_gb_per_s: float = 1.0
    reserved_gib: float = 0.0
    fragmentation: float = 0.0
    varlen_share: float = 1.0
    block_us: float = 0.0
    node_latency_us: float = 0.0
    network_latency_us: float = 0.0
    overlap: float = 0.0
    tp_overlap: float = 0.0
    overlap_microbatches: float = 1.0
    jitter: float = 0.0
    dtype: str = "bfloat16"
    backend: str = "nccl"
    measured: tuple[MeasuredCollective, ...] = ()

    def __post_init__(self) -> None:
        pairs = [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]
        for key, value in pairs + [pair for one in self.measured for pair in one._asdict().items()]:
            if way := _way_out(key, value):
                raise PlanError(f"The hardware cannot have {key} = {value!r:.60}. {way}")
        if self.reserved_gib >= self.memory_gib:
            raise PlanError(
                f"reserved_gib = {self.reserved_gib:g} leaves nothing of memory_gib = {self.memory_gib:g}."
            )

    @property
    def usable_gib(self) -> float:
        return self.memory_gib - self.reserved_gib

    @property
    def safe_gib(self) -> float:
        """What tensors can fill while the caching allocator still finds whole blocks for them."""
        return self.usable_gib * (1 - self.fragmentation)

    def memory_warnings(self, gib: float) -> list[str]:
        if not self.safe_gib < gib <= self.usable_gib:
            return []
        return [
            f"The layout fills {gib:.1f} of {self.usable_gib:.4g} GiB, so fragmentation may run it out of "
            "memory. Set PYTORCH_ALLOC_CONF=expandable_segments:True, or recompute more."
        ]

    def slowest(self, gpus: int) -> float:
        """How much longer the slowest of so many GPUs computes than the average one."""
        return 1 + self.jitter * math.sqrt(2 * math.log(gpus))

    def as_dict(self) -> dict[str, Any]:
        """The keys of its file, to four digits."""
        return _rounded(vars(self)) | {"measured": [_rounded(one._asdict()) for one in self.measured]}

    @classmethod
    def load(cls, source: "str | os.PathLike[str]") -> "Hardware":
        """A preset by its name, or a TOML file. With `base = "h100"` a file gives only what differs."""
        path = presets().get(str(source).strip().lower(), Path(source).expanduser())
        if not os.path.isfile(path):
            raise PlanError(
                f"There is no GPU or hardware file {str(source)!r:.200}. {suggest(str(source), presets())}"
            )
        try:
            return cls(**_fields(path))
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from None


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PRESETS.glob("*.toml"))}


def _rounded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in values.items()}


def _way_out(key: str, value: Any) -> str | None:
    if key in _CHOICES:
        return None if value in _CHOICES[key] else suggest(str(value), _CHOICES[key])
    if key in ("gpus_per_node", "ranks", "stride"):
        return None if type(value) is int and 1 <= value <= 2**24 else "Use a whole number from 1."
    for ending, (low, high) in _RANGES.items():
        if key.endswith(ending):
            fine = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
            return None if fine and math.isfinite(value) else f"Use a number from {low:g} to {high:g}."
    return "Use text in quotes." if key == "name" and not isinstance(value, str) else None


def _fields(path: Path) -> dict[str, Any]:
    values, known = read_toml(path, "It", "a hardware file", PlanError), dataclasses.fields(Hardware)
    values |= {key: str(values[key]).lower() for key in ("base", *_CHOICES) if key in values}
    values.setdefault("name", path.stem)
    if (base := values.pop("base", None)) is not None:
        if base not in presets():
            raise PlanError(f"base = {base!r:.60} is no preset. {suggest(base, presets())}")
        values = _fields(presets()[base]) | values
    _check_keys(values, [field.name for field in known])
    if missing := [f.name for f in known if f.default is dataclasses.MISSING and f.name not in values]:
        raise PlanError(f'It lacks {", ".join(missing)}. Add them, or start from a preset: base = "h100".')
    tables = values.get("measured", ())
    if not isinstance(tables, list | tuple) or not all(isinstance(table, dict) for table in tables):
        raise PlanError("Write each measurement as a [[measured]] table.")
    for table in tables:
        _check_keys(table, list(MeasuredCollective._fields))
    return values | {
        "measured": tuple(MeasuredCollective(*map(table.get, MeasuredCollective._fields)) for table in tables)
    }


def _check_keys(values: Mapping[str, Any], known: list[str]) -> None:
    if unknown := [key for key in values if key not in known]:
        raise PlanError(f"Unknown key {unknown[0]!r:.60}. {suggest(unknown[0], known)}")
