"""The check finds planted faults, names their cause, and raises no false alarm."""

import contextlib
from unittest import mock

import pytest
import torch

import torch_5d as t5
from tests.testing.faults import FAULTS, after
from tests.testing.support import check, found
from tests.tiny import tiny
from torch_5d.testing import compare, steps
from torch_5d.zero.weight import Weight

MEASURED = {}


def model():
    return tiny("mixtral", tie_word_embeddings=True, num_hidden_layers=2)


@pytest.fixture
def shared_reference(monkeypatch):
    """The plain model is the same under every fault, so its runs are made once."""
    alone = compare._Trial._alone

    def cached(trial, work, *args):
        key = (work, trial.rows, *args[1:])
        if key not in MEASURED:
            MEASURED[key] = alone(trial, work, *args)
        return MEASURED[key]

    monkeypatch.setattr(compare._Trial, "_alone", cached)


def only_in_bf16(plant):
    """Or the steps in fp32, which come first, would find it."""
    right = steps.parallel_steps

    def parallel_steps(model, samples, subject, layout):
        with plant() if layout.plan.param_dtype else contextlib.nullcontext():
            return right(model, samples, subject, layout)

    return mock.patch.object(steps, "parallel_steps", parallel_steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_found_in_fp32(name, shared_reference):
    fault = FAULTS[name]
    with fault.plant():
        report = found(model(), **fault.layout)
    assert (report.failure, report.causes) == (None, fault.causes), report
    assert fault.parameter in (None, report.parameter)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.long
def test_found_in_bf16(name, shared_reference):
    fault = FAULTS[name]
    with only_in_bf16(fault.plant), mock.patch.object(compare._Trial, "_causes", return_value=None):
        report = found(model(), **fault.layout, param_dtype=torch.bfloat16)
    assert report.failure is None
    assert [x.dtype for x in report.comparisons if not x.passed] == ["bfloat16"]


@pytest.mark.slow
def test_a_fault_in_bf16_alone_has_the_dtype_among_its_causes(shared_reference):
    with only_in_bf16(FAULTS["no_sum_over_tensor_ranks"].plant):
        assert found(model(), tp=2, param_dtype=torch.bfloat16).causes == ["tp=2", "param_dtype=bfloat16"]


@pytest.mark.slow
def test_a_thousandth_in_one_gradient_is_traced_to_its_dimension():
    def scaled(_, weight):
        if weight.parameter is not None and "0.self_attn.k_proj" in weight.name:
            weight.parameter.grad *= 1.001 if weight.domain.cuts[0].size > 1 else 1

    with after(Weight, "deliver", scaled)():
        report = found(model(), dp=2, tp=2, param_dtype=torch.bfloat16)
    assert str(report).splitlines()[-1] == (
        "FAILED: the first parameter that differs is model.layers.0.self_attn.k_proj.weight. "
        "The cause is tp=2."
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "tp": 2, "ep": 2, "schedule": "zb-v", "microbatches": 2},
        {
            "dp": 2,
            "cp": 2,
            "ep": 4,
            "routing": t5.Routing(nodes=2, max_nodes=1, balance_loss=0.1, bias_rate=0.01),
        },
    ],
    ids=["pp_tp_ep", "dp_cp_routing"],
)
def test_no_false_alarm(layout):
    report = check(model(), **layout, param_dtype=torch.bfloat16)
    assert [x.dtype for x in report.comparisons] == ["float32"] * 2 + ["bfloat16"] * 2
    assert all(x.resolution < (2e-4 if x.dtype == "float32" else 0.15) for x in report.comparisons)
