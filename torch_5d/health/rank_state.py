"""Where a rank is, read from its stack only when somebody asks, so that a step need not keep a log."""

import contextlib
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch.distributed as dist

from torch_5d.core import garbage, overlap
from torch_5d.core.comm.waits import Wait
from torch_5d.pipeline import executor
from torch_5d.pipeline.rank_program import RankStep

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")
_PASSES = {"F": "forward", "B": "backward", "I": "backward", "W": "weight gradients"}
_reading = threading.Lock()


@dataclass
class RankState:
    """Where a rank is, as it tells the watchdog that asks."""

    rank: int
    place: str  # the call, stage and microbatch
    wait: str = ""  # the collective, if it is in one
    peers: list[int] = field(default_factory=list)  # those that it waits for, if known
    line: str = ""  # of code, if it is in no collective
    idle: float = 0.0  # seconds since it last advanced
    # A GPU's own place, which the host may be well past.
    in_kernel: bool = False  # its stream has work left, and is in none of our waits
    completed: dict[str, int] = field(default_factory=dict)  # each group's last sequence number
    next_group: str = ""  # of its oldest unfinished call, if that is a collective


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """For reading the frames of a thread that runs.

    Python 3.11 may collect garbage while it makes a frame's object. A finalizer then lets the thread go on
    and free that frame, and the process crashes or deadlocks.
    """
    with _reading, garbage.collection_paused():
        yield


@_no_collection()
def stack(thread: int) -> list[FrameType]:
    """Innermost first. While `thread` has yielded to its overlapped peer, that of the peer."""
    stacks = {ident: _walk(frame) for ident, frame in sys._current_frames().items()}
    found = stacks.get(thread, [])
    if any(_in(frame, overlap) for frame in found[:4]):
        found = next((s for s in stacks.values() if any(f.f_code.co_name == "run_second" for f in s)), found)
    # It holds this very frame. Left as a cycle, it would keep the step's tensors until a collection.
    stacks.clear()
    return found


def _walk(frame: FrameType | None) -> list[FrameType]:
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found


def _in(frame: FrameType, module: object) -> bool:
    return frame.f_globals is vars(module)


@_no_collection()
def action(frames: list[FrameType]) -> str:
    """As ", stage 1, microbatch 3 (forward)", if the executor is running one."""
    for frame in frames:
        if _in(frame, executor) and isinstance(step := frame.f_locals.get("step"), RankStep):
            stage, kind, microbatch = step.action
            return f", stage {stage}, microbatch {microbatch} ({_PASSES[kind]})"
    return ""


def raw_collective(frames: list[FrameType]) -> str:
    """The function of torch.distributed that the thread is in, if any."""
    if frames and _in(frames[0], dist.distributed_c10d):
        return [frame for frame in frames if _in(frame, dist.distributed_c10d)][-1].f_code.co_name
    return ""


def marked(wait: Wait) -> tuple[str, list[int]]:
    """The collective with its group's purpose, and the ranks that it waits for."""
    if wait.group is None:
        return wait.what, []
    ranks = dist.get_process_group_ranks(wait.group)
    others = [rank for rank in ranks if rank != dist.get_rank()]
    peers = [ranks[peer] for peer in wait.peers] or (others if len(others) == 1 else [])
    return over(wait.what, wait.group.group_desc), sorted(set(peers))[:8]


def over(what: str, purpose: str) -> str:
    return f"{what} over {'all ranks' if purpose == 'default_pg' else purpose}"


def line(frames: list[FrameType]) -> str:
    """The innermost line of the user's own, and the library's line that it has come to."""
    own = next((frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)), None)
    shown = dict.fromkeys(frame for frame in (own, *frames[:1]) if frame is not None)
    places = (f"{os.path.basename(f.f_code.co_filename)}:{f.f_lineno} in {f.f_code.co_name}" for f in shown)
    return " > ".join(places)
