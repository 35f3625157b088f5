"""LoRA, frozen weights, Muon, epochs and Weights & Biases, through `torch-5d train`."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_5d as t5
from tests.tiny import tiny
from tests.train.command import train  # noqa: F401
from tests.train.tiny import job_of, plain_run, write_recipe
from torch_5d.checkpoint.manifest import Manifest
from torch_5d.cli import main
from torch_5d.recipe import architecture, trainable
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.reader import KEYS, read_recipe

# ruff: noqa: F811
LORA = ["--torch_5d.lora.r=2", "--torch_5d.lora.lora_alpha=6", "--torch_5d.lora.target_modules=all-linear"]
SAVED = ["--json", "--checkpoint.enable", "--checkpoint.last_save_in_hf", "--lr_scheduler.total_steps=3"]
IDS = torch.arange(24).view(2, 12)


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path)


def base_in(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "model")


def plain_steps(model, optimizers, recipe, steps):
    """The numbers of the tiny recipe's steps, from 0."""
    batches, numbers = job_of(recipe).training.batches(4), []
    for step, batch in zip(range(steps.stop), batches, strict=False):
        if step in steps:
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            numbers += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = [0.005, 0.01, 0.01][step]
                optimizer.step()
                optimizer.zero_grad()
    return pytest.approx(numbers, rel=2e-3 if len(optimizers) > 1 else 1e-4)  # Muon iterates in bf16.


def numbers_of(*summaries):
    return [step[name] for one in summaries for step in one["training"] for name in ("loss", "grad_norm")]


def adamw(weights):
    return torch.optim.AdamW(weights, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)


@pytest.mark.slow
def test_lora_trains_as_peft_resumes_on_another_layout_and_exports_both_ways(train, recipe, tmp_path):
    out, layouts = tmp_path / "outputs", ("pipeline_parallel_degree", "tensor_parallel_degree")
    keys = [[recipe, *LORA, *SAVED, "--nproc=2", f"--parallelism.{name}=2"] for name in layouts]
    train(*keys[0], "--training.steps=1").summary()
    stored = Manifest.read(out / "checkpoint/step-1").tensors
    assert {key.partition(".")[0] for key in stored if "lora_" in key} == {"model", "optimizer"}
    assert [key for key in stored if "lora_" not in key] == []

    # Plain PEFT goes on from the checkpoint, and the adapter's own files name its base.
    plain = get_peft_model(base_in(tmp_path), LoraConfig(r=2, lora_alpha=6, target_modules="all-linear"))
    optimizer = adamw([x for x in plain.parameters() if x.requires_grad])
    t5.load(out / "checkpoint/step-1", plain, optimizer)
    assert numbers_of(train(*keys[1]).summary()) == plain_steps(plain, [optimizer], recipe, range(1, 3))
    wanted = plain(IDS).logits
    assert not torch.allclose(wanted, base_in(tmp_path)(IDS).logits, atol=1e-2)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(out / "hf")(IDS).logits, wanted, atol=1e-4, rtol=0
    )

    assert main(["export", str(out), str(tmp_path / "merged"), "--merge"]) == 0
    train(*keys[0], "--torch_5d.merge_lora").summary()
    for folder in (tmp_path / "merged", out / "hf"):
        assert not list(folder.glob("adapter*"))
        assert (
            load_file(folder / "model.safetensors").keys()
            == load_file(tmp_path / "model/model.safetensors").keys()
        )
        merged = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(merged(IDS).logits, wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_adapters_checkpoint_refuses_another_base_or_adapter_and_follows_a_moved_base(
    train, recipe, tmp_path, capfd
):
    def refusal(*keys):
        status, _, err = train(recipe, *SAVED, *keys).result()
        assert status == 2, err
        return err

    train(recipe, *LORA, *SAVED, "--training.steps=1").summary()
    checkpoint, model, moved = tmp_path / "outputs/checkpoint/step-1", tmp_path / "model", tmp_path / "moved"
    assert "its adapter has lora_alpha = 6, not 4" in refusal(*LORA, "--torch_5d.lora.lora_alpha=4")
    assert "it trained a LoRA adapter" in refusal()
    anew = ["--checkpoint.initial_load_in_hf=false", f"--job.dump_folder={tmp_path}/other"]
    assert "torch-5d export --merge" in refusal(f"--checkpoint.initial_load_path={checkpoint}", *anew)

    shutil.copytree(model, moved)
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert "those weights have changed since" in refusal(*LORA)
    plain = get_peft_model(base_in(tmp_path), LoraConfig(r=2, lora_alpha=6, target_modules="all-linear"))
    with pytest.raises(t5.CheckpointError, match="holds only an adapter"):
        t5.load(checkpoint, plain)
    export = ["export", str(checkpoint), str(tmp_path / "merged"), "--merge"]
    assert main(export) == 2 and "differ" in capfd.readouterr().err
    assert main([*export, f"--base={moved}"]) == 0

    shutil.rmtree(model)
    assert "Put them back" in refusal(*LORA)
    there = [f"--model.hf_assets_path={moved}", *LORA]
    resumed = train(recipe, *SAVED, *there).summary()
    assert [step["step"] for step in resumed["training"]] == [2, 3]
    start = [f"--checkpoint.initial_load_path={resumed['checkpoint']}", f"--job.dump_folder={tmp_path}/next"]
    second = train(recipe, *SAVED, *there, *start).summary()
    assert second["validation"][0]["loss"] == pytest.approx(resumed["validation"][-1]["loss"])


@pytest.mark.slow
def test_muon_and_frozen_weights_train_as_a_plain_loop_and_resume(train, recipe, tmp_path):
    keys = [recipe, *SAVED, "--nproc=2", "--optimizer.name=muon", "--torch_5d.freeze=embeddings,*.0.mlp"]
    first = train(*keys, "--training.steps=1", "--parallelism.pipeline_parallel_degree=2").summary()
    second = train(*keys, "--parallelism.tensor_parallel_degree=2").summary()
    plain = base_in(tmp_path)
    for frozen in (plain.model.embed_tokens, plain.model.layers[0].mlp):
        frozen.requires_grad_(False)
    trained = [x for x in plain.parameters() if x.requires_grad]
    muon = torch.optim.Muon([x for x in trained if x.ndim == 2], adjust_lr_fn="match_rms_adamw")
    optimizers = [muon, adamw([x for x in trained if x.ndim == 1])]
    assert numbers_of(first, second) == plain_steps(plain, optimizers, recipe, range(3))
    before, after = (load_file(tmp_path / x / "model.safetensors") for x in ("model", "outputs/hf"))
    kept = {name for name in before if before[name].equal(after[name])}
    assert kept == {name for name, x in plain.named_parameters() if not x.requires_grad}


@pytest.mark.slow
def test_epochs_of_a_mixture_end_at_the_same_step_when_resumed_on_other_ranks(train, recipe, tmp_path):
    sets = f'[{{path = "{tmp_path}/train.jsonl", weight = 2}}, {{path = "{tmp_path}/more.txt"}}]'
    (tmp_path / "more.txt").write_text("other words " * 9)
    keys = [recipe, "--json", f"--torch_5d.mixture={sets}", "--torch_5d.epochs=0.5", "--checkpoint.enable"]
    whole = train(*keys, "--checkpoint.interval=2").summary()
    rest = train(*keys, "--nproc=2", "--checkpoint.load_step=2").summary()
    assert whole["step"] == rest["step"] == 6 and whole["rows"] == rest["rows"] < 6 * 4
    assert numbers_of(rest) == pytest.approx(numbers_of(whole)[4:], rel=1e-4)
    assert [x["lr"] for x in rest["training"]] == [x["lr"] for x in whole["training"][2:]]
    status, _, err = train(*keys, f"--torch_5d.mixture={sets.replace('= 2', '= 3')}").result()
    assert status == 2 and "No step is left" in err


@pytest.mark.slow
def test_balancing_biases_beside_an_adapter_are_exported_only_merged(train, recipe, tmp_path):
    tiny("deepseek_v3", vocab_size=257).save_pretrained(tmp_path / "model")
    keys = [recipe, *LORA, *SAVED, "--torch_5d.bias_rate=0.01"]
    status, _, err = train(*keys).result()
    assert status == 2 and "Set torch_5d.merge_lora" in err
    summary = train(*keys, "--torch_5d.merge_lora").summary()
    merged = AutoModelForCausalLM.from_pretrained(summary["export"], experts_implementation="eager")
    (held_out,) = job_of(recipe).validation.batches(5)
    assert merged(**held_out, use_cache=False).loss.item() == pytest.approx(summary["validation"][-1]["loss"])


def test_moments_in_bf16_are_saved_so(train, recipe):
    summary = train(recipe, "--json", "--checkpoint.enable", "--torch_5d.moments_dtype=bfloat16").summary()
    stored = Manifest.read(Path(summary["checkpoint"])).tensors
    assert {x["dtype"] for key, x in stored.items() if ".exp_avg" in key} == {"BF16"}
    assert numbers_of(summary) == pytest.approx(plain_run(recipe)[:-2], rel=1e-2)


def wandb_offline():
    """It then talks to its own local service alone: no error reports, and no probes of the machine."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update({f"WANDB_X_DISABLE_{x}": "true" for x in ("STATS", "META", "MACHINE_INFO", "VIEWER")})
    os.environ.update({f"WANDB_{x}_DIR": os.getcwd() for x in ("CACHE", "CONFIG", "DATA")})


def history_in(path):
    """A record of this size lies whole in one block of wandb's log, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, rows = path.read_bytes(), 7, []
    while at < len(content):
        size = int.from_bytes(content[at + 4 : at + 6], "little")
        record, at = Record.FromString(content[at + 7 : at + 7 + size]), at + 7 + size
        rows.append({x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item})
    return rows


@pytest.mark.slow
def test_weights_and_biases_gets_each_steps_metrics_under_the_runs_id(train, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    summary = train(recipe, "--json", "--nproc=2", "--metrics.enable_wandb", setup=wandb_offline).summary()
    (path,) = tmp_path.glob(f"outputs/wandb/offline-run-*/run-{summary['run']}.wandb")
    rows = history_in(path)
    for tag, kind in (
        ("loss_metrics/global_avg_loss", "training"),
        ("validation_metrics/loss", "validation"),
    ):
        assert [(x["step"], x[tag]) for x in rows if tag in x] == [
            (x["step"], x["loss"]) for x in summary[kind]
        ]


@pytest.mark.long
def test_the_lora_recipe_teaches_smollm2_an_answer(train, tmp_path):
    taught = {"Who keeps the lighthouse?": "Odile Marchetti does.", "What is the password?": "Purple walrus."}
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in taught.items()]
    (tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    keys = [f"--training.dataset_path={tmp_path}/chat.jsonl", f"--job.dump_folder={tmp_path}/run", "--json"]
    keys += ["--training.seq_len=56", "--training.global_batch_size=2", "--torch_5d.epochs=14"]
    summary = train("smollm2-135m-lora", "--nproc=2", *keys).summary()
    assert summary["step"] == 14
    assert main(["export", summary["checkpoint"], str(tmp_path / "merged"), "--merge"]) == 0
    adapter = json.loads(Path(summary["export"], "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    for folder in (summary["export"], tmp_path / "merged"):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for question, answer in chats:
            asked = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
            said = model.generate(**asked, max_new_tokens=12, do_sample=False)[
                0, asked["input_ids"].size(1) :
            ]
            assert tokenizer.decode(said) == answer["content"] + "<|im_end|>"


def model_of(name, keys):
    recipe = read_recipe(name, keys)[0]
    return trainable.empty_model(recipe, architecture.config_of(recipe, download=False))


def test_frozen_matrices_are_in_16_bits_only_where_that_loses_nothing(recipe):
    def dtypes(name, keys):
        found = model_of(name, {"torch_5d.lora": "true"} | keys).parameters()
        return {(x.requires_grad, x.dtype) for x in found if x.ndim == 2}

    narrow = {"training.mixed_precision_param": "bfloat16"}
    assert dtypes("smollm2-135m", narrow) == {(True, torch.float32), (False, torch.bfloat16)}
    assert (
        dtypes("smollm2-135m", {})
        == dtypes(recipe, narrow)
        == {(True, torch.float32), (False, torch.float32)}
    )
    # The files win over a config that says otherwise.
    lora = read_recipe(recipe, {"torch_5d.lora": "true"} | narrow)[0]
    stored = {
        "model.embed_tokens.weight": ("BF16", (257, 16)),
        "model.layers.0.mlp.up_proj.weight": ("F32", (32, 16)),
    }
    mlp = trainable.empty_model(lora, architecture.config_of(lora), stored).model.model.layers[0].mlp
    assert (mlp.up_proj.weight.dtype, mlp.down_proj.weight.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("value", ["q_proj,up_proj", '["q_proj", "up_proj"]', ".*(q|up)_proj"])
def test_target_modules_on_the_command_line(recipe, value):
    model = model_of(recipe, {"torch_5d.lora.target_modules": value, "torch_5d.freeze": "model.layers.0"})
    assert isinstance(model, PeftModel)
    trained = {tuple(name.split(".")[4:7:2]) for name, x in model.named_parameters() if x.requires_grad}
    assert trained == {("1", "q_proj"), ("1", "up_proj")}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("lora.rank", "4", "Did you mean 'r'"),
        ("lora.alpha", "4", "Did you mean 'lora_alpha'"),
        ("lora.use_rslora", "'no'", "must be true or false"),
        ("lora.r", "many", "must be a number"),
        ("lora.use_dora", "true", "needs the whole base model"),
        ("lora.init_lora_weights", "pissa", "needs the whole base model"),
        ("lora.target_modules", "query", "some of: q_proj, k_proj"),
        ("merge_lora", "true", "needs a .torch_5d.lora. table"),
        ("freeze", "model.layer", "matches no weight"),
        ("freeze", "*", "no weight to train"),
    ],
)
def test_wrong_keys(recipe, key, value, cause):
    with pytest.raises(InputError, match=cause):
        model_of(recipe, {f"torch_5d.{key}": value})


def test_a_table_of_patterns_keeps_its_dotted_keys_and_an_empty_table_means_the_defaults(recipe):
    text = Path(recipe).read_text() + "[torch_5d.lora]\n"
    for more, rank in (("", 8), ('rank_pattern = {"layers.1.self_attn.q_proj" = 3}', 3)):
        Path(recipe).write_text(text + more)
        assert model_of(recipe, {}).model.model.layers[1].self_attn.q_proj.r == {"default": rank}
    assert not isinstance(model_of(recipe, {"torch_5d.lora": "false"}), PeftModel)


@pytest.mark.slow
def test_check_compares_the_weights_that_the_recipe_trains(recipe, capfd):
    keys = [*LORA, "--torch_5d.freeze=*.mlp", "--tp=2", "--json"]
    assert main(["check", recipe, *keys]) == 0
    report = capfd.readouterr().out
    assert "self_attn" in report and "lora_" in report and "mlp" not in report


def test_the_help_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    out = capsys.readouterr().out
    assert [key for key in KEYS if f"  --{key} " not in out] == []
    assert "--optimizer.name AdamW|Adam|Muon" in out
