"""A model's own loss is the one that `parallelize` computes, or the model is refused."""

import pytest
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForSequenceClassification, LlamaForCausalLM
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

import torch_5d as t5
from tests import plain, tiny
from torch_5d._parallelize import validate
from torch_5d.testing.plain import check_own_loss

TERMS = {
    "z-loss": lambda model, out: 1e-5 * out.logits.logsumexp(-1).square().mean(),
    "decay": lambda model, out: 1e-2 * model.model.layers[1].mlp.up_proj.weight.square().sum(),
    "head": lambda model, out: 1e-2 * model.lm_head.weight.abs().sum(),
    "scale": lambda model, out: out.loss,
}


def adding(term):
    class Mine(LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **options):
            out = super().forward(input_ids, labels=labels, **options)
            if labels is not None:
                out.loss = out.loss + term(self, out)
            return out

    return tiny.randomise(Mine(tiny.config("llama")))


@pytest.mark.parametrize("term", TERMS)
def test_a_subclass_that_adds_a_term(term):
    with pytest.raises(t5.PlanError, match="The loss of Mine is not the mean cross-entropy"):
        validate(adding(TERMS[term]), {}, None)


def test_a_term_that_blocks_keep():
    model = adding(lambda model, out: model.model.layers[0].mlp.penalty)
    model.model.layers[0].mlp.penalty = 0.0
    with pytest.raises(t5.PlanError, match="what its blocks keep"):
        validate(model, {}, None)


def test_a_loss_function_of_the_users():
    model = tiny.tiny("gemma2")
    model.loss_function = lambda logits, labels, vocab_size, **_: F.cross_entropy(
        logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1
    )
    with pytest.raises(t5.PlanError, match="pass forward_backward a loss_fn"):
        validate(model, {}, None)
    model.loss_function = lambda *args, **options: ForCausalLMLoss(*args, **options)
    validate(model, {}, None)


def test_a_loss_of_the_users_in_transformers_table(monkeypatch):
    monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", lambda **named: 2 * ForCausalLMLoss(**named))
    with pytest.raises(t5.PlanError, match="The loss of LlamaForCausalLM"):
        validate(tiny.tiny("llama"), {}, None)


def test_a_subclass_with_the_usual_loss():
    validate(model := adding(lambda model, out: 0), {"tp": 2}, None)
    check_own_loss(model, tiny.batch())


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 9.0])])
def test_a_classifier_with_class_weights(weight):
    class Mine(BertForSequenceClassification):
        def forward(self, input_ids=None, labels=None, **options):
            out = super().forward(input_ids, **options)
            return type(out)(
                None if labels is None else F.cross_entropy(out.logits, labels, weight), out.logits
            )

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Mine(BertConfig(vocab_size=37, **sizes))
    if weight is None:
        validate(model, {}, None)
    else:
        with pytest.raises(t5.PlanError, match="The loss of Mine"):
            validate(model, {}, None)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_plain_module_that_takes_targets(smoothing):
    class Mine(plain.Net):
        def forward(self, ids, targets=None):
            logits = super().forward(ids)
            return logits, None if targets is None else F.cross_entropy(
                logits.mT, targets, label_smoothing=smoothing
            )

    model = plain.net(Mine)
    for judge in (
        lambda: validate(model, {}, None, plain.spec()),
        lambda: check_own_loss(model, tiny.batch()),
    ):
        if smoothing:
            with pytest.raises(t5.PlanError, match="loss of Mine"):
                judge()
        else:
            judge()


@pytest.mark.slow
def test_check_finds_a_term_that_only_real_blocks_show():
    kept = {}
    model = adding(lambda model, out: kept.pop("penalty", 0))
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: kept.update(penalty=y.square().mean()))
    with pytest.raises(t5.PlanError, match="loss of Mine"):
        t5.testing.check(model)
