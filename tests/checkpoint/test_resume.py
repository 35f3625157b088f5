"""Six steps equal three, a save, a load and three more."""

import random
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests import tiny
from tests.checkpoint.runs import adamw, blank, files, flip, full_disk, held_back, state, train
from tests.checkpoint.support import assert_same
from tests.invariant import InvariantTest, Layout, assert_copies_identical, gradients, layouts, plain_logits
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.checkpoint.reader import Reader
from torch_5d.weights.errors import DamageError

LAYOUTS = [
    Layout(),
    Layout(pp=2, schedule="dualpipe", microbatches=4, ep=2),
    Layout(tp=4, ep=2, expert_tp=2),
    Layout(zero=0),
    Layout(dp_replicate=2, zero=2),
    Layout(pp=2, tp=2, schedule="zb-v"),
    Layout(cp=2, tp=2, ep=4),
    Layout(pp=4, schedule="1f1b"),
]


def moe():
    return tiny.tiny("mixtral", tie_word_embeddings=True)


def everything(model, optimizer):
    """The whole weights and moments, gathered by another way than a checkpoint's."""
    found = [state(model), [(g["lr"], *g["betas"]) for g in optimizer.param_groups]]
    assert {one["step"].item() for one in optimizer.state.values()} <= {3}
    for key in ("exp_avg", "exp_avg_sq"):
        for p in model.parameters():
            p.grad = optimizer.state[p][key] if p.numel() else None
        parallel = hasattr(model, "forward_backward")
        found.append(t5.full_state_dict(model, grads=True) if parallel else gradients(model))
    optimizer.zero_grad()
    return found


def two_groups(model, drop_empty=False, rates=(0.01, 0.03)):
    """Only the last stage has the second group's one weight, and so the first group's number can vary."""
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if name == "model.norm.weight"], "lr": rates[1]},
        {"params": [p for name, p in named.items() if name != "model.norm.weight"], "lr": rates[0]},
    ]
    groups[0] |= {"betas": (0.5 + rates[1], 0.8), "weight_decay": 0.0}
    return torch.optim.AdamW([g for g in groups if g["params"] or not drop_empty], eps=1e-3)


def warm_then_decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, 0.8**step))


class TestResume(InvariantTest):
    world_size = 4

    def assert_close(self, model, plain):
        self.assertEqual(state(model), state(plain), rtol=1e-4, atol=1e-5)

    @pytest.mark.slow
    def test_between_any_two_of_eight_layouts(self):
        """Every pair must give back every bit, so three more steps from one checkpoint stand for all."""
        plain, saved = moe(), {}
        losses = train(plain, adamw(plain), range(6))
        with self.folder() as folder:
            for layout in LAYOUTS:
                model = layout.apply(moe())
                train(model, optimizer := adamw(model), range(3))
                t5.save(path := folder / str(layout), model, optimizer, {"step": 3})
                saved[path] = everything(model, optimizer)
            for turn, layout in enumerate([*LAYOUTS, None]):
                model, paths = layout.apply(moe()) if layout else moe(), list(saved)
                for path in paths[turn:] + paths[:turn]:
                    optimizer = adamw(model, lr=7.0)
                    self.assertEqual(t5.load(path, model, optimizer), {"step": 3})
                    assert_same(everything(model, optimizer), saved[path])
                self.assertEqual(train(model, optimizer, range(3, 6)), losses[3:], rtol=1e-5, atol=0)
                self.assert_close(model, plain)

    def assert_bit_for_bit(self, build, layout):
        def start(model, **plan):
            model = Layout(**layout.settings | plan).apply(model.train())
            return model, (optimizer := adamw(model)), warm_then_decay(optimizer)

        model, optimizer, scheduler = start(build(), seed=5)
        train(model, optimizer, range(3), scheduler)
        with self.folder() as folder:
            random.seed(self.rank)
            torch.manual_seed(self.rank)
            t5.save(folder, model, optimizer, scheduler.state_dict())
            draws = torch.rand(3), random.random()
            losses = train(model, optimizer, range(3, 6), scheduler)
            resumed, its_optimizer, its_scheduler = start(blank(build()))
            its_scheduler.load_state_dict(t5.load(folder, resumed, its_optimizer))
        assert_same((torch.rand(3), random.random()), draws)
        assert train(resumed, its_optimizer, range(3, 6), its_scheduler) == losses
        assert its_optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
        assert_same(state(resumed), state(model))
        assert_copies_identical(resumed)

    def test_bit_for_bit_with_dropout_in_bf16(self):
        layout = Layout(pp=2, tp=2, param_dtype=torch.bfloat16)
        self.assert_bit_for_bit(lambda: tiny.tiny("gpt2", resid_pdrop=0.2, embd_pdrop=0.1), layout)

    @pytest.mark.slow
    @layouts(*LAYOUTS[1:3])
    def test_bit_for_bit_with_balancing_biases(self, layout):
        routing = t5.Routing(balance_loss=0.01, bias_rate=0.05)
        self.assert_bit_for_bit(
            lambda: tiny.tiny("mixtral", attention_dropout=0.2),
            Layout(**layout.settings, routing=routing),
        )

    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:.*is trained in torch.bfloat16")
    def test_bit_for_bit_with_bf16_weights(self):
        self.assert_bit_for_bit(lambda: tiny.tiny("gpt2", resid_pdrop=0.2).bfloat16(), Layout(tp=2))

    @pytest.mark.slow
    @parametrize("drop_empty", [False, True])
    def test_a_group_that_is_empty_on_a_stage(self, drop_empty):
        plain, model = tiny.tiny("llama"), Layout(pp=2).apply(tiny.tiny("llama"))
        train(plain, theirs := two_groups(plain), range(2))
        train(model, ours := two_groups(model, drop_empty), range(2))
        with self.folder() as folder:
            t5.save(folder, model, ours)
            t5.load(folder, alone := blank(tiny.tiny("llama")), its := two_groups(alone, rates=(0.2, 0.2)))
            self.assertEqual(its.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-6)
            train(plain, theirs, [2])
            for layout in (Layout(pp=2), Layout()):
                model = layout.apply(blank(tiny.tiny("llama")))
                t5.load(folder, model, ours := two_groups(model, rates=(0.2, 0.2)))
                assert [group["lr"] for group in ours.param_groups] == [0.03, 0.01]
                train(model, ours, [2])
                self.assert_close(model, plain)

    @pytest.mark.slow
    @parametrize("kind", ["SGD", "Adagrad", "NAdam", "ASGD", "Muon", "fused"])
    def test_optimizers_from_a_plain_model_and_back(self, kind):
        def make(model):
            if kind == "Muon":
                return t5.Muon([p for p in model.parameters() if p.ndim == 2])
            if kind == "fused":
                return adamw(model, fused=True, amsgrad=True)
            return getattr(torch.optim, kind)(
                model.parameters(), **{"momentum": 0.9} if kind == "SGD" else {}
            )

        plain, model = tiny.tiny("phi3"), Layout(tp=2).apply(blank(tiny.tiny("phi3")))
        train(plain, theirs := make(plain), range(2))
        with self.folder() as folder:
            t5.save(folder / str(self.rank), plain, theirs)
            dist.barrier()
            t5.load(folder / "0", model, ours := make(model))
            t5.save(folder / "back", model, ours)
            t5.load(folder / "back", again := blank(tiny.tiny("phi3")), its := make(again))
        assert_same(state(again), state(plain))
        assert_same(its.state_dict()["state"], theirs.state_dict()["state"])
        train(model, ours, [2])
        train(plain, theirs, [2])
        self.assertEqual(state(model), state(plain), rtol=1e-3, atol=1e-4)

    @pytest.mark.slow
    def test_frozen_weights_lists_and_a_stage_with_no_weights(self):
        def start(model):
            model.model.embed_tokens.requires_grad_(False)
            model = Layout(pp=4, stage_layers=(1, 0, 1, 1)).apply(model)
            rate = torch.tensor(0.01)
            norms = [p for p in model.parameters() if p.ndim == 1 and p.numel()]
            rest = [p for p in model.parameters() if p.ndim != 1 or not p.numel()]
            sgd = [torch.optim.SGD(norms, lr=0.1, momentum=0.9)] if norms else []
            return model, [*sgd, torch.optim.AdamW(rest, lr=rate)], rate

        model, optimizers, rate = start(tiny.tiny("llama"))
        rate.fill_(0.02)
        train(model, optimizers, range(2))
        resumed, its, its_rate = start(blank(tiny.tiny("llama")))
        with self.folder() as folder:
            t5.save(folder, model, optimizers)
            t5.load(folder, resumed, its)
        assert its[-1].param_groups[0]["lr"] is its_rate and its_rate == rate
        assert train(resumed, its, range(2, 4)) == train(model, optimizers, range(2, 4))
        assert_same(state(resumed), state(model))

    @pytest.mark.slow
    @layouts(Layout(), Layout(tp=2), Layout(pp=2))
    def test_a_tie_survives_a_plain_load(self, layout):
        model = layout.apply(tiny.tiny("qwen3", vocab_size=37))
        train(model, adamw(model), range(3))
        with self.folder() as folder:
            t5.save(folder, model)
            t5.load(folder, plain := blank(tiny.tiny("qwen3")))
        assert plain.lm_head.weight is plain.model.embed_tokens.weight
        assert_same(state(plain), state(model))
        batch = tiny.batch()
        expected = (
            plain_logits(plain, batch)[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])
        )
        self.assertEqual(model.log_probs({"input_ids": batch["input_ids"]})[:, 1:], expected[..., 0])

    @pytest.mark.slow
    def test_shards_with_no_rows(self):
        def build():
            return tiny.tiny("mixtral", num_local_experts=2, num_experts_per_tok=1, intermediate_size=3)

        self.assert_bit_for_bit(build, Layout())

    @pytest.mark.slow
    def test_upstream_loads_it_into_fsdp2(self):
        model, theirs = Layout(tp=2).apply(tiny.tiny("qwen3")), blank(tiny.tiny("qwen3"))
        fully_shard(theirs, mesh=dist.init_device_mesh("cpu", (4,)))
        with self.folder() as folder:
            t5.save(folder, model)
            dcp.load({"model": theirs.state_dict()}, storage_reader=Reader(folder))
        assert_same({name: x.full_tensor() for name, x in theirs.state_dict().items()}, state(model))

    @pytest.mark.slow
    def test_a_save_in_the_background_holds_the_step_it_began_at(self):
        model, gate = Layout(dp_replicate=2).apply(tiny.tiny("llama")), threading.Event()
        train(model, optimizer := adamw(model), range(2))
        before, extra = state(model), {"step": [2], "seen": torch.tensor(2)}
        with self.folder() as folder:
            with held_back(gate):
                future = t5.save(folder / "slow", model, optimizer, extra, wait=False)
                extra["step"][0] += 1
                extra["seen"] += 1
                losses = train(model, optimizer, range(2, 4))
                assert not future.done() and not (folder / "slow").exists()
                dist.barrier()
                gate.set()
                assert future.result() is None
            assert_same(t5.load(folder / "slow", model, optimizer), {"step": [2], "seen": torch.tensor(2)})
            assert_same(state(model), before)
            for step, loss in enumerate(losses, start=2):
                assert train(model, optimizer, [step]) == [loss]
                t5.save(folder / "every", model, optimizer, step, wait=False)
            assert t5.load(folder / "every", model, optimizer) == 3
            assert len(list((folder / "every").iterdir())) == 1 + self.world_size
            # Replicas share the writing.
            sizes = [size for size, _ in Manifest.read(folder / "every").files]
            assert max(sizes) < 1.5 * min(sizes)

    def test_a_fault_on_one_rank_is_an_error_on_all_and_changes_nothing(self):
        model = Layout(pp=2).apply(tiny.tiny("llama"))
        train(model, optimizer := adamw(model), [0])
        with self.folder() as folder:
            t5.save(folder / "a", model, optimizer)
            train(model, optimizer, [1])
            written, weights = files(folder), state(model)
            for name, wait in (("a", True), ("b", False)):
                disk = full_disk() if self.rank == 2 else threading.Lock()
                with disk, pytest.raises(t5.CheckpointError, match="No space left on device"):
                    t5.save(folder / name, model, optimizer, wait=wait).result()
            with pytest.raises(ValueError, match=r"On rank 1: extra\['x'\] is a set"):
                t5.save(folder / "a", model, extra={"x": {1} if self.rank == 1 else 1})
            with pytest.raises(ValueError, match="extra differs between ranks"):
                t5.save(folder / "a", model, extra=torch.tensor(self.rank), wait=False)
            with pytest.raises(t5.CheckpointError, match="does not see the folder"):
                t5.save(folder / f"of-{self.rank}", model)
            with pytest.raises(t5.CheckpointError, match="Ranks 0 and 1 share a pipeline stage"):
                t5.save(folder / "a", model, adamw(model, lr=self.rank))
            dist.barrier()
            assert files(folder) == written
            dist.barrier()
            if self.rank == 0:
                flip(next(folder.glob("a/rank00003-*")), -9)
            dist.barrier()
            with pytest.raises(DamageError, match=r"rank00003.* fail their checksum"):
                t5.load(folder / "a", model, optimizer)
            assert_same(state(model), weights)
            assert {one["step"].item() for one in optimizer.state.values()} == {2}
