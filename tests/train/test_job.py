# ruff: noqa: E501  (expected messages stand on one line)
from pathlib import Path

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.train.tiny import CONFIG, job_of, write_recipe
from torch_5d.recipe.errors import InputError
from torch_5d.train.data import tokenizer
from torch_5d.train.metrics import attention_flops, flops_per_token, listed_peak


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def recipe(folder):
    return write_recipe(folder)


def test_what_is_found_before_any_rank_starts(recipe, folder, monkeypatch):
    monkeypatch.chdir(folder)
    gpt2 = {"torch_5d.config.model_type": "gpt2", "torch_5d.config.n_positions": "8"}
    gpt2["checkpoint.initial_load_in_hf"] = "false"
    messages = []
    for overrides in [
        {"training.dataset_path": "none/*.txt"},
        {"training.dataset_path": "", "training.dataset": "pydocs"},
        {"training.dataset_path": "", "training.dataset": "c4_test"},
        {"validation.dataset_path": ""},
        {"model.hf_assets_path": "./none"},
        {"model.hf_assets_path": "."},
        {"model.hf_assets_path": ""},
        {"checkpoint.initial_load_path": "."},
        {"checkpoint.initial_load_path": "model", "checkpoint.initial_load_in_hf": "false"},
        {"torch_5d.config.hiden_size": "8"},
        {"torch_5d.config.model_type": "lama"},
        {"torch_5d.config.vocab_size": "100"},
        gpt2,
        {"torch_5d.no_weight_decay": "norms,*.nrom.*"},
        {"torch_5d.batch_warmup_steps": "2"},
        {"torch_5d.batch_warmup_steps": "2", "torch_5d.batch_warmup_start": "5"},
        {"checkpoint.load_step": "2"},
        {"checkpoint.enable": "true", "job.dump_folder": "recipe.toml/outputs"},
        {"torch_5d.sample_prompt": "a" * 16},
        {"metrics.enable_tensorboard": "true", "job.dump_folder": "recipe.toml/outputs"},
    ]:
        with pytest.raises(InputError) as caught:
            job_of(recipe, overrides)
        messages.append(str(caught.value).replace(str(folder), "HERE"))
    assert_expected_inline(
        "\n".join(messages),
        """\
training.dataset_path = 'none/*.txt' matches no file (looked from HERE).
training.dataset = 'pydocs' is not built in. Did you mean 'pydoc'? Set training.dataset_path to a file, a folder or a glob, or name a Hugging Face data set as 'owner/name'.
training.dataset = 'c4_test' is tests/assets/c4_test in torchtitan's repository, which is not under HERE. Set training.dataset_path, or training.dataset = 'pydoc'.
[validation] has no data. Set validation.dataset_path to a file, a folder or a glob.
model.hf_assets_path = './none' is no folder (looked from HERE).
model.hf_assets_path = '.' has no config.json with a model_type. Name a folder or hub model that has one, or describe the model in [torch_5d.config].
The recipe has no model. Set model.hf_assets_path, or torch_5d.config.model_type.
'.' has neither model.safetensors nor model.safetensors.index.json.
checkpoint.initial_load_path = 'model' is no checkpoint's folder. For a model in Hugging Face's format, set checkpoint.initial_load_in_hf = true.
Unknown key 'torch_5d.config.hiden_size'. Did you mean 'hidden_size'?
transformers has no model_type 'lama'. Did you mean 'llama'?
HERE/train.jsonl:1: token id 221 is outside the model's vocabulary of 100. Set torch_5d.config.vocab_size = 257, which grows the embedding.
training.seq_len = 16 is past the model's 8 positions. Use seq_len = 8 or less.
torch_5d.no_weight_decay: '*.nrom.*' matches no weight. Use 'norms', 'biases', 'embeddings', or a pattern such as '*.embed_tokens.weight'.
torch_5d.batch_warmup_steps needs batch_warmup_start, the rows of the first step.
torch_5d.batch_warmup_start = 5 is more than the global batch of 4 rows. Lower it, or raise training.global_batch_size.
checkpoint.load_step needs checkpoint.enable = true.
Checkpoints cannot be written under HERE/recipe.toml. Change job.dump_folder.
torch_5d.sample_prompt has 16 tokens, which leaves none of seq_len = 16. Shorten it, or set it to "".
TensorBoard's files cannot be written under HERE/recipe.toml. Change job.dump_folder.""",
    )


@pytest.mark.parametrize("value", ["3", "0", "many"])
def test_a_config_that_transformers_refuses(recipe, value):
    with pytest.raises(InputError, match="config is not valid"):
        job_of(recipe, {"torch_5d.config.num_attention_heads": value})


def test_warnings(recipe):
    job = job_of(recipe, {"model.flavor": "8B", "training.gc_freq": "5", "training.seq_len": "4096"})
    assert_expected_inline(
        "\n".join(job.warnings),
        """\
These torchtitan keys have no effect here: training.gc_freq.
The model is the one in config.json or [torch_5d.config], whatever its name and flavor.
training.seq_len = 4096 is past the model's 2048 positions.
validation.seq_len = 4096 is past the model's 2048 positions.""",
    )


def test_the_weights_that_are_not_decayed(recipe):
    def names(patterns):
        return sorted(job_of(recipe, {"torch_5d.no_weight_decay": patterns}).undecayed)

    assert names("Embeddings") == names("lm_head.*") == ["lm_head.weight", "model.embed_tokens.weight"]
    assert names("norms,biases") == names("*norm.weight")
    assert len(names("norms")) == 5


def test_stored_tokens_need_no_tokenizer(recipe, tmp_path):
    np.array([5, 6, 2, 7, 0, 9, 9, 9], "uint16").tofile(tmp_path / "a.bin")
    (tmp_path / "a.toml").write_text(
        Path(recipe).read_text().replace('tokenizer = "bytes"', "").replace('sample_prompt = "line"', "")
    )
    keys = {"training.dataset_path": str(tmp_path / "a.bin"), "validation.enable": "false"}
    batch = next(job_of(str(tmp_path / "a.toml"), keys).training.batches(1))
    assert batch["position_ids"][0, :9].tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0]  # The config ends with 2.


def test_a_models_own_tokenizer(folder, recipe, tmp_path):
    with pytest.raises(InputError, match="has no tokenizer"):
        tokenizer.pretrained(str(folder / "model"))
    ours = tokenizer.byte_level()
    for begins in (False, True):
        special = dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>")
        saved = PreTrainedTokenizerFast(tokenizer_object=ours.backend, add_bos_token=begins, **special)
        saved.backend_tokenizer.enable_truncation(2)
        saved.save_pretrained(tmp_path)
        loaded = tokenizer.pretrained(str(tmp_path))
        assert (loaded.begin, loaded.end) == (ours.end * begins, ours.end)
        assert loaded.encode("some text") == ours.encode("some text")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_model_flops_are_those_that_torch_counts(family):
    config = AutoConfig.for_model(family, **CONFIG, num_key_value_heads=1)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(32)[None]).logits.sum().backward()
    whole = {"position_ids": torch.full((1, 32), 31)}  # Eager attention gives every token all keys.
    ours = 32 * flops_per_token(model) + attention_flops(config, whole)
    # Ours also counts the norms' weights, which meet no matmul.
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_only_gpus_of_a_known_peak_are_listed():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100 80GB PCIe", "NVIDIA H100 PCIe", "NVIDIA GB200", "Tesla T4"]
    assert [listed_peak(name) for name in names] == [989e12, 312e12, None, None, None]
