# ruff: noqa: E501  (expected messages stand on one line)
"""`torch-5d data`, and the recipe's keys about data."""

import json
import math
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.train.test_records import PLAIN
from torch_5d.cli import main
from torch_5d.models.hf.shrink import shrink
from torch_5d.recipe.reader import read_recipe
from torch_5d.train.data import open_data, prepare

RECIPE = """
[job]
dump_folder = "data/outputs"
[training]
dataset_path = "data"
seq_len = 40
local_batch_size = 2
steps = 2
mixed_precision_param = "float32"
[torch_5d]
chat_template = "chat.jinja"
[torch_5d.config]
model_type = "llama"
vocab_size = 300
hidden_size = 16
intermediate_size = 16
num_hidden_layers = 1
num_attention_heads = 2
"""


def talk(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/outputs").mkdir(parents=True)
    Path("recipe.toml").write_text(RECIPE)
    Path("chat.jinja").write_text(PLAIN)
    records = [
        talk("hi", "\x1b[2Jhello"),
        {"text": "plain"},
        talk("more", "long " * 9),
        talk("why " * 9, "so"),
    ]
    Path("data/train.json").write_text(json.dumps(records, indent=1))
    Path("data/test.jsonl").write_text(json.dumps(talk("held", "out")))
    for name in ("LICENSE.txt", "outputs/x.json"):
        Path("data", name).write_text("no data")


def test_what_a_run_would_train_on(capsys):
    assert main(["data", "recipe.toml", "--validation.enable", "--validation.dataset_path", "data"]) == 0
    assert_expected_inline(
        capsys.readouterr().out.translate(str.maketrans("⟦⟧", "[]")),
        """\
Training data: data/train.json. Left out: data/LICENSE.txt (about the data), data/test.jsonl (of another split)
  records         4
  tokens          76, of which 33 count
  rows            2 of 40 tokens, 5% of them padding
  steps an epoch  1 of 2 rows
  epochs          2.00 in 2 steps
  cut             1 of the records
  left out        1 of the records
  data/train.json:17 has 68 tokens, and keeps its first 40 (seq_len). Others like it are counted.
  data/train.json:29 is left out: none of its first 40 tokens counts (seq_len = 40). Others like it are counted.

Row 1, with the tokens that count in [ ], then 4 of padding:
<user>hi<|endoftext|><assistant>[\\x1b[2Jhello<|endoftext|>]p[lain<|endoftext|>]

Row 2, with the tokens that count in [ ]:
<user>more<|endoftext|><assistant>[long long long lon]

Validation data: data/test.jsonl. Left out: data/LICENSE.txt (about the data), data/train.json (of another split)
  records         1
  tokens          26, of which 4 count
  rows            1 of 40 tokens, 35% of them padding
  steps an epoch  1 of 8 rows

Row 1, with the tokens that count in [ ], then 14 of padding:
<user>held<|endoftext|><assistant>[out<|endoftext|>]
""",
    )


def test_json_has_the_rows_that_a_run_takes(capfd):
    assert main(["data", "recipe.toml", "--json", "--torch_5d.packing", "false", "--nproc", "2"]) == 0
    found = json.loads(capfd.readouterr().out)
    counts = [
        found[key] for key in ("records", "rows", "cut", "left_out", "rows_per_step", "steps_per_epoch")
    ]
    assert (found["files"], counts) == (["data/train.json"], [4, 3, 1, 1, 4, 1])
    recipe, _ = read_recipe("recipe.toml", {"torch_5d.packing": "false"})
    batch = next(open_data(recipe, AutoConfig.for_model("llama"), "")[0].batches(2))
    assert [row["labels"] for row in found["examples"]] == batch["labels"].tolist()


def test_wrong_keys_are_refused_before_a_run(capsys, monkeypatch):
    monkeypatch.setattr(prepare, "CHECKED_TOKENS", 8)
    Path("more").mkdir()
    Path("more/a.jsonl").write_text('{"text": "a"}\n' * 99)
    Path("more/z.json").write_text('{"size": 1}')
    for key, value in [
        ("torch_5d.messages_key", "mesages"),
        ("torch_5d.text_key", "txet"),
        ("torch_5d.chat_template", "none.jinja"),
        ("torch_5d.chat_template", "recipe.toml"),
        ("training.seq_len", "4"),
        ("training.dataset_path", "more"),
    ]:
        more = ["--training.dataset_path", "data/test.jsonl"] * (key == "training.seq_len")
        assert main(["data", "recipe.toml", f"--{key}", value, *more]) == 2
    assert_expected_inline(
        capsys.readouterr().err,
        """\
error: torch_5d.messages_key = 'mesages', which no record has. They have ['messages', 'text'].
error: torch_5d.text_key = 'txet', which no record has. They have ['messages', 'text'].
error: torch_5d.chat_template = 'none.jinja' cannot be read: No such file or directory. Name a file with a Jinja template.
error: torch_5d.chat_template = 'recipe.toml' is no Jinja template that reads `messages`.
error: No record of the training data has a token that counts within its first 4. data/test.jsonl:1 has 26 tokens. Raise training.seq_len, or mend the labels.
error: more/z.json:1: no 'text' among ['size']. Name the text's key in torch_5d.text_key.
""",
    )


def test_a_learnt_tokenizer_that_the_run_kept_is_not_learnt_again():
    recipe, _ = read_recipe("recipe.toml", {"torch_5d.tokenizer": "bpe"})
    config = AutoConfig.for_model("llama", vocab_size=300)
    first = open_data(recipe, config, "")[0].tokenizer
    Path("data/train_more.jsonl").write_text(json.dumps({"text": "zebra " * 99}))
    anew, kept = (open_data(recipe, config, "", x)[0].tokenizer for x in (None, first.backend.to_str()))
    assert first.learnt and anew.fingerprint != first.fingerprint == kept.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba", "bloom", "llama4_text"])
def test_a_model_that_takes_no_packed_rows_trains_as_on_each_document_alone(family, capfd):
    kinds = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} if family == "lfm2" else {}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(shrink(AutoConfig.for_model(family, **kinds), vocabulary=260))
    model.save_pretrained("model")
    start = '[model]\nhf_assets_path = "model"\n[checkpoint]\nenable = false\ninitial_load_in_hf = true\n'
    Path("recipe.toml").write_text(start + RECIPE.partition("[torch_5d.config]")[0] + 'tokenizer = "bytes"')
    assert main(["data", "recipe.toml", "--json"]) == 0
    rows = json.loads(capfd.readouterr().out)["examples"]
    assert main(["train", "recipe.toml", "--json", "--metrics.log_freq", "1"]) == 0
    loss = json.loads(capfd.readouterr().out)["training"][0]["loss"]
    total = count = 0
    for row in rows:
        positions = row.get("position_ids", range(40))
        starts = [place for place, position in enumerate(positions) if position == 0]
        for first, stop in zip(starts, [*starts[1:], 40], strict=True):
            ids, labels = (torch.tensor(row[key][first:stop]) for key in ("input_ids", "labels"))
            logits = model.eval()(ids[None]).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum").item()
            count += int((labels[1:] != -100).sum())
    assert math.isclose(loss, total / count, rel_tol=1e-5)


@pytest.mark.slow
def test_a_real_tokenizer_gives_its_own_tokens(capfd):
    name, record = "HuggingFaceTB/SmolLM2-135M-Instruct", talk("Why?", "Because é 🙂.")
    Path("a.jsonl").write_text(json.dumps(record))
    Path("recipe.toml").write_text(
        f'[model]\nhf_assets_path = "{name}"\n[training]\ndataset_path = "a.jsonl"'
    )
    assert main(["data", "recipe.toml", "--json", "--checkpoint.initial_load_in_hf"]) == 0
    (row,) = json.loads(capfd.readouterr().out)["examples"]
    wanted = AutoTokenizer.from_pretrained(name).apply_chat_template(record["messages"])["input_ids"]
    assert row["input_ids"][: 2048 - row["padding"]] == wanted
    assert [x["text"] for x in row["stretches"] if x["counted"]] == ["Because é 🙂.<|im_end|>"]
