"""Against transformers' models, and against what `parallelize` does with them in a dry run."""

import pytest
from transformers import AutoConfig

from tests import tiny
from tests.planner.support import PLAIN, llama
from torch_5d import PlanError, init_mesh, parallelize, planner
from torch_5d.dry_run.device import fake_rank
from torch_5d.dry_run.step import DryRunJob, dry_run
from torch_5d.planner import families, subject
from torch_5d.planner.cost.estimate import Estimator, layout_of
from torch_5d.planner.search.pins import tensor_fault
from torch_5d.recipe.architecture import empty_model
from torch_5d.tensor import split

WIDE = llama(4, 2048, 16, 4, 5632, 32000) | {"pad_token_id": None, "eos_token_id": None}


def count(config):
    return sum(weight.numel() for weight in empty_model(config, "float32").parameters())


@pytest.mark.parametrize("family", families.FAMILIES)
def test_defaults_and_parameters_are_transformers(family):
    values = {"model_type": family, "num_hidden_layers": 4}
    values |= {"num_key_value_heads": 48} if family == "nemotron" else {}
    config = AutoConfig.for_model(**values)
    shape = families.shape_of(values, "")
    assert shape == families.shape_of(config.to_dict(), "")
    assert shape.parameters == count(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["starcoder2", "gpt_neox", "olmoe", "qwen2_moe", "qwen3_5_moe_text", "nemotron_h"]
)
def test_another_family_is_sized_on_the_meta_device(family):
    config = AutoConfig.for_model(family, num_hidden_layers=2)
    found = subject.read(config, {})
    assert found.shape.parameters == pytest.approx(count(config), rel=1e-6)
    assert bool(found.shape.experts) == ("moe" in family or family == "nemotron_h")
    assert found.shape.other < 0.001 * found.shape.parameters
    assert "no formulas" in found.warnings[0]


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (12, 2), (8, 8), (10, 1)])
def test_heads_are_dealt_and_refused_as_tp_does(heads, kv_heads):
    shape = families.shape_of(llama(1, 8 * heads, heads, kv_heads, 64, 64) | {"model_type": "phi3"}, "")
    for tp in range(1, heads + 2):
        try:
            split.by_heads(0, heads + 2 * kv_heads, "qkv", heads, kv_heads, tp)
        except PlanError:
            assert tensor_fault(shape, tp)
        else:
            dealt = [tuple(map(len, split.heads_of(heads, kv_heads, tp, rank))) for rank in range(tp)]
            assert (tensor_fault(shape, tp), shape.local_heads(tp)) == (None, max(dealt))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "gpus", "pins"),
    [("llama", 12, {}), ("gpt2", 4, {"pp": 2, "tp": 2}), ("deepseek_v3", 8, {"pp": 2}), ("phi3", 6, {})],
)
def test_parallelize_accepts_what_is_offered(family, gpus, pins):
    config = tiny.config(family)
    layouts = planner.plan(
        config, gpus=gpus, seq_len=1024, global_batch=12, top=8, param_dtype="float32", **pins
    ).layouts
    assert len(layouts) == 8
    for layout in layouts:
        with fake_rank(gpus - 1, gpus) as meter:
            mesh, plan = init_mesh(**layout.mesh, device="meta"), layout.plan
            with meter:
                ours = parallelize(
                    empty_model(config, "float32"), mesh, type(plan)(**vars(plan) | {"stage_layers": None})
                )
            assert ours.plan.stage_layers == layout.stage_layers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "pins"),
    [
        ({}, {"dp": 8, "zero": 3, "micro_batch": 2}),
        (
            {},
            {
                "dp": 2,
                "tp": 8,
                "pp": 2,
                "zero": 0,
                "schedule": "zb-h1",
                "recompute": "full",
                "micro_batch": 2,
            },
        ),
        (
            {"model_type": "qwen3", "tie_word_embeddings": True},
            {"dp": 4, "pp": 2, "schedule": "zb-v", "chunks": 2},
        ),
        ({"model_type": "gemma2", "head_dim": 128}, {"dp": 4, "tp": 2, "zero": 2, "recompute": "selective"}),
        ({"model_type": "mixtral"}, {"dp": 8, "ep": 4, "pp": 2, "schedule": "dualpipe", "chunks": 2}),
        ({"model_type": "olmo"}, {"dp": 1, "cp": 4, "context": "all-gather"}),
        ({"model_type": "mistral", "sliding_window": 1024}, {"dp": 2}),
        ({}, {"dp": 1, "tp": 4, "pp": 2, "schedule": "zb-h1", "offload_activations": True}),
        ({}, {"dp": 4, "zero": 3, "offload_activations": True, "offload_weights": True}),
        (
            {"model_type": "deepseek_v3", "first_k_dense_replace": 4, "num_key_value_heads": 16},
            {"dp": 1, "cp": 4, "context": "all-gather"},
        ),
    ],
)
def test_memory_and_bytes_are_a_dry_runs(changes, pins):
    config, pins = AutoConfig.for_model(**WIDE | changes), PLAIN | pins
    gpus = pins["pp"] * pins["dp"] * pins["cp"] * pins["tp"]
    (layout,) = planner.plan(config, gpus=gpus, seq_len=4096, global_batch=4 * pins["dp"], **pins).layouts
    step = DryRunJob(lambda: empty_model(config, "float32"), layout.mesh, layout.plan, 4, 4096)
    measured = dry_run(step, layout.worst_pp_rank * gpus // layout.pp).measured
    assert layout.memory_gib * 2**30 == pytest.approx(measured.memory, rel=0.05)
    on_host = sum(measured.host_items.values()) * min(gpus, 8)
    assert layout.host_gib * 2**30 == pytest.approx(on_host, rel=0.1)
    sent = Estimator(layout._work).step(layout_of(layout)).traffic(layout.worst_pp_rank)
    assert sum(sent.values()) == pytest.approx(sum(measured.sent_by("dimension").values()), rel=0.02)
