"""The tables of torch.distributed.pipelining, made without a process group."""

import logging
from types import SimpleNamespace

from torch import nn
from torch.distributed import pipelining

from torch_5d.pipeline.table import Table

SCHEDULES = {
    "Interleaved1F1B": pipelining.ScheduleInterleaved1F1B,
    "InterleavedZeroBubble": pipelining.ScheduleInterleavedZeroBubble,
    "LoopedBFS": pipelining.ScheduleLoopedBFS,
    "ZBVZeroBubble": pipelining.ScheduleZBVZeroBubble,
    "DualPipeV": pipelining.ScheduleDualPipeV,
}

# p, m, F, I, W, hop: GPT models, in microseconds, from "Zero Bubble Pipeline Parallelism" (Qi et al., 2023).
PROFILES = [
    (8, 24, 18522, 18086, 9337, 601),
    (8, 32, 18513, 18086, 9331, 626),
    (8, 64, 18546, 18097, 9321, 762),
    (8, 24, 29718, 29444, 19927, 527),
    (8, 64, 29935, 29621, 19388, 535),
    (16, 48, 11347, 11248, 8132, 377),
    (16, 128, 11325, 11308, 8109, 378),
    (32, 96, 10419, 10207, 7715, 408),
    (32, 256, 10402, 10248, 7698, 460),
]


def upstream_table(name, ranks, microbatches):
    """With two chunks."""
    logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.ERROR)
    stage = SimpleNamespace(num_stages=2 * ranks, group_size=ranks, group_rank=0, submod=nn.Identity())
    order = SCHEDULES[name]([stage, stage], microbatches).pipeline_order
    return Table.from_csv("\n".join(",".join(str(cell or "") for cell in order[r]) for r in range(ranks)))
