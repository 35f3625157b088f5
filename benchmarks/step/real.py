"""Real batches: ours against the fastest peer for each way of treating them, and how even the ranks are."""

import contextlib
from collections.abc import Callable
from functools import partial
from statistics import mean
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
    make: Callable  # a step's global batch, from a seed
    model: tuple = (4, 384, 1024, 6, 2)  # as `sizes` takes them
    microbatches: int = 1
    steps: int = 2 + ROUNDS  # Each has a batch of its own.

    @property
    def data_ranks(self):
        return RANKS if self.layout == "zero1" else 1

    def batches(self):
        """For each step, this rank's rows, and the counted tokens of all ranks'."""
        for step in range(self.steps):
            whole, own = self.make(VOCABULARY, seed=step), dist.get_rank() % self.data_ranks
            counted = int((whole["labels"][:, 1:] != real_batches.IGNORED).sum())
            yield {key: x.chunk(self.data_ranks)[own] for key, x in whole.items()}, counted

    @property
    def sample(self):
        return self.make(VOCABULARY, seed=0)

    def build(self):
        torch.manual_seed(0)
        return LlamaForCausalLM(AutoConfig.for_model(**sizes(*self.model, VOCABULARY)))


def _chats(vocabulary, seed):
    """Each data rank's rows are padded to their own longest, as a collator does."""
    each = [real_batches.chat(8, 384, vocabulary, RANKS * seed + rank) for rank in range(RANKS)]
    return {key: torch.cat([batch[key] for batch in each]) for key in each[0]}


def _packed(layout, rows, length, layers, microbatches=1):
    """A median of 1/64 of a row, as 2,000 tokens are of 128k. The model is narrow, so attention counts."""
    make = partial(real_batches.documents, rows, length, length // 64)
    return RealCase("Packed documents", layout, make, (layers, 256, 768, 4, 4), microbatches)


CASES = {
    "chat": RealCase("Chat, 60% padding", "zero1", _chats),
    "pairs": RealCase("Preference pairs", "zero1", partial(real_batches.answers, 8, 2, 256)),
    "answers": RealCase("8 answers to a prompt", "zero1", partial(real_batches.answers, 2, 8, 384)),
    "dp": _packed("zero1", 2, 6144, layers=2),
    "cp": _packed("cp", 1, 8192, layers=2),
    "pp": _packed("pp", 4, 3072, layers=4, microbatches=4),
}
_COLUMNS = "batch; layout; the peer; fastest peer; speed-up (range); tokens computed; busiest rank (range)"
_COLUMNS += "; the peer's; MiB; the peer's"
HEADER = f"| {' | '.join(_COLUMNS.split('; '))} |\n|{' --- |' * len(_COLUMNS.split('; '))}"


def ours(case, repack=True):
    mesh = t5.init_mesh(**{case.layout: RANKS} if case.data_ranks == 1 else {}, device="cpu")
    piped = case.layout == "pp"
    settings = {"zero": 0, "schedule": "zb-v"} if piped else {"zero": 1}
    plan = t5.Plan(microbatches=case.microbatches, repack=repack, **settings)
    model = t5.parallelize(case.build(), mesh, plan)
    optimizer, batches = loop.adamw(model.parameters()), iter(list(case.batches()))

    def step():
        loss = model.forward_backward(next(batches)[0])
        optimizer.step()
        optimizer.zero_grad()
        return float(loss) / RANKS, {"computed_tokens": model.metrics["computed_tokens"]}

    return step


def _started(stack, make, case):
    """Its ranks, and two steps. The second has the optimizer's state, and so the peak."""
    team = stack.enter_context(contextlib.closing(Team(partial(make, case))))
    return team, [team.step(), team.step()]


def run(case, rounds=None):
    """The table's rows: one for each way in which peers treat the batch."""
    case = case._replace(steps=2 + (rounds or ROUNDS))
    with contextlib.ExitStack() as stack:
        own, expected = _started(stack, ours, case)
        teams = {"ours": own}
        ways = real_peers.contenders(case)
        if "position_ids" in case.sample:
            ways["takes the rows"] = {"ours, `repack=False`": partial(ours, repack=False)}
        for way, peers in ways.items():
            tried = {name: _started(stack, make, case) for name, make in peers.items()}
            for name, (_, steps) in tried.items():
                if fault := disagreement([x.loss for x in steps], [x.loss for x in expected], "fp32"):
                    raise Failed(f"{name}, which {way}, does not train as we do on {case.title}: {fault}.")
            teams |= {(way, name): team for name, (team, _) in tried.items()}
        steps = {name: [] for name in teams}
        for turn in range(rounds or ROUNDS):
            for name in list(teams)[:: (-1) ** turn]:
                steps[name].append(teams[name].step())
    seconds = {key: sum(x.seconds for x in found) for key, found in steps.items()}
    fastest = [min(((way, name) for name in peers), key=seconds.get) for way, peers in ways.items()]
    return [_row(case, *key, steps["ours"], steps[key]) for key in fastest]


def _row(case, way, peer, own, theirs):
    computed = mean(x.metrics["computed_tokens"] for x in own) / case.sample["input_ids"].numel()
    cells = [case.title, case.layout, way, peer]
    cells += [spread([a.seconds / b.seconds for a, b in zip(theirs, own, strict=True)]), f"{computed:.0%}"]
    cells += [spread([x.busiest for x in steps], unit="") for steps in (own, theirs)]
    cells += [f"{max(x.memory for x in steps) / 2**20:,.0f}" for steps in (own, theirs)]
    return f"| {' | '.join(cells)} |"
