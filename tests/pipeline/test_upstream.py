"""The schedule classes over plain upstream stages, against one process."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleMulti
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.ranks import RanksTest
from torch_5d import pipeline
from torch_5d.core.errors import PlanError
from torch_5d.pipeline.schedules import registry

CLASSES = {
    "zb-h1": pipeline.ScheduleZBH1,
    "zb-h2": pipeline.ScheduleZBH2,
    "zb-v": pipeline.ScheduleZBV,
    "v-half": pipeline.ScheduleVHalf,
    "v-min": pipeline.ScheduleVMin,
    "dualpipe": pipeline.ScheduleDualPipe,
    "dualpipe-v": pipeline.ScheduleDualPipeV,
    "auto": pipeline.ScheduleAuto,
}
SOME = ("zb-h1", "zb-v", "dualpipe")
WIDTH = 6


class Block(nn.Module):
    """Hands on a hidden state, integer positions, a float mask and a tensor that nothing uses."""

    def __init__(self, last):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), nn.LayerNorm(WIDTH)
        self.last, self.recompute, self.runs = last, False, 0

    def mlp(self, x):
        if self.recompute:
            self.runs += 1
        return self.down(self.up(x).tanh())

    def forward(self, x, positions=None, mask=None, unused=None, *, gain):
        if positions is None:
            positions, mask = torch.arange(x.size(1)).expand(len(x), -1), (x > 0).float()
        x = self.norm(x + gain * positions[..., None]) * mask
        for _ in range(2):  # The weights are shared.
            x = x + (checkpoint(self.mlp, x, use_reentrant=False) if self.recompute else self.mlp(x))
        return x if self.last else (x, positions, mask, 2 * x)


def loss_fn(output, target, weight=1.0):
    return weight * F.mse_loss(output, target)


def batch(rows, length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, rows, length, WIDTH, generator=generator).unbind()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


class Setup:
    """A schedule over this rank's stages, beside the whole model."""

    def __init__(self, name, group, m, change=lambda model: None, wrap=lambda block: block, **options):
        self.m, placement = m, registry.layout(name, group.size())
        torch.manual_seed(0)
        self.model = nn.ModuleList(Block(stage == len(placement) - 1) for stage in range(len(placement)))
        change(self.model)
        held = [stage for stage, ranks in enumerate(placement) if group.rank() in ranks]
        self.blocks = {stage: copy.deepcopy(self.model[stage]) for stage in held}
        self.stages = [
            PipelineStage(wrap(block), stage, len(placement), torch.device("cpu"), group=group)
            for stage, block in self.blocks.items()
        ]
        options |= {"costs": pipeline.Costs()} if name == "auto" and "memory" not in options else {}
        self.schedule = CLASSES[name](self.stages, m, loss_fn, **options)
        self.first, self.last = 0 in held, len(placement) - 1 in held

    def call(self, method, data, **options):
        x, target, gain = data
        losses = []
        args, target = [x] * self.first, target if self.last else None
        return method(*args, target=target, losses=losses, gain=gain, **options), losses

    def reference(self, data, weight=1.0):
        x, target, gain = data
        for block in self.model:
            x = block(*(x if isinstance(x, tuple) else [x]), gain=gain)
        pairs = zip(x.tensor_split(self.m), target.tensor_split(self.m), strict=True)
        return x, [loss_fn(*pair, weight) for pair in pairs]


class TestStandalone(RanksTest):
    world_size = 4

    def assert_same_gradients(self, setup, **tolerance):
        for stage, block in setup.blocks.items():
            for mine, expected in zip(block.parameters(), setup.model[stage].parameters(), strict=True):
                self.assertEqual(mine.grad is None, expected.grad is None)
                self.assertEqual(whole(mine.grad), expected.grad, **tolerance)

    def assert_step(self, setup, data, scale=None, **options):
        expected = setup.reference(data, **options.get("loss_kwargs", {}))
        (sum(expected[1]) * (scale or 1 / setup.m)).backward()
        self.assertEqual(
            setup.call(setup.schedule.step, data, **options), expected if setup.last else (None, [])
        )
        self.assert_same_gradients(setup)

    def assert_eval(self, setup, data):
        self.assertEqual(
            setup.call(setup.schedule.eval, data), setup.reference(data) if setup.last else (None, [])
        )

    def assert_data_parallel_steps(self, setup, replica):
        for seed in (0, 2):
            setup.call(setup.schedule.eval, batch(4, 3, seed))
            # The replicas' lengths change at different steps.
            batches = [batch(5, 3, seed), batch(5, 3 + seed, seed + 1)]
            setup.call(setup.schedule.step, batches[replica])
            (sum(sum(setup.reference(data)[1]) for data in batches) / (2 * setup.m)).backward()
            self.assert_same_gradients(setup)

    def test_steps_accumulate_between_evaluations_and_shapes_change(self):
        for name in CLASSES:
            setup = Setup(name, self.pg, m=5)
            self.assertIsInstance(setup.schedule, PipelineScheduleMulti)
            self.assert_eval(setup, batch(5, 3, 0))
            self.assert_step(setup, batch(7, 4, 1))
            self.assert_step(setup, batch(7, 4, 2), loss_kwargs={"weight": 3.0})
            self.assert_eval(setup, batch(11, 2, 3))
            self.assert_step(setup, batch(10, 6, 4))

    def test_one_to_three_ranks_and_unscaled_gradients(self):
        for members, m in (([0, 1, 2], 7), ([1, 3], 1), ([2], 3)):
            group = dist.new_group(members)
            for name in CLASSES if self.rank in members else ():
                if name != "dualpipe" or len(members) == 2:
                    self.assert_step(Setup(name, group, m, scale_grads=False), batch(7, 3, 0), scale=1)

    def test_dualpipe_copies_stay_bit_identical(self):
        setup = Setup("dualpipe", self.pg, m=8)
        nn.init.zeros_(setup.blocks[3 - self.rank].up.weight)  # The first step takes the owner's.
        models = (nn.ModuleList(setup.blocks.values()), setup.model)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9) for model in models]
        for seed in range(3):
            self.assert_step(setup, batch(8, 3, seed))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        copies = [None] * 4
        dist.all_gather_object(copies, models[0].state_dict())
        self.assertEqual(copies[self.rank], copies[3 - self.rank], atol=0, rtol=0)

    def test_w_computes_the_weight_gradients(self):
        setup = Setup("zb-h2", self.pg, m=4)
        trace = setup.schedule.trace = pipeline.Trace()
        during = []
        weight = setup.blocks[self.rank].down.weight
        weight.register_hook(
            lambda _: during.append(setup.schedule.table.actions(self.rank)[len(trace.events)].kind)
        )
        self.assert_step(setup, batch(4, 3, 0))
        self.assertEqual(during, ["W" if self.rank else "B"] * 8)
        self.assertNotIn("forward", vars(setup.blocks[self.rank].down))

    def test_dw_builder_runs_as_w(self):
        setup = Setup("zb-h1", self.pg, m=4)
        during, trace = [], pipeline.Trace()
        setup.stages[0].dw_builder = lambda: lambda: during.append(row[len(trace.events)].kind)
        setup.schedule = pipeline.ScheduleZBH1(setup.stages[0], 4, loss_fn)
        setup.schedule.trace, row = trace, setup.schedule.table.actions(self.rank)
        self.assert_step(setup, batch(4, 3, 0))
        self.assertEqual(during, ["W" if self.rank else "B"] * 4)

    def test_each_block_is_recomputed_once(self):
        def recompute(model):
            for block in model:
                block.recompute = True

        setup = Setup("zb-v", self.pg, m=4, change=recompute)
        self.assert_step(setup, batch(4, 3, 0))
        self.assertEqual([block.runs for block in setup.blocks.values()], [4 * 2 * 2] * 2)

    def test_frozen_stages(self):
        def freeze(model):
            model[:-1].requires_grad_(False)
            model[-1].up.requires_grad_(False)

        for name in CLASSES:
            self.assert_step(Setup(name, self.pg, m=4, change=freeze), batch(4, 3, 0))

    def test_fsdp2_stages(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))

        def shard(block):
            fully_shard(block.up, mesh=mesh["dp"])
            return fully_shard(block, mesh=mesh["dp"])

        for name in CLASSES:
            setup = Setup(name, mesh.get_group("pp"), m=4, wrap=shard)
            self.assert_data_parallel_steps(setup, mesh.get_local_rank("dp"))

    def test_ddp_stages(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        for name in SOME:
            setup = Setup(
                name,
                mesh.get_group("pp"),
                m=4,
                wrap=lambda block: DistributedDataParallel(block, process_group=mesh.get_group("dp")),
            )
            self.assert_data_parallel_steps(setup, mesh.get_local_rank("dp"))

    def test_tensor_parallel_stages(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}

        for name in SOME:
            setup = Setup(
                name, mesh.get_group("pp"), 4, wrap=lambda block: parallelize_module(block, mesh["tp"], plan)
            )
            self.assert_step(setup, batch(4, 3, 0))

    def test_compiled_stages(self):
        group = init_device_mesh("cpu", (2, 2)).get_group(0)
        setup = Setup(
            "zb-v", group, m=4, wrap=lambda block: torch.compile(block, backend="aot_eager", fullgraph=True)
        )
        self.assert_step(setup, batch(4, 3, 0))
        with torch.compiler.set_stance("fail_on_recompile"):
            self.assert_step(setup, batch(4, 3, 1))

    def test_auto_times_its_second_step_and_reorders(self):
        setup = Setup("auto", self.pg, m=4, memory=3)
        for seed in range(3):
            self.assertEqual(setup.schedule.table.costs == pipeline.Costs(), seed < 2)
            self.assert_step(setup, batch(4, 3, seed))
        tables = [None] * 4
        dist.all_gather_object(tables, setup.schedule.table.to_csv())
        self.assertEqual(len(set(tables)), 1)

    def test_a_users_own_table(self):
        setup = Setup("zb-h1", self.pg, m=2)
        table = pipeline.Table.from_csv("\n".join(f"{s}F1,{s}F0,{s}I0,{s}B1,{s}W0" for s in range(4)))
        setup.schedule = pipeline.ScheduleTable(setup.stages, 2, loss_fn, table=table)
        self.assert_step(setup, batch(4, 3, 0))
        self.assertEqual(",".join(map(str, setup.schedule.pipeline_order[2])), "2F1,2F0,2I0,2B1,2W0")

    def test_bad_input_is_refused_on_every_rank(self):
        setup = Setup("zb-v", self.pg, m=4)
        with self.assertRaisesRegex(ValueError, "fewer rows than n_microbatches=4"):
            setup.call(setup.schedule.step, batch(3, 3, 0))
        with torch.no_grad(), self.assertRaisesRegex(RuntimeError, r"Use eval\(\)"):
            setup.call(setup.schedule.step, batch(4, 3, 0))
        self.assert_step(setup, batch(4, 3, 0))
        with self.assertRaisesRegex(PlanError, "zb-h1 holds 1 stage a rank, not chunks=2"):
            pipeline.ScheduleZBH1(setup.stages, 4, loss_fn)
        with self.assertRaisesRegex(PlanError, r"\(4, 4, 4\), but was given \(4, 8, 4\)"):
            pipeline.ScheduleDualPipe(setup.stages, 4, loss_fn)
        looped = [PipelineStage(nn.Identity(), s, 8, torch.device("cpu")) for s in (self.rank, self.rank + 4)]
        with self.assertRaisesRegex(PlanError, rf"puts stages \[{self.rank}, {7 - self.rank}\] on rank"):
            pipeline.ScheduleZBV(looped, 4, loss_fn)
