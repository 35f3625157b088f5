"""How deep the user's hooks go, on any rank of a stage.

A hook turns some economies off, which changes a block's collectives. Perhaps only one rank has it, so code
that must make way for a hook asks here, and not its own module.
"""

import contextlib
import enum
from collections.abc import Iterator
from contextvars import ContextVar

import torch


class HookReach(enum.IntEnum):
    NONE = 0
    OUTSIDE_BLOCKS = 1
    BLOCKS = 2  # on one, or on a module inside it
    MLP_LAYERS = 3  # inside an MLP that could run in tiles


_AGREED = ContextVar("hook_reach", default=HookReach.NONE)


@contextlib.contextmanager
def agreed(reach: HookReach) -> Iterator[None]:
    """Around a call."""
    token = _AGREED.set(reach)
    try:
        yield
    finally:
        _AGREED.reset(token)


def includes(depth: HookReach) -> bool:
    """A compiled block has no hooks."""
    return not torch.compiler.is_compiling() and _AGREED.get() >= depth
