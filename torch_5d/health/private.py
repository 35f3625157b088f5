"""The private names that this folder uses."""

import json
import sys
from types import FrameType
from typing import Any

import torch


def frames() -> dict[int, FrameType]:
    """Each thread's innermost frame."""
    return sys._current_frames()


def unfinished_collectives() -> list[dict[str, Any]]:
    """What NCCL's flight recorder has seen enqueued and not finished, oldest first."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    entries = json.loads(dump(True, True)).get("entries", []) if dump else []
    return [entry for entry in entries if not entry.get("retired")]
