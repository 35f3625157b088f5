"""A merged export computes what the PEFT model does."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import torch_5d as t5
from tests import tiny
from torch_5d.cli import main
from torch_5d.core.shard_spec import corner
from torch_5d.weights.sources import open_source

IDS = torch.arange(24).view(2, 12)
TIED = {"tie_word_embeddings": True}
CASES = {
    "scaled": (
        "llama",
        TIED,
        {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}},
    ),
    "transposed": ("gpt2", {}, {"fan_in_fan_out": True, "lora_bias": True}),
    "dora": ("llama", {}, {"use_dora": True}),
    "experts": ("mixtral", {}, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "tokens": ("llama", TIED, {"trainable_token_indices": [1, 5]}),
    "one end": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "copied head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
}


def trained(folder, family="llama", config=None, lora=None):
    tiny.tiny(family, **config or {}).save_pretrained(folder)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=2, **lora or {}))
    return moved(model)


def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    return model.eval()


def assert_computes_as(folder, model):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", CASES)
def test_from_the_model_and_from_its_checkpoint(case, tmp_path):
    model = trained(tmp_path / "base", *CASES[case])
    before = model(IDS).logits
    t5.export_hf(tmp_path / "a", model, merge=True)
    t5.save(tmp_path / "saved", model)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "b"), "--merge"]) == 0
    assert model(IDS).logits.equal(before)
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(tmp_path / "base")(IDS).logits, before)
    keys = set(load_file(tmp_path / "base/model.safetensors"))
    keys |= {"lm_head.weight"} if case in ("one end", "copied head") else set()
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert set(load_file(folder / "model.safetensors")) == keys
        assert_computes_as(folder, model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", ["tokens", "copied head"])
def test_on_the_meta_device_pefts_copies_start_from_the_tied_weight_in_the_files(case, tmp_path):
    family, config, lora = CASES[case]
    (base := tiny.tiny(family, **config)).save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = get_peft_model(AutoModelForCausalLM.from_config(base.config), LoraConfig(r=2, **lora))
    source = open_source(empty, tmp_path, seed=0)
    for name, wanted in get_peft_model(base, LoraConfig(r=2, **lora)).state_dict().items():
        source.fill(name, corner(wanted.shape), found := torch.empty_like(wanted))
        assert "lora_A" in name or found.equal(wanted), name


def test_only_the_active_adapter_is_merged_and_only_once(tmp_path):
    model = trained(tmp_path / "base")
    model.add_adapter("other", LoraConfig(r=3, target_modules=["q_proj", "up_proj"]))
    model.set_adapter("other")
    t5.export_hf(tmp_path / "a", moved(model), merge=True)
    assert_computes_as(tmp_path / "a", model)
    model.merge_adapter()
    t5.export_hf(tmp_path / "b", model, merge=True)
    assert_computes_as(tmp_path / "b", model)


def test_a_model_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(t5.CheckpointError, match="no adapter to merge"):
        t5.export_hf(tmp_path, tiny.tiny("llama"), merge=True)
