"""What a user did to their model, before `parallelize` or after it, is honoured or refused by name."""

import copy
import functools
import io
import warnings

import torch
import torch.nn.functional as F
from peft import LoraConfig, TrainableTokensConfig, get_peft_model
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.module_tracker import ModuleTracker

import torch_5d as t5
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_same_gradients,
    gradients,
    layouts,
    plain_logits,
    plain_loss,
    sgd,
    share,
)
from tests.models import zoo
from tests.tiny import batch, randomise, tiny

SPLIT = Layout(tp=2), Layout(cp=2)


def both(family, layout, **overrides):
    model = tiny(family, **overrides)
    plain = copy.deepcopy(model)
    return layout.apply(model), plain


def mean_cross_entropy(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def without_first_token(module, inputs, y):
    y[:, 0] = 0


class TestUserChanges(InvariantTest):
    def assert_refused(self, model, message, rows=None, **options):
        """Every rank raises, and no gradient is kept."""
        with self.assertRaisesRegex(ValueError, message):
            model.forward_backward(rows or batch(), **options)
        self.assertTrue(all(p.grad is None for p in model.parameters()))

    @layouts(Layout(recompute="full"), Layout(pp=2), *SPLIT)
    def test_element_wise_hooks_are_honoured(self, layout):
        def hook(model):
            model.model.norm.register_forward_hook(lambda _, x, y: 2 * y)
            model.model.norm.register_forward_pre_hook(lambda _, x: x[0].tanh())
            model.model.embed_tokens.register_forward_hook(lambda _, x, y: y + steering)
            model.model.layers[1].mlp.act_fn.register_forward_hook(lambda _, x, y: y.clamp(max=0.3))
            model.model.layers[2].register_forward_hook(lambda _, x, y: seen.append(y.mean()))
            return model

        steering, seen = torch.linspace(-1, 1, 16), []
        self.assert_step(layout.apply(hook(tiny("llama"))), hook(tiny("llama")), batch())
        self.assert_step(hook(layout.apply(tiny("llama"))), hook(tiny("llama")), batch())

    @layouts(Layout(), *SPLIT)
    def test_a_hook_that_goes_by_position_needs_whole_rows(self, layout):
        model, plain = both("llama", layout)
        handles = [x.model.layers[1].mlp.register_forward_hook(without_first_token) for x in (model, plain)]
        if layout.settings:
            self.assert_refused(model, "hook of model.layers.1.mlp gets only one rank's .* element-wise")
            for handle in handles:
                handle.remove()
        self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(pp=2))
    def test_a_hook_that_mixes_rows(self, layout):
        mixing = [
            lambda _, x, y: y - y.mean(0),
            lambda _, x, y: y / y.abs().max().item(),
            lambda _, x, y: y + y[torch.randperm(len(y))],
            lambda _, x, y: y[0].zero_().new_ones(()) * y,
        ]
        model = layout.apply(tiny("llama"))
        for hook in mixing:
            with model.model.layers[1].mlp.register_forward_hook(hook):
                for rows in (2, 8):
                    self.assert_refused(model, "hook of model.layers.1.mlp .* other rows", batch(rows=rows))

    def test_hooks_that_keep_rows_apart(self):
        (model, plain), direction = both("llama", Layout(recompute="selective")), torch.ones(16) / 4
        for each in (model, plain):
            first, second, _ = each.model.layers
            first.register_forward_hook(lambda _, x, y: y - (y @ direction)[..., None] * direction)
            second.mlp.register_forward_pre_hook(lambda _, x: x[0] / x[0].norm(dim=(1, 2), keepdim=True))
            second.mlp.register_forward_hook(lambda mlp, x, y: y + mlp.forward(y))
        self.assert_step(model, plain, batch())
        model.model.embed_tokens.register_forward_hook(lambda _, x, y: y + y.new_empty(y.shape).normal_())
        model.forward_backward(batch())

    def test_global_hooks(self):
        model, plain = both("llama", Layout())
        with nn.modules.module.register_module_forward_hook(without_first_token):
            self.assert_refused(model, "without_first_token is a global module hook")
            with self.assertRaisesRegex(t5.PlanError, "is a global module hook"):
                Layout().apply(plain)
        with ModuleTracker():
            self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(recompute="full"))
    def test_a_loss_on_what_a_hook_kept(self, layout):
        for name in ("model.embed_tokens", "model.layers.1.mlp", "model.norm"):
            (model, plain), kept = both("llama", layout), []
            model.get_submodule(name).register_forward_hook(lambda _, x, y, kept=kept: kept.append(y))
            model(**share(batch(), model)).loss.backward()
            plain(**batch()).loss.backward()
            assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
            loss = model(**batch()).loss + kept[-1].square().mean()
            with self.assertRaisesRegex(RuntimeError, f"hook of {name} kept an activation"):
                loss.backward()

    def test_a_hook_on_the_input_of_experts_that_shared_ones_start_on(self):
        model = Layout(ep=2).apply(tiny("deepseek_v3"))
        model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, x: (x[0].tanh(), *x[1:]))
        self.assert_refused(model, "mlp.experts has a forward pre-hook, but shared experts start")

    def test_a_hook_on_features_that_are_cut(self):
        model = Layout(tp=2).apply(tiny("llama"))
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, x, y: y * torch.ones(24))
        self.assert_refused(model, "hook of model.layers.0.mlp.up_proj .* tp=2, and fails")

    @layouts(Layout(), Layout(pp=2))
    def test_hooks_that_would_not_run(self, layout):
        cases = {
            "lm_head has a forward hook": lambda m: m.lm_head.register_forward_hook(print),
            "^(On rank .: )?model has a forward pre-hook": lambda m: m.model.register_forward_pre_hook(print),
            "The model has a forward hook": lambda m: m.register_forward_hook(print),
            "experts.act_fn has": lambda m: m.model.layers[0].mlp.experts.act_fn.register_forward_hook(print),
            "weight has a hook on its gradient": lambda m: next(m.parameters()).register_hook(print),
            "has a hook on its": lambda m: next(m.parameters()).register_post_accumulate_grad_hook(print),
        }
        model, plain = both("mixtral", layout)
        for message, register in cases.items():
            with register(plain), self.assertRaisesRegex(t5.PlanError, message):
                layout.apply(plain)
            with register(model):
                self.assert_refused(model, message)
        self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(pp=2))
    def test_trainable_tensors_that_are_not_the_models(self, layout):
        (model, plain), scale = both("llama", layout), torch.ones((), requires_grad=True)

        def tempered(logits, targets):
            return F.cross_entropy(logits * scale.exp(), targets, reduction="none")

        self.assert_refused(model, "loss_fn uses a trainable tensor", loss_fn=tempered)
        self.assert_refused(model, "loss_weights requires a", batch() | {"loss_weights": scale.expand(8, 11)})
        with model.model.layers[2].register_forward_hook(lambda _, x, y: y * scale):
            self.assert_refused(model, "hook of model.layers.2 uses a trainable tensor")
        self.assertIsNone(scale.grad)
        scale = scale.detach()
        self.assert_step(model, plain, batch(), tempered)

    def test_weights_that_were_replaced(self):
        def assign(model):
            model.model.norm.weight.data = 2 * model.model.norm.weight.data

        cases = {
            "model.norm.weight was added": lambda m: setattr(
                m.model.norm, "weight", nn.Parameter(torch.ones(16))
            ),
            "lm_head.weight was added, tied": lambda m: setattr(
                m.lm_head, "weight", m.model.embed_tokens.weight
            ),
            "lm_head was added": lambda m: setattr(m, "lm_head", nn.Linear(16, 37)),
            "value_head was added": lambda m: setattr(m, "value_head", nn.Linear(16, 1)),
            "model.norm.weight was moved, cast or replaced": assign,
            "loss_function was set": lambda m: setattr(m, "loss_function", print),
            "model's forward was set": lambda m: setattr(m, "forward", print),
            "act_fn was replaced": lambda m: setattr(m.model.layers[0].mlp.act_fn, "forward", print),
            "forward of lm_head was replaced": lambda m: setattr(m.lm_head, "forward", print),
        }
        for message, change in cases.items():
            change(model := Layout().apply(tiny("llama")))
            self.assert_refused(model, message)

    def test_a_config_that_was_changed(self):
        model = Layout().apply(tiny("mixtral"))
        model.config.use_cache = False
        model.evaluate(batch())
        model.config.output_router_logits = True
        self.assert_refused(model, "config.output_router_logits was changed after parallelize")

    def test_changes_in_place_are_followed(self):
        model, plain = both("llama", Layout())
        for each in (model.float(), plain):
            each.model.norm.weight.data *= 2
        self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(zero=0))
    def test_weights_changed_before_the_backward_pass(self, layout):
        model = layout.apply(tiny("llama"))
        model.forward_backward(batch())
        steps = [torch.optim.AdamW(model.parameters(), **{kind: True}).step for kind in ("fused", "foreach")]
        for change in [*steps, sgd(model).step, lambda: model.lm_head.weight.data.mul_(2)]:
            loss = model(**batch()).loss
            change()
            with self.assertRaisesRegex(RuntimeError, "changed in place between this call and its backward"):
                loss.backward()

    def test_a_16_bit_weight_that_is_thawed(self):
        model = tiny("llama").bfloat16()
        model.lm_head.requires_grad_(False)
        model = Layout().apply(model).requires_grad_(True)
        self.assert_refused(model, "lm_head.weight was frozen at parallelize, so it has no master copy")

    @layouts(Layout(), Layout(zero=0), Layout(tp=2))
    def test_a_weight_frozen_on_one_rank(self, layout):
        model, plain = both("llama", layout)
        model.lm_head.requires_grad_(self.rank == 0)
        self.assert_refused(model, "lm_head.weight is frozen on rank 1 only")
        for each in (model, plain):
            each.lm_head.requires_grad_(False)
        self.assert_step(model, plain, batch())

    @layouts(Layout(), Layout(pp=2))
    def test_autocast_on_one_rank(self, layout):
        model, plain = both("llama", layout)
        with torch.autocast(model.mesh.device_type, enabled=self.rank == 1):
            self.assert_refused(model, "On rank 1: The call is under torch.autocast")
        self.assert_step(model, plain, batch())

    def test_computed_weights(self):
        def computed(change, name):
            change((model := tiny("llama")).get_submodule(name))
            return model

        pruned = functools.partial(prune.l1_unstructured, name="weight", amount=0.5)
        for change in (pruned, parametrizations.weight_norm):
            layer = "model.layers.1.mlp.up_proj"
            self.assert_step(Layout().apply(computed(change, layer)), computed(change, layer), batch())
            for name, layout in ((layer, Layout(tp=2)), ("lm_head", Layout())):
                with self.assertRaisesRegex(t5.PlanError, f"{name}.weight is computed from other tensors"):
                    layout.apply(computed(change, name))

    def test_a_module_of_the_users_in_a_known_family(self):
        class Shift(nn.Module):
            def forward(self, x):
                return x.roll(1, 1)

        model = tiny("llama")
        model.model.layers[1].mlp.act_fn = Shift()
        with self.assertRaisesRegex(t5.PlanError, "cp=2 would change the result of model.layers.1"):
            Layout(cp=2).apply(model)

    @layouts(Layout(), Layout(zero=0), *SPLIT)
    def test_the_users_own_loss_is_averaged_over_data_ranks(self, layout):
        (model, plain), rows = both("llama", layout), batch()
        ids = share(rows, model)["input_ids"]
        mean_cross_entropy(model(ids).logits, ids).backward()
        mean_cross_entropy(plain_logits(plain, rows), rows["input_ids"]).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    def test_a_data_rank_with_no_rows_calls_backward(self):
        (model, plain), rows = both("llama", Layout()), batch(rows=1)
        logits = model(share(rows, model)["input_ids"]).logits
        self.assertEqual(logits.shape, (1 - self.rank, 11, 37))
        logits.sin().sum().backward()
        (plain_logits(plain, rows).sin().sum() / 2).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    def test_the_state_of_fused_weights_is_not_gathered_out_of_order(self):
        model, plain = both("phi3", Layout(tp=2))
        torch.save(model.state_dict(), io.BytesIO())
        for name, x in model.state_dict().items():
            if "qkv_proj" in name or "gate_up_proj" in name:
                with self.assertRaisesRegex(ValueError, "Use torch_5d.full_state_dict"):
                    x.full_tensor()
            else:
                self.assertEqual(x.full_tensor(), plain.state_dict()[name])

    def test_the_configs_balance_loss_is_as_strong_as_transformers(self):
        for routing in (None, t5.Routing(capacity_factor=9.0)):
            model = tiny("mixtral", num_hidden_layers=8, output_router_logits=True, router_aux_loss_coef=0.02)
            for layer in model.model.layers:  # For an even load the two terms are the same.
                layer.mlp.gate.weight.data *= 1e-3
            theirs = 0.02 * model(batch()["input_ids"]).aux_loss
            with warnings.catch_warnings(action="ignore"):
                model = Layout(routing=routing).apply(model)
            model.forward_backward(share(batch(), model))
            self.assertEqual(float(model.metrics["balance_loss"]), theirs.item(), rtol=0.01, atol=0)

    @layouts(Layout(), *SPLIT)
    def test_padding_in_the_middle_starts_no_document(self, layout):
        mask = torch.tensor([[int(x) for x in row] for row in ("1111000111111", "0011100111100")])
        ids, running = batch(rows=2, length=13)["input_ids"], mask.cumsum(1) - 1
        labels = ids.masked_fill((mask == 0) | (running == 0), -100)
        cases = running, running.masked_fill(mask == 0, 1), running * mask, torch.arange(13).expand(2, 13)
        rows = [
            {"input_ids": ids, "attention_mask": mask, "position_ids": x, "labels": labels} for x in cases
        ]
        self.assert_matches_one_process(tiny("llama"), layout, rows)

    @layouts(Layout(), Layout(cp=2), Layout(pp=2))
    def test_dynamic_rope_forgets_earlier_calls(self, layout):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
        model, plain = both("llama", layout, max_position_embeddings=8, rope_parameters=rope)
        for length in (11, 8):
            model.evaluate(batch(length=40))
            model.zero_grad()
            self.assert_step(model, copy.deepcopy(plain), batch(length=length))
        rows = [batch(length=20), batch(rows=1, length=12)]
        alone = [model.evaluate([share(one, model)], tokens=1) for one in rows]
        self.assertEqual(model.evaluate(share(rows, model), tokens=1), sum(alone))

    @layouts(Layout(), Layout(tp=2), Layout(pp=2))
    def test_tied_and_trainable_tokens(self, layout):
        tokens = {"target_modules": ["q_proj"], "trainable_token_indices": [30, 3, 7]}
        cases = [
            (
                tiny("qwen3"),
                LoraConfig(
                    target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
                ),
            ),
            (tiny("qwen3", pad_token_id=3), LoraConfig(**tokens)),
            (tiny("gemma2"), LoraConfig(**tokens)),
            (tiny("llama"), TrainableTokensConfig(token_indices=[1, 36], target_modules=["embed_tokens"])),
            (zoo.build("olmo2", tie_word_embeddings=True), LoraConfig(**tokens)),
        ]
        for base, config in cases:
            peft = randomise(get_peft_model(base, config))
            plain = copy.deepcopy(peft)
            model = layout.apply(peft)
            self.assert_step(model, plain, batch())
            with peft.disable_adapter(), plain.disable_adapter():
                if not getattr(config, "modules_to_save", None):
                    self.assertEqual(model.evaluate(share(batch(), model)), plain_loss(plain, batch()))
