"""Multi-token prediction against transformers' own layer in one process, and a loss of the user's own."""

import copy
import dataclasses
import json

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing._internal.common_utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification
from transformers.modeling_layers import MtpLayer, MtpModel

import torch_5d as t5
from tests import tiny
from tests.dry_run.support import config_of, step_of
from tests.expert.test_balance import balance_loss_of, with_balance_loss
from tests.expert.test_model import routers
from tests.invariant import (
    InvariantTest,
    Layout,
    assert_same_gradients,
    default_labels,
    gradients,
    layouts,
    plain_loss,
    share,
)
from tests.models import sweeping, vision_zoo, zoo
from tests.models.test_reward import classifier
from tests.runtime.test_compiled import traced
from torch_5d.dry_run.step import dry_run
from torch_5d.pipeline.schedules import registry

WEIGHT = 0.7
HYBRID = {
    "layer_types": ["full_attention", "full_attention", "linear_attention"],
    "head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}


def base(family):
    if family != "qwen3_next":
        return tiny.tiny(family)
    config = AutoConfig.for_model(family, **tiny._COMMON | HYBRID)
    return tiny.randomise(AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


def with_mtp(family, depth=1):
    return tiny.randomise(t5.add_mtp(base(family), WEIGHT, depth=depth))


def documents(batch):
    """Each one's ids, labels and weights, without padding."""
    labels = batch["labels"] if "labels" in batch else default_labels(batch)
    for row, ids in enumerate(batch["input_ids"]):
        places = batch.get("attention_mask", torch.ones_like(labels))[row].nonzero()[:, 0]
        starts = (batch["position_ids"][row] == 0).nonzero()[1:, 0] if "position_ids" in batch else []
        weights = batch.get("loss_weights", torch.ones(labels.shape))[row]
        for own in places.tensor_split(starts):
            yield ids[None, own], labels[row, own], weights[own]


def plain_layer(model, layer, embeddings, hidden, first):
    """transformers' own, on one document whose first position is `first`."""
    length = hidden.size(1)
    positions = torch.arange(first, first + length)[None]
    causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
    vars(layer).update(config=model.config, use_post_norm=True)
    rotary = model.model.rotary_emb(embeddings, positions)
    return MtpLayer.forward(layer, embeddings, hidden, rotary, causal, positions, None)


def mtp_loss(model, batch, weight=WEIGHT):
    """Equations 21 to 25 of DeepSeek-V3's report, on each document alone."""
    total, decoder, tokens = 0, model.model, 0
    for ids, labels, weights in documents(batch):
        tokens += int((labels[1:] != -100).sum())
        hidden = decoder(ids, use_cache=False).last_hidden_state
        for k, layer in enumerate(model.mtp.layers[: max(ids.size(1) - 2, 0)], 1):
            embeddings = decoder.embed_tokens(ids[:, k:-1])
            hidden = plain_layer(model, layer, embeddings, hidden[:, : embeddings.size(1)], k)
            losses = F.cross_entropy(model.lm_head(hidden[0]), labels[k + 1 :], reduction="none")
            total = total + (losses * weights[k + 1 :]).sum()
    return weight * total / len(model.mtp.layers) / tokens


def mtp_balance_loss(model, batch):
    """Of one layer's router, without its weight. It routes every token, a document's last beside zeros."""
    (layer,), (router,), decoder, results = model.mtp.layers, routers(model.mtp), model.model, []
    with router.register_forward_hook(lambda module, inputs, output: results.append(output)):
        for ids, _, _ in documents(batch):
            embeddings = F.pad(decoder.embed_tokens(ids[:, 1:]), (0, 0, 0, 1))
            plain_layer(model, layer, embeddings, decoder(ids, use_cache=False).last_hidden_state, 1)
    logits, _, index = map(torch.cat, zip(*results, strict=True))
    return balance_loss_of(router, logits, index, batch)


def batches():
    weights = torch.rand(4, 13, generator=torch.Generator().manual_seed(0))
    repeated = {"input_ids": tiny.batch(rows=4)["input_ids"]}
    repeated["input_ids"][:, :6] = 5  # A prefix that could be shared, with other tokens after it.
    return tiny.batch(rows=4), tiny.packed() | {"loss_weights": weights}, tiny.padded(), repeated


class Checks:
    def check(self, plain, layout, chosen=None):
        model = layout.apply(copy.deepcopy(plain))
        for batch in chosen or batches():
            loss = model.forward_backward(share(batch, model))
            expected, further = plain_loss(plain, batch), mtp_loss(plain, batch)
            (expected + further).backward()
            self.assertEqual((loss, model.metrics["mtp_loss"]), (expected, further))
            assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
        return model


class TestMultiTokenPrediction(Checks, InvariantTest):
    @layouts(
        Layout(ep=2, recompute="full"),
        Layout(tp=2),
        Layout(cp=2, ep=2),
        Layout(pp=2, schedule="dualpipe"),
        Layout(pp=2, stage_layers=(3, 0)),
    )
    def test_deepseek(self, layout):
        self.check(with_mtp("deepseek_v3"), layout)

    @layouts(Layout(cp=2, ep=2), Layout(pp=2, schedule="dualpipe", recompute="full"))
    def test_its_router_has_a_balance_loss_too(self, layout):
        plain = with_mtp("deepseek_v3")
        model = Layout(**layout.settings, routing=t5.Routing(balance_loss=0.5)).apply(copy.deepcopy(plain))
        for batch in batches():
            model.forward_backward(share(batch, model))
            loss, balance, _ = with_balance_loss(plain, batch, 0.5)
            balance = balance + 0.5 * mtp_balance_loss(plain, batch)
            (loss + mtp_loss(plain, batch) + balance).backward()
            self.assertEqual(model.metrics["balance_loss"], balance)
            assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    @pytest.mark.slow
    @layouts(
        *(Layout(pp=2, schedule=name) for name in registry.NAMES),
        Layout(tp=2, sequence_parallel=False),
        Layout(pp=2, offload_activations=True, recompute="selective"),
    )
    def test_two_layers_and_a_tied_head_under_every_schedule(self, layout):
        self.check(with_mtp("qwen3", depth=2), layout, batches()[1:2])

    @pytest.mark.slow
    def test_a_hybrid_with_a_derived_spec(self):
        self.check(with_mtp("qwen3_next"), Layout(tp=2, ep=2), batches()[:1])

    @pytest.mark.slow
    @parametrize("kind", ["deepseek_v32", "mamba2", "gpt_oss"])
    def test_a_block_of_any_kind_is_cut_as_its_twin_is(self, kind):
        torch.manual_seed(0)
        plain, grads = t5.add_mtp(zoo.build(kind)), []
        for layout in Layout(), Layout(tp=2), Layout(cp=2):
            model = layout.apply(copy.deepcopy(plain))
            model.forward_backward(share(tiny.packed(), model))
            grads.append(t5.full_state_dict(model, grads=True))
            assert_same_gradients(grads[-1], grads[0])

    def test_a_layer_of_no_known_kind_gets_each_document_alone_in_it_too(self):
        plain = t5.add_mtp(zoo.build("recurrent_gemma", block_types=["attention", "recurrent", "recurrent"]))
        model, grads = Layout(repack=False).apply(plain), []
        for batch in tiny.packed(rows=1), sweeping.alone(tiny.packed(rows=1)):
            model.zero_grad()
            model.forward_backward(batch)
            grads.append(t5.full_state_dict(model, grads=True))
        assert_same_gradients(*grads)

    @pytest.mark.slow
    def test_a_model_with_images(self):
        plain, found = t5.add_mtp(vision_zoo.build("qwen3_5_moe")), []
        rows = vision_zoo.Documents(plain, [[1], [0], [2]])
        for layout in Layout(tp=2), Layout(pp=2):
            model = layout.apply(copy.deepcopy(plain))
            model.forward_backward(rows.batch())
            found.append(t5.full_state_dict(model, grads=True))
        assert_same_gradients(*found)
        with self.folder() as folder:
            t5.export_hf(folder, model)
            self.assertIn("mtp.pre_fc_norm_hidden.weight", load_file(folder / "model.safetensors"))
            with torch.device("meta"):
                empty = t5.add_mtp(type(plain)(plain.config))
            fresh = t5.full_state_dict(Layout().apply(empty))["mtp.layers.0.mtp_block.mlp.experts.down_proj"]
            self.assertAlmostEqual(
                fresh.std().item(), plain.config.text_config.initializer_range, delta=0.005
            )
            self.assertEqual(t5.add_mtp(type(plain).from_pretrained(folder)).state_dict(), plain.state_dict())

    def test_it_trains_on_a_frozen_model(self):
        self.check(
            t5.add_mtp(base("deepseek_v3").requires_grad_(False), WEIGHT), Layout(pp=2), batches()[1:2]
        )

    def test_adapters_on_it_train_and_merge(self):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, init_lora_weights=False, target_modules=["q_proj", "down_proj", "eh_proj"]
        )
        plain = peft.get_peft_model(with_mtp("llama"), config)
        model, batch = Layout(tp=2).apply(copy.deepcopy(plain)), tiny.batch(rows=4)
        model.forward_backward(batch)
        (plain_loss(plain, batch) + mtp_loss(plain.get_base_model(), batch)).backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
        with self.folder() as folder:
            t5.export_hf(folder, model, merge=True)
            merged = t5.add_mtp(AutoModelForCausalLM.from_pretrained(folder))
        self.assertEqual(merged.state_dict(), plain.merge_and_unload().state_dict())

    def test_other_calls(self):
        model, batch = Layout().apply(copy.deepcopy(plain := with_mtp("llama"))), tiny.batch()
        (0.5 * model(**share(batch, model)).loss).backward()
        (0.5 * (plain_loss(plain, batch) + (further := mtp_loss(plain, batch)))).backward()
        self.assertEqual(model.metrics["mtp_loss"], further)
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
        self.assertEqual(model.evaluate(share(batch, model)), plain_loss(plain, batch))
        self.assertEqual(model.metrics["mtp_loss"], further)
        model.log_probs(share(batch, model))
        self.assertNotIn("mtp_loss", model.metrics)

    @parametrize("family", ["deepseek_v3", "qwen3_next"])
    def test_from_a_start_without_it_to_an_export_and_back(self, family):
        with self.folder() as folder:
            if self.rank == 0:
                base(family).save_pretrained(folder / "start")
            dist.barrier()

            def started(name, layout):
                with torch.device("meta"):
                    empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / name))
                return layout.apply(t5.add_mtp(empty, WEIGHT), weights=folder / name)

            with self.assertWarnsRegex(UserWarning, "no multi-token prediction module, so it is initialised"):
                model = started("start", Layout(pp=2))
            for name in "first", "second":  # The second goes on from the first.
                model.forward_backward(share(tiny.batch(), model))
                torch.optim.SGD(model.parameters(), lr=0.1).step()
                t5.save(folder / f"{name}-checkpoint", model)
                t5.export_hf(folder / name, model)
                trained, model = t5.full_state_dict(model), started(name, Layout(ep=2))
                self.assertEqual(t5.full_state_dict(model), trained, atol=0, rtol=0)
            t5.load(folder / "first-checkpoint", model)
            loaded = t5.add_mtp(AutoModelForCausalLM.from_pretrained(folder / "first"))
            self.assertEqual(dict(loaded.state_dict()), t5.full_state_dict(model), atol=0, rtol=0)

            stored = load_file(folder / "second/model.safetensors")
            self.assertEqual(stored.keys(), load_file(folder / "first/model.safetensors").keys())
            plain = AutoModelForCausalLM.from_pretrained(folder / "second")
            if family == "deepseek_v3":
                self.assertEqual(stored["model.layers.3.shared_head.head.weight"], trained["lm_head.weight"])
                self.assertIn("model.layers.3.mlp.experts.7.up_proj.weight", stored)
                plain._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\."]  # It knows only of 61.
            else:
                self.assertEqual(
                    json.loads((folder / "second/config.json").read_text())["mtp_num_hidden_layers"], 1
                )
                plain.config.num_mtp_layers, plain.config.mtp_layer_types = 1, ["full_attention"]
            drafter = MtpModel.from_pretrained(plain).layers.state_dict(prefix="mtp.layers.")
            self.assertEqual(dict(drafter), {key: x for key, x in trained.items() if key.startswith("mtp.")})


def test_a_module_that_is_stored_under_other_names_is_not_initialised_afresh(tmp_path):
    tiny.tiny("llama").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(
        load_file(file) | {"model.mtp_linear_proj.0.weight": torch.ones(16, 32)}, file, {"format": "pt"}
    )
    with pytest.raises(t5.PlanError, match=r"lacks mtp\.layers\.0\.enorm.* It holds model\.mtp_linear_proj"):
        t5.add_mtp(model := AutoModelForCausalLM.from_pretrained(tmp_path))
    assert not hasattr(model, "mtp")


def test_a_new_module_is_initialised_as_the_model_is():
    layer = t5.add_mtp(model := tiny.tiny("deepseek_v3")).mtp.layers[0]
    assert torch.equal(layer.hnorm.weight, torch.ones(16))
    assert not layer.mtp_block.mlp.gate.e_score_correction_bias.any()
    for weight in layer.eh_proj.weight, layer.mtp_block.mlp.experts.down_proj:
        assert weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.2)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: t5.add_mtp(nn.Linear(1, 1)), "takes a causal language model"),
        (lambda: t5.add_mtp(with_mtp("llama")), "Call add_mtp once"),
        (lambda: t5.add_mtp(zoo.build("inkling_text")), "another build"),
        (lambda: t5.add_mtp(tiny.tiny("llama"), -1), "weight=-1"),
        (lambda: t5.add_mtp(tiny.tiny("llama"), depth=0), "depth=0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(t5.PlanError, match=message):
        call()


def test_a_dry_run_has_it_on_the_last_stage():
    config = config_of("mixtral", num_local_experts=4)
    plain = step_of(config, {"pp": 2, "dp": 2}, ep=2, stage_layers=(1, 1))
    further = dataclasses.replace(plain, build=lambda: t5.add_mtp(plain.build()))
    weights = [[dry_run(x, rank).measured.items["weights"] for x in (plain, further)] for rank in (0, 2)]
    added = sum(x.numel() for x in further.build().mtp.parameters()) + 512 * 128  # and the embedding's copy
    assert weights[0][0] == weights[0][1]
    assert weights[1][1] - weights[1][0] == pytest.approx(4 * added / 2, rel=0.02)


class Value(t5.AuxiliaryLoss):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 1)

    def forward(self, hidden, context):
        return (self.head(hidden)[:, 0] - context.extras["returns"]).square()


def with_value():
    model = tiny.tiny("llama")
    model.value = Value()
    return tiny.randomise(model)


class TestOwnLoss(InvariantTest):
    @layouts(Layout(), Layout(tp=2), Layout(tp=2, sequence_parallel=False), Layout(cp=2), Layout(pp=2))
    def test_a_value_head(self, layout):
        model = layout.apply(copy.deepcopy(plain := with_value()))
        for rows in 4, 1:  # One data rank then has none.
            batch = tiny.batch(rows=rows)
            batch["extras"] = {"returns": (returns := batch["input_ids"].float().cos())}
            model.forward_backward(share(batch, model))
            values = plain.value.head(plain.model(batch["input_ids"]).last_hidden_state)[:, :-1, 0]
            own = (values - returns[:, 1:])[batch["labels"][:, 1:] != -100].square().mean()
            (
                plain_loss(plain, batch, lambda x, y, returns: F.cross_entropy(x, y, reduction="none")) + own
            ).backward()
            self.assertEqual(model.metrics["value_loss"], own)
            assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    @pytest.mark.slow
    def test_the_filler_of_a_compiled_microbatch_repeats_no_label(self):
        """A critic's last token has one."""
        plain, losses = classifier(kind=AutoModelForTokenClassification, classifier_dropout=0.0), []
        plain.value = Value()
        batch = tiny.batch(rows=2, length=40)
        batch["attention_mask"] = (torch.arange(40) > torch.tensor([[34], [20]])).long()
        returns = batch["input_ids"].float().cos()
        batch |= {
            "labels": returns.masked_fill(batch["attention_mask"] == 0, -100),
            "extras": {"returns": returns},
        }
        for layout in Layout(repack=False), Layout(compile=True):
            with traced("eager"):
                (model := layout.apply(copy.deepcopy(plain))).forward_backward(batch)
            losses.append(model.metrics["value_loss"])
        self.assertEqual(*losses)

    def test_every_stage_hears_of_its_error(self):
        model = Layout(pp=2).apply(with_value())
        with self.assertRaisesRegex(ValueError, "value raised KeyError: 'returns'"):
            model.forward_backward(tiny.batch())
        self.assertTrue(all(weight.grad is None for weight in model.parameters()))

    def test_a_block_that_is_like_none_of_the_models(self):
        model = with_value()
        model.value.block = tiny.tiny("llama", intermediate_size=8).model.layers[0]
        with self.assertRaisesRegex(t5.PlanError, "value.block has other layers or sizes"):
            Layout().apply(model)


@pytest.mark.slow
class TestFourRanks(Checks, InvariantTest):
    world_size = 4

    @layouts(Layout(pp=2, ep=2, schedule="dualpipe"), Layout(pp=2, tp=2, ep=2), Layout(cp=2, tp=2, ep=4))
    def test_deepseek(self, layout):
        self.check(with_mtp("deepseek_v3"), layout, batches()[1:3])
