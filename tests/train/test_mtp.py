"""A recipe that starts from fp8 weights and adds multi-token prediction, as a DeepSeek-V3 run may."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.train.command import train  # noqa: F401
from tests.train.tiny import write_recipe
from tests.weights.test_quantised import publish

# ruff: noqa: F811
KEYS = ["--json", "--checkpoint.enable", "--checkpoint.last_save_in_hf", "--lr_scheduler.total_steps=3"]


def numbers_of(*summaries):
    names = "loss", "mtp_loss", "grad_norm"
    return [step[name] for one in summaries for step in one["training"] for name in names]


@pytest.mark.slow
def test_it_resumes_on_another_layout_and_exports_a_plain_model_with_the_module(train, tmp_path):
    keys = [write_recipe(tmp_path), *KEYS, "--torch_5d.mtp_weight=0.3"]
    tensors = load_file(tmp_path / "model/model.safetensors")
    names = set(tensors)
    for key in [key for key in tensors if "_proj" in key]:
        tensors[key] = (64 * tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full((1, 1), 1 / 64)
    publish(tmp_path / "model", tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})

    whole = train(*keys, f"--job.dump_folder={tmp_path}/whole").summary()
    first = train(
        *keys, "--nproc=2", "--parallelism.pipeline_parallel_degree=2", "--training.steps=1"
    ).summary()
    rest = train(*keys, "--nproc=2", "--parallelism.tensor_parallel_degree=2").summary()
    assert numbers_of(first, rest) == pytest.approx(numbers_of(whole), rel=1e-4)
    assert whole["training"][-1]["mtp_loss"] < whole["training"][0]["mtp_loss"]

    config = json.loads((tmp_path / "outputs/hf/config.json").read_text())
    assert "quantization_config" not in config and config["num_nextn_predict_layers"] == 1
    exported = load_file(tmp_path / "outputs/hf/model.safetensors")
    assert {key for key in exported if not key.startswith("model.layers.2.")} == names
    assert exported["model.layers.2.eh_proj.weight"].shape == (16, 32)
