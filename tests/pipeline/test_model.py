"""Pipelines through `parallelize`."""

import copy
import json
import random
import time
import weakref
from collections import Counter
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

import torch_5d as t5
from tests import plain
from tests.invariant import InvariantTest, Layout, layouts, plain_loss, share
from tests.tiny import batch, packed, tiny
from torch_5d.pipeline.schedules import registry
from torch_5d.runtime.stage import Stage

every_schedule = parametrize("schedule", registry.NAMES, name_fn=lambda name: name.replace("-", "_"))


def tied_moe(**overrides):
    return tiny("mixtral", **{"num_hidden_layers": 5, "tie_word_embeddings": True} | overrides)


def two_batches(rows=8):
    return [batch(0, rows=rows), batch(1, rows=rows - 3, length=7)]


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "_grouped_mm")
        return func(*args, **(kwargs or {}))


class TestTwoRanks(InvariantTest):
    world_size = 2

    @every_schedule
    def test_alone(self, schedule):
        model = self.assert_matches_one_process(tied_moe(), Layout(pp=2, schedule=schedule))
        names = [None, None]
        dist.all_gather_object(names, [name for name, _ in model.named_parameters()])
        self.assertEqual(
            Counter(names[0] + names[1]), Counter(name for name, _ in tied_moe().named_parameters())
        )

    @every_schedule
    def test_lengths_and_counts_that_vary(self, schedule):
        batches = [
            [batch(0, 2, 8), batch(1, 1, 12), packed(length=4)],
            batch(rows=1),
            batch(rows=5, length=3),
        ]
        self.assert_matches_one_process(
            tiny("gpt2"), Layout(pp=2, schedule=schedule, microbatches=2), batches
        )

    @every_schedule
    def test_adapters_on_a_frozen_tied_model(self, schedule):
        model = tiny("qwen3", num_hidden_layers=4).requires_grad_(False)
        torch.manual_seed(0)
        model.model.layers[3].mlp = Adapted(model.model.layers[3].mlp)
        self.assert_matches_one_process(model, Layout(pp=2, schedule=schedule), two_batches())

    @every_schedule
    def test_evaluation_between_steps(self, schedule):
        model = tiny("llama")
        reference = copy.deepcopy(model)
        model = Layout(pp=2, schedule=schedule, recompute="selective").apply(model)
        for rows in (8, 3):
            self.assertEqual(model.evaluate(batch(2, rows)), plain_loss(reference, batch(2, rows)))
            self.assert_step(model, reference, batch())

    @every_schedule
    @parametrize("recompute", ["none", "full"])
    def test_activations_held_are_the_tables(self, schedule, recompute):
        peaks = []
        for microbatches in (8, 16):
            model, stages = tiny("llama", num_hidden_layers=4), 2 if schedule in ONE_STAGE_A_RANK else 4
            alive, held, runs = weakref.WeakSet(), [0], Counter()

            def note(module, inputs, alive=alive, held=held, runs=runs):
                alive.add(inputs[0].untyped_storage())
                held.append(len(alive))
                runs[module] += 1

            for layer in model.model.layers[:: 4 // stages]:
                # W needs the one input, and recomputation the other.
                watched = layer.mlp.down_proj if recompute == "none" else layer
                watched.register_forward_pre_hook(note)
            layout = Layout(pp=2, schedule=schedule, microbatches=microbatches, recompute=recompute)
            model = Layout(stage_layers=[4 // stages] * stages, **layout.settings).apply(model)
            model.forward_backward(batch(rows=16))
            actions = model._program.stages.table(microbatches).actions(self.rank)
            ends = "BW" if recompute == "none" else "BI"
            self.assertEqual(max(held), max(accumulate((a.kind == "F") - (a.kind in ends) for a in actions)))
            forwards = sum(a.kind == "F" for a in actions)
            self.assertEqual(runs.total(), forwards * (1 if recompute == "none" else 2))
            self.assertEqual(len(alive), 0)
            peaks.append(max(held))
        if recompute == "none":
            self.assertEqual(peaks[1], peaks[0] * (2 if schedule == "gpipe" else 1))

    @layouts(Layout(), Layout(recompute="selective"), Layout(recompute="full"))
    def test_w_makes_the_matmuls_of_the_weights(self, layout):
        layout = Layout(pp=2, schedule="zb-v", stage_layers=[1] * 4, **layout.settings)
        model = tiny("mixtral", num_hidden_layers=4)
        # A CPU groups the first microbatch's, and then adds each expert's to its sum in place.
        expected = {4 + 2, 4 + 2 * model.config.num_local_experts}
        self.assertEqual(matmuls_in_w(layout.apply(model)), expected)

    def test_a_stage_with_only_the_embedding_or_the_head(self):
        for layers in ([0, 3], [3, 0]):
            self.assert_matches_one_process(tiny("deepseek_v3"), Layout(pp=2, stage_layers=layers), [batch()])

    def test_the_head_takes_blocks_away_from_its_stage(self):
        for vocabulary, layers in ((37, (3, 3)), (250, (4, 2)), (2000, (6, 0))):
            model = Layout(pp=2).apply(tiny("llama", vocab_size=vocabulary, num_hidden_layers=6))
            self.assertEqual(model.plan.stage_layers, layers)

    @layouts(Layout(), Layout(chunks=2), Layout(schedule="dualpipe"))
    def test_clipping_uses_the_whole_models_norm(self, layout):
        model = Layout(pp=2, **layout.settings).apply(tiny("llama", num_hidden_layers=4))
        model.forward_backward(batch())
        grads = [p.grad.to_local().zero_() for p in model.parameters()]
        grads[0].view(-1)[0] = 3.0 + self.rank
        self.assertEqual(model.clip_grad_norm_(1.0).item(), 5.0)
        self.assertEqual(grads[0].max().item(), 0.2 * (3 + self.rank))

    @layouts(Layout(chunks=3, schedule_depth=8), Layout(schedule="auto", chunks=3, schedule_memory=4))
    def test_settings(self, layout):
        self.assert_matches_one_process(tied_moe(), Layout(pp=2, **layout.settings), two_batches())

    def test_a_table_of_the_users_own_and_its_trace(self):
        rows = ["0F0,0F1,2F0,2B0,2F1,2I1,0I0,0B1,2W1,0W0", "1F0,1F1,1B0,1B1"]
        with self.folder() as folder:
            if self.rank == 0:
                (folder / "mine.csv").write_text("\ufeff" + "\r\n".join(rows), encoding="utf-8")
            dist.barrier()
            layout = Layout(pp=2, schedule=str(folder / "mine.csv"))
            model = self.assert_matches_one_process(tied_moe(), layout, [batch(), batch(rows=1)])
            with model.trace(folder / "trace.json"):
                model.forward_backward(batch())
            dist.barrier()
            events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        self.assertEqual([",".join(e["name"] for e in events if e["pid"] == rank) for rank in (0, 1)], rows)

    def test_the_first_rank_starts_a_step_while_the_last_still_works(self):
        model = Layout(pp=2, schedule="zb-h2", stage_layers=[2, 1], microbatches=6).apply(tiny("llama"))
        store, right = dist.distributed_c10d._get_default_store(), Stage.weights

        def weights(stage, microbatch):
            if self.rank == 1 and microbatch == 5:
                store.wait(["the next step has begun"])
            right(stage, microbatch)

        with mock.patch.object(Stage, "weights", weights):
            first = model.forward_backward(batch())
            model.model.layers[0].register_forward_hook(lambda *_: store.set("the next step has begun", ""))
            self.assertEqual(model.forward_backward(batch()), first)

    @pytest.mark.slow
    def test_compiled_blocks(self):
        layout = Layout(pp=2, schedule="zb-v", compile=True, stage_layers=[1] * 4, microbatches=4)
        model = self.assert_matches_one_process(tiny("llama", num_hidden_layers=4), layout)
        self.assertEqual(matmuls_in_w(model), {7})

    def test_wrong_stage_layers(self):
        with self.assertRaisesRegex(t5.PlanError, r"has 2 blocks in 2 stages.*has 3.*\[\d, \d\] would work"):
            Layout(pp=2, stage_layers=[1, 1]).apply(tiny("llama"))


ONE_STAGE_A_RANK = ("gpipe", "1f1b", "zb-h1", "zb-h2", "dualpipe")


def matmuls_in_w(model):
    counts, right = set(), Stage.weights

    def weights(stage, microbatch):
        with Matmuls() as matmuls:
            right(stage, microbatch)
        counts.add(matmuls.count)

    with mock.patch.object(Stage, "weights", weights):
        model.forward_backward(share(batch(), model))
    return counts


class TestThreeRanks(InvariantTest):
    world_size = 3

    @parametrize("schedule", [name for name in registry.NAMES if name != "dualpipe"])
    def test_alone(self, schedule):
        self.assert_matches_one_process(tied_moe(), Layout(pp=3, schedule=schedule), two_batches())


@pytest.mark.slow
class TestFourRanks(InvariantTest):
    world_size = 4

    @every_schedule
    def test_alone_with_random_delays(self, schedule):
        model, delays = plain.net(), random.Random(self.rank)
        for block in model.blocks:
            block.register_forward_hook(lambda *_: time.sleep(delays.random() / 500))
        self.assert_matches_one_process(
            model, Layout(pp=4, schedule=schedule), two_batches(10), spec=plain.spec()
        )

    @every_schedule
    @layouts(
        *(Layout(zero=zero, ep=1 + zero % 2) for zero in range(4)),
        Layout(dp_replicate=2),
        Layout(tp=2, ep=2, recompute="selective"),
        Layout(cp=2, ep=2, recompute="full"),
    )
    def test_with_another_dimension(self, schedule, layout):
        layout = Layout(pp=2, schedule=schedule, microbatches=4, **layout.settings)
        self.assert_matches_one_process(tied_moe(num_hidden_layers=3), layout, two_batches())

    def test_a_rank_that_owns_no_weight(self):
        layout = Layout(pp=4, stage_layers=[1, 0, 1, 0, 0, 0, 1, 0])
        model = self.assert_matches_one_process(tiny("llama"), layout, two_batches())
        self.assertEqual(bool(list(model.named_parameters())), self.rank != 1)

    def test_a_dense_stage_beside_one_with_experts(self):
        self.assert_matches_one_process(tiny("deepseek_v3"), Layout(pp=2, ep=2, stage_layers=[1, 2]))

    def test_pairs_under_dropout_and_recomputation(self):
        def grads(**settings):
            model = tied_moe(attention_dropout=0.3, router_jitter_noise=0.1)
            model = Layout(pp=2, ep=2, microbatches=6, **settings).apply(model)
            model.forward_backward(share(batch(rows=12), model))
            return t5.full_state_dict(model, grads=True)

        self.assertEqual(grads(schedule="dualpipe", recompute="full"), grads(schedule="gpipe"))

    def test_dualpipe_v_without_a_pipeline(self):
        self.assert_matches_one_process(
            tied_moe(), Layout(ep=4, schedule="dualpipe-v", microbatches=4), [batch(rows=16)]
        )


@pytest.mark.long
class TestEightRanks(InvariantTest):
    world_size = 8

    @every_schedule
    @layouts(Layout(dp=2, ep=2, zero=2), Layout(tp=2), Layout(cp=2, zero=3))
    def test_four_stages_with_another_dimension(self, schedule, layout):
        layout = Layout(pp=4, schedule=schedule, microbatches=4, **layout.settings)
        self.assert_matches_one_process(tied_moe(), layout, [batch()])
