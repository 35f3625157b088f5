"""What a fine-tune hands on, to its export and to a run that starts from its checkpoint."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from tests import tiny
from tests.config.support import publish, recipe_of, tensors_in, train
from torch_5d.recipe.architecture import source_of
from torch_5d.recipe.errors import InputError

CHAT = [{"role": "user", "content": "w4 w5"}, {"role": "assistant", "content": "w6"}]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant {% endif %}"
)
END = 30


@pytest.fixture
def keys(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(publish(tmp_path / "model"))
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 20)
    return {"training.dataset_path": str(tmp_path / "chats.jsonl")}


def second_stage(folder):
    start = str(folder / "run/checkpoint/step-1")
    return {"job.dump_folder": str(folder / "second"), "checkpoint.initial_load_path": start}


def format_of(export):
    stops = GenerationConfig.from_pretrained(export).eos_token_id
    return AutoTokenizer.from_pretrained(export).chat_template, stops


@pytest.mark.parametrize("assets", [{}, {"model.hf_assets_path": None}])
def test_a_template_and_its_stop_token_reach_every_later_export(assets, keys, tmp_path):
    assert train(tmp_path, keys | {"torch_5d.chat_template": str(tmp_path / "chat.jinja")}) == 0
    assert format_of(tmp_path / "run/hf") == (TEMPLATE, [2, 7, END])
    keys |= second_stage(tmp_path) | assets
    with pytest.raises(InputError, match=r"was trained with torch_5d\.chat_template"):
        source_of(recipe_of(tmp_path, keys | {"torch_5d.tokenizer": "bytes"}))
    assert train(tmp_path, keys) == 0
    assert format_of(tmp_path / "second/hf") == (TEMPLATE, [2, 7, END])
    shutil.rmtree(tmp_path / "run")
    assert train(tmp_path, keys | {"training.steps": 2}) == 0
    assert format_of(tmp_path / "second/hf") == (TEMPLATE, [2, 7, END])


@pytest.mark.parametrize("pretrained", [True, False])
def test_the_stop_token_of_a_model_with_no_generation_config(pretrained, keys, tmp_path):
    (tmp_path / "model/generation_config.json").unlink()
    shutil.copy(tmp_path / "chat.jinja", tmp_path / "model/chat_template.jinja")
    assert train(tmp_path, keys | {"checkpoint.initial_load_in_hf": pretrained}) == 0
    assert format_of(tmp_path / "run/hf")[1][-1] == END


def test_the_format_without_a_template_is_exported_as_one(keys, tmp_path):
    assert train(tmp_path, keys) == 0
    assert train(tmp_path, keys | second_stage(tmp_path)) == 0
    for run in ("run", "second"):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / run / "hf")
        text = tokenizer.apply_chat_template([*CHAT, CHAT[0]], tokenize=False, add_generation_prompt=True)
        assert text == "user:\nw4 w5\nassistant:\nw6</s>\nuser:\nw4 w5\nassistant:\n"


def test_a_checkpoint_gives_the_weights_though_the_recipe_says_hf(tmp_path):
    source = tensors_in(publish(tmp_path / "model"))
    assert train(tmp_path, {"optimizer.lr": 0.1}) == 0
    assert train(tmp_path, second_stage(tmp_path)) == 0
    first, second = (tensors_in(tmp_path / run / "hf") for run in ("run", "second"))
    assert all(second[key].equal(x) and not source[key].equal(x) for key, x in first.items())


def test_balancing_biases_are_never_dropped(tmp_path, capfd):
    publish(tmp_path / "model", tiny.tiny("mixtral"))
    assert train(tmp_path, {"torch_5d.bias_rate": 0.01, "checkpoint.last_save_in_hf": False}) == 0
    for keys in ({}, second_stage(tmp_path)):
        assert train(tmp_path, keys) == 2
        assert "torch_5d.bias_rate in a recipe" in " ".join("".join(capfd.readouterr()).split())
    assert not list(tmp_path.glob("*/hf"))
