"""Every release must open the checkpoints in formats/, which are never written again.

A new version of the format adds one:

    torchrun --nproc-per-node 4 -m tests.checkpoint.test_format
"""

import hashlib
import json
import math
import struct
import tempfile
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import torch_5d as t5
from tests import tiny
from tests.checkpoint.runs import blank, state
from tests.checkpoint.support import assert_same
from torch_5d.checkpoint import manifest
from torch_5d.cli import main

FORMATS = Path(__file__).parent / "formats"
EXTRA = {"step": 3, "data": {7: (1.5, None, "é")}, "best": math.inf}


def build():
    """Fused and tied weights, and a vocabulary that two ranks cut unevenly."""
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2}
    return tiny.tiny("phi3", tie_word_embeddings=True, **sizes)


def optimizer_of(model, lr):
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]
    groups[0]["weight_decay"] = lr
    return torch.optim.AdamW(groups, lr=lr, betas=(0.5, lr))


def pattern(key, like):
    """Exact in every version of torch, unlike a random draw."""
    return ((torch.arange(like.numel()) + zlib.crc32(key.encode()) % 1000) / 1024).view(like.shape)


def expected():
    optimizer = optimizer_of(model := build(), 0.25)
    for name, p in model.named_parameters():
        p.detach().copy_(pattern(name, p))
        moments = {key: pattern(name + key, p) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[p] = {"step": torch.tensor(3.0), **moments}
    return model, optimizer


def test_the_current_version_has_a_checkpoint():
    assert manifest.Manifest.read(FORMATS / str(manifest.VERSION))


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
def test_it_loads_and_exports(version, tmp_path):
    (model, optimizer), loaded = expected(), blank(build())
    extra = t5.load(FORMATS / str(version), loaded, its := optimizer_of(loaded, 0.75))
    assert_same(extra.pop("tensor"), torch.arange(3).bfloat16())
    assert extra == EXTRA
    assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(5)))
    assert_same(state(loaded), state(model))
    assert_same(its.state_dict()["state"], optimizer.state_dict()["state"])
    assert its.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert main(["export", str(FORMATS / str(version)), str(tmp_path)]) == 0
    assert_same(state(AutoModelForCausalLM.from_pretrained(tmp_path)), state(model))


def test_version_1_is_as_documented():
    """Reads it by docs/checkpoint-format.md, with none of our code."""
    raw = (FORMATS / "1/torch-5d.json").read_bytes()
    record, shards = json.loads(raw), []
    assert record["sha256"] == hashlib.sha256(raw.partition(b"\n")[2]).hexdigest()
    for rank, (size, seal) in enumerate(record["files"]):
        data = (path := FORMATS / f"1/rank{rank:05d}-{record['id']}.safetensors").read_bytes()
        shards.append(load_file(path))
        start, table = 8 + int.from_bytes(data[:8], "little"), bytes(shards[-1]["checksums"].tolist())
        assert (size, seal) == (len(data), hashlib.sha256(data[:start] + table).hexdigest())
        assert table == struct.pack("<I", zlib.crc32(data[start : -len(table)]))
    for name, weight in expected()[0].named_parameters():
        entry = record["tensors"][f"model.{name}"]
        whole, n = torch.full(entry["shape"], math.nan), len(entry["shape"])
        for rank, *box in record["tilings"][entry["tiling"]]:
            tile = shards[rank][f"model.{name}@{','.join(map(str, box[:n]))}"]
            whole[tuple(slice(a, a + b) for a, b in zip(box[:n], box[n:], strict=True))] = tile
        assert_same(whole, weight.detach())


def write():
    path = FORMATS / str(manifest.VERSION)
    assert not path.exists()
    model = t5.parallelize(build(), t5.init_mesh(pp=2, tp=2), t5.Plan(stage_layers=(1, 1)))
    with tempfile.TemporaryDirectory() as own:
        t5.save(own, *expected())
        names = [own]
        torch.distributed.broadcast_object_list(names)
        t5.load(names[0], model, optimizer := optimizer_of(model, 0.75))
        torch.manual_seed(5)
        t5.save(path, model, optimizer, EXTRA | {"tensor": torch.arange(3).bfloat16()})


if __name__ == "__main__":
    write()
