"""Layers whose tokens meet outside plain attention: scans, convolutions, indexers, chunks and shared keys."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch.testing._internal.common_utils import parametrize
from transformers import AutoModelForCausalLM

import torch_5d as t5
from benchmarks import recurrent as benchmark
from tests import tiny
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_copies_identical,
    assert_same_gradients,
    gradients,
    layouts,
    plain_loss,
    share,
)
from tests.models import sweeping, zoo
from tests.models.test_adapters import adapted
from tests.runtime.test_compiled import traced
from torch_5d._parallelize import validate
from torch_5d.core import hf_compat
from torch_5d.models.analysis import repeated

SHARING = {"num_kv_shared_layers": 18}
SHARED_INDEXER = {"index_topk_freq": 2}
# The stock 0.95 leaves a tiny MLP so few units that the plain model's fp32 gradients are 6e-4 off fp64's.
HALF_SPARSE = {"activation_sparsity_pattern": [0.5] * 10 + [0.0] * 25}


def packed(*rows, holes=()):
    """Each row is a list of its documents' lengths."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    batch = {"input_ids": 3 + tiny.batch(2, *positions.shape, vocabulary=80)["input_ids"]}
    if holes:
        batch["attention_mask"] = torch.ones_like(positions)
        batch["attention_mask"][tuple(zip(*holes, strict=True))] = 0
    return batch | {"position_ids": positions}


# Documents of one token, shorter than a convolution, and across each edge between ranks; and padding.
UNEVEN = packed([1, 2, 9, 7], [19], [5, 1, 13], [12, 7], holes=[(1, 0), (1, 1), (2, 9), (3, 18)])


class RecurrentTest(InvariantTest):
    def assert_exact(self, plain, layout, *batches, divided=True):
        """Against each document alone."""
        with warnings.catch_warnings():
            warnings.simplefilter("error" if divided else "ignore", UserWarning)
            model = layout.apply(copy.deepcopy(plain))
        plain = copy.deepcopy(plain)  # Some models keep what they last computed.
        if plain._supports_sdpa and any("indexer." in name for name in plain.state_dict()):
            # Padding selects no key, and eager attention then gives it the mean of all, later ones too.
            plain.set_attn_implementation("sdpa")
        for batch in batches or [UNEVEN]:
            plain.zero_grad()
            model.zero_grad()
            loss = plain_loss(plain, sweeping.alone(batch) if "position_ids" in batch else batch)
            loss.backward()
            self.assertEqual(model.forward_backward(share(batch, model)), loss)
            assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
        return model


def with_kernel(model, name, replacement):
    """As if a fast kernel were installed. `replacement` takes the torch function first."""
    file = sys.modules[type(model).__module__]
    inner = hf_compat.torch_fallback(getattr(file, name))
    return mock.patch.object(file, name, lambda *args, **kwargs: replacement(inner, *args, **kwargs))


class TestTwoRanks(RecurrentTest):
    @layouts(Layout(tp=2), Layout(cp=2))
    def test_a_gated_delta_net(self, layout):
        self.assert_exact(zoo.build("qwen3_5_text").train(), layout)

    @pytest.mark.slow
    @layouts(Layout(cp=2), Layout(repack=False))
    def test_a_fast_kernel_runs_once_on_all_documents(self, layout):
        plain, calls = zoo.build("qwen3_5_text"), []

        def fast(inner, *tensors, g, beta, cu_seqlens=None, **options):
            calls.append((cu_seqlens is not None, torch.is_grad_enabled()))
            lengths = [tensors[0].size(1)] if cu_seqlens is None else cu_seqlens.diff().tolist()
            documents = zip(*(x.split(lengths, 1) for x in (*tensors, g, beta)), strict=True)
            return torch.cat([inner(*document, **options)[0] for document in documents], 1), None

        with with_kernel(plain, "torch_chunk_gated_delta_rule", fast):
            model = self.assert_exact(plain, layout)
            calls.clear()
            model.forward_backward(share(UNEVEN, model))
        layers = plain.config.layer_types.count("linear_attention")
        self.assertEqual(calls, [(True, True)] * layers * model.plan.microbatches)

    @pytest.mark.slow
    @parametrize("name", ["causal_conv1d_fn", "mamba2_chunk_scan"])
    def test_a_kernel_that_ignores_boundaries_leaks_nothing(self, name):
        plain = zoo.build("nemotron_h")
        with with_kernel(plain, name, lambda inner, *args, seq_idx=None, **kwargs: inner(*args, **kwargs)):
            self.assert_exact(plain, Layout(tp=2))

    @pytest.mark.slow
    def test_the_kernel_of_a_whole_layer_runs_only_on_a_whole_layer(self):
        plain, calls = zoo.build("mamba2").train(), []
        with with_kernel(plain, "mamba2_split_conv1d_scan_combined", lambda *_, **__: calls.append(True)):
            for layout, batch, runs in [
                (Layout(repack=False), tiny.batch(rows=2), True),
                (Layout(), UNEVEN, False),
                (Layout(tp=2), tiny.batch(rows=2), False),
                (Layout(cp=2), tiny.batch(rows=2), False),
            ]:
                model = layout.apply(copy.deepcopy(plain))
                calls.clear()
                model.forward_backward(share(batch, model))
                self.assertEqual(bool(calls), runs, str(layout))

    def test_the_kernel_of_a_whole_layer_does_not_leave_adapters_out(self):
        plain = zoo.build("bamba").train()
        with with_kernel(plain, "mamba2_split_conv1d_scan_combined", lambda *_, **__: self.fail("It ran")):
            model = Layout(repack=False).apply(adapted(plain, ["out_proj"]))
            model.forward_backward(share(tiny.batch(rows=2), model))

    def test_a_cut_projection_has_strides_that_the_fast_convolution_takes(self):
        plain = zoo.build("mamba2")
        model, strides = Layout(tp=2, repack=False).apply(plain), []

        def fast(inner, x, *args, **kwargs):
            strides.append((x.stride(0) % 8, x.stride(1), x.stride(2) % 8))
            return inner(x, *args, **kwargs)

        with with_kernel(plain, "causal_conv1d_fn", fast):
            model.forward_backward(tiny.batch(rows=2))
        self.assertEqual(set(strides), {(0, 1, 0)})

    @pytest.mark.slow
    def test_a_layer_of_no_known_kind_gets_each_document_alone(self):
        plain = zoo.build("recurrent_gemma")
        self.assert_exact(plain, Layout(tp=2))
        self.assert_exact(plain, Layout(cp=2), divided=False)

    @pytest.mark.slow
    def test_an_edited_layer_is_not_divided(self):
        plain = zoo.build("lfm3")
        for block in plain.model.layers:
            if hasattr(block, "conv"):
                block.conv.out_proj = torch.nn.Sequential(Smoothing(), block.conv.out_proj)
        with self.assertWarnsRegex(UserWarning, "cp=2 cannot divide the work of conv"):
            Layout(cp=2).apply(copy.deepcopy(plain))
        self.assert_exact(plain, Layout(cp=2), divided=False)

    @pytest.mark.long
    @parametrize("name", ["qwen3_5_text", "nemotron_h", "llama4_text"])
    @layouts(Layout(cp=2, repack=False), Layout(tp=2, repack=False, recompute="selective"))
    def test_compiled(self, name, layout):
        with traced():
            self.assert_exact(zoo.build(name), Layout(compile=True, **layout.settings))


class Smoothing(torch.nn.Module):
    def forward(self, x):
        return x + x.cumsum(1) / 4


@pytest.mark.slow
class TestFourRanks(RecurrentTest):
    world_size = 4

    @parametrize("name", ["nemotron_h", "jamba", "lfm3", "llama4_text", "qwen4_text"])
    def test_each_kind(self, name):
        self.assert_exact(zoo.build(name), Layout(tp=2, cp=2, recompute="selective"))

    def test_groups_that_ranks_share(self):
        """Falcon-H1 has one group, a norm over all heads, and a buffer as wide as its fused projection."""
        model = self.assert_exact(zoo.build("falcon_h1", mamba_rms_norm=True), Layout(tp=2, zero=3))
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert_copies_identical(model)

    def test_more_context_ranks_than_heads(self):
        plain = zoo.build("olmo_hybrid", linear_num_key_heads=1, linear_num_value_heads=3)
        self.assert_exact(plain, Layout(cp=4, context="ulysses-ring", ranks_per_node=2))

    def test_keys_and_values_that_blocks_share(self):
        plain = zoo.build("gemma4_text", **SHARING, num_key_value_heads=1)
        self.assert_exact(plain, Layout(pp=2, tp=2, schedule="zb-v", microbatches=2))

    def test_a_selection_that_blocks_share(self):
        plain = zoo.build("glm_moe_dsa", **SHARED_INDEXER)
        self.assertIn("shared", plain.config.indexer_types)
        self.assert_exact(plain, Layout(pp=2, tp=2, microbatches=2))

    @pytest.mark.long
    @parametrize("name", ["qwen3_next", "kimi_linear", "granitemoehybrid", "hy_v4", "gemma3n_text"])
    @layouts(
        Layout(tp=4),
        Layout(tp=2, cp=2, sequence_parallel=False, recompute="full", repack=False),
        Layout(pp=2, cp=2, schedule="dualpipe", microbatches=4),
    )
    def test_more_layouts(self, name, layout):
        self.assert_exact(zoo.build(name, **HALF_SPARSE if name == "gemma3n_text" else {}), layout)

    @pytest.mark.long
    @parametrize("name", ["qwen3_5_text", "deepseek_v32", "llama4_text"])
    def test_documents_with_zigzags_of_their_own(self, name):
        self.assert_exact(zoo.build(name), Layout(cp=4), packed([150, 3, 70, 2, 30]))

    @pytest.mark.long
    @parametrize("name", ["qwen3_5_text", "jamba", "deepseek_v32"])
    def test_adapters(self, name):
        plain = zoo.build(name)
        targets = [n for n, m in plain.named_modules() if type(m) is torch.nn.Linear and "layers" in n]
        targets = [
            n for n in targets if not (name == "jamba" and n.endswith(("out_proj", "dt_proj", "router")))
        ]
        self.assert_exact(adapted(plain, targets), Layout(tp=2, cp=2))

    @pytest.mark.long
    @parametrize("name", ["qwen3_5_text", "falcon_h1", "deepseek_v32"])
    def test_from_the_meta_device_to_a_checkpoint_in_bf16(self, name):
        models = []
        for layout in (Layout(tp=2, cp=2, param_dtype=torch.bfloat16), Layout(tp=4)):
            with torch.device("meta"):
                models.append(layout.apply(AutoModelForCausalLM.from_config(zoo.config(name))))
        self.assertEqual(*map(t5.full_state_dict, models))
        losses = [model.forward_backward(UNEVEN) for model in models]
        self.assertEqual(*losses, rtol=1e-2, atol=0)
        with self.folder() as folder:
            torch.optim.SGD(models[0].parameters(), lr=0.1).step()
            t5.save(folder / "step", models[0])
            t5.load(folder / "step", models[1])
        self.assertEqual(*map(t5.full_state_dict, models))


def test_a_fused_projection_is_cut_by_heads_with_copies_of_their_group():
    """Mamba-2's rows are 64 of gate, 64 of values, 4 each of B and C, and 8 of time steps."""
    model = zoo.build("mamba2", n_groups=1)
    cuts = validate(model, {"tp": 2}, None).parts.tensor.cuts(2)
    ranges = cuts[model.backbone.layers[0].mixer.in_proj, "weight"].ranges
    assert ranges[1] == (range(32, 64), range(96, 128), range(128, 136), range(140, 144))


def test_a_cut_that_would_be_wrong_is_left_out():
    model = zoo.build("lfm3")
    for block in model.model.layers:
        if hasattr(block, "conv"):
            block.conv.out_proj = torch.nn.Sequential(torch.nn.Softmax(-1), block.conv.out_proj)
    sizes = {"tp": 2, "cp": 2}
    assert repeated(validate(model, sizes, None).parts, sizes) == {"tp": ["conv"]}


def test_the_modeling_file_is_left_as_it_was():
    model = zoo.build("qwen4_text")
    file = vars(sys.modules[type(model).__module__])
    before = dict(file)
    validate(model, {}, None)
    assert all(file[name] is value for name, value in before.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", benchmark.CONFIGS)
def test_a_rank_of_four_has_at_most_three_tenths_of_the_work_and_the_activations(name):
    config = zoo.config(name)
    assert max(benchmark.shares(config, 128, fast=False, ranks=range(1))) <= 0.3
