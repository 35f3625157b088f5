"""Exports are judged by transformers: the files of its `save_pretrained`, and what it computes from ours."""

import json
import os
import warnings
from unittest import mock

import peft
import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file
from torch.testing._internal.common_utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.core_model_loading import Interleave, WeightConverter

import torch_5d as t5
from tests import tiny
from tests.checkpoint.runs import Small, adamw, files, flip, full_disk, state, train
from tests.checkpoint.support import FAMILIES, assert_same, build, read
from tests.invariant import InvariantTest, Layout, layouts, plain_logits, plain_loss, share
from torch_5d.checkpoint import reader
from torch_5d.cli import main
from torch_5d.weights import weight_files as stored_files

SMOL = "HuggingFaceTB/SmolLM2-135M"


def on_disk(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def loaded(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager", **options
    )
    assert not any(report.values()), report
    return model


def lora(model, **options):
    settings = {"r": 3, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_files_are_those_of_save_pretrained(tmp_path, family):
    model = tiny.randomise(build(family, "cpu"))
    model.generation_config.update(do_sample=True, temperature=0.7)
    t5.save(tmp_path / "saved", model)
    with mock.patch.object(reader, "SLAB", 3000):
        t5.export_hf(tmp_path / "ours", model)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "command")]) == 0
    model.save_pretrained(tmp_path / "theirs")
    assert files(tmp_path / "command") == files(tmp_path / "ours")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))
    assert_same(on_disk(tmp_path / "ours"), on_disk(tmp_path / "theirs"))
    for name in ("config.json", "generation_config.json"):
        ours, theirs = (json.loads((tmp_path / side / name).read_text()) for side in ("ours", "theirs"))
        assert ours == theirs


def test_a_mapping_that_reorders_rows(tmp_path):
    model = tiny.tiny("llama")
    mapping = [WeightConverter("mlp.woven.weight", "mlp.up_proj.weight", operations=[Interleave(dim=0)])]
    with mock.patch("transformers.conversion_mapping.get_model_conversion_mapping", return_value=mapping):
        t5.export_hf(tmp_path / "ours", model)
        model.save_pretrained(tmp_path / "theirs")
    assert "model.layers.0.mlp.woven.weight" in on_disk(tmp_path / "ours")
    assert_same(on_disk(tmp_path / "ours"), on_disk(tmp_path / "theirs"))


def test_shards_casts_and_overwriting(tmp_path):
    model = tiny.tiny("deepseek_v3")
    (tmp_path / "tokenizer.json").write_text("{}")
    for size, several in ((4000, True), (10**6, False), (9000, True)):
        t5.export_hf(tmp_path, model, max_shard_bytes=size, dtype=torch.bfloat16)
        assert (tmp_path / "model.safetensors").exists() != several
        assert (tmp_path / "model.safetensors.index.json").exists() == several
    weights = list(tmp_path.glob("*.safetensors"))
    assert len(os.listdir(tmp_path)) == len(weights) + 4
    assert all(sum(x.nbytes for x in load_file(file).values()) <= 9000 for file in weights)
    expected = {name: x if ".gate." in name else x.bfloat16() for name, x in state(model).items()}
    assert_same(state(loaded(tmp_path)), expected)
    before = files(tmp_path)
    with full_disk(), pytest.raises(t5.CheckpointError, match="No space left"):
        t5.export_hf(tmp_path, model)
    assert files(tmp_path) == before


def test_a_model_that_was_changed_after_it_was_built(tmp_path):
    model = tiny.tiny("qwen3")
    model.lm_head.weight = torch.nn.Parameter(torch.rand(37, 16))
    t5.export_hf(tmp_path, model)
    assert_same(state(loaded(tmp_path)), state(model))
    model.lm_head = torch.nn.Linear(16, 2, bias=False)
    with pytest.raises(
        t5.CheckpointError, match=r"lm_head.weight as \[37, 16\], and the model has it as \[2, 16"
    ):
        t5.export_hf(tmp_path, model)


def test_a_model_of_ones_own_keeps_its_names(tmp_path):
    t5.export_hf(tmp_path, model := Small())
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(on_disk(tmp_path), state(model))


def test_a_subclass_that_needs_more_than_a_config(tmp_path):
    class Scaled(LlamaForCausalLM):
        def __init__(self, config, scale):
            super().__init__(config)

    with pytest.warns(UserWarning, match="Scaled cannot be built from its config"):
        t5.export_hf(tmp_path, model := Scaled(tiny.config("llama"), 2))
    assert_same(state(loaded(tmp_path)), state(model))


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (2, 10, 11):
        t5.save(f"run/checkpoint/step-{step}", tiny.tiny("llama"))
    next(tmp_path.glob("run/checkpoint/step-11/*.safetensors")).unlink()
    flip(next(tmp_path.glob("run/checkpoint/step-2/*.safetensors")))
    (tmp_path / "file").touch()
    assert main(["export", "run", "out", "--json", "--dtype", "BF16"]) == 0
    assert_expected_inline(
        "".join(capsys.readouterr()),
        """\
{
  "checkpoint": "run/checkpoint/step-10",
  "out": "out",
  "files": [
    "config.json",
    "generation_config.json",
    "model.safetensors"
  ],
  "tensors": 30,
  "bytes": 14112
}
warning: run/checkpoint/step-11 is not whole, and is passed over.
""",
    )
    assert loaded("out").dtype == torch.bfloat16
    capsys.readouterr()
    for arguments, message in [
        (["nothing", "new"], "it does not exist"),
        (["out", "new"], "For a Hugging Face folder"),
        (["run/checkpoint/step-2", "new"], "fail their checksum"),
        (["run/checkpoint/step-11", "new"], "is missing"),
        (["run", "file"], "is a file"),
    ]:
        assert main(["export", *arguments]) == 2
        assert message in capsys.readouterr().err
    with full_disk():
        assert main(["export", "run", "new", "--json"]) == 1
    assert "No space left" in json.loads(capsys.readouterr().out)["error"]
    assert sorted(os.listdir()) == ["file", "out", "run"]


def test_a_config_in_a_checkpoint_cannot_ask_for_code(tmp_path):
    model = tiny.tiny("llama")
    vars(model.config)["attn_implementation"] = "someone/kernel"
    t5.save(tmp_path / "saved", model)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    assert "someone" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"], "use_dora": True}], ids=["lora", "more"]
)
def test_adapters_are_those_of_save_pretrained(tmp_path, options):
    model = lora(tiny.tiny("llama"), init_lora_weights=False, **options)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    t5.save(tmp_path / "saved", model)
    t5.export_hf(tmp_path / "ours", model)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "command")]) == 0
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    assert files(tmp_path / "command") == files(tmp_path / "ours")
    for adapter in (".", "second"):
        assert_same(on_disk(tmp_path / "ours" / adapter), on_disk(tmp_path / "theirs" / adapter))
    again = peft.PeftModel.from_pretrained(tiny.tiny("llama"), tmp_path / "ours")
    assert_same(plain_logits(again, tiny.batch()), plain_logits(model, tiny.batch()))
    model.base_model.model.model.norm.requires_grad_(True)
    with pytest.raises(t5.CheckpointError, match=r"no place for base_model\.model\.model\.norm\.weight"):
        t5.export_hf(tmp_path / "ours", model)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_meta_peft_model_takes_its_base_from_files(tmp_path, family):
    (plain := tiny.randomise(build(family, "cpu"))).save_pretrained(tmp_path)
    options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}
    with warnings.catch_warnings(action="ignore"):  # PEFT's, of adapters on tied weights
        model, expected = lora(build(family), **options), state(lora(plain, **options))
    with warnings.catch_warnings(action="error"):
        values = read(model, tmp_path)
    for name, x in expected.items():
        if "lora_A" in name:
            assert 0.1 < values[name].abs().max() <= 64**-0.5
        elif "lora_embedding_B" in name:
            assert 0.7 < values[name].std() < 1.3
        else:
            assert_same(values[name], x)


def test_adapters_that_start_from_the_base_weights_are_refused_on_meta(tmp_path):
    build("llama", "cpu").save_pretrained(tmp_path)
    with pytest.raises(t5.PlanError, match="lora_magnitude_vector"):
        read(lora(build("llama"), use_dora=True), tmp_path)


class TestExport(InvariantTest):
    world_size = 4

    def assert_exports(self, model, folder, **options):
        train(model, adamw(model), range(2))
        t5.export_hf(folder, model, **options)
        ours = model.evaluate(share(batch := tiny.batch(7), model))
        self.assertEqual(plain_loss(theirs := loaded(folder), batch).detach(), ours, rtol=1e-5, atol=0)
        return theirs

    @pytest.mark.slow
    @layouts(Layout(pp=2, tp=2))
    def test_an_odd_vocabulary_comes_back_bit_for_bit(self, layout):
        for family in ("gpt2", "qwen3"):
            with self.folder() as folder:
                tiny.tiny(family, vocab_size=11).save_pretrained(theirs := folder / "theirs")
                torch.distributed.barrier()
                with torch.device("meta"):
                    model = AutoModelForCausalLM.from_config(tiny.config(family, vocab_size=11))
                model = layout.apply(model, weights=theirs)
                t5.export_hf(folder / "out", model, max_shard_bytes=3000)
                assert_same(on_disk(folder / "out"), on_disk(theirs))
                assert not list(folder.glob("out/.*")) and not list(folder.glob("out/rank*"))

    @pytest.mark.slow
    @parametrize("case", ["own_router", "same_limit", "limit_lifted"])
    def test_transformers_gives_the_export_our_loss(self, case):
        layout = {
            "own_router": Layout(pp=2, ep=2, schedule="dualpipe"),
            "same_limit": Layout(tp=2, ep=4, routing=t5.Routing(nodes=4, max_nodes=2, bias_rate=0.1)),
            "limit_lifted": Layout(ep=2, routing=t5.Routing(nodes=2, bias_rate=0.1)),
        }[case]
        with self.folder() as folder:
            model = layout.apply(tiny.tiny("deepseek_v3"))
            assert_same(state(self.assert_exports(model, folder, max_shard_bytes=9000)), state(model))

    @pytest.mark.slow
    def test_routing_that_transformers_lacks_is_refused(self):
        for routing, message in [
            (t5.Routing(bias_rate=0.1), "no place for the balancing biases"),
            (t5.Routing(nodes=2, max_nodes=1), r"cannot choose experts as Routing\(nodes=2, max_nodes=1\)"),
        ]:
            model = Layout(pp=2, routing=routing).apply(tiny.tiny("mixtral"))
            train(model, adamw(model), [0])
            with self.folder() as folder:
                with pytest.raises(t5.CheckpointError, match=message):
                    t5.export_hf(folder / "out", model)
                t5.export_hf(folder / "out", model, force=True)
                assert os.listdir(folder) == ["out"] and loaded(folder / "out")
                torch.distributed.barrier()
                t5.save(folder / "saved", model)
                if routing.bias_rate:
                    with pytest.raises(t5.CheckpointError, match="balancing biases that this model lacks"):
                        t5.load(folder / "saved", tiny.tiny("mixtral"))

    @pytest.mark.slow
    def test_with_adapters(self):
        def wrapped(model):
            return lora(model, modules_to_save=["model.norm"])

        with self.folder() as folder:
            t5.export_hf(base := folder / str(self.rank), tiny.tiny("llama"))
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(tiny.config("llama"))
            model = Layout(pp=2, tp=2).apply(wrapped(model), weights=base)
            train(model, optimizer := adamw(model), range(2))
            t5.save(folder / "saved", model, optimizer)
            t5.export_hf(folder / "out", model)
            theirs = peft.PeftModel.from_pretrained(tiny.tiny("llama"), folder / "out")
            t5.load(folder / "saved", plain := wrapped(tiny.tiny("llama")), adamw(plain))
        ours = model.evaluate(batch := tiny.batch(7))
        assert abs(plain_loss(tiny.tiny("llama"), batch) - ours) > 1e-3
        for one in (theirs, plain):
            self.assertEqual(plain_loss(one, batch).detach(), ours, rtol=1e-5, atol=0)


@pytest.mark.slow
class TestSmolLM2(InvariantTest):
    world_size = 4

    @classmethod
    def setUpClass(cls):
        try:
            AutoConfig.from_pretrained(SMOL)
            stored_files.tensors_of(stored_files.open_weights(SMOL))
        except (OSError, t5.PlanError) as error:
            pytest.skip(f"SmolLM2-135M cannot be downloaded: {error}")
        super().setUpClass()

    def test_the_export_is_the_original_and_then_has_our_loss(self):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL), dtype=torch.float32)
        model = Layout(pp=2, tp=2).apply(model, weights=SMOL)
        batch = {"input_ids": tiny.batch(rows=2, length=16, vocabulary=4000)["input_ids"]}
        with self.folder() as folder:
            t5.export_hf(folder, model, dtype=torch.bfloat16, max_shard_bytes=10**8)
            if self.rank == 0:
                tensors = stored_files.tensors_of(stored_files.open_weights(SMOL))
                (original,) = {x.pieces[0].file for x in tensors.values()}
                ours, theirs = on_disk(folder), load_file(original)
                assert ours.keys() == theirs.keys()
                assert all(
                    torch.equal(ours[k].view(torch.int16), x.view(torch.int16)) for k, x in theirs.items()
                )
            before = model.forward_backward(batch)
            torch.optim.SGD(model.parameters(), lr=1e-3).step()
            t5.export_hf(folder, model)
            after = model.evaluate(batch)
            assert after < before - 0.01
            if self.rank == 0:
                with torch.no_grad():
                    self.assertEqual(plain_loss(loaded(folder), batch), after, rtol=1e-5, atol=0)
