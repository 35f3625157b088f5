"""A teacher's logits reach `loss_fn` beside the student's for the same token, or are refused."""

import runpy

import pytest
import torch
import torch.nn.functional as F

import torch_5d as t5
from tests.docs.programs import ROOT
from tests.invariant import InvariantTest, Layout, assert_same_gradients, gradients, layouts, share
from tests.tiny import padded, tiny
from torch_5d.runtime.batch import InputSpec, read
from torch_5d.testing import plain as reference

SPEC = InputSpec(37, 37, None, True, True, True)
IDS = torch.randint(37, (4, 32), generator=torch.Generator().manual_seed(0))
divergence = runpy.run_path(str(ROOT / "examples/distil.py"))["divergence"]


def skilled_logits():
    noise = torch.randn(4, 32, 37, generator=torch.Generator().manual_seed(1))
    return noise + 2 * F.one_hot(IDS.roll(-1, 1), 37)


def test_logits_among_the_extras_are_refused_and_so_are_their_top_ids():
    for x in (skilled_logits(), skilled_logits().topk(4).indices):
        with pytest.raises(ValueError, match=r"one place off.* in logit_extras"):
            read({"input_ids": IDS, "extras": {"teacher": x}}, SPEC)


def test_logits_that_were_shifted_by_hand_mean_the_same():
    logits = skilled_logits()
    with pytest.warns(UserWarning, match="shaped like logits"):
        shifted = read({"input_ids": IDS, "extras": {"teacher": logits.roll(1, 1)}}, SPEC)
    given = read({"input_ids": IDS, "logit_extras": {"teacher": logits}}, SPEC)
    assert shifted.extras["teacher"].equal(logits) and given.extras["teacher"].equal(logits)
    read({"input_ids": IDS, "extras": {"top": logits.topk(4).indices.roll(1, 1)}}, SPEC)
    with pytest.raises(ValueError, match="in both"):
        read({"input_ids": IDS, "extras": {"x": IDS}, "logit_extras": {"x": IDS}}, SPEC)


class TestDistillation(InvariantTest):
    world_size = 2

    @layouts(Layout(pp=2, microbatches=2), Layout(cp=2))
    def test_gradients_are_those_of_the_plain_divergence(self, layout):
        plain, batch = tiny("llama"), padded()
        batch, real = {key: batch[key] for key in ("input_ids", "attention_mask")}, batch["attention_mask"]
        teacher = tiny("qwen3")(**batch).logits.detach()
        counted = (real.cumsum(1)[:, :-1] > 0) & real[:, 1:].bool()
        expected = divergence(plain(**batch).logits[:, :-1][counted], None, teacher[:, :-1][counted]).mean()
        expected.backward()

        model, batch = layout.apply(tiny("llama")), batch | {"logit_extras": {"teacher": teacher}}
        self.assertEqual(model.forward_backward(share(batch, model), loss_fn=divergence), expected)
        assert_same_gradients(t5.full_state_dict(model, grads=True), gradients(plain))
        self.assertEqual(reference.loss(plain, batch, divergence), expected)
