"""BERT and ViT, against their own losses."""

import copy

import pytest
import torch
import transformers
from torch.testing._internal.common_utils import parametrize

import torch_5d as t5
from tests import tiny
from tests.invariant import InvariantTest, Layout, assert_same_gradients, share

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
HEADS = ["BertForMaskedLM", "BertForTokenClassification", "BertForSequenceClassification"]
CLASSES = 3


def encoder(name):
    sizes = {"image_size": 12, "patch_size": 4} if "Image" in name else {"vocab_size": 37}
    model_class = getattr(transformers, name)
    return tiny.randomise(model_class(model_class.config_class(**SIZES, **sizes, num_labels=CLASSES))).eval()


def inputs(name):
    generator = torch.Generator().manual_seed(0)
    if "Image" in name:
        given = {"pixel_values": torch.randn(4, 3, 12, 12, generator=generator)}
    else:
        given = tiny.padded() | {"token_type_ids": torch.randint(2, (4, 13), generator=generator)}
    if "Image" in name or "Sequence" in name:
        return given | {"labels": torch.tensor([2, -100, 0, 1])}
    labels = torch.randint(37 if "Masked" in name else CLASSES, (4, 13), generator=generator)
    return given | {"labels": labels.masked_fill((given["attention_mask"] == 0) | (labels == 1), -100)}


def present(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.slow
class TestEncoders(InvariantTest):
    world_size = 4

    @parametrize("name", [*HEADS, "ViTForImageClassification", "RobertaForSequenceClassification"])
    def test_invariant(self, name):
        plain, batch = encoder(name), inputs(name)
        expected = plain(**batch)
        expected.loss.backward()
        counted = batch["labels"] != -100
        log_probs = expected.logits.log_softmax(-1).gather(-1, (batch["labels"] * counted)[..., None])[..., 0]
        for layout in (Layout(tp=4), Layout(pp=2, tp=2, schedule="zb-v"), Layout(cp=2)):
            model = layout.apply(encoder(name))
            self.assertEqual(model.forward_backward(share(batch, model)), expected.loss)
            assert_same_gradients(t5.full_state_dict(model, grads=True), present(plain))
            own = share(batch | {"expected": log_probs * counted}, model)
            self.assertEqual(own.pop("expected"), model.log_probs(own))

    @parametrize("name", ["BertForMaskedLM", "ViTForImageClassification"])
    def test_called_as_the_model_is(self, name):
        plain, batch = encoder(name), inputs(name)
        model = Layout(tp=2, cp=2).apply(copy.deepcopy(plain))
        del batch["labels"]
        ours, theirs = model(**batch).logits, plain(**batch).logits
        self.assertEqual(ours, theirs)
        for logits in (ours, theirs):
            logits.square().sum().backward()
        assert_same_gradients(t5.full_state_dict(model, grads=True), present(plain))

    def test_bad_batches(self):
        model = Layout(pp=2).apply(encoder("ViTForImageClassification"))
        batch = inputs("Image")
        for bad, message in [
            (
                {"pixel_values": batch["pixel_values"]},
                r"needs labels of the shape \(4,\), each about an image",
            ),
            (batch | {"pixel_values": torch.zeros(4, 3, 8, 8)}, r"floats of \[rows, 3, 12, 12\]"),
            (batch | {"labels": torch.zeros(4)}, "Use torch.long"),
            (batch | {"input_ids": torch.zeros(4, 2)}, "unknown key 'input_ids'"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                model.forward_backward(bad)

    def test_a_model_with_no_head(self):
        with self.assertRaisesRegex(t5.PlanError, "BertModel is neither a causal language model nor"):
            Layout().apply(encoder("BertModel"))
