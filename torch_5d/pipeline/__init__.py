"""Pipeline parallelism: a schedule is a table, and one executor runs any table."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Table

if TYPE_CHECKING:
    from torch_5d.pipeline.trace import Trace
    from torch_5d.pipeline.upstream.base import ScheduleTable
    from torch_5d.pipeline.upstream.classes import (
        ScheduleAuto,
        ScheduleDualPipe,
        ScheduleDualPipeV,
        ScheduleVHalf,
        ScheduleVMin,
        ScheduleZBH1,
        ScheduleZBH2,
        ScheduleZBV,
    )

__all__ = [
    "Costs",
    "ScheduleAuto",
    "ScheduleDualPipe",
    "ScheduleDualPipeV",
    "ScheduleTable",
    "ScheduleVHalf",
    "ScheduleVMin",
    "ScheduleZBH1",
    "ScheduleZBH2",
    "ScheduleZBV",
    "Table",
    "Trace",
]


def __getattr__(name: str) -> Any:
    # torch.distributed.pipelining takes seconds to import, and tables need no torch at all.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"{__name__}.{'trace' if name == 'Trace' else 'upstream.classes'}"), name
    )
