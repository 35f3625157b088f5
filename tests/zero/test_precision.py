"""The dtypes that weights are stored, computed and resumed in."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests.invariant import (
    InvariantTest,
    Layout,
    Tolerance,
    assert_same_gradients,
    gradients,
    layouts,
    plain_loss,
    share,
)
from tests.tiny import batch, tiny
from tests.zero import stored_bf16

BF16, FP32 = torch.bfloat16, torch.float32


def with_plan(layout, **fields):
    return Layout(**layout.settings, **fields)


def step(model, optimizer):
    model.forward_backward(share(batch(), model))
    optimizer.step()
    optimizer.zero_grad()


class TestPrecision(InvariantTest):
    @layouts(Layout(), Layout(tp=2), Layout(pp=2))
    def test_a_bf16_model_trains_as_its_fp32_copy_under_mixed_precision(self, layout):
        loaded = tiny("qwen3").to(BF16)
        before, wide = copy.deepcopy(loaded.state_dict()), copy.deepcopy(loaded)
        for weight in wide.parameters():
            weight.data = weight.data.float()
        models = layout.apply(loaded), with_plan(layout, param_dtype=BF16).apply(wide)
        for model in models:
            step(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
        ours, theirs = map(t5.full_state_dict, models)
        self.assertEqual(ours, theirs, rtol=0, atol=0)
        self.assertEqual(models[0].plan.master_dtype, FP32)
        self.assertGreater(
            torch.cat([(ours[k] != x).flatten() for k, x in before.items()]).float().mean(), 0.99
        )

    @layouts(Layout(), Layout(zero=0))
    def test_stored_dtypes(self, layout):
        for own, asked, stored in [
            (BF16, None, FP32),
            (BF16, BF16, BF16),
            (FP32, BF16, BF16),
            (torch.float64, None, torch.float64),
        ]:
            model, seen = tiny("llama").to(own), set()
            model.model.layers[0].mlp.up_proj.requires_grad_(False)
            model = with_plan(layout, master_dtype=asked).apply(model)
            model.model.layers[0].mlp.register_forward_hook(lambda _, x, y, seen=seen: seen.add(y.dtype))
            model.forward_backward(share(batch(), model))
            found = {(p.dtype, p.grad.dtype if p.requires_grad else None) for p in model.parameters()}
            self.assertEqual((found, seen), ({(stored, stored), (own, None)}, {own}))

    def test_adapters_on_a_bf16_model(self):
        config = LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        torch.manual_seed(0)
        plain = get_peft_model(tiny("llama").to(BF16), config)
        model = Layout().apply(copy.deepcopy(plain))
        self.assertEqual(
            {(p.requires_grad, p.dtype) for p in model.parameters()}, {(True, FP32), (False, BF16)}
        )
        model.forward_backward(share(batch(), model))
        plain_loss(plain, batch()).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain), Tolerance(0.05, 0.01))

    @parametrize("pure", [False, True])
    def test_a_checkpoint_from_before_master_weights_resumes(self, pure):
        model = Layout(master_dtype=BF16 if pure else None).apply(stored_bf16.build())
        dtype = BF16 if pure else FP32
        optimizer = torch.optim.AdamW(model.parameters())
        stored = t5.load(stored_bf16.FOLDER, model, optimizer)
        for name, p in model.named_parameters():
            state = optimizer.state[p]
            found = [x.full_tensor() for x in (p.detach(), state["exp_avg"], state["exp_avg_sq"])]
            self.assertEqual(found, [x.to(dtype) for x in stored["state"][name]], rtol=0, atol=0)
            self.assertEqual(state["step"], torch.tensor(2.0))
        # With a new optimizer the second is 0.25 away.
        self.assertEqual(stored_bf16.train(model, optimizer, (2, 2)), stored["losses"], rtol=0, atol=0.01)

    @layouts(Layout(), Layout(zero=0))
    @parametrize("pure", [False, True])
    def test_what_the_family_keeps_in_fp32_stays_so(self, layout, pure):
        plain, seen = tiny("deepseek_v3"), []
        model = with_plan(layout, param_dtype=BF16, master_dtype=BF16 if pure else None).apply(
            copy.deepcopy(plain)
        )
        router = model.model.layers[1].mlp.gate
        router.register_forward_pre_hook(lambda module, x: seen.append((module.weight.clone(), x[0].dtype)))
        model.forward_backward(share(batch(), model))
        self.assertEqual(seen, [(plain.model.layers[1].mlp.gate.weight, BF16)], rtol=0, atol=0)
