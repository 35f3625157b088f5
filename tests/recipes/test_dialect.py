# ruff: noqa: E501  (expected messages stand on one line)
import json

import pytest
import torch
from expecttest import assert_expected_inline

from torch_5d.core.errors import PlanError
from torch_5d.expert.routing import Routing
from torch_5d.recipe import architecture
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.layout import lay_out, world_of
from torch_5d.recipe.reader import read_recipe, shipped
from torch_5d.recipe.shrink import shrink
from torch_5d.recipe.subject import open_subject

# As published, to the digits that were published.
BILLIONS = {
    "llama3-8b": "8.03",
    "llama3-70b": "70.55",
    "llama3-405b": "405.85",
    "deepseek-v3": "671",
    "deepseek-llm-67b": "67.43",
    "gpt-175b": "175",
    "gpt-1t": "1008",
    "olmo-7b": "6.89",
    "gemma2-27b": "27.23",
    "yi-34b": "34.39",
    "mixtral-8x7b": "46.70",
    "smollm2-135m": "0.135",
}
PIPED = {"parallelism.pipeline_parallel_degree": "2", "model.name": "llama3", "model.flavor": "8B"}
KEY = "parallelism.pipeline_parallel_"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "empty.toml").touch()
    return lambda overrides: read_recipe(str(tmp_path / "empty.toml"), overrides)[0]


@pytest.mark.parametrize("name", BILLIONS)
def test_parameter_counts_are_the_published_ones(name):
    count = architecture.empty_model(open_subject(name).config, "float32").num_parameters()
    assert f"{count / 1e9:.{len(BILLIONS[name].partition('.')[2])}f}" == BILLIONS[name]


def test_a_longer_context_is_the_same_model():
    for name in shipped():
        if name.endswith(("-128k", "-1m", "-4m")):
            long, short = (open_subject(n).config.to_dict() for n in (name, name.rpartition("-")[0]))
            assert {k for k in long if long[k] != short[k]} == {"max_position_embeddings", "rope_parameters"}


def test_published_layouts():
    found = {}
    for name in ("llama3-405b", "llama3-405b-128k", "deepseek-v3", "gpt-1t"):
        recipe, _ = read_recipe(name, {})
        found[name] = lay_out(recipe, world_of(recipe))
    assert [list(layout.mesh.values()) for layout in found.values()] == [
        [16, 1, 128, 1, 8],
        [16, 1, 8, 16, 8],
        [16, 1, 128, 1, 1],
        [64, 1, 6, 1, 8],
    ]
    assert found["llama3-405b"].plan.stage_layers == (1, *[2] * 62, 1)
    assert found["deepseek-v3"].plan.routing == Routing(8, 4, balance_loss=1e-4, bias_rate=1e-3)


def test_a_config_json_wins_over_the_flavor(read, tmp_path):
    keys = {"model.name": "Qwen3", "model.flavor": "0.6b", "torch_5d.config.vocab_size": "300"}
    for assets in ("", str(tmp_path), "./assets/hf/absent"):
        config = architecture.config_of(read(keys | {"model.hf_assets_path": assets}))
        assert (config.model_type, config.num_hidden_layers, config.vocab_size) == ("qwen3", 28, 300)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    recipe = read(keys | {"model.hf_assets_path": str(tmp_path)})
    assert architecture.config_of(recipe).model_type == "llama"
    assert "whatever its name and flavor" in architecture.notes(recipe)[0]


def test_a_model_by_its_file_or_folder(tmp_path):
    text = json.dumps({"model_type": "llama", "hidden_size": 64}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for source in (tmp_path, tmp_path / "config.json"):
        subject = open_subject(str(source))
        assert (subject.config.hidden_size, subject.recipe) == (64, None)


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, {"schedule": "1f1b", "stage_layers": None}),
        ({f"{KEY}last_stage_less_layers": "3"}, {"stage_layers": (17, 15)}),
        (
            {f"{KEY}layers_per_stage": "9", f"{KEY}schedule": "Interleaved1F1B"},
            {"stage_layers": (8, 9, 8, 7)},
        ),
        ({f"{KEY}schedule": "LoopedBFS"}, {"schedule": "interleaved", "schedule_depth": 8}),
        ({f"{KEY}schedule": "InterleavedZeroBubble"}, {"schedule": "auto"}),
        ({f"{KEY}schedule": "PipelineScheduleMulti", f"{KEY}schedule_csv": "a.csv"}, {"schedule": "a.csv"}),
        (
            {"comm.train_timeout_seconds": "7", "torch_5d.compare_every": "0"},
            {"timeout": 7, "compare_every": 0},
        ),
        ({"torch_5d.bias_rate": "0.5"}, {"routing": Routing(bias_rate=0.5), "param_dtype": torch.bfloat16}),
    ],
)
def test_keys_become_fields_of_the_plan(read, keys, wanted):
    plan = lay_out(read(PIPED | keys), 2).plan
    assert {name: getattr(plan, name) for name in wanted} == wanted


def test_stages_by_their_modules_names(tmp_path):
    parts = [["tok_embeddings", "layers.0"], ["layers.1", "layers.2", "norm", "output"]]
    (tmp_path / "r.toml").write_text(f"[parallelism]\nmodule_fqns_per_model_part = {parts}")
    assert lay_out(read_recipe(str(tmp_path / "r.toml"), PIPED)[0], 2).plan.stage_layers == (1, 2)


def test_messages(read, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    messages = []
    for attempt in [
        lambda: architecture.config_of(read({"model.name": "flux"})),
        lambda: architecture.config_of(read({"model.name": "lama3"})),
        lambda: architecture.config_of(read({"model.flavor": "7B"})),
        lambda: lay_out(read(PIPED | {f"{KEY}layers_per_stage": "12"}), 2),
        lambda: lay_out(read(PIPED | {f"{KEY}first_stage_less_layers": "40"}), 2),
        lambda: lay_out(read({"torch_5d.routing_max_nodes": "2"}), 2),
        lambda: shrink(read_recipe("llama3-70b", {})[0], 6),
        lambda: open_subject(str(tmp_path)),
        lambda: open_subject(str(tmp_path / "bad.json")),
        lambda: open_subject("./config.json", {"training.steps": "1"}),
    ]:
        with pytest.raises((InputError, PlanError)) as caught:
            attempt()
        messages.append(str(caught.value).replace(str(tmp_path), "HERE"))
    assert_expected_inline(
        "\n".join(messages),
        """\
model.name = 'flux': transformers has no such model under a name of torchtitan's. Use one of: llama3, qwen3, deepseek_v3, llama4, gpt_oss. Or give model.hf_assets_path or [torch_5d.config].
model.name = 'lama3': transformers has no such model under a name of torchtitan's. Did you mean 'llama3'? Or give model.hf_assets_path or [torch_5d.config].
llama3 has no model.flavor '7B'. Use one of: debugmodel, 8B, 70B, 405B.
parallelism.pipeline_parallel_layers_per_stage = 12 makes 3 stages, which 2 ranks cannot share. Use one of: 1, 3, 6, 9, 10, 11, 17, 18, 19, 20, 21, 22.
The first and last stage cannot have 40 and 1 layers less than 36. Lower parallelism.pipeline_parallel_first_stage_less_layers or its twin, or use fewer stages.
Routing cannot take nodes=1 with max_nodes=2. Use whole numbers with 1 <= max_nodes <= nodes.
Shrunk, the recipe needs a multiple of 4 ranks, not 6. Start 8, or leave the number out.
There is no file HERE/config.json. Name a config.json, its folder, a hub model or a recipe.
HERE/bad.json cannot be read as JSON: Expecting property name enclosed in double quotes: line 1 column 2 (char 1).
--training.steps overrides a key of a recipe, and './config.json' is a model.""",
    )
