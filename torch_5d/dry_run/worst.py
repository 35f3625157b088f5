"""Which pipeline rank needs the most memory, estimated from the run of one."""

import math
import sys
from collections import Counter

from torch_5d.dry_run import memory
from torch_5d.dry_run.meter import Measurement
from torch_5d.models import economies
from torch_5d.runtime.program import Program
from torch_5d.tensor.loss import chunk_tokens

_UNSHARED = 2 / 3  # of the linear layers' inputs and outputs, since several read one input


def estimates(program: Program, measured: Measurement, tokens: int) -> list[float]:
    """For each pipeline rank, bytes more than this one's. `tokens` are a microbatch's on a rank."""
    ranks, own = range(program.axes.pp.size), program.axes.pp.rank
    held, waiting = [_held(program, rank) for rank in ranks], _kept_for_weights(program, tokens)
    activations = measured.items[memory.ACTIVATIONS]
    # What a block keeps after its forward pass is the most that the measured peak allows.
    each = max(0, min(((activations - i * waiting) / f for f, i in held[own] if f), default=measured.memory))
    totals = [_state(program, rank) + max(f * each + i * waiting for f, i in held[rank]) for rank in ranks]
    # A chunk of logits, which turns into its own gradient.
    entries = math.ceil(program.inputs.outputs / program.axes.tp.size)
    logits = min(tokens, chunk_tokens(program.wiring.final.trailing[-1], entries)) * entries
    for rank in program.stages.placement[-1]:
        totals[rank] += logits * program.wiring.final.dtype.itemsize
    return [total - totals[own] for total in totals]


def _held(program: Program, rank: int) -> set[tuple[int, int]]:
    """At any time, the passes through a block that wait for their backward pass, and for their W."""
    stages, states, forward, split = program.stages, {(0, 0)}, 0, 0
    most = 2 * stages.offload_window + 2 if program.plan.offload_activations else sys.maxsize
    for action in stages.table(program.plan.microbatches or 1).actions(rank):
        blocks = len(stages.blocks(action.stage))
        forward += blocks * {"F": 1, "B": -1, "I": -1, "W": 0}[action.kind]
        split += blocks * {"F": 0, "B": 0, "I": 1, "W": -1}[action.kind]
        states.add((min(forward, most), min(split, most)))
    return states


def _kept_for_weights(program: Program, tokens: int) -> float:
    """Between I and W a block holds the input and the output's gradient of each linear layer."""
    widths: Counter[int] = Counter()
    for weight in program.zero.everything:
        if len(shape := weight.layout.part_shape) > 1 and not economies.is_low_rank(weight.name):
            copies = program.adapter.experts_per_token / program.axes.tp.size if len(shape) == 3 else 1
            size = weight.compute_dtype(program.plan.param_dtype).itemsize
            widths[program.parts.segment(weight.name)] += round(sum(shape[-2:]) * copies * size)
    return _UNSHARED * tokens * widths[len(program.blocks)]


def _state(program: Program, rank: int) -> int:
    plan, total = program.plan, 0
    zero = plan.zero or 0
    for weight in program.zero.everything:
        if rank in weight.holders:
            part, stored = math.prod(weight.layout.padded_shape), weight.dtype.itemsize
            whole = weight.compute_dtype(plan.param_dtype).itemsize * (zero < 3)
            whole += plan.reduce_dtype.itemsize * (zero < 2)
            sharded = stored * (1 + (zero >= 2) + 2 * (rank == weight.holders[0]))
            total += part * whole + (0 if plan.offload_weights else part * sharded // weight.layout.shards)
    return total
