# ruff: noqa: F811  (`train` is a fixture)
"""When a step takes its batch, and which work it reports."""

import functools
import json
import sys

import pytest
import torch
from transformers import AutoConfig

from tests.train.command import train  # noqa: F401
from tests.train.tiny import CONFIG, job_of, write_recipe
from torch_5d.checkpoint import retention
from torch_5d.model import ParallelModel
from torch_5d.train.data import Stream
from torch_5d.train.metrics import attention_flops

PAIR = 12 * CONFIG["hidden_size"]
QUICK = ["--json", "--validation.no_enable", "--torch_5d.sample_prompt="]


def tell_calls():
    def told(method):
        @functools.wraps(method)
        def call(*args, **kwargs):
            print("call:", method.__name__, file=sys.stderr, flush=True)
            return method(*args, **kwargs)

        return call

    for owner, name in (
        (Stream, "take"),
        (ParallelModel, "forward_backward"),
        (ParallelModel, "clip_grad_norm_"),
    ):
        setattr(owner, name, told(getattr(owner, name)))


def test_the_next_batch_is_taken_before_the_host_waits_and_mfu_counts_each_steps_own(train, tmp_path):
    command = train(recipe := write_recipe(tmp_path), *QUICK, setup=tell_calls)
    summary, job = command.summary(), job_of(recipe)
    calls = [line.split()[1] for line in command.err.read_text().splitlines() if line.startswith("call:")]
    step = ["forward_backward", "take", "clip_grad_norm_"]
    assert calls == ["take", *step, *step, "forward_backward", "clip_grad_norm_"]
    positions = next(job.training.batches(12))["position_ids"].split(4)
    for logged, own in zip(summary["training"], positions, strict=True):
        a_token = logged["mfu_percent"] / 100 * summary["peak_flops"] / logged["tokens_per_second"]
        assert a_token == pytest.approx(6 * job.parameters + 2 * PAIR * int((own + 1).sum()) / own.numel())


def test_a_bad_record_ends_the_step_that_needs_it_and_the_run_goes_on_from_there(train, tmp_path):
    argv = [write_recipe(tmp_path), *QUICK, "--training.steps=4"]
    lines = [json.dumps({"text": f"{7**i:015}"}) for i in range(17)]  # A row each.
    (data := tmp_path / "train.jsonl").write_text("\n".join(lines))
    unbroken = [step["loss"] for step in train(*argv).summary()["training"]]
    data.write_text("\n".join([*lines[:9], "{", *lines[10:]]))
    status, _, err = train(*argv, "--checkpoint.enable").result()
    assert status == 2 and "train.jsonl:10" in err and err.count("  loss ") == 2
    assert retention.path_of(tmp_path / "outputs/checkpoint", 2).is_dir()
    data.write_text("\n".join(lines))
    assert [step["loss"] for step in train(*argv, "--checkpoint.enable").summary()["training"]] == unbroken[
        2:
    ]


@pytest.mark.parametrize(
    ("family", "keys", "pairs"),
    [
        ("llama", {}, 2 * (15 + 3)),
        ("mistral", {"sliding_window": 2}, 2 * (9 + 3)),
        ("qwen2", {"sliding_window": 2, "use_sliding_window": False}, 2 * (15 + 3)),
        ("gemma2", {"sliding_window": 2}, (9 + 3) + (15 + 3)),
        ("llama4_text", {"attention_chunk_size": 2}, 2 * (7 + 3)),
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"]}, 15 + 3),
    ],
)
def test_attention_counts_the_pairs_within_documents_and_windows(family, keys, pairs):
    config = AutoConfig.for_model(family, **CONFIG, head_dim=8, **keys)
    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1]])}
    padded = {"attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])}
    assert attention_flops(config, packed) == attention_flops(config, padded) == PAIR * pairs
