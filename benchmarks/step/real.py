"""Real batches: ours against the fastest peer for each way of treating them, and how even the ranks are."""

import contextlib
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoConfig, LlamaForCausalLM

import torch_5d as t5
from benchmarks import real_batches
from benchmarks.step import loop, real_peers
from benchmarks.step.cases import RANKS, sizes
from benchmarks.step.contest import disagreement
from benchmarks.step.team import Failed, Team
from benchmarks.timing import spread
from torch_5d import _parallelize  # noqa: F401  Imported before the ranks are forked, as the peers are.

VOCABULARY = 512  # So that the head is a small part of the work, as it is in a model of billions.
ROUNDS = 5


class RealCase(NamedTuple):
    title: str
    layout: str
    make: Callable  # a data rank's batch, from a seed
    microbatches: int = 1

    @property
    def data_ranks(self):
        return RANKS if self.layout == "zero1" else 1

    @property
    def length(self):
        return self.batch(0)["input_ids"].size(1)

    @property
    def counted(self):
        labels = torch.cat([self.batch(rank)["labels"] for rank in range(self.data_ranks)])
        return int((labels[:, 1:] != real_batches.IGNORED).sum())

    def batch(self, rank):
        return self.make(VOCABULARY, seed=rank % self.data_ranks)

    def build(self):
        torch.manual_seed(0)
        return LlamaForCausalLM(AutoConfig.for_model(**sizes(4, 384, 1024, 6, 2, VOCABULARY)))


# A median of 1/64 of a row, as 2,000 tokens are of 128k.
CASES = {
    "chat": RealCase("Chat, 60% padding", "zero1", partial(real_batches.chat, 8, 384)),
    "pairs": RealCase("Preference pairs", "zero1", partial(real_batches.answers, 4, 2, 256)),
    "answers": RealCase("8 answers to a prompt", "zero1", partial(real_batches.answers, 1, 8, 384)),
    "cp": RealCase("Packed documents", "cp", partial(real_batches.documents, 1, 6144, 96)),
    "pp": RealCase("Packed documents", "pp", partial(real_batches.documents, 4, 1536, 96), microbatches=4),
}
_COLUMNS = (
    "batch; layout; the peer; fastest peer; speed-up (range); tokens computed; busiest rank; the peer's"
)
_COLUMNS += "; estimated imbalance; MiB; the peer's"
HEADER = f"| {' | '.join(_COLUMNS.split('; '))} |\n|{' --- |' * len(_COLUMNS.split('; '))}"


def ours(case):
    mesh = t5.init_mesh(**{case.layout: RANKS} if case.data_ranks == 1 else {}, device="cpu")
    piped = case.layout == "pp"
    plan = t5.Plan(zero=0 if piped else 1, microbatches=case.microbatches, schedule="zb-v" if piped else None)
    model = t5.parallelize(case.build(), mesh, plan)
    optimizer, batch = loop.adamw(model.parameters()), case.batch(dist.get_rank())

    def step():
        loss = model.forward_backward(batch)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss) / RANKS, {
            key: float(model.metrics[key]) for key in ("computed_tokens", "imbalance")
        }

    return step


def _started(stack, make, case):
    """Its ranks, and two steps. The second has the optimizer's state, and so the peak."""
    team = stack.enter_context(contextlib.closing(Team(partial(make, case))))
    return team, [team.step(), team.step()]


def run(case, rounds=None):
    """The table's rows: one for each way in which peers treat the batch."""
    with contextlib.ExitStack() as stack:
        own, expected = _started(stack, ours, case)
        teams, names = {"ours": own}, {}
        for way, peers in real_peers.contenders(case).items():
            tried = {name: _started(stack, make, case) for name, make in peers.items()}
            for name, (_, steps) in tried.items():
                if fault := disagreement([x.loss for x in steps], [x.loss for x in expected], "fp32"):
                    raise Failed(f"{name}, which {way}, does not train as we do on {case.title}: {fault}.")
            names[way] = min(tried, key=lambda name, tried=tried: tried[name][1][1].seconds)
            teams[way] = tried[names[way]][0]
        steps = {name: [] for name in teams}
        for turn in range(rounds or ROUNDS):
            for name in list(teams)[:: (-1) ** turn]:
                steps[name].append(teams[name].step())
    return [_row(case, way, name, steps["ours"], steps[way]) for way, name in names.items()]


def _row(case, way, peer, own, theirs):
    metrics, given = own[0].metrics, case.batch(0)["input_ids"].numel() * case.data_ranks
    cells = [case.title, case.layout, way, peer]
    cells.append(spread([a.seconds / b.seconds for a, b in zip(theirs, own, strict=True)]))
    cells.append(f"{metrics['computed_tokens']:,.0f} of {given:,}")
    cells += [f"{median(x.busiest for x in steps):.2f}" for steps in (own, theirs)]
    cells.append(f"{metrics['imbalance']:.2f}")
    cells += [f"{max(x.memory for x in steps) / 2**20:,.0f}" for steps in (own, theirs)]
    return f"| {' | '.join(cells)} |"
