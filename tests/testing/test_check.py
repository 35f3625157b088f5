"""The check as a user calls it from pytest."""

import functools
import json
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

import torch_5d as t5
from tests import plain, tiny
from tests.testing.support import check, found
from torch_5d.testing import compare, ranks, steps
from torch_5d.testing.plain import loss


def test_a_local_class_with_a_spec_a_loss_and_a_batch():
    class Mine(plain.Net):
        pass

    def loss_fn(logits, targets, gain):
        return F.cross_entropy(logits, targets, reduction="none") * gain + 0.1 * logits.logsumexp(-1) ** 2

    model, batch = Mine(), tiny.batch() | {"extras": {"gain": torch.rand(8, 11)}}
    before, state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    report = t5.testing.check(model, tp=2, spec=plain.spec(), batch=batch, loss_fn=loss_fn)
    assert report.passed
    assert [len(x.gradients) for x in report.comparisons] == [len(before)] * 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())


def test_the_reference_keeps_documents_and_padding_apart():
    model = tiny.tiny("gpt2")
    ids = tiny.batch(rows=1, length=9)["input_ids"]
    each = [model(x, labels=x).loss * (x.size(1) - 1) for x in (ids[:, :4], ids[:, 4:7])]
    batch = {
        "input_ids": ids,
        "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]),
        "attention_mask": torch.tensor([[1] * 7 + [0] * 2]),
    }
    torch.testing.assert_close(loss(model, batch, None), sum(each) / 5)


@pytest.mark.slow
def test_a_fault_in_the_users_model_that_trial_runs_cannot_see():
    class Leaky(plain.Block):
        def forward(self, x, turn):
            y = super().forward(x, turn)
            if y.requires_grad:
                y.register_hook(lambda grad: grad - 0.1 * grad.mean(0))  # mixes rows, in backward only
            return y

    report = found(plain.Net(block=Leaky), spec=plain.spec(), batch=tiny.batch(), dp=2)
    assert report.causes == ["dp=2"], str(report)
    assert report.parameter.startswith("blocks.2.")
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["passed"] is False


@pytest.mark.slow
def test_lora():
    model = get_peft_model(tiny.tiny("llama"), LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    gradients = check(model, tp=2).comparisons[0].gradients
    assert len(gradients) == 12
    assert all("lora_" in x.name and x.size > 0 for x in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("kind,name", [("bert", "BertForMaskedLM"), ("vit", "ViTForImageClassification")])
def test_an_encoders_config(kind, name):
    assert check(AutoConfig.for_model(kind, architectures=[name]), pp=2).model.startswith(name)


@pytest.mark.slow
def test_a_rank_that_raises_is_a_failure_with_a_cause():
    right = steps.parallel_steps

    def raising(model, samples, subject, layout):
        assert dist.get_rank() == 0, "planted"
        return right(model, samples, subject, layout)

    with mock.patch.object(steps, "parallel_steps", raising):
        report = found(tiny.tiny("llama"), dp=2)
    assert report.failure.startswith("Rank 1 failed.")
    assert "planted" in report.failure
    assert report.causes == ["dp=2"]


def test_ranks_that_hang_or_die_are_ended():
    with pytest.raises(ranks.RankFailure, match="had not finished after"):
        ranks.on_ranks(2, functools.partial(time.sleep, 600), 0.1)
    with pytest.raises(ranks.RankFailure, match="Rank 1 died with status -9"):
        ranks.on_ranks(
            2, lambda: os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() else dist.barrier(), 60
        )


def test_from_a_process_that_has_a_process_group():
    def nested():
        t5.init_mesh()
        return ranks.on_ranks(2, lambda: t5.init_mesh(tp=2).get_local_rank("tp"), 60)

    assert ranks.on_ranks(1, nested, 60) == [[0, 1]]


@pytest.mark.long
def test_from_a_process_that_cannot_fork():
    with mock.patch.object(compare, "can_fork", return_value=False):
        assert check(plain.Net(), spec=plain.spec(tensor_plan={}), pp=2).passed


def test_noise_that_would_hide_a_fault_is_no_pass():
    class Random(plain.Block):
        def forward(self, x, turn):
            y = super().forward(x, turn)
            if y.requires_grad:
                y.register_hook(F.dropout)
            return y

    with pytest.raises(t5.PlanError, match="would hide a fault"):
        check(plain.Net(block=Random), spec=plain.spec(), dp=2)


def meta():
    with torch.device("meta"):
        return plain.Net()


@pytest.mark.parametrize(
    "model,settings,message",
    [
        (lambda: "gpt2", {}, "Pass an nn.Module or a transformers config"),
        (plain.Net, {"tp": 0}, "tp=0 is no number of ranks"),
        (plain.Net, {"tp": 2, "ep": 3}, "ep=3 does not divide"),
        (plain.Net, {"ep": 2}, "the model has no experts"),
        (plain.Net, {"tp": 8}, "more than the model's 4 heads"),
        (meta, {}, "on the meta device"),
        (lambda: plain.Net().requires_grad_(False), {}, "no gradient to compare"),
        (plain.Net, {"batch": {"input_ids": torch.tensor([[1, 99]])}}, "input_ids holds 99"),
        (plain.Net, {"batch": {"input_ids": torch.tensor([[1]])}}, "no label that counts"),
    ],
)
def test_refused(model, settings, message):
    with pytest.raises(t5.PlanError, match=message):
        check(model(), spec=plain.spec(), **settings)
