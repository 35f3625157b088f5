"""Which pipeline rank needs the most memory, estimated from the run of one."""

import math
from itertools import accumulate

from torch_5d.dry import memory
from torch_5d.dry.meter import Measured
from torch_5d.step.program import Program


def estimates(program: Program, measured: Measured, tokens: int) -> list[float]:
    """For each pipeline rank, bytes more than this one's. `tokens` are a microbatch's on a rank."""
    ranks, own = range(program.axes.pp.size), program.axes.pp.rank
    flying = [_blocks_in_flight(program, rank) for rank in ranks]
    # If this rank has no block, any that has one is worth a run.
    each = measured.items[memory.ACTIVATIONS] / flying[own] if flying[own] else measured.memory
    totals = [_state(program, rank) + each * flying[rank] for rank in ranks]
    # A chunk of logits in 16 and in 32 bits, and its gradient.
    logits = min(tokens, program.wiring.final.trailing[-1]) * program.limits.outputs / program.axes.tp.size
    for rank in program.stages.placement[-1]:
        totals[rank] += 8 * logits
    return [total - totals[own] for total in totals]


def _blocks_in_flight(program: Program, rank: int) -> int:
    stages, change = program.stages, {"F": 1, "I": 0, "B": -1, "W": -1}
    actions = stages.table(program.plan.microbatches or 1).actions(rank)
    return max(accumulate((change[a.kind] * len(stages.blocks(a.stage)) for a in actions), initial=0))


def _state(program: Program, rank: int) -> int:
    plan, total = program.plan, 0
    zero = plan.zero or 0
    for weight in program.store.everything:
        if rank in weight.holders:
            part, stored = weight.layout.padded_shape, weight.dtype.itemsize
            whole = (plan.param_dtype or weight.dtype).itemsize * (zero < 3)
            whole += plan.reduce_dtype.itemsize * (zero < 2)
            sharded = stored * (1 + (zero >= 2) + 2 * (rank == weight.holders[0]))
            total += math.prod(part) * whole + math.prod(part) * sharded // weight.layout.shards
    return total
