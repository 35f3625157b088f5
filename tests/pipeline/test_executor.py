import json
import tempfile
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

from tests.pipeline import toy
from tests.ranks import RanksTest
from torch_5d.core.errors import PlanError
from torch_5d.pipeline import simulator
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.executor import run
from torch_5d.pipeline.rank_program import SENDS_IN_FLIGHT
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Table
from torch_5d.pipeline.trace import Trace

NAMES = registry.NAMES


class TestExecutor(RanksTest):
    world_size = 4

    def assert_matches_one_process(self, table, group, **options):
        stages = toy.stages_of(table, group.rank(), **options)
        run(table, stages, group)
        grads, losses = torch.zeros(table.stages, toy.WIDTH, toy.WIDTH), torch.zeros(table.microbatches)
        for index, stage in stages.items():
            grads[index] = stage.grad
            for microbatch, loss in stage.losses.items():
                losses[microbatch] = loss
        dist.all_reduce(grads, group=group)
        dist.all_reduce(losses, group=group)
        expected_losses, expected_grads = toy.reference(table.stages, table.microbatches)
        self.assertEqual(losses, torch.tensor(expected_losses))
        if table.trains:
            self.assertEqual(grads, torch.stack(expected_grads))
        self.assertEqual(max(next(iter(stages.values())).held), simulator.peaks(table)[group.rank()])

    def test_every_schedule_on_1_to_4_ranks(self):
        for members in ([0, 1, 2, 3], [1, 2, 3], [0, 2], [3]):
            group = dist.new_group(members)
            for name in NAMES if self.rank in members else ():
                for m in (1, 3, 9) if name != "dualpipe" or len(members) % 2 == 0 else ():
                    self.assert_matches_one_process(registry.build(name, len(members), m), group)

    def test_ranks_that_dawdle(self):
        for name in NAMES:
            self.assert_matches_one_process(registry.build(name, 4, 8), self.pg, jitter=True)

    def test_pairs_that_take_turns(self):
        for name in ("dualpipe", "dualpipe-v"):
            for m in (5, 12):
                table = registry.build(name, 4, m)
                self.assert_matches_one_process(table, self.pg, hands_over=True, jitter=True)

    def test_evaluation(self):
        for name in NAMES:
            with torch.no_grad():
                self.assert_matches_one_process(registry.build(name, 4, 7).forward_only(), self.pg)

    def test_a_users_own_table(self):
        rows = [
            "1F0,1F1,1B1,1I0,1W0",
            "0F1,0F0,4F0,(4F1;4B0)OVERLAP_F_B,4B1,0B0,0B1",
            "3F0,3F1,3B0,3B1",
            "2F1,2F0,2B1,2B0",
        ]
        self.assert_matches_one_process(Table.from_csv("\n".join(rows)), self.pg)

    def test_sent_tensors_are_let_go(self):
        for table in (registry.build("1f1b", 4, 40), registry.build("1f1b", 4, 40).forward_only()):
            stages = toy.stages_of(table, self.rank)
            stage, storages, most = stages[self.rank], weakref.WeakSet(), [0]

            def forward(microbatch, inputs, inner=stage.forward, storages=storages, most=most):
                outputs = inner(microbatch, inputs)
                storages.update(x.untyped_storage() for x in outputs[1:])
                most[0] = max(most[0], len(storages))
                return outputs

            stage.forward = forward
            with torch.set_grad_enabled(table.trains):
                run(table, stages, self.pg)
            self.assertIn(most[0], range(1, SENDS_IN_FLIGHT + 1) if self.rank < 3 else [0])
            self.assertEqual(len(storages), 0)

    def test_trace(self):
        table, trace = registry.build("zb-h1", 4, 3), Trace()
        run(table, toy.stages_of(table, self.rank), self.pg, trace=trace)
        self.assertEqual([action for action, _, _ in trace.events], table.actions(self.rank))
        costs = [Costs()] * 4
        dist.all_gather_object(costs, trace.costs(self.pg))
        self.assertEqual(len(set(costs)), 1)
        self.assertTrue(all(x > 0 for each in costs[0].by_kind(4).values() for x in each))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            trace.write(path, self.pg)
            self.assertEqual(path.exists(), self.rank == 0)
            if self.rank == 0:
                events = json.loads(path.read_text())["traceEvents"]
                self.assertEqual(
                    {e["name"]: e["pid"] for e in events}, {str(a): r for a, r in table.rank_of.items()}
                )

    def test_wrong_ranks_or_stages_are_refused(self):
        with self.assertRaisesRegex(PlanError, "2 rows, but the pipeline has 4 ranks"):
            run(registry.build("1f1b", 2, 2), {}, self.pg)
        with self.assertRaisesRegex(PlanError, rf"stages \[{self.rank}\] on rank {self.rank}"):
            run(registry.build("1f1b", 4, 2), {}, self.pg)
