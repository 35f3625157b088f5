"""What a config.json says of quantised weights."""

from collections.abc import Mapping
from typing import Any

from torch_5d.core.errors import PlanError

KEY = "quantization_config"
DEQUANTISED = ("fp8", "mxfp4")  # the methods whose weights can be read


def settings(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a model that is not quantised."""
    tables = (table.get(KEY) for table in (values, values.get("text_config")) if isinstance(table, Mapping))
    found: Any = next(filter(None, tables), {})
    return found if isinstance(found, Mapping) else {"quant_method": found}


def is_readable(values: Mapping[str, Any]) -> bool:
    return not (found := settings(values)) or str(found.get("quant_method")).lower() in DEQUANTISED


def check(values: Mapping[str, Any], name: str) -> None:
    if not is_readable(values):
        method = settings(values).get("quant_method") or "an unnamed method"
        raise PlanError(
            f"{name} is quantised with {method}, says its {KEY}, and only {' and '.join(DEQUANTISED)} are "
            "dequantised as they load. Use the unquantised checkpoint."
        )


def unmarked(values: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the model once it has been dequantised."""
    return {key: unmarked(x) if isinstance(x, Mapping) else x for key, x in values.items() if key != KEY}
