"""What a recipe says besides its layout: its documents, and what it trains."""

import json

import pytest

from tests.planner.support import LLAMA_8B, PLAIN
from torch_5d import PlanError, planner
from torch_5d.dry_run.recipes import dry_run_recipe
from torch_5d.dry_run.summary import as_text
from torch_5d.planner.documents import DocumentLengths
from torch_5d.recipe.reader import read_recipe

LAYERS = "torch_5d.config.num_hidden_layers"
ONE_NODE = {
    "parallelism.pipeline_parallel_degree": "1",
    "parallelism.tensor_parallel_degree": "1",
    "parallelism.pipeline_parallel_schedule": "1f1b",
    "training.global_batch_size": "8",
    "torch_5d.world_size": "8",
    "torch_5d.zero": "3",
    "activation_checkpoint.mode": "full",
}
LORA = ONE_NODE | {"torch_5d.lora.r": "16", "torch_5d.lora.target_modules": "all-linear"}


def test_lengths_are_packed_end_to_end():
    assert DocumentLengths.packed([3, 7, 2, 4], 8).rows == ((3, 5), (2, 2, 4))
    assert DocumentLengths.packed([3], 8).rows == ((3, 3, 2),)
    with pytest.raises(PlanError, match="whole numbers from 1"):
        DocumentLengths.packed([3, 0], 8)


def test_short_documents_need_less_attention_and_as_much_memory():
    job = {"gpus": 8, "dp": 1, "seq_len": 2**17, "global_batch": 1} | PLAIN | {"cp": 8}
    whole, short = (
        planner.plan(LLAMA_8B, document_lengths=[n] * 64, **job).layouts[0] for n in (2**17, 2048)
    )
    assert short.seconds["compute"] < whole.seconds["compute"] / 4
    assert short.memory == whole.memory
    assert 0 < short.mfu < 1


def with_data(tmp_path, lengths):
    (tmp_path / "data.jsonl").write_text(
        "".join(json.dumps({"input_ids": [i + 1] * n}) + "\n" for i, n in enumerate(lengths))
    )
    keys = {"training.dataset_path": str(tmp_path / "data.jsonl"), "training.seq_len": "8192", LAYERS: "2"}
    return keys | {
        "torch_5d.world_size": "4",
        "parallelism.context_parallel_degree": "4",
        "training.global_batch_size": "2",
    }


def test_plan_and_dry_run_read_the_recipes_files(tmp_path):
    keys = with_data(tmp_path, [400, 624] * 32)
    report = planner.plan("llama3-8b", overrides=keys)
    assert report.as_dict()["documents"]["longest"] == 624
    document = dry_run_recipe(read_recipe("llama3-8b", keys)[0])
    assert (document["documents"]["rows"], document["documents"]["count"]) == (2, 32)
    assert document["documents"]["dimension_bytes"].get("cp", 0) < document["dimension_bytes"]["cp"] / 4
    assert "first 2 rows have 32 documents" in as_text(document)


def test_data_that_cannot_be_read_is_a_warning(tmp_path):
    keys = with_data(tmp_path, [])
    (tmp_path / "data.jsonl").write_text("{not json\n")
    report = planner.plan("llama3-8b", overrides=keys)
    assert report.layouts
    assert "the data cannot be read" in report.warnings[0]


def test_70b_with_lora_fits_one_node():
    report = planner.plan("llama3-70b", overrides=LORA)
    assert report.layouts[0].fits
    assert report.as_dict()["trained_parameters"] == 80 * 16 * (2 * 16384 + 2 * 9216 + 3 * 36864)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama3-70b", LORA),
        ("llama3-70b", LORA | {"activation_checkpoint.mode": "none", "torch_5d.lora.lora_dropout": "0.1"}),
        (
            "llama3-70b",
            LORA
            | {
                "activation_checkpoint.mode": "none",
                "torch_5d.lora.target_modules": "q_proj",
                "parallelism.tensor_parallel_degree": "2",
            },
        ),
        ("llama3-70b", ONE_NODE | {"torch_5d.freeze": '["embeddings", "model.layers.[01]"]'}),
        ("llama3-70b", ONE_NODE | {"torch_5d.mtp_weight": "0.3"}),
        ("llama3-70b", ONE_NODE | {"torch_5d.moments_dtype": "bfloat16", "training.seq_len": "131072"}),
        ("llama3-8b-4m", {}),
    ],
)
def test_memory_is_a_dry_runs(name, keys):
    keys = keys | {LAYERS: "4"}
    (layout,) = planner.plan(name, overrides=keys).layouts
    assert layout.memory_gib == pytest.approx(
        dry_run_recipe(read_recipe(name, keys)[0])["memory_gib"], rel=0.05
    )
