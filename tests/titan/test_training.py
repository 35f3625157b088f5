"""torchtitan through the plug-in, against torchtitan alone in one process."""

import pytest

from tests.titan.support import alone, assert_same, assert_same_metrics, assets, plugged, validating

pytestmark = pytest.mark.slow

LIMIT = {"routing_nodes": 4, "routing_max_nodes": 2, "ranks_per_node": 2}
BY_OP = {"recompute": "selective", "activation_checkpoint__selective_ac_option": "op"}


def layouts(*cases):
    ids = [f"{m}-{n}-{'-'.join(f'{k}={v}' for k, v in keys.items())}" for m, n, keys in cases]
    return pytest.mark.parametrize(("model", "ranks", "keys"), cases, ids=ids)


@layouts(
    ("llama3/debugmodel", 2, {"pp": 2, "schedule": "dualpipe", "microbatch": 2}),
    ("llama3/debugmodel", 2, {"cp": 2}),
)
def test_debug_llama3(model, ranks, keys):
    assert_same(plugged(model, ranks, **keys), alone(model))


def test_debug_deepseek_v3_with_dualpipe_the_ring_and_a_node_limit():
    keys = {"pp": 2, "schedule": "dualpipe", "microbatch": 2, "cp": 2, "ep": 2}
    assert_same(plugged("deepseek_v3/debugmodel", 4, **keys, **LIMIT), alone("deepseek_v3/limited"))


def test_a_node_limit_across_nodes():
    limited = alone("deepseek_v3/tiny_limited")
    assert_same(plugged("deepseek_v3/tiny", 4, rows=2, ep=4, **LIMIT), limited)
    with pytest.raises(AssertionError):
        assert_same(alone("deepseek_v3/tiny"), limited)


@pytest.mark.long
def test_bf16_stays_close():
    keys = {"pp": 2, "schedule": "dualpipe", "microbatch": 4, "cp": 2, "ep": 2}
    got = plugged("deepseek_v3/tiny", 4, **keys, training__mixed_precision_param="bfloat16")["metrics"]
    want = alone("deepseek_v3/tiny")["metrics"]
    assert got != pytest.approx(want, rel=1e-6)
    assert got == pytest.approx(want, rel=2**-6)


@pytest.mark.parametrize(
    "schedule",
    ["GPipe", "1F1B", "LoopedBFS", "zb-h1", "zb-h2", "zb-v", "v-half", "v-min", "DualPipeV", "auto"],
)
def test_schedules(schedule):
    assert_same(
        plugged("deepseek_v3/tiny", 2, pp=2, schedule=schedule, microbatch=2), alone("deepseek_v3/tiny")
    )


@layouts(
    ("llama3/tiny", 4, {"pp": 4, "schedule": "dualpipe", "rows": 4}),
    ("llama3/tiny", 4, {"pp": 2, "schedule": "dualpipe", "tp": 2, "microbatch": 2, "recompute": "selective"}),
    ("llama3/tiny", 4, {"pp": 2, "schedule": "Interleaved1F1B", "replicas": 2, "rows": 2, "chunks": 3}),
    ("llama3/tiny", 4, {"cp": 2, "rows": 2, "context": "ulysses"}),
    ("llama3/tiny", 2, {"replicas": 2, "rows": 4}),
    ("llama3/tiny_flex", 2, {"cp": 2, "recompute": "full"}),
    ("qwen3/tiny", 4, {"cp": 2, "tp": 2}),
    ("qwen3/tiny", 4, {"pp": 2, "schedule": "dualpipe", "rows": 2}),
    ("qwen3/tiny", 2, {"pp": 2, "schedule": "zb-v", "microbatch": 4, "stage_layers": [0, 3, 1, 0]}),
    ("qwen3/tiny_moe", 4, {"tp": 2, "ep": 2, "etp": 2, "rows": 4}),
    ("deepseek_v3/tiny", 1, {}),
    ("deepseek_v3/tiny_flex", 2, {"cp": 2, "ep": 2, **BY_OP}),
    ("deepseek_v3/tiny", 2, {"tp": 2}),
    ("deepseek_v3/tiny", 4, {"tp": 4, "ep": 2}),
    ("deepseek_v3/tiny", 4, {"replicas": 2, "ep": 2, "rows": 1}),
    ("deepseek_v3/tiny", 4, {"pp": 2, "schedule": "dualpipe-v", "ep": 2, "rows": 4, "recompute": "full"}),
    (
        "deepseek_v3/tiny_flex",
        4,
        {"pp": 2, "schedule": "dualpipe", "cp": 2, "ep": 2, "microbatch": 2},
    ),
)
@pytest.mark.long
def test_layouts(model, ranks, keys):
    assert_same(plugged(model, ranks, **keys), alone(model))


@pytest.mark.long
def test_all_five_with_a_node_limit_and_the_balance_loss():
    keys = {"pp": 2, "schedule": "dualpipe", "cp": 2, "tp": 2, "ep": 4, "microbatch": 2, "balance_loss": 0.05}
    want = alone("deepseek_v3/tiny_limited", balance_loss=0.05)
    assert_same(plugged("deepseek_v3/tiny", 8, **keys, **LIMIT), want)


def test_ignored_labels_under_a_pipeline_with_accumulation():
    got = plugged("llama3/tiny", 4, ignores=True, pp=2, schedule="dualpipe", rows=2)
    assert_same(got, alone("llama3/tiny", ignores=True))


def test_a_table_from_a_file():
    table = assets() / "table.csv"
    table.write_text("\ufeff0F0,0F1,0I1,0B0,0W1\r\n1F0,1F1,1B1,1B0\r\n", encoding="utf-8")
    got = plugged(
        "llama3/tiny", 2, pp=2, microbatch=4, parallelism__pipeline_parallel_schedule_csv=str(table)
    )
    assert_same(got, alone("llama3/tiny"))


@pytest.mark.long
def test_validation():
    got = plugged("qwen3/tiny", 4, pp=2, schedule="dualpipe", cp=2, microbatch=2, **validating())
    assert "validation_metrics/loss 2" in got["metrics"]
    assert_same(got, alone("qwen3/tiny", **validating()))


def saving(folder, **more):
    keys = {"enable": True, "folder": str(folder), "interval": 1, "last_save_model_only": False} | more
    return {f"checkpoint__{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("model", ["deepseek_v3/tiny", "qwen3/tiny"])
@pytest.mark.long
def test_checkpoints_resume_under_dualpipe_and_without_the_plug_in(model, tmp_path):
    layout = {
        "training__steps": 3,
        "pp": 2,
        "schedule": "dualpipe",
        "cp": 2,
        "microbatch": 2,
        "ep": 2 if "deep" in model else 1,
    }
    unbroken = plugged(model, 4, **layout, **saving(tmp_path))
    assert_same(unbroken, alone(model, training__steps=3))
    rest = {key: value for key, value in unbroken["metrics"].items() if not key.endswith(" 1")}
    resuming = saving(tmp_path, load_step=1, load_only=True)
    assert plugged(model, 4, **layout, **resuming)["metrics"] == rest
    assert_same_metrics(alone(model, training__steps=3, **resuming)["metrics"], rest)
