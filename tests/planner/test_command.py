# ruff: noqa: E501
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from expecttest import assert_expected_inline

from tests.planner.support import LLAMA_8B, LLAMA_70B, SMALL, command, saved
from torch_5d import planner
from torch_5d.config.options import PINS
from torch_5d.recipe.reader import read_recipe, shipped

JOB = ("--gpus", 8, "--seq-len", 2048, "--global-batch", 16)


def test_the_table(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, LLAMA_8B)
    status, out, err = command(capsys, ".", *JOB, "--gpu", "A100", "--top", 3, "--tokens", "1.5B")
    assert (status, err) == (0, "")
    assert_expected_inline(
        out,
        """\
. on 8 x A100: 8.03B parameters, 16 sequences of 2,048 tokens a step. All figures are predicted.

pp  dp  cp  tp  ep  zero  schedule  chunks  micro_batch  recompute   GiB  fits  step s    MFU  tokens/s  days
 1   4   1   2   1     3      1f1b       1            4       none  32.6   yes   1.154  54.9%     28.4K   0.6
 1   8   1   1   1     3      1f1b       1            2       none  32.7   yes   1.164  54.4%    28.14K   0.6
 1   2   2   2   1     3      1f1b       1            8       none  32.6   yes   1.167  54.3%    28.08K   0.6

Best:    dp 4 x tp 2, ZeRO-3, 1 microbatch of 4, recompute none.
Memory:  32.6 GiB of 77 GiB: activations 19.2 GiB, optimizer 7.5 GiB, parameters 4.2 GiB, gradients 1002.0 MiB, logits 501.0 MiB, buffers 208.0 MiB.
Step:    1.154 s: compute 94%, waiting for tp 3%, optimizer 2%, waiting for dp 1%.
Traffic: dp 21.7 GiB, tp 8.1 GiB from a rank in a step.
Budget:  1.5B tokens take 0.6 days.
Next:    dp 8, ZeRO-3, 1 microbatch of 2, recompute none, is 0.9% slower: compute takes 1.12 s, against 1.08.
""",
    )


def test_json_needs_neither_torch_nor_transformers(tmp_path):
    program = (
        "import sys, torch_5d.cli as c; c.main(); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    words = ["plan", saved(tmp_path, SMALL), *JOB, "--json"]
    done = subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, check=True)
    keys = [*PINS, "microbatches", "memory_gib", "fits", "step_seconds", "mfu"]
    assert list(json.loads(done.stdout)["layouts"][0])[:15] == keys


def test_nothing_fits(capsys, tmp_path):
    status, out, _ = command(
        capsys,
        saved(tmp_path, LLAMA_70B),
        *JOB,
        "--no-offload-weights",
        "--json",
        "--recipe",
        tmp_path / "r.toml",
    )
    assert (status, json.loads(out)["layouts"], json.loads(out)["gpus_needed"]) == (1, [], 16)
    assert not (tmp_path / "r.toml").exists()


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, "--gpus 0", "gpus=0 is out of range"),
        ({}, "--gpus 1000000000000", "from 1 to 1,048,576"),
        ({}, "--seq-len -1", "seq_len=-1"),
        ({}, "--global-batch 16777216 --dp 1 --micro-batch 1", "stages x microbatches"),
        ({}, "--gpu h1000", "Did you mean 'h100'"),
        ({}, "--tp 3", "Use tp=2 or tp=4"),
        ({}, "--tp 16 --gpus 16", "more than the model's 8 heads"),
        ({}, "--pp 2 --dp 2 --cp 1 --tp 1", "makes 4 GPUs, not 8"),
        ({}, "--ep 2", "has no experts"),
        ({}, "--zero 4", "from 0 to 3"),
        ({}, "--schedule zbv", "Did you mean 'zb-v'"),
        ({}, "--schedule 1f1b --chunks 2", "Use chunks=1"),
        ({}, "--schedule dualpipe --pp 1", "an even number"),
        ({}, "--dp 8 --micro-batch 4", "more than the global batch"),
        ({}, "--recompute some", "Use one of: none, selective, full"),
        ({}, "--param-dtype int8", "There is no param_dtype"),
        ({}, "--tokens nan", "tokens=nan"),
        ({}, "--top 0", "top=0"),
        ({}, "--html no/such/folder.html", "Cannot write"),
        ({}, "--training.steps 3", "this is a model"),
        ({"num_hidden_layers": 10**9}, "", "the limit is 4,096"),
        ({"num_hidden_layers": 10**9, "model_type": "opt"}, "", "the limit is 4,096"),
        ({"num_hidden_layers": 2000, "model_type": "opt"}, "", "from 1 to 1,024"),
        ({"hidden_size": "1024"}, "", "hidden_size='1024'"),
        ({"hidden_size": None}, "", "hidden_size=None"),
        ({"num_attention_heads": 0}, "", "num_attention_heads=0"),
        ({"num_key_value_heads": 3}, "", "3 KV heads do not divide"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "", "from 1 to 8"),
        ({"model_type": ["llama"]}, "", "model_type"),
    ],
)
def test_bad_input(capsys, tmp_path, config, flags, message):
    status, out, err = command(capsys, saved(tmp_path, SMALL | config), *JOB, *flags.split(), "--json")
    assert status == 2
    assert message in err
    assert err == f"error: {json.loads(out)['error']}\n"


def test_a_model_needs_its_sizes(capsys, tmp_path):
    assert "needs --seq-len, --global-batch" in command(capsys, saved(tmp_path, SMALL), "--gpus", 8)[2]


def test_a_recipe_pins_its_layout_unless_asked():
    def layout(**changes):
        (best, *others) = planner.plan("demo", **changes).layouts
        return best.mesh | {"others": bool(others), "stage_layers": best.stage_layers}

    own = {"pp": 2, "dp_replicate": 1, "dp": 2, "cp": 2, "tp": 2, "others": False, "stage_layers": (1, 1)}
    assert layout() == layout(pp=2, schedule="1f1b") == own
    assert (
        layout(tp=1)
        == layout(overrides={"parallelism.tensor_parallel_degree": 1}, gpus=16)
        == own | {"tp": 1, "dp": 4}
    )
    assert layout(search=True)["others"]


@pytest.mark.parametrize("name", ["demo", "deepseek-v3", "gemma2-27b", "llama3-405b"])
def test_a_recipe_is_written_with_all_else_kept(name, tmp_path):
    report = planner.plan(name, recompute="full")
    report.write_recipe(tmp_path / "r.toml")
    (before, _), (after, _) = read_recipe(name, {}), read_recipe(str(tmp_path / "r.toml"), {})
    assert (after.optimizer, after.torch_5d.config) == (before.optimizer, before.torch_5d.config)
    assert planner.plan(tmp_path / "r.toml").layouts[0].as_dict() == report.layouts[0].as_dict()


@pytest.mark.parametrize("name", ["config.json", "other name.json"])
def test_a_models_recipe_has_the_best_layout(name, tmp_path):
    config = saved(tmp_path, LLAMA_8B | {"model_type": "mistral", "sliding_window": None}, name)
    report = planner.plan(config, gpus=16, gpu="a100", seq_len=8192, global_batch=32, pp=2, top=1)
    report.write_recipe(tmp_path / "r.toml")
    assert planner.plan(tmp_path / "r.toml").layouts[0].as_dict() == report.layouts[0].as_dict()


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped())
def test_every_shipped_recipe(name):
    (layout,) = planner.plan(name).layouts
    assert 0 < layout.mfu < 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page(capsys, tmp_path):
    name = "<img src=x>&$title.json"
    assert (
        command(
            capsys, saved(tmp_path, SMALL, name), *JOB, "--pp", 2, "--cp", 1, "--html", tmp_path / "p.html"
        )[0]
        == 0
    )
    page = Page((tmp_path / "p.html").read_text())
    assert name in page.text
    assert not [
        tag for tag, keys in page.tags if tag in ("script", "img", "link") or {"src", "href"} & set(keys)
    ]
    assert all(words in page.text for words in ("1 node", "2 nodes", "4 nodes", "activations", "rank 1"))
    assert sum(keys.get("class") == "best" for _, keys in page.tags) >= 3
