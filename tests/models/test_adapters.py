"""PEFT's LoRA, and frozen weights."""

import copy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests import plain
from tests.invariant import InvariantTest, Layout, layouts, plain_loss, share
from tests.models import zoo
from tests.tiny import batch, tiny
from torch_5d.pipeline.schedules.registry import NAMES


def adapted(model, targets="all-linear", **options):
    """B starts at zero, which would leave A with no gradient."""
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False, **options)
    return get_peft_model(model, config)


@pytest.mark.slow
class TestAdapters(InvariantTest):
    world_size = 4

    def assert_exact(self, model, layout, **options):
        self.assert_matches_one_process(model, layout, [batch(0), batch(1)], **options)

    @layouts(Layout(tp=2, cp=2, recompute="selective"), Layout(tp=4, sequence_parallel=False), Layout(zero=2))
    def test_each_dimension(self, layout):
        self.assert_exact(adapted(tiny("qwen3")), layout)

    @parametrize("schedule", NAMES, name_fn=lambda name: name.replace("-", ""))
    def test_each_schedule(self, schedule):
        self.assert_exact(adapted(tiny("qwen3")), Layout(pp=2, tp=2, schedule=schedule, microbatches=4))

    def test_fused_and_transposed_layers(self):
        self.assert_exact(adapted(tiny("gpt2"), fan_in_fan_out=True), Layout(tp=2))
        self.assert_exact(adapted(tiny("phi3"), lora_bias=True), Layout(tp=4))

    def test_stacked_experts(self):
        stacked = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        self.assert_exact(adapted(tiny("mixtral"), ["q_proj"], target_parameters=stacked), Layout(tp=2, ep=4))
        self.assert_exact(adapted(tiny("deepseek_v3")), Layout(pp=2, ep=2))

    def test_a_trained_head_and_an_adapted_embedding(self):
        model = adapted(tiny("qwen3"), ["v_proj", "embed_tokens"], modules_to_save=["lm_head", "norm"])
        self.assert_exact(model, Layout(pp=2, tp=2))

    def test_a_derived_spec_and_the_users(self):
        self.assert_exact(adapted(zoo.build("olmo2")), Layout(tp=2, cp=2))
        self.assert_exact(adapted(plain.net(), ["qkv", "out"]), Layout(tp=2), spec=plain.spec())

    def test_the_base_model_is_there_with_adapters_off(self):
        base = tiny("llama")
        peft = adapted(copy.deepcopy(base))
        model = Layout(pp=2, tp=2).apply(peft)
        with peft.disable_adapter():
            self.assertEqual(model.evaluate(share(batch(), model)), plain_loss(base, batch()))

    def test_what_is_refused(self):
        with self.assertRaisesRegex(t5.PlanError, "name it in modules_to_save"):
            Layout().apply(adapted(tiny("llama"), ["lm_head"]))
        with self.assertRaisesRegex(t5.PlanError, "adapters that are plain LoRA"):
            Layout(tp=2).apply(adapted(tiny("llama"), use_dora=True))
        self.assert_exact(adapted(tiny("llama"), use_dora=True), Layout(cp=2))
        prompts = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        with self.assertRaisesRegex(t5.PlanError, "changes the model's inputs"):
            Layout().apply(get_peft_model(tiny("llama"), prompts))
