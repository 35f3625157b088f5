"""Dry runs against the formulas for memory and traffic."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.dry_run.support import config_of, step_of
from torch_5d import PlanError, Routing
from torch_5d.dry_run import quick_matmul, recipes
from torch_5d.dry_run import step as steps
from torch_5d.dry_run.device import fake_rank
from torch_5d.dry_run.memory import StorageTracker
from torch_5d.dry_run.step import dry_run
from torch_5d.expert.even_load import EvenLoad, share_reaching
from torch_5d.recipe.reader import read_recipe

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 8}


def sent(report, dimension):
    return {
        line.collective: line.bytes for line in report.measured.collectives if line.dimension == dimension
    }


@pytest.mark.parametrize(("zero", "gathers", "reductions"), [(1, 1, 1), (2, 1, 2), (3, 4, 2)])
def test_zero(zero, gathers, reductions):
    report = dry_run(step_of(config_of(**WIDE), {"dp": 8}, length=16, zero=zero, microbatches=2))
    count, items = report.parameters, report.measured.items
    assert [items["weights"], items["optimizer"]] == pytest.approx([4 * count / 8, 8 * count / 8], rel=0.01)
    assert sum(items.values()) == report.measured.memory
    # Under ZeRO-3 the embedding is not gathered again for backward, and the head only then.
    gathered = gathers * count - (zero == 3) * 2 * (2 * 512 + 1) * 1024
    assert sent(report, "dp") == {
        "all_gather": 2 * gathered * 7 / 8,
        "reduce_scatter": 4 * reductions * count * 7 / 8,
    }


def test_unsharded_state_is_18_bytes_a_parameter():
    report = dry_run(step_of(config_of(**WIDE), {"dp": 4}, length=16, zero=0, microbatches=2))
    items, count = report.measured.items, report.parameters
    state = [items[name] / count for name in ("weights", "optimizer", "gradients", "compute_weights")]
    assert state == pytest.approx([4, 8, 4, 2], rel=0.01)
    assert sent(report, "dp_replicate") == {"all_reduce": 2 * 4 * count * 3 / 4}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_stores_no_scores(dtype):
    short, long = (
        dry_run(step_of(config_of(), {"dp": 1}, length=n, param_dtype=dtype)).measured.items["activations"]
        for n in (2**16, 2**17)
    )
    assert long / short == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("context", ["ring", "all-gather"])
def test_repeating_attention_changes_no_figure(context):
    step = step_of(
        config_of(), {"cp": 4, "dp": 1}, length=8192, context=context, microbatches=2, recompute="full"
    )
    with mock.patch.object(steps, "repeating_attention", lambda _: contextlib.nullcontext()):
        whole = dry_run(step, 1)
    assert dry_run(step, 1).measured == whole.measured


@pytest.mark.slow
def test_extrapolating_changes_no_figure():
    step = step_of(config_of(), {"pp": 2, "dp": 2}, rows=52, schedule="dualpipe", microbatches=26, zero=2)
    with mock.patch.object(steps, "WHOLE_PASSES", 0):
        short = dry_run(step, 2)
    whole = dry_run(step, 2)
    assert (short.extrapolated, whole.extrapolated) == (True, False)
    assert short.measured.memory == pytest.approx(whole.measured.memory, rel=0.01)
    assert short.measured.sent_by("dimension") == pytest.approx(whole.measured.sent_by("dimension"), abs=1)


def test_a_token_crosses_to_no_more_nodes_than_it_may():
    """Each token takes both experts of one node of four: a hop to the node, and one to its ranks."""
    config = config_of("mixtral", num_hidden_layers=1, num_local_experts=8, num_experts_per_tok=2)
    step = step_of(config, {"dp": 8}, ep=8, ranks_per_node=2, routing=Routing(nodes=4, max_nodes=1))
    rows = 256 * 3 / 4 + 256
    there, back, counts = 2 * 128 + 4 * 4, 2 * 128, 7 * 4 * 8
    assert sent(dry_run(step, 5), "ep") == {"all_to_all": 2 * rows * (there + back) + counts}


@pytest.mark.parametrize("span", [range(0), range(1), range(2, 7), range(12)])
def test_the_share_of_tokens_that_reach_some_experts(span):
    groups = [range(start, start + 3) for start in range(0, 12, 3)]
    choices = [
        chosen for a, b in itertools.combinations(groups, 2) for chosen in itertools.combinations([*a, *b], 3)
    ]
    reaching = sum(any(expert in span for expert in chosen) for chosen in choices)
    assert share_reaching(EvenLoad(12, 3, groups=4, reach=2), span) == pytest.approx(reaching / len(choices))


@pytest.mark.parametrize(("layers", "worst"), [((2, 1, 1), 0), ((0, 3, 1), 2), ((1, 0, 3), 4)])
def test_the_default_rank_needs_the_most(layers, worst):
    step = step_of(
        config_of(num_hidden_layers=4),
        {"pp": 3, "dp": 2},
        schedule="1f1b",
        stage_layers=layers,
        microbatches=2,
    )
    assert dry_run(step).rank == worst


def test_the_losss_rank_is_run_even_if_it_is_estimated_to_need_less():
    step = recipes.step_of(read_recipe("demo", {})[0])
    first, found = dry_run(step, 0), dry_run(step)
    assert first.others[1] < 0 and found.rank == 8 and found.measured.memory > first.measured.memory


@pytest.mark.parametrize("transposed", [False, True])
def test_a_trials_product(transposed):
    torch.manual_seed(0)
    weight = torch.randn(4000).as_strided((600, 700), (3, 1), 5)
    weight = weight.T if transposed else weight
    args = torch.randn(weight.size(1)), torch.randn(4, len(weight)), weight
    ours = quick_matmul.product(torch.addmm, args, {})
    torch.testing.assert_close(ours, torch.addmm(*(x.double() for x in args)).float())


def test_the_ledger_itemises_the_peak():
    ledger, (a, b, c) = StorageTracker(), (torch.empty(n, dtype=torch.uint8) for n in (1000, 2048, 512))
    for x in (a, b, b[1:]):
        ledger.add(x)
    ledger.add(a, "gradients")
    del a, x
    ledger.add(c, "weights")
    assert (ledger.now, ledger.peak) == (2560, 3072)
    assert {item: size for item, size in ledger.at_peak().items() if size} == {
        "gradients": 1024,
        "activations": 2048,
    }


def test_torch_is_left_as_it_was_even_after_a_refusal():
    before = torch.tensor, F.scaled_dot_product_attention, dict(dist.Backend.backend_capability)
    with pytest.raises(PlanError, match="cannot be known without data"), fake_rank(0, 2) as meter, meter:
        torch.empty(100, device="meta").nonzero()
    assert before == (torch.tensor, F.scaled_dot_product_attention, dist.Backend.backend_capability)
    assert not dist.is_initialized() and not hasattr(torch, "meta")
