"""Models from transformers that no table names. `scripts/sweep.py` tries all of them."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.common_utils import parametrize
from transformers import AutoModelForCausalLM

import torch_5d as t5
from tests.invariant import InvariantTest, Layout, assert_same_gradients, layouts, plain_loss, share
from tests.models import sweeping, zoo
from tests.models.sweeping import ABSENT, EXACT, REPEATED
from tests.tiny import batch, packed, padded
from torch_5d._parallelize import validate
from torch_5d.models.hf import shared_states


def present(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.slow
class TestDerived(InvariantTest):
    world_size = 4

    def assert_exact(self, plain, layout, rows=None, **options):
        rows = rows or batch(rows=4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = layout.apply(copy.deepcopy(plain), **options)
        loss = plain_loss(plain, rows)
        loss.backward()
        self.assertEqual(model.forward_backward(share(rows, model)), loss)
        assert_same_gradients(t5.full_state_dict(model, grads=True), present(plain))
        return model

    @parametrize(
        "name",
        [
            "olmo2",  # a norm over all heads
            "gpt_oss",  # sinks, and experts that are transposed, interleaved and biased
            "gemma4_text",  # inputs for each block, made before the first
            "qwen3_next",  # recurrent layers between those that attend
            "gpt_neo",  # attention by hand
            "roberta",  # layers after the blocks, and positions of its own
            "gemma3",  # a tower that text never reaches
            "llama4_text",  # chunked attention, and experts that take every token
            "nemotron_h",  # experts with no gate
        ],
    )
    def test_dimensions_together(self, name):
        ep = 4 if name in ("gpt_oss", "qwen3_next", "llama4_text", "nemotron_h") else 1
        self.assert_exact(zoo.build(name), Layout(tp=2, cp=2, ep=ep, recompute="selective"), padded())
        self.assert_exact(zoo.build(name), Layout(pp=2, tp=2, schedule="dualpipe", microbatches=4))

    @layouts(Layout(tp=4), Layout(tp=4, sequence_parallel=False))
    def test_a_norm_over_copied_heads(self, layout):
        self.assert_exact(zoo.build("olmo2", num_key_value_heads=2), layout)

    def test_heads_are_really_cut(self):
        model = self.assert_exact(zoo.build("gpt_neox"), Layout(tp=4, zero=0))
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                self.assertEqual(weight.to_local().numel() * 4, weight.numel(), name)

    def test_a_routing_is_the_same_on_every_layout(self):
        routing, found = t5.Routing(nodes=2, max_nodes=1, balance_loss=0.1), []
        for layout in (Layout(routing=routing), Layout(routing=routing, tp=2, cp=2, ep=4)):
            model = layout.apply(zoo.build("glm4_moe"))
            model.forward_backward(share(batch(rows=4), model))
            found.append(t5.full_state_dict(model, grads=True))
        assert_same_gradients(*found)

    def test_from_the_meta_device_in_bf16(self):
        losses = []
        for layout in (Layout(param_dtype=torch.bfloat16, pp=2, tp=2), Layout()):
            with torch.device("meta"):
                model = layout.apply(AutoModelForCausalLM.from_config(zoo.config("starcoder2")).eval())
            losses.append(model.evaluate(share(batch(rows=4), model)))
        self.assertEqual(*losses, rtol=1e-2, atol=0)

    def test_repeated_work_is_said_and_packing_refused(self):
        with self.assertWarnsRegex(UserWarning, "cp=4 cannot divide the work of mlstm_layer"):
            model = Layout(cp=4).apply(zoo.build("xlstm"))
        with self.assertRaisesRegex(ValueError, "position_ids"):
            model.forward_backward(packed())

    def test_sharding_plan(self):
        plain, rows = zoo.build("starcoder2"), batch(rows=4)
        model = copy.deepcopy(plain)
        parallelize_module(model, t5.init_mesh(tp=2)["tp"], t5.sharding_plan(model))
        self.assertEqual(plain_loss(model, rows), plain_loss(plain, rows))


@pytest.mark.slow
class TestSample(InvariantTest):
    @parametrize("name", ["bart", "bloom", "cohere2", "glm4_moe", "gpt_bigcode", "jamba", "phi"])
    def test_no_type_is_wrong(self, name):
        self.assert_exact_in_each_dimension(zoo.build(name))

    def test_the_settings_that_refusals_advise(self):
        self.assert_exact_in_each_dimension(zoo.build("rwkv", rescale_every=0))
        self.assert_exact_in_each_dimension(zoo.build("big_bird", attention_type="original_full"))

    @parametrize("every", [3, 6])
    def test_an_rwkv_too_shallow_to_rescale_its_weights(self, every):
        plain, rows = zoo.build("rwkv", rescale_every=every), batch(rows=4)
        self.assert_exact_in_each_dimension(plain)
        self.assert_exact_in_each_dimension(plain.train())
        model = sweeping.LAYOUTS["pp"].apply(copy.deepcopy(plain))
        self.assertEqual(model.evaluate(share(rows, model)), plain_loss(plain.eval(), rows))

    def assert_exact_in_each_dimension(self, model):
        expected = sweeping.references(model)
        for dimension in sweeping.LAYOUTS:
            self.assertIn(sweeping.judge(model, expected, dimension)[0], (EXACT, REPEATED, ABSENT))


def around_mlp(change):
    """An OLMo whose MLPs were edited."""
    model = zoo.build("olmo")
    for block in model.model.layers:
        block.mlp.forward = lambda x, inner=block.mlp.forward: change(x, inner)
    return model


def whole(model):
    return {name.rpartition(".")[2] for name in validate(model, {"cp": 2}, None).parts.tensor.whole}


def test_a_module_that_looks_across_tokens_gets_them_all():
    assert whole(around_mlp(lambda x, mlp: mlp(x))) == set()
    assert whole(around_mlp(lambda x, mlp: mlp(x + 0.01 * x.roll(1, 1)))) == {"mlp"}


def test_so_does_one_whose_place_would_show_only_far_into_a_sequence():
    assert whole(around_mlp(lambda x, mlp: mlp(x) * (1 + torch.arange(x.size(1))[:, None] // 8192))) == {
        "mlp"
    }


def test_a_cut_that_would_be_wrong_is_left_out():
    model = zoo.build("olmo")
    for block in model.model.layers:
        block.mlp.act_fn = torch.nn.Softmax(-1)
    cut = {name.rpartition(".")[2] for name in validate(model, {"tp": 2}, None).parts.tensor.linears}
    assert cut == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_attention_that_differs_from_ours_stays_the_models_own(monkeypatch):
    from transformers.models.olmo import modeling_olmo

    assert validate(zoo.build("olmo"), {}, None).analysis.adapter.takes_attention
    eager = modeling_olmo.eager_attention_forward
    monkeypatch.setattr(
        modeling_olmo, "eager_attention_forward", lambda m, q, *a, **k: eager(m, 2 * q, *a, **k)
    )
    assert not validate(zoo.build("olmo"), {}, None).analysis.adapter.takes_attention


@pytest.mark.parametrize(
    ("build", "sizes", "message"),
    [
        (lambda: around_mlp(lambda x, mlp: mlp(x - x.mean(0))), {}, "mixes the sequences of a batch"),
        (lambda: zoo.build("opt", layerdrop=0.1), {}, "skips blocks at random"),
        (lambda: zoo.build("hrm_text"), {}, "out of turn"),
        (lambda: zoo.build("olmo"), {"tp": 8}, "more than the model's 4 heads"),
    ],
)
def test_refusals(build, sizes, message):
    with pytest.raises(t5.PlanError, match=message):
        validate(build(), sizes, None)


def test_a_mapping_that_blocks_share_in_an_unknown_way_is_refused(monkeypatch):
    monkeypatch.setattr(shared_states, "changes", lambda _: [])
    with pytest.raises(t5.PlanError, match="left in a shared mapping"):
        validate(zoo.build("gemma3n_text"), {}, None)


def before_blocks(act):
    """An OLMo whose own forward does something to its second block."""
    model = zoo.build("olmo")
    block, forward = model.model.layers[1], model.model.forward
    block.register_buffer("count", torch.zeros(()))

    def edited(*args, **kwargs):
        with torch.no_grad():
            act(block, model.training)
        return forward(*args, **kwargs)

    model.model.forward = edited
    return model


def halve(block):
    block.mlp.up_proj.weight.div_(2)


def after_inference(model):
    model(torch.ones(1, 4, dtype=torch.long))
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: before_blocks(lambda b, training: training and halve(b)), "up_proj.weight outside its own"),
        (lambda: before_blocks(lambda b, training: training or halve(b)), "up_proj.weight outside its own"),
        (
            lambda: before_blocks(lambda b, _: setattr(b.mlp, "act_fn", torch.nn.ReLU())),
            "replaces its module model.layers.1.mlp.act_fn",
        ),
        (lambda: before_blocks(lambda b, _: b.count.add_(1)), None),
        (lambda: zoo.build("rwkv", rescale_every=1), "rescale_every=0"),
        (lambda: after_inference(zoo.build("rwkv", rescale_every=1)), "rescale_every=0"),
        (lambda: zoo.build("big_bird"), 'attention_type="original_full"'),
    ],
)
def test_trials_leave_a_model_that_changes_itself_as_it_was(build, message):
    model = build()
    modules, state = dict(model.named_modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(t5.PlanError, match=message) if message else contextlib.nullcontext():
        validate(model, {}, None)
    assert dict(model.named_modules()) == modules
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
