"""An export is the source with new weights: at a rate of 0, the source itself."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import torch_5d as t5
from tests import tiny
from tests.config.support import (
    assert_same_model,
    edit_config,
    publish,
    save_tokenizer,
    side_files_in,
    tensors_in,
    train,
)
from tests.invariant import InvariantTest, Layout, plain_logits
from torch_5d.cli import main
from torch_5d.models.hf.shrink import shrink
from torch_5d.weights.sources import open_source

CAUSAL = ("llama", "qwen3", "gpt2", "gemma2", "phi3", "mixtral", "granitemoe", "gpt_oss")
PREDICTING = ("deepseek_v3", "glm4_moe", "qwen3_5")
MULTIMODAL = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
}
QUICK = ("gpt2", "deepseek_v3", "qwen3_5")
FAMILIES = [
    pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
    for name in dict.fromkeys((*CAUSAL, *PREDICTING, *MULTIMODAL))
]


def published(folder, family, dtype=torch.bfloat16):
    config = shrink(AutoConfig.for_model(family), blocks=2)
    if tower := getattr(config, "vision_config", None):
        for key, size in {"depth": 1, "out_hidden_size": 32, "hidden_size": 32, "num_heads": 4}.items():
            if hasattr(tower, "depth"):
                setattr(tower, key, size)
        for key in {"vision_output_dim", "projector_input_dim", "projector_output_dim"} & vars(tower).keys():
            setattr(tower, key, 32)
    if family == "qwen2_5_vl":
        config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
    kind = getattr(transformers, MULTIMODAL[family])._from_config if family in MULTIMODAL else None
    model = tiny.randomise((kind or AutoModelForCausalLM.from_config)(config, dtype=dtype))
    depth = config.get_text_config().num_hidden_layers

    def as_on_the_hub(tensors):
        if family == "gpt2":  # It has no prefix there, and its masks are stored.
            tensors = {key.removeprefix("transformer."): x for key, x in tensors.items()}
            tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4).tril()
        if family == "qwen3_5":
            tensors |= {key: x.float() + 1e-4 for key, x in tensors.items() if key.endswith("A_log")}
            tensors["mtp.fc.weight"] = torch.rand(32, 64).to(dtype)
        elif family in PREDICTING:
            last, block = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
            tensors |= {key.replace(last, block): -x for key, x in tensors.items() if last in key}
            tensors[f"{block}embed_tokens.weight"] = torch.rand(96, 32).to(dtype)
        return tensors

    publish(folder, model, as_on_the_hub)
    if family in PREDICTING:
        edit_config(folder, num_nextn_predict_layers=1)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_at_a_rate_of_0_exports_its_source(family, tmp_path):
    source = published(tmp_path / "model", family)
    (data := tmp_path / "ids.jsonl").write_text(f"{json.dumps({'input_ids': [5, 9, 7, 8, 2]})}\n" * 20)
    assert train(tmp_path, {"checkpoint.enable": True, "training.dataset_path": str(data)}) == 0
    assert_same_model(tmp_path / "run/hf", source)
    source = source.rename(tmp_path / "moved")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "command")]) == 0
    assert_same_model(tmp_path / "command", source)


@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_a_model_from_from_pretrained(family, tmp_path):
    source = published(tmp_path / "model", family, torch.float32)
    kind = getattr(transformers, MULTIMODAL.get(family, "AutoModelForCausalLM"))
    t5.export_hf(tmp_path / "out", kind.from_pretrained(source))
    assert_same_model(tmp_path / "out", source)


def test_the_text_part_of_a_multimodal_model_is_exported_inside_the_whole(tmp_path):
    source = published(tmp_path / "model", "qwen3_5", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(source)
    assert type(model).__name__ == "Qwen3_5ForCausalLM"
    t5.export_hf(tmp_path / "out", model)
    assert_same_model(tmp_path / "out", source)
    model.resize_token_embeddings(100, mean_resizing=False)
    t5.export_hf(tmp_path / "out", model)
    whole = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(tmp_path / "out")
    assert torch.equal(whole.lm_head.weight, model.lm_head.weight)
    assert not (tmp_path / "out/tokenizer.json").exists()


def test_a_resumed_run_exports_all_of_a_source_that_is_gone(tmp_path):
    source = published(tmp_path / "model", "deepseek_v3")
    assert train(tmp_path, {"checkpoint.enable": True}) == 0
    source = source.rename(tmp_path / "moved")
    assert train(tmp_path, {"checkpoint.enable": True, "training.steps": 2}) == 0
    assert_same_model(tmp_path / "run/hf", source)


def test_so_does_a_model_from_a_subfolder(tmp_path):
    publish(tmp_path / "model", change=lambda tensors: tensors | {"mtp.weight": torch.ones(2)})
    inner = publish(tmp_path / "model/draft", hidden_size=32)
    t5.export_hf(tmp_path / "out", AutoModelForCausalLM.from_pretrained(inner.parent, subfolder="draft"))
    assert_same_model(tmp_path / "out", inner)


def test_data_beside_the_model_stays_out_of_the_export(tmp_path):
    expected = side_files_in(source := publish(tmp_path / "model"))
    for name in ("private-1.txt", "other.jsonl", ".env", "trainer_state.json"):
        (source / name).write_text("w5 w6 w7 " * 20)
    assert train(tmp_path, {"training.dataset_path": str(source / "private-*.txt")}) == 0
    assert side_files_in(tmp_path / "run/hf") == expected


def test_a_trained_export_loads_and_generates(tmp_path):
    source = publish(tmp_path / "model")
    assert train(tmp_path, {"optimizer.lr": 0.1, "lr_scheduler.warmup_steps": 0}) == 0
    before, after = tensors_in(source), tensors_in(export := tmp_path / "run/hf")
    assert not any(torch.equal(before[key], after[key]) for key in before)
    model, prompt = (
        AutoModelForCausalLM.from_pretrained(export),
        AutoTokenizer.from_pretrained(export)("w5 w6"),
    )
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([2, 7], 0.6)
    assert model.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=1).shape == (1, 3)


@pytest.mark.parametrize("tokenizer", ["bytes", None])
def test_a_model_from_scratch_takes_its_tokenizers_ids(tokenizer, tmp_path):
    save_tokenizer(tmp_path / "model")
    sizes = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 300}
    keys = {"torch_5d.config": sizes, "torch_5d.tokenizer": tokenizer, "checkpoint.initial_load_in_hf": None}
    assert train(tmp_path, keys) == 0
    loaded = [x.from_pretrained(tmp_path / "run/hf") for x in (AutoTokenizer, AutoConfig, GenerationConfig)]
    assert [x.eos_token_id for x in loaded] == [0 if tokenizer else 2] * 3


def test_the_embedding_grows_for_a_larger_tokenizer(tmp_path, capfd):
    source = publish(tmp_path / "model", vocab_size=29)
    assert train(tmp_path) == 2
    assert "vocab_size" in capfd.readouterr().err
    assert train(tmp_path, {"torch_5d.config.vocab_size": 30}) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = tensors_in(source)[key], model.state_dict()[key]
        assert torch.equal(new[:29], old)
        torch.testing.assert_close(new[29], old.mean(0))
    assert len(AutoTokenizer.from_pretrained(tmp_path / "run/hf")) == 30


def test_a_prediction_block_follows_a_model_that_was_cut_short(tmp_path):
    def with_block(tensors):
        return tensors | {"model.layers.3.eh_proj.weight": torch.rand(16, 32)}

    source = publish(tmp_path / "model", change=with_block)
    t5.export_hf(tmp_path / "out", AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=2))
    assert [key for key in tensors_in(tmp_path / "out") if ".2." in key or ".3." in key] == [
        "model.layers.2.eh_proj.weight"
    ]
    assert AutoConfig.from_pretrained(tmp_path / "out").num_hidden_layers == 2


def test_what_the_user_changed_is_exported(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source := publish(tmp_path / "model"), rms_norm_eps=0.1)
    model.generation_config.update(temperature=None, top_k=3)
    save_tokenizer(tmp_path / "out", size=20)
    t5.export_hf(tmp_path / "out", model, dtype=torch.bfloat16)
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (again.config.rms_norm_eps, again.dtype) == (0.1, torch.bfloat16)
    stored = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert stored == {"eos_token_id": [2, 7], "do_sample": True, "top_k": 3}
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 20

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    t5.export_hf(tmp_path / "classifier", classifier)
    assert AutoConfig.from_pretrained(tmp_path / "classifier").architectures == [type(classifier).__name__]
    assert tensors_in(tmp_path / "classifier").keys() == classifier.state_dict().keys()


def test_a_change_to_the_config_is_none_to_the_stop_tokens(tmp_path):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(source := publish(tmp_path / "model"))
    )
    model.config.update({"use_cache": False, "eos_token_id": 7, "pad_token_id": 3})
    model.generation_config.top_k = 3
    open_source(model, source, seed=0)
    t5.export_hf(tmp_path / "out", model)
    stored = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert stored == {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6, "top_k": 3}


def test_a_broken_generation_config_stops_no_checkpoint(tmp_path):
    (publish(tmp_path / "model") / "generation_config.json").write_text("")
    t5.save(tmp_path / "saved", AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    assert side_files_in(tmp_path / "out").keys() == side_files_in(tmp_path / "model").keys() - {
        "generation_config.json"
    }


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.parametrize("holds", ["the source", "another model", "an adapter"])
def test_an_export_replaces_only_its_own(holds, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source := publish(tmp_path / "model"))
    folder = source if holds == "the source" else tmp_path / "out"
    if holds != "the source":
        t5.export_hf(folder, lora(tiny.tiny("llama")) if holds == "an adapter" else tiny.tiny("llama"))
    (folder / "notes.log").write_text("mine")
    t5.save(tmp_path / "saved", model)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(t5.CheckpointError, match="that this run did not export"):
        t5.export_hf(folder, model)
    assert main(["export", str(tmp_path / "saved"), str(folder)]) == 2
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    t5.export_hf(tmp_path / "clean", model)
    t5.export_hf(folder, model, force=True, max_shard_bytes=3000)
    assert main(["export", str(tmp_path / "saved"), str(folder)]) == 0
    assert (folder / "notes.log").read_text() == "mine"
    (folder / "notes.log").unlink()
    assert_same_model(folder, tmp_path / "clean")
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


def test_a_script_that_is_started_again_replaces_its_export(tmp_path, monkeypatch):
    def start(*arguments):
        monkeypatch.setattr(sys, "argv", ["tune.py", *arguments])
        monkeypatch.setattr(multiprocessing.current_process(), "authkey", os.urandom(8))

    def tune(name="model"):
        t5.export_hf(tmp_path / "out", lora(AutoModelForCausalLM.from_pretrained(tmp_path / name)))
        return tensors_in(tmp_path / "out")

    def assert_refused(name="model"):
        with pytest.raises(t5.CheckpointError, match="that this run did not export"):
            tune(name)

    shutil.copytree(publish(tmp_path / "model"), tmp_path / "other")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "tune.py", raising=False)
    start()
    first = tune()
    assert_refused()  # A second model of one start.
    start()
    assert not any(torch.equal(x, first[key]) for key, x in tune().items())
    start()
    assert_refused("other")
    start("--seed=2")
    assert_refused()


@pytest.mark.slow
def test_a_script_runs_twice(tmp_path):
    (tmp_path / "s.py").write_text("import torch, torch_5d\ntorch_5d.export_hf('out', torch.nn.Linear(4, 4))")
    weights = []
    for _ in range(2):
        subprocess.run([sys.executable, "s.py"], cwd=tmp_path, check=True, timeout=120)
        weights.append(tensors_in(tmp_path / "out")["weight"])
    assert not torch.equal(*weights)


def test_so_does_a_recipe_that_keeps_no_checkpoint(tmp_path):
    source, keys = publish(tmp_path / "model"), {"checkpoint.enable": False}
    assert [train(tmp_path, keys), train(tmp_path, keys)] == [0, 0]
    assert train(tmp_path, keys | {"optimizer.lr": 0.1}) == 2
    assert_same_model(tmp_path / "run/hf", source)


def test_an_export_that_would_be_refused_is_refused_before_step_1(tmp_path, capfd):
    publish(tmp_path / "model", tiny.tiny("mixtral"))
    assert train(tmp_path, {"torch_5d.bias_rate": 0.01}) == 2
    assert (
        "no place for the balancing biases" in (said := "".join(capfd.readouterr())) and " loss " not in said
    )
    before = side_files_in(shutil.copytree(tmp_path / "model", tmp_path / "run/hf"))
    assert train(tmp_path) == 2
    assert "did not export" in (said := "".join(capfd.readouterr())) and " loss " not in said
    assert side_files_in(tmp_path / "run/hf") == before


@pytest.mark.parametrize("groups", [{}, {"num_experts_per_tok": 2}])
def test_a_bias_rate_alone_keeps_the_models_groups(groups, tmp_path, capfd):
    source = publish(tmp_path / "model", tiny.tiny("deepseek_v3", **groups))
    losses = []
    for name, rate in (("plain", None), ("biased", 0.01)):
        assert train(tmp_path, {"torch_5d.bias_rate": rate, "job.dump_folder": str(tmp_path / name)}) == 0
        losses += [
            line.split("loss")[1].split()[0]
            for line in capfd.readouterr().out.splitlines()
            if "  loss " in line
        ]
    assert len(losses) == 2 and losses[0] == losses[1]
    assert side_files_in(tmp_path / "biased/hf") == side_files_in(source)
    before, after = tensors_in(source), tensors_in(tmp_path / "biased/hf")
    assert {key.rpartition(".")[2] for key in before if not torch.equal(before[key], after[key])} == {
        "e_score_correction_bias"
    }


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_adapter_has_the_rows_that_were_added(family, tmp_path):
    def resized():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    publish(tmp_path / "model", tiny.tiny(family))
    t5.export_hf(tmp_path / "ours", model := lora(resized()))
    with pytest.warns(UserWarning, match="resized"):
        model.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"), rtol=0, atol=0)
    again, batch = peft.PeftModel.from_pretrained(resized(), tmp_path / "ours"), tiny.batch(vocabulary=40)
    assert torch.equal(plain_logits(again, batch), plain_logits(model, batch))


@pytest.mark.slow
class TestOnRanks(InvariantTest):
    world_size = 4

    def test_a_source_survives_two_layouts_and_a_checkpoint(self):
        for family in ("deepseek_v3", "gemma3"):
            with self.folder() as folder:
                if self.rank == 0:
                    published(folder / "model", family)
                torch.distributed.barrier()
                config = AutoConfig.from_pretrained(folder / "model")
                with torch.device("meta"):
                    first, second = (AutoModelForCausalLM.from_config(config) for _ in range(2))
                first = Layout(pp=2, tp=2).apply(first, weights=folder / "model")
                t5.export_hf(folder / "out", first)
                assert_same_model(folder / "out", folder / "model")
                t5.save(folder / "saved", first, wait=False).result()
                t5.load(folder / "saved", second := Layout().apply(second))
                t5.export_hf(folder / "out", second, max_shard_bytes=9000)
                assert_same_model(folder / "out", folder / "model")
                torch.distributed.barrier()

    def test_an_adapter_has_the_rows_that_were_added(self):
        with self.folder() as folder:
            if self.rank == 0:
                publish(folder / "model")
            torch.distributed.barrier()
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_pretrained(folder / "model")
            rows = model.resize_token_embeddings(40, mean_resizing=False).weight.detach().clone()
            t5.export_hf(folder / "out", Layout(pp=2, tp=2).apply(lora(model)))
            stored = tensors_in(folder / "out")
            assert torch.equal(stored["base_model.model.model.embed_tokens.weight"], rows)
            assert stored["base_model.model.lm_head.weight"].shape == rows.shape
            torch.distributed.barrier()
