"""Reward models and critics: decoders with a classification head, against their own losses and logits."""

import copy

import peft
import pytest
import torch
from torch.testing._internal.common_utils import parametrize
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification

import torch_5d as t5
from tests import tiny
from tests.invariant import InvariantTest, Layout, assert_same_gradients, gradients, layouts, share

PAD = 3


def config_of(family, **settings):
    if family in tiny.MAIN:
        return tiny.config(family, **{"pad_token_id": PAD} | settings)
    return AutoConfig.for_model(family, **tiny._COMMON | {"pad_token_id": PAD} | settings)


def classifier(family="llama", kind=AutoModelForSequenceClassification, num_labels=1, **settings):
    config = config_of(family, num_labels=num_labels, **settings)
    return tiny.randomise(kind.from_config(config, experts_implementation="eager")).eval()


def rows():
    """Padded on either side. One real token, in a row's middle, is the padding's too."""
    batch = tiny.padded()
    ids = batch["input_ids"].masked_fill(batch["input_ids"] == PAD, 4)
    ids[3, 6] = PAD
    return batch | {"input_ids": ids.masked_fill(batch["attention_mask"] == 0, PAD)}


class TestRewardModels(InvariantTest):
    def assert_gradients(self, model, plain):
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))

    def assert_scores(self, model, plain):
        ours, theirs = model(**share(rows(), model)).logits, plain(**rows()).logits
        if theirs.ndim == 3:
            theirs = theirs * rows()["attention_mask"][..., None]
        self.assertEqual(ours, share({"x": theirs}, model)["x"])
        ours.sin().sum().backward()
        (theirs.sin().sum() / model.data_size).backward()
        self.assert_gradients(model, plain)

    def assert_loss(self, model, plain, labels):
        expected = plain(**(batch := rows() | {"labels": labels})).loss
        expected.backward()
        self.assertEqual(model.forward_backward(share(batch, model)), expected)
        self.assert_gradients(model, plain)

    @layouts(
        Layout(microbatches=2), Layout(tp=2), Layout(cp=2), Layout(pp=2), Layout(pp=2, schedule="dualpipe")
    )
    def test_scores_and_regression(self, layout):
        model = layout.apply(copy.deepcopy(plain := classifier()))
        self.assert_scores(model, plain)
        self.assert_loss(model, plain, torch.tensor([0.5, -100.0, 2.0, 0.0]))

    @pytest.mark.slow
    @parametrize(
        "family, layout",
        [
            ("gpt2", Layout(tp=2)),
            ("mixtral", Layout(ep=2)),
            ("olmo", Layout(cp=2)),
            ("gpt_neox", Layout(tp=2)),
            ("ctrl", Layout(pp=2)),
        ],
        name_fn=lambda family, _: family,
    )
    def test_other_families(self, family, layout):
        model = layout.apply(copy.deepcopy(plain := classifier(family)))
        self.assert_scores(model, plain)

    def test_each_kind_of_label(self):
        numbers = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
        for problem, labels in (
            (None, torch.tensor([2, -100, 0, 1])),
            (None, numbers),
            ("regression", numbers),
        ):
            plain = classifier(num_labels=3, problem_type=problem)
            self.assert_loss(Layout(pp=2).apply(copy.deepcopy(plain)), plain, labels)

    @layouts(Layout(tp=2), Layout(pp=2))
    def test_a_critic(self, layout):
        model = layout.apply(copy.deepcopy(plain := classifier(kind=AutoModelForTokenClassification)))
        self.assert_scores(model, plain)
        real = rows()["attention_mask"].bool()
        returns = torch.randn(real.shape, generator=torch.Generator().manual_seed(0))
        expected = (plain(**rows()).logits[..., 0] - returns)[real].square().mean()
        expected.backward()
        self.assertEqual(
            model.forward_backward(rows() | {"labels": returns.masked_fill(~real, -100)}), expected
        )
        self.assert_gradients(model, plain)

    def test_adapters(self):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, target_modules=["v_proj"])
        plain = peft.get_peft_model(classifier(), config).eval()
        self.assert_scores(Layout(pp=2).apply(copy.deepcopy(plain)), plain)

    def test_from_a_language_model_to_an_export(self):
        with self.folder() as folder:
            if self.rank == 0:
                tiny.tiny("llama", pad_token_id=PAD).save_pretrained(folder / "lm")
            torch.distributed.barrier()
            with torch.device("meta"):
                empty = AutoModelForSequenceClassification.from_config(
                    AutoConfig.from_pretrained(folder / "lm", num_labels=1)
                )
            with self.assertWarnsRegex(
                UserWarning, "no score.weight, so the classifier's head is initialised"
            ):
                model = Layout(pp=2).apply(empty, weights=folder / "lm")
            t5.export_hf(folder / "reward", model)
            plain = AutoModelForSequenceClassification.from_pretrained(folder / "reward")
        self.assertEqual(plain.model.state_dict(), tiny.tiny("llama").model.state_dict())
        self.assertGreater(plain.score.weight.std(), 0.005)
        self.assert_scores(model, plain)

    def test_the_padding_token_is_read_in_each_call(self):
        model, plain = Layout(pp=2).apply(classifier(pad_token_id=None)), classifier()
        self.assertEqual(model(**rows()).logits, plain(**rows()).logits)
        model.config.pad_token_id = 5
        with self.assertRaisesRegex(ValueError, "Row 0 would be scored at the token 3, which attention_mask"):
            model(**rows())

    def test_bad_calls(self):
        model = Layout(pp=2).apply(classifier())
        for labels, message in (torch.zeros(4, 2), r"use the shape \(4,\)"), (torch.zeros(4) / 0, "a NaN"):
            with self.assertRaisesRegex(ValueError, message):
                model.forward_backward(rows() | {"labels": labels})
        with self.assertRaisesRegex(ValueError, "log_probs needs labels that are class numbers"):
            model.log_probs(rows() | {"labels": torch.zeros(4)})
        with self.assertRaisesRegex(t5.PlanError, "cannot be called with labels. Leave them out"):
            model(**rows(), labels=torch.zeros(4))
