"""What a model does between its last block and its head, where no spec says so.

Its own forward does it, whatever that is: it runs with zeros before the blocks and stubs for them, and
the last stub answers with the real result.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change, parameter_slots, patched
from torch_5d.core.precision import compute_dtype
from torch_5d.core.segments import ENTRY
from torch_5d.models.adapter import Inputs, ModelAdapter
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace.forward_trace import LENGTH, ROWS, ForwardTrace, Setting
from torch_5d.models.trace.stubs import Arguments, Enough, close, forgetting, stubs
from torch_5d.models.trace.wiring import Wiring
from torch_5d.tensor.embedding import Lookups


def entry_zeros(parts: ModelParts, dtype: torch.dtype | None, device: torch.device) -> list[Change]:
    """Stands in for the weights before the blocks, on a stage that lacks them."""
    changes: list[Change] = []
    for name, (module, key), x in parameter_slots(parts.model):
        if parts.segment(name) == ENTRY:
            own = compute_dtype(x.dtype, dtype, (module, key) in parts.kept_in_fp32(dtype))
            changes.append(
                (compat.parameters(module), key, torch.zeros((), dtype=own, device=device).expand(x.shape))
            )
    return changes


def blank_lookup(ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
    """Zeros from a weight's stand-in, which need not have the row. A buffer is looked up."""
    return torch.embedding(table, ids) if any(table.stride()) else table.new_zeros(*ids.shape, table.size(1))


def run(
    parts: ModelParts, adapter: ModelAdapter, wiring: Wiring, results: Sequence[Tensor], longest: int
) -> Tensor:
    """The head's input, for the last block's `results`. The caller provides `entry_zeros`."""
    ids, taken = results[0].new_zeros(results[0].shape[:2], dtype=torch.long), []

    def block(index: int, arguments: Arguments) -> Any:
        last = index == len(wiring.blocks) - 1
        return wiring.blocks[index].answer(arguments, ids, [x.clone() for x in results] if last else ())

    def head(x: Tensor) -> None:
        taken.append(x)
        raise Enough

    # A rotary table that follows the longest position must not be reset by this run.
    inputs = Inputs(ids, ids + longest if adapter.reads_longest else None, None, {})
    changes = [*stubs(parts.container, block), (vars(parts.head), "forward", head)]
    with patched(changes), Lookups(blank_lookup), contextlib.suppress(Enough):
        adapter.run(inputs)
    return taken[0]


def check(setting: Setting, wiring: Wiring, whole: ForwardTrace) -> None:
    """Refuses a tail that `run` would not repeat, and notes in `wiring` whether it needs all tokens."""
    parts, expected = setting.parts, whole.ends["head"][0]
    results = [whole.results[-1].leaves[i] for i in wiring.blocks[-1].handed_on]
    zeros = entry_zeros(parts, setting.dtype, setting.device)

    def gives(results: list[Tensor], expected: Tensor) -> bool:
        with patched(whole.state + zeros), forgetting(parts.model):
            return close(run(parts, setting.adapter, wiring, results, LENGTH), expected)

    if expected.shape[:-1] != ((ROWS,) if parts.task.pooled else (ROWS, LENGTH)):
        raise PlanError(
            f"The head's input is {tuple(expected.shape)} for {ROWS} sequences of {LENGTH} tokens, but the "
            f"loss needs one prediction for each label, which is about {parts.task.value}."
        )
    if not gives(results, expected):
        raise PlanError(
            "The head's input depends on more than the last block's output, which is all that the last "
            "pipeline stage receives. Move the rest into the last block."
        )
    wiring.ends_whole = parts.task.pooled or not gives([x[:, -2:] for x in results], expected[:, -2:])
