"""What the parallel model's methods promise."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_5d as t5
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_copies_identical,
    assert_same_gradients,
    default_labels,
    gradients,
    layouts,
    plain_logits,
    plain_loss,
    sgd,
    share,
)
from tests.tiny import batch, packed, padded, tiny
from torch_5d.health import rank_state

EACH = (Layout(microbatches=2), Layout(tp=2, cp=2), Layout(pp=2, tp=2), Layout(pp=2, zero=3))
UNPIPED = (
    Layout(),
    Layout(zero=0),
    Layout(tp=2, cp=2),
    Layout(tp=2, sequence_parallel=False, recompute="full"),
)


def distil(logits, targets, teacher, mix):
    assert logits.dtype == torch.float32 and logits.shape == teacher.shape
    soft = F.cross_entropy(logits, teacher.softmax(-1), reduction="none")
    return mix * soft + F.cross_entropy(logits, targets, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2


def both(family, layout, **overrides):
    model = tiny(family, **overrides)
    plain = copy.deepcopy(model)
    return layout.apply(model), plain


class TestCalls(InvariantTest):
    world_size = 4

    @layouts(*EACH)
    def test_loss_fn_with_extras_and_weights(self, layout):
        torch.manual_seed(0)
        extras = {"teacher": torch.randn(8, 11, 37), "mix": torch.rand(8, 11)}
        weighted = batch() | {"loss_weights": torch.randn(8, 11)}
        self.assert_matches_one_process(tiny("gemma2"), layout, [weighted | {"extras": extras}], distil)
        self.assert_matches_one_process(tiny("granite"), layout, [weighted])

    @layouts(*EACH, Layout(ep=2, recompute="full"), Layout(pp=2, schedule="zb-v", zero=1))
    def test_no_tensor_waits_for_the_garbage_collector(self, layout):
        """Also when the watchdog reads the stack in the middle of a step."""

        def watched(logits, targets):
            with ThreadPoolExecutor() as pool:
                assert pool.submit(lambda own: len(rank_state.stack(own)), threading.get_ident()).result()
            return F.cross_entropy(logits, targets, reduction="none")

        model = layout.apply(tiny("mixtral"))
        model.forward_backward(share(batch(), model), loss_fn=watched)  # Imports leave garbage.
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            model.forward_backward(share(batch(), model), loss_fn=watched)
            gc.collect()
            left = [x.shape for x in gc.garbage if isinstance(x, torch.Tensor)]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
        self.assertEqual(left, [])

    @layouts(*EACH)
    def test_lists_of_any_lengths(self, layout):
        lists = [[batch(1, 4, 8), batch(2, 5, 12), packed(length=4)], [padded()], [batch(3, 2, 3)] * 5]
        self.assert_matches_one_process(tiny("llama"), layout, lists)

    @layouts(*EACH)
    def test_several_calls_make_one_batch(self, layout):
        model, plain = both("qwen3", layout)
        halves = [batch(0, rows=4), batch(1, rows=5)]
        tokens = sum(int((half["labels"][:, 1:] != -100).sum()) for half in halves)
        loss = sum(model.forward_backward(share(half, model), tokens=tokens) for half in halves)
        expected = plain_loss(plain, halves)
        expected.backward()
        self.assertEqual(loss, expected)
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    @layouts(*EACH)
    def test_no_counted_token(self, layout):
        model = layout.apply(tiny("mixtral"))
        loss = model.forward_backward(batch() | {"labels": torch.full((8, 11), -100)})
        self.assertEqual([loss.item(), model.clip_grad_norm_(1.0).item(), model.metrics["tokens"]], [0, 0, 0])

    @layouts(*EACH)
    def test_evaluate_and_log_probs(self, layout):
        model, plain = both("gpt2", layout, resid_pdrop=0.5, attn_pdrop=0.5)
        state = torch.get_rng_state()
        for rows in (batch(rows=3), packed(), padded()):
            labels = rows.get("labels", default_labels(rows))
            losses = F.cross_entropy(
                plain_logits(plain.eval(), rows)[:, :-1].mT, labels[:, 1:], reduction="none"
            )
            with torch.inference_mode():
                self.assertEqual(model.evaluate(share(rows, model)), plain_loss(plain, rows))
            self.assertEqual(
                model.log_probs(share(rows, model)), share({"x": F.pad(-losses, (1, 0))}, model)["x"]
            )
        self.assertEqual([x.shape for x in model.log_probs([batch(rows=2), packed()])], [(2, 11), (4, 13)])
        self.assertTrue(all(module.training for module in model.modules()))
        self.assertTrue(all(p.grad is None for p in model.parameters()))
        self.assertEqual(torch.get_rng_state(), state)
        self.assert_step(model.eval(), plain, batch())

    @layouts(*UNPIPED)
    def test_called_with_labels(self, layout):
        model, plain = both("mixtral", layout, tie_word_embeddings=True)
        outputs = [model(**share(batch(seed), model)) for seed in range(2)]
        expected = [plain(**batch(seed)).loss for seed in range(2)]
        self.assertEqual([output.loss for output in outputs], expected)
        self.assertIsNone(outputs[0].logits)
        (outputs[0].loss - 0.3 * outputs[1].loss).backward()
        (expected[0] - 0.3 * expected[1]).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    @layouts(*UNPIPED)
    def test_called_without_labels(self, layout):
        model, plain = both("gemma2", layout)
        rows = padded()
        own = share(rows, model)
        logits = model(own["input_ids"], attention_mask=own["attention_mask"], use_cache=False).logits
        expected = plain_logits(plain, rows)
        real = rows["attention_mask"][..., None]
        self.assertEqual(logits * share({"x": real}, model)["x"], share({"x": expected * real}, model)["x"])
        (logits * own["attention_mask"][..., None]).sin().sum().backward()
        ((expected * real).sin().sum() / model.data_size).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    @layouts(Layout(), Layout(tp=2, cp=2), Layout(tp=2, pp=2, sequence_parallel=False))
    @pytest.mark.slow
    def test_dropout_repeats_itself_and_copies_stay_identical(self, layout):
        def train(**settings):
            model = tiny("gpt2", resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2)
            model, losses = Layout(**layout.settings, **settings).apply(model), []
            torch.manual_seed(dist.get_rank() + len(settings))
            losses = [model.forward_backward(share(batch(), model)).item() for _ in range(2)]
            sgd(model).step()
            assert_copies_identical(model)
            return losses, t5.full_state_dict(model)

        first = train()
        self.assertNotEqual(*first[0])
        self.assertNotEqual(train(seed=1)[0], first[0])
        for recompute in ("none", "selective", "full"):
            self.assertEqual(train(recompute=recompute), first, rtol=0, atol=0)

    def test_data_ranks_drop_differently(self):
        model = Layout().apply(tiny("gpt2", resid_pdrop=0.2))
        found = [None] * 4
        dist.all_gather_object(found, model(batch()["input_ids"]).logits.sum().item())
        self.assertEqual(len(set(found)), 4)

    def test_eval_mode_with_dropout_warns(self):
        model = Layout().apply(tiny("gpt2", resid_pdrop=0.2).eval())
        with self.assertWarnsRegex(UserWarning, "Call model.train"):
            model.forward_backward(batch())

    def test_keeps_the_config_and_leaves_it_alone(self):
        model = tiny("llama")
        config, twin = model.config, type(model)(model.config)
        expected = plain_loss(twin, batch())
        self.assertIs(Layout().apply(model).config, config)
        self.assertEqual(plain_loss(twin, batch()), expected)

    def test_printed(self):
        model = Layout(pp=2, stage_layers=[2, 1]).apply(tiny("llama"))
        self.assertExpectedInline(
            str(model),
            """\
LlamaForCausalLM on 4 cpu ranks: pp=2 x dp_replicate=1 x dp=2 x cp=1 x tp=1
  plan: zero=1, microbatches=8, schedule=zb-h1, chunks=1, stage_layers=(2, 1)
  stage 0 on pp rank 0: embedding, blocks 0-1
  stage 1 on pp rank 1: block 2, head

  weight                                          shape     pp ranks  placement
  model.embed_tokens.weight                       [37, 16]  0         Shard(0) over 2 ZeRO ranks
  model.layers.*.self_attn.q_proj.weight          [16, 16]  0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.self_attn.k_proj.weight          [8, 16]   0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.self_attn.v_proj.weight          [8, 16]   0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.self_attn.o_proj.weight          [16, 16]  0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.mlp.gate_proj.weight             [24, 16]  0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.mlp.up_proj.weight               [24, 16]  0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.mlp.down_proj.weight             [16, 24]  0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.input_layernorm.weight           [16]      0-1       Shard(0) over 2 ZeRO ranks
  model.layers.*.post_attention_layernorm.weight  [16]      0-1       Shard(0) over 2 ZeRO ranks
  model.norm.weight                               [16]      1         Shard(0) over 2 ZeRO ranks
  lm_head.weight                                  [37, 16]  1         Shard(0) over 2 ZeRO ranks

  memory of each rank, without activations:
  ranks  pp rank  parameters  weights  gradients     AdamW  gathered     total
  0      0             2,256  8.8 KiB    8.8 KiB  17.6 KiB  35.1 KiB  70.4 KiB
  1      0             2,240  8.8 KiB    8.8 KiB  17.5 KiB  35.1 KiB  70.1 KiB
  2      1             1,288  5.0 KiB    5.0 KiB  10.1 KiB  20.0 KiB  40.1 KiB
  3      1             1,272  5.0 KiB    5.0 KiB   9.9 KiB  20.0 KiB  39.9 KiB""",
        )


BAD = {
    "label": ({"labels": torch.full((8, 11), 37)}, "labels holds 37, outside the model's vocabulary of 37"),
    "input": ({"input_ids": torch.full((8, 11), -1)}, "input_ids holds -1"),
    "key": ({"label": None}, "unknown key 'label'. Did you mean 'labels'"),
    "shape": ({"labels": torch.zeros(8, 10, dtype=torch.long)}, r"labels has the shape \(8, 10\)"),
    "position": ({"position_ids": torch.arange(60, 71)[None]}, "position_ids holds 64, outside"),
}


class TestBadCalls(InvariantTest):
    world_size = 4

    def assert_refused(self, model, message, batch, **options):
        """Every rank raises, and no gradient is kept."""
        with self.assertRaisesRegex(ValueError, message):
            model.forward_backward(batch, **options)
        self.assertTrue(all(p.grad is None for p in model.parameters()))

    @layouts(Layout(tp=2), Layout(pp=2, cp=2), Layout(pp=2, zero=3), Layout(pp=4))
    def test_one_rank_has_a_bad_batch(self, layout):
        model, plain = both("gpt2", layout)
        for rank, (change, message) in enumerate(BAD.values()):
            own = batch() | change if self.rank == rank % 4 else batch()
            self.assert_refused(model, f"On rank {rank % 4}: .*{message}", own)
        self.assert_refused(model, "not a NoneType", None if self.rank == 3 else batch())
        self.assert_step(model, plain, batch())

    @layouts(Layout(tp=2), Layout(pp=2, cp=2), Layout(pp=2))
    def test_ranks_that_share_a_batch_got_different_ones(self, layout):
        model, plain = both("llama", layout)
        for other in (batch(seed=1), batch(rows=1, length=5), packed()):
            self.assert_refused(
                model, "same data_rank passed different", other if self.rank == 3 else batch()
            )
        self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(pp=2))
    def test_lists_of_different_lengths(self, layout):
        model, plain = both("llama", layout)
        self.assert_refused(model, "a list of 1, a list of 2", [batch()] * (1 + self.rank % 2))
        self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(pp=2, tp=2))
    def test_a_loss_fn_that_fails(self, layout):
        model, plain = both("llama", layout)
        self.assert_refused(model, r"returned the shape \(\) for", batch(), loss_fn=F.cross_entropy)
        self.assert_refused(model, "loss_fn raised TypeError", batch(), loss_fn=distil)
        self.assert_step(model, plain, batch())

    def test_misuse(self):
        model, _ = both("llama", Layout(pp=2))
        self.assert_refused(model, "tokens=-1 is no count", batch(), tokens=-1)
        with torch.autocast("cpu"):
            self.assert_refused(model, r"Use Plan\(param_dtype", batch())
        with self.assertRaisesRegex(t5.PlanError, "Use forward_backward"):
            model(**batch())
        self.assert_refused(model.double(), "was moved, cast or replaced", batch())
