"""The run starts from what the recipe means."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig

import torch_5d as t5
from tests import tiny
from tests.config.support import edit_config, publish, recipe_file, recipe_of, save_tokenizer, train
from torch_5d import planner
from torch_5d.cli import main
from torch_5d.config.overrides import config_from
from torch_5d.recipe.architecture import config_of, source_of
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.reader import read_recipe
from torch_5d.train.job import prepare

ROPE = {"rope_type": "default", "rope_theta": 5e5}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}
YARN = {"rope_type": "yarn", "factor": 4.0}
SIZES = {"model_type": "llama", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
JOB = {"gpus": 8, "seq_len": 64, "global_batch": 8}


def test_weights_in_the_assets_are_never_passed_over_in_silence(tmp_path):
    model = publish(tmp_path / "model")
    with pytest.raises(InputError, match=r"initial_load_in_hf = true to fine-tune them, or false"):
        source_of(recipe_of(tmp_path, {"checkpoint.initial_load_in_hf": None}))
    for keys, weights in [
        ({}, str(model)),
        ({"checkpoint.initial_load_in_hf": False}, "random"),
        ({"checkpoint.initial_load_in_hf": None, "model.flavor": "debugmodel"}, "random"),
    ]:
        origins = source_of(recipe_of(tmp_path, keys)).origins
        assert (origins["weights"], origins["tokenizer"]) == (weights, str(model))
    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds a PEFT adapter"):
        source_of(recipe_of(tmp_path, {}))


def test_plan_writes_a_recipe_that_starts_from_the_weights(tmp_path):
    model = publish(tmp_path / "model")
    planner.plan(model, **JOB).write_recipe(tmp_path / "r.toml")
    assert source_of(read_recipe(str(tmp_path / "r.toml"), {})[0]).weights == str(model)
    (model / "model.safetensors").unlink()
    planner.plan(model, **JOB).write_recipe(tmp_path / "r.toml")
    assert source_of(read_recipe(str(tmp_path / "r.toml"), {})[0]).weights is None


def test_weights_bring_their_config_and_tokenizer(tmp_path):
    model = publish(tmp_path / "weights", rope_parameters=dict(ROPE))
    start = {"model.hf_assets_path": None, "checkpoint.initial_load_path": str(model)}
    for keys, theta in [
        ({}, 5e5),
        ({"torch_5d.config": SIZES | {"rope_theta": 5e5}}, 5e5),
        ({"torch_5d.config": SIZES | {"rope_parameters": {"rope_theta": 1e6}}}, 1e6),
    ]:
        source = source_of(recipe_of(tmp_path, start | keys))
        assert (source.tokenizer, source.config.rope_parameters["rope_theta"]) == (str(model), theta)
    other = publish(tmp_path / "other")
    for keys, message in [
        ({"torch_5d.config": SIZES}, r"rope_theta = 500000.0, and \[torch_5d.config\] gives 10000.0"),
        ({"model.hf_assets_path": str(other)}, "rope_theta = 500000.0, and .*other gives 10000.0"),
        ({"model.flavor": "debugmodel"}, "and model.flavor gives"),
        ({"torch_5d.config": SIZES | {"model_type": "mistral"}}, "model_type = 'llama'"),
    ]:
        with pytest.raises(InputError, match=message):
            source_of(recipe_of(tmp_path, start | keys))
    save_tokenizer(tmp_path / "words")
    source = source_of(recipe_of(tmp_path, start | {"model.hf_assets_path": str(tmp_path / "words")}))
    assert source.side_files()["tokenizer.json"].parent.name == "words"


def test_so_does_a_checkpoint_of_ours(tmp_path):
    publish(tmp_path / "model", rope_parameters=dict(ROPE))
    assert train(tmp_path, {"checkpoint.enable": True}) == 0
    keys = {"model.hf_assets_path": None, "checkpoint.initial_load_in_hf": None}
    keys |= {"checkpoint.initial_load_path": str(tmp_path / "run/checkpoint/step-1")}
    with pytest.raises(InputError, match=r"rope_theta = 500000.0, and the recipe gives 10000.0"):
        source_of(recipe_of(tmp_path, keys | {"torch_5d.config": SIZES}))
    source = source_of(recipe_of(tmp_path, keys | {"torch_5d.config": SIZES | {"rope_theta": 5e5}}))
    assert (
        source.side_files()["tokenizer.json"].read_bytes() == (tmp_path / "model/tokenizer.json").read_bytes()
    )


@pytest.mark.parametrize("typed", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 5e5, "rope_scaling": None},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
        {"rope_parameters": ROPE},
        {"rope_parameters": ROPE | LLAMA3 | {"rope_type": "llama3"}},
    ],
)
def test_yarn_keeps_the_models_theta(stored, typed, tmp_path):
    edit_config(publish(tmp_path / "model"), without={"rope_parameters"} - stored.keys(), **stored)
    keys = {"torch_5d.config": {typed: YARN, "max_position_embeddings": 256}}
    expected = YARN | {"rope_theta": 5e5, "original_max_position_embeddings": 64}
    assert config_of(recipe_of(tmp_path, keys)).rope_parameters == expected


def test_a_key_reaches_the_part_that_reads_it():
    stored = AutoConfig.for_model("gemma3", text_config={"hidden_size": 64, "rope_theta": 3e5}).to_dict()
    for typed in ({"rope_parameters": YARN}, {"text_config": {"rope_scaling": YARN}}):
        text = config_from(stored, typed).text_config
        full, sliding = (text.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
        assert (text.hidden_size, full["rope_type"], full["rope_theta"]) == (64, "yarn", 3e5)
        assert sliding["rope_type"] == "default"
    with pytest.raises(t5.PlanError, match=r"text_config\.hiden_size'\. Did you mean 'hidden_size'"):
        config_from(stored, {"text_config": {"hiden_size": 8}})
    assert config_from({"model_type": "gpt2", "n_layer": 3}, {"num_hidden_layers": 2}).n_layer == 2


def test_the_identity_is_that_of_the_contents(tmp_path):
    def identity(name):
        return source_of(recipe_of(tmp_path, {"model.hf_assets_path": str(tmp_path / name)})).identity()

    (model := tiny.tiny("llama")).save_pretrained(tmp_path / "a")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    with torch.no_grad():
        model.lm_head.weight[20, 3] += 1e-3
    model.save_pretrained(tmp_path / "b")
    assert identity("a") == identity("sharded") != identity("b")


@pytest.mark.parametrize("command", ["train", "plan", "check", "dry-run"])
@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "qwen3", "num_hidden_layers": 10**9},
        {"model_type": "llama", "num_hidden_layers": 10**6},
        {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}},
        {"model_type": "qwen3_vl", "vision_config": {"depth": 10**9}},
        {"model_type": "llama", "num_labels": 10**10},
    ],
)
def test_an_absurd_config_is_refused_before_it_is_built(command, values, tmp_path, capfd):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(values))
    for keys in ({}, {"torch_5d.config": values, "model.hf_assets_path": None}):
        assert main([command, recipe_file(tmp_path, keys | {"checkpoint.initial_load_in_hf": False})]) == 2
        assert "and the limit is" in capfd.readouterr().err


def test_plan_keeps_a_hardware_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hw.toml").write_text('base = "h100"\ngpus_per_node = 4\n')
    for given in ({"overrides": {"torch_5d.gpu": "hw.toml"}}, {"gpu": "hw.toml"}):
        planner.plan("demo", **given).write_recipe("r.toml")
        assert read_recipe("r.toml", {})[0].torch_5d.gpu == "hw.toml"


@pytest.mark.parametrize("batch", [1, 12])
def test_a_recipes_layout_gives_way_to_the_sizes_asked_for(batch, tmp_path):
    report = planner.plan("llama3-8b", gpus=8, global_batch=batch, top=1)
    assert batch % report.layouts[0].dp == 0
    report.write_recipe(tmp_path / "r.toml")
    with pytest.raises(t5.PlanError, match="more than the global batch"):
        planner.plan("llama3-8b", gpus=8, global_batch=1, dp=8)


def test_a_run_that_was_stored_needs_none_of_its_folders(tmp_path):
    recipe = recipe_of(tmp_path, {})
    model = publish(tmp_path / "model")
    (first := source_of(recipe)).save(tmp_path / "stored")
    identity = first.identity()
    shutil.rmtree(model)
    again = source_of(recipe, stored=tmp_path / "stored", resumes=tmp_path / "step-1")
    assert (again.identity(), again.origins["weights"], again.weights) == (identity, str(model), None)
    assert "tokenizer.json" in again.side_files()


@pytest.mark.parametrize("flavor", [None, "debugmodel"])
@pytest.mark.parametrize("emptied", [False, True])
def test_nor_does_any_command_on_its_recipe(flavor, emptied, tmp_path):
    model, keys = publish(tmp_path / "model"), {"model.flavor": flavor, "checkpoint.last_save_in_hf": False}
    assert train(tmp_path, keys) == 0
    shutil.rmtree(model)
    if emptied:
        model.mkdir()
    keys |= {"parallelism.pipeline_parallel_degree": 2, "parallelism.pipeline_parallel_schedule": "1F1B"}
    keys |= {"parallelism.pipeline_parallel_first_stage_less_layers": 2}
    job = prepare(recipe_of(tmp_path, keys), {}, world_size=2, device="cpu")
    assert (job.layout.plan.stage_layers, job.resumes.name) == ((1, 2), "step-1")
    assert not any("flavor's sizes" in warning for warning in job.warnings)
    assert planner.plan(recipe_file(tmp_path, keys), gpus=2).layouts[0].stage_layers == (1, 2)
    assert main(["data", recipe_file(tmp_path, keys)]) == 0


def test_plan_takes_a_tower_for_neither_blocks_nor_positions():
    values = AutoConfig.for_model("qwen3_5", text_config={"num_hidden_layers": 4}).to_dict()
    report = planner.plan(
        values | {"architectures": ["Qwen3_5ForConditionalGeneration"]}, **JOB | {"seq_len": 4096}
    )
    assert sum(report.layouts[0].stage_layers) == 4
    assert not any("positions" in warning for warning in report.warnings)
