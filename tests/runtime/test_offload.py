"""With activations and weights on the host, and long rows in tiles, every layout computes the same."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import torch_5d as t5
from tests import tiny
from tests.economies import late_streams, small_sizes
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_same_gradients,
    gradients,
    layouts,
    plain_loss,
    share,
)
from tests.models import vision_zoo, zoo
from tests.models.test_adapters import adapted
from tests.models.test_auxiliary import mtp_loss, with_mtp
from tests.models.vision_sweeping import ROWS, compare
from tests.models.vision_zoo import Documents
from tests.runtime.test_compiled import documents, traced
from tests.runtime.test_log_probs import Checks
from torch_5d.core import tile_sizes
from torch_5d.model import program_of
from torch_5d.models.hf.families import FAMILIES
from torch_5d.pipeline.schedules import registry
from torch_5d.runtime import offload

BOTH = {"offload_activations": True, "offload_weights": True}
UNTILED = tile_sizes.GPU


def deep(family, **sizes):
    """The last blocks' activations are needed too soon to leave."""
    return tiny.tiny(family, **{"num_hidden_layers": 4} | sizes)


class OffloadTest(InvariantTest):
    def assert_economical(self, model, layout, batches=None, tiled=True, **plan):
        layout = Layout(**layout.settings | (plan or {"offload_activations": True}))
        batches = batches or [tiny.batch(0), tiny.packed(1, rows=8)]
        with small_sizes() if tiled else small_sizes(UNTILED) as seen:
            parallel = self.assert_matches_one_process(model, layout, batches)
        counts = torch.tensor([seen["offloaded"], seen["tiles"], seen["groups"]])
        torch.distributed.all_reduce(counts, torch.distributed.ReduceOp.MAX)
        self.assertGreater(counts[0], 0)
        self.assertEqual(bool(counts[1] > 1), tiled)
        return parallel, int(counts[2])


class TestOffload(OffloadTest):
    @layouts(
        Layout(recompute="full", microbatches=2),
        Layout(tp=2, recompute="selective"),
        Layout(cp=2, zero=1),
        Layout(pp=2, schedule="zb-h1"),
    )
    def test_llama(self, layout):
        _, groups = self.assert_economical(deep("llama"), layout, **BOTH)
        self.assertGreater(groups, 1)

    @layouts(Layout(ep=2, recompute="full"), Layout(cp=2, recompute="selective"))
    def test_latent_attention_and_experts(self, layout):
        self.assert_economical(deep("deepseek_v3"), layout)

    @layouts(Layout(tp=2), Layout(ep=2))
    def test_what_waits_for_a_w(self, layout):
        model = deep("mixtral" if "ep" in layout.settings else "qwen3")
        with (
            self.folder() as folder,
            mock.patch.object(offload, "_with_unpacked", wraps=offload._with_unpacked) as fetched,
        ):
            (table := folder / f"late{torch.distributed.get_rank()}.csv").write_text(
                "0F0,0F1,0I0,0I1,0W0,0W1"
            )
            torch.distributed.barrier()
            layout = Layout(**layout.settings, schedule=str(table.with_name("late0.csv")))
            self.assert_economical(model, layout, tiled=False)
        self.assertTrue(fetched.called)

    def test_copies_that_come_late(self):
        for recompute in ("none", "full"):
            layout = Layout(pp=2, recompute=recompute, zero=3, param_dtype=None)
            with late_streams():
                self.assert_economical(deep("llama"), layout, [tiny.batch()], tiled=False, **BOTH)

    def test_the_late_streams_would_show_a_missing_wait(self):
        model = Layout(offload_activations=True, skip_nonfinite=False).apply(deep("llama"))
        with late_streams(waits=False):
            model.forward_backward(share(tiny.batch(), model))
        self.assertTrue(model.clip_grad_norm_(1.0).isnan())

    def test_pinned_buffers_are_used_again(self):
        model, pages = Layout(offload_activations=True, microbatches=2).apply(deep("llama")), []
        with small_sizes():
            for _ in range(3):
                model.forward_backward(share(tiny.batch(), model))
                pages.append({page.data_ptr() for page in program_of(model).link.pages})
        self.assertTrue(pages[0] and pages[0] == pages[1] == pages[2])

    def test_two_calls_before_one_backward_pass(self):
        plain, ids = deep("llama"), [tiny.batch(seed)["input_ids"] for seed in range(2)]
        with small_sizes():
            parallel = Layout(tp=2, **BOTH).apply(copy.deepcopy(plain))
            for model in (parallel, plain):
                model(input_ids=ids[0], labels=ids[0])  # whose backward pass never comes
                sum(model(input_ids=x, labels=x).loss for x in ids).backward()
        assert_same_gradients(t5.full_state_dict(parallel, grads=True), gradients(plain))

    def test_a_hook_keeps_the_values_of_a_blocks_input(self):
        plain, ids, seen = deep("llama"), tiny.batch()["input_ids"], []
        plain.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        plain(ids)
        model, expected = Layout(offload_activations=True).apply(plain), seen[0]
        model(input_ids=ids, labels=ids)
        self.assertEqual(seen[-1], expected)

    def test_tensor_ranks_tile_alike_if_only_one_has_a_hook(self):
        plain, batch = deep("llama"), tiny.batch()
        model = Layout(tp=2, recompute="full").apply(inner := copy.deepcopy(plain))
        plain_loss(plain, batch).backward()
        for name, tiled in ((".layers.1.mlp.up_proj", False), (".layers.1", True), (".norm", True)):
            module, hooked = inner.get_submodule("model" + name), torch.distributed.get_rank() == 0
            with (
                module.register_forward_hook(lambda *_: None) if hooked else nullcontext(),
                small_sizes() as seen,
            ):
                model.zero_grad()
                model.forward_backward(batch)
            assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
            self.assertEqual(seen["tiles"] > 1, tiled)

    def test_context_ranks_expand_latents_alike_if_only_one_has_a_hook(self):
        plain, batch = tiny.tiny("deepseek_v3"), tiny.batch()
        model = Layout(cp=2).apply(inner := copy.deepcopy(plain))
        if torch.distributed.get_rank() == 0:
            inner.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
        self.assert_step(model, plain, batch)


@pytest.mark.slow
class TestOffloadEverywhere(Checks, OffloadTest):
    @layouts(*(Layout(pp=2, schedule=name, microbatches=4) for name in registry.NAMES))
    def test_schedules(self, layout):
        self.assert_economical(deep("qwen3", num_hidden_layers=8), layout, [tiny.batch()], **BOTH)

    @layouts(*(Layout(cp=2, context=name, recompute="selective") for name in ("all-gather", "ulysses")))
    def test_transports(self, layout):
        model = deep("llama", num_attention_heads=8, num_key_value_heads=4)
        self.assertGreater(self.assert_economical(model, layout)[1], 1)

    @layouts(
        Layout(tp=2, sequence_parallel=False, recompute="full"),
        Layout(dp_replicate=2, dp=1, microbatches=2),
        Layout(zero=0, microbatches=2),
        Layout(zero=2, microbatches=2),
    )
    def test_sums_of_gradients_on_the_host(self, layout):
        self.assert_economical(deep("qwen3"), layout, **BOTH)

    def test_every_known_family_when_its_mlps_are_left_out_of_the_recomputation(self):
        for family in FAMILIES:
            self.assert_economical(deep(family), Layout(tp=2, recompute="full"), [tiny.padded()])

    def test_a_module_that_reads_its_blocks_results_in_the_backward_pass(self):
        plain, batch = with_mtp("deepseek_v3"), tiny.batch()
        with small_sizes():
            model = Layout(ep=2, recompute="full", **BOTH).apply(copy.deepcopy(plain))
            model(**share(batch, model)).loss.backward()
        (plain_loss(plain, batch) + mtp_loss(plain, batch)).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    def test_a_derived_spec_with_sinks_and_biased_experts(self):
        self.assert_economical(zoo.build("gpt_oss"), Layout(cp=2, ep=2, recompute="full"), [tiny.batch()])

    def test_images(self):
        plain = vision_zoo.build("qwen3_vl")
        with small_sizes():
            model, pages = Layout(cp=2, **BOTH).apply(copy.deepcopy(plain)), Documents(plain, ROWS["padded"])
            compare(model, pages, *pages.reference(plain))

    def test_adapters(self):
        self.assert_economical(adapted(deep("llama")), Layout(tp=2, recompute="full"), **BOTH)

    def test_adapters_on_experts(self):
        stacked = ["experts.gate_up_proj", "experts.down_proj"]
        model = adapted(deep("mixtral"), ["q_proj"], target_parameters=stacked)
        self.assert_economical(model, Layout(ep=2, recompute="full"), [tiny.batch()], **BOTH)

    @layouts(Layout(tp=2), Layout(cp=2, recompute="selective"))
    def test_recurrent_layers(self, layout):
        self.assert_economical(zoo.build("qwen3_next"), layout, [tiny.batch()], **BOTH)

    @layouts(Layout(tp=2, microbatches=2), Layout(pp=2, schedule="zb-v", recompute="full"))
    def test_differentiable_log_probs(self, layout):
        with small_sizes():
            self.check(deep("llama"), Layout(**layout.settings, **BOTH))

    def test_dropout_is_the_same_in_both_passes(self):
        model, found = deep("gpt2", resid_pdrop=0.3, attn_pdrop=0.3).train(), []
        for plan in ({}, {"recompute": "full"}, {"recompute": "selective", **BOTH}):
            with small_sizes():
                parallel = Layout(cp=2, **plan).apply(copy.deepcopy(model))
                parallel.forward_backward(tiny.batch())
            found.append(t5.full_state_dict(parallel, grads=True))
        assert_same_gradients(found[1], found[0])
        assert_same_gradients(found[2], found[0])

    @layouts(
        Layout(tp=2, recompute="full"),
        Layout(cp=2, context="ulysses"),
        Layout(pp=2, schedule="zb-h1", microbatches=4, recompute="selective"),
    )
    def test_compiled(self, layout):
        with traced() as graphs:
            self.assert_economical(deep("llama"), layout, documents(), compile=True, repack=False, **BOTH)
        self.assertEqual(len(graphs), 1)

    def test_compiled_blocks_offload_what_waits_on_an_operator(self):
        """Under Ulysses that is q, k, v and the output, as they are after the trade."""
        plan = {"compile": True, "offload_activations": True, "repack": False}
        sent = []
        for context in ("ring", "ulysses"):
            with traced(), small_sizes(UNTILED) as seen:
                Layout(cp=2, context=context, **plan).apply(deep("llama")).forward_backward(documents()[0])
            sent.append(seen["offloaded"])
        self.assertGreaterEqual(sent[1], sent[0])

    def test_compiled_experts(self):
        with traced():
            layout = Layout(ep=2, recompute="selective")
            self.assert_economical(deep("deepseek_v3"), layout, documents(), compile=True, **BOTH)


@pytest.mark.long
class TestOffloadWithInductor(OffloadTest):
    @layouts(Layout(tp=2, recompute="selective"), Layout(ep=2, recompute="full"))
    def test_inductor(self, layout):
        with traced("inductor"):
            self.assert_economical(deep("mixtral"), layout, documents(), compile=True, **BOTH)


@pytest.mark.long
class TestOffloadInFiveDimensions(OffloadTest):
    world_size = 16

    def test_all_at_once(self):
        layout = Layout(
            pp=2, dp=2, cp=2, tp=2, ep=4, schedule="dualpipe", microbatches=4, recompute="selective"
        )
        self.assert_economical(deep("deepseek_v3"), layout, [tiny.batch()], **BOTH)
