"""Saving and loading in one process, and all that can go wrong there."""

# ruff: noqa: E501

import copy
import json
import math
import os
import random
import re
import shutil
import threading
from unittest import mock

import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file

import torch_5d as t5
from tests import tiny
from tests.checkpoint.runs import Small, adamw, files, flip, full_disk, held_back, state, step_small
from tests.checkpoint.support import assert_same
from torch_5d.checkpoint import manifest, reader
from torch_5d.weights import safetensors_io
from torch_5d.weights.errors import DamageError

OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905


@pytest.fixture
def saved(tmp_path):
    model = Small()
    step_small(model, optimizer := adamw(model))
    t5.save(tmp_path / "c", model, optimizer, "first")
    return tmp_path / "c"


def shard_of(path):
    return next(path.glob("*.safetensors"))


def refusal(path, model=None, optimizer=None, kind=t5.CheckpointError):
    """The message of a load that must fail, and change nothing."""
    if model is None:
        step_small(model := Small(), optimizer := adamw(model, lr=0.5))

    def everything():
        settings = [group["lr"] for group in optimizer.param_groups] if optimizer else []
        moments = copy.deepcopy(optimizer.state_dict()["state"]) if optimizer else {}
        return state(model), settings, moments, torch.get_rng_state()

    before = everything()
    with pytest.raises(kind) as caught:
        t5.load(path, model, optimizer)
    assert_same(everything(), before)
    return re.sub(r"-[0-9a-f]{12}", "-ID", str(caught.value).replace(str(path), "PATH"))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 2])
def test_every_stock_optimizer_resumes_bit_for_bit(tmp_path, name, steps):
    def make(model, lr):
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(name, {})
        return getattr(torch.optim, name)(model.parameters(), lr=lr, **options)

    model, resumed = Small(), Small()
    step_small(model, optimizer := make(model, 0.01), steps)
    step_small(resumed, its := make(resumed, 0.02))
    t5.save(tmp_path, model, optimizer)
    step_small(model, optimizer, 2)
    t5.load(tmp_path, resumed, its)
    step_small(resumed, its, 2)
    assert_same(state(resumed), state(model))


def test_extra_comes_back_as_it_was(tmp_path):
    plain = {"a/b": [1, 2.5, None, True, "é\ud800"], 3: (2**70, -math.inf), "dict": {"tensor": "x"}, "": []}
    tensors = [torch.arange(6).view(2, 3).T, torch.ones(0, 2), torch.tensor(True), torch.rand(3).bfloat16()]
    t5.save(tmp_path, Small(), extra={"plain": plain, "tensors": tensors, "nan": math.nan})
    extra = t5.load(tmp_path, Small())
    assert extra["plain"] == plain and math.isnan(extra["nan"])
    assert_same(extra["tensors"], tensors)


def test_the_global_generators_are_restored(tmp_path):
    t5.save(tmp_path, model := Small())
    draws = torch.rand(1).item(), random.gauss(), numpy.random.rand()
    t5.load(tmp_path, model)
    assert (torch.rand(1).item(), random.gauss(), numpy.random.rand()) == draws


def test_tensors_larger_than_a_block_and_a_slab(tmp_path):
    model = Small(width=999)
    with mock.patch.object(safetensors_io, "BLOCK", 1000), mock.patch.object(reader, "SLAB", 3000):
        t5.save(tmp_path, model)
        t5.load(tmp_path, loaded := Small(width=999))
        assert_same(state(loaded), state(model))
        assert_same(load_file(shard_of(tmp_path))["model.outer.weight@0,0"], model.outer.weight.detach())
        flip(shard_of(tmp_path))
        assert "fail their checksum" in refusal(tmp_path, Small(width=999))


def test_weights_and_moments_take_the_models_dtype(saved):
    t5.load(saved, model := Small().double(), optimizer := adamw(model))
    assert optimizer.state[model.gain]["exp_avg"].dtype == torch.float64
    assert optimizer.state[model.gain]["step"].dtype == torch.float32


def test_no_flipped_bit_and_no_truncation_goes_unnoticed(saved):
    generator, model = random.Random(0), Small()
    for path in saved.iterdir():
        good = path.read_bytes()
        for at in [0, 7, 8, 30, -1, -5, *generator.sample(range(len(good)), 60)]:
            flip(path, at)
            refusal(saved, model)
            path.write_bytes(good[:at])
            refusal(saved, model, kind=DamageError)
            path.write_bytes(good)
    assert t5.load(saved, model) == "first"


def test_messages(saved, tmp_path):
    def after(change):
        shutil.copytree(saved, path := tmp_path / "changed")
        change(path)
        message = re.sub(r"\d[\d,]{2,}(?![\d-])", "N", refusal(path))
        shutil.rmtree(path)
        return message

    def newer(path):
        content = json.loads((path / manifest.NAME).read_text())
        (path / manifest.NAME).write_text(json.dumps(content | {"format_version": 9}))

    t5.load(saved, model := Small(), optimizer := adamw(model))
    step_small(model, optimizer)
    torch.manual_seed(1)
    t5.save(other := tmp_path / "other", model, optimizer, "first")
    model, groups = Small(), lambda *parts: [{"params": p, "lr": 0.1 * i} for i, p in enumerate(parts)]
    halves = list(model.parameters())[:1], list(model.parameters())[1:]
    t5.save(bare := tmp_path / "bare", model)
    t5.save(grouped := tmp_path / "grouped", model, torch.optim.AdamW(groups(*halves)))
    messages = [
        after(lambda path: os.truncate(shard_of(path), 1000)),
        after(lambda path: flip(shard_of(path), -9)),
        after(lambda path: shard_of(path).unlink()),
        after(lambda path: shutil.copy(shard_of(other), shard_of(path))),
        after(lambda path: (path / manifest.NAME).unlink()),
        after(newer),
        refusal(saved, Small(width=6)),
        refusal(saved, torch.nn.Linear(2, 2)),
        refusal(saved, model, torch.optim.SGD(model.parameters())),
        refusal(saved, model, torch.optim.AdamW(halves[0])),
        refusal(grouped, model, adamw(model)),
        refusal(bare),
        refusal(tmp_path / "none"),
        refusal(tmp_path),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
The checkpoint is damaged: PATH/rank00000-ID.safetensors is truncated, with N bytes in place of N. Copy it again, or use an earlier one.
The checkpoint is damaged: PATH/rank00000-ID.safetensors is corrupt: bytes N to N fail their checksum. Copy it again, or use an earlier one.
The checkpoint is damaged: the shard PATH/rank00000-ID.safetensors is missing. Copy it again, or use an earlier one.
The checkpoint is damaged: PATH/rank00000-ID.safetensors fails its checksum: it is corrupt, or from another save. Copy it again, or use an earlier one.
The checkpoint is damaged: the manifest PATH/torch-5d.json is missing. Copy it again, or use an earlier one.
PATH has format version 9, newer than the 2 that this release of torch-5d reads. Upgrade torch-5d.
PATH is a checkpoint of another model: inner.weight has shape [5, 4] there, and [6, 4] in this one. Build the model as it was saved.
PATH is a checkpoint of another model: it has gain, inner.weight, inner.bias and 3 more, which this model has not, and lacks weight, bias. Build the model as it was saved.
outer.bias was trained with AdamW, and is now given to SGD. Use the same optimizer, or load with none.
PATH has optimizer state for inner.weight, inner.bias, outer.weight and 1 more, which no optimizer here has. Pass all the optimizers that were saved, or none.
gain and outer.bias are in one group of AdamW, but were saved with lr=0.0 and lr=0.1. Group the parameters as they were.
PATH was saved with no optimizer. Load it with none.
There is no checkpoint at PATH: it does not exist.
PATH is no checkpoint: it has no torch-5d.json. Pass one of the checkpoints in it, such as PATH/grouped.""",
    )


def test_a_model_with_the_same_shapes_and_other_heads_is_refused(tmp_path):
    t5.save(tmp_path, tiny.tiny("llama"))
    other = tiny.tiny("llama", num_attention_heads=2, num_key_value_heads=1)
    assert "it has num_attention_heads=4, and this model 2" in refusal(tmp_path, other)
    assert "this model ties lm_head.weight" in refusal(tmp_path, tiny.tiny("llama", tie_word_embeddings=True))


def test_loading_opens_no_pickle_and_no_file_outside_the_folder(saved, tmp_path):
    with mock.patch("pickle.loads") as loads, mock.patch("pickle.load") as load:
        with mock.patch("torch.load") as torch_load:
            t5.load(saved, model := Small(), adamw(model))
        assert not (loads.called or load.called or torch_load.called)
    record = manifest.Manifest.read(saved)
    (saved / manifest.NAME).write_bytes(manifest.Manifest(**vars(record) | {"id": "/../../x"}).encode())
    assert "is no manifest" in refusal(saved)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("name", ["c", "new"])
def test_a_full_disk_leaves_everything_as_it_was(saved, name, wait, caplog):
    before = files(saved.parent)
    with full_disk(), pytest.raises(t5.CheckpointError, match="No space left on device"):
        t5.save(saved.parent / name, Small(), wait=wait).result()
    assert files(saved.parent) == before
    assert ("A checkpoint was not saved" in caplog.text) == (not wait)


@pytest.mark.parametrize("name", ["c", "new"])
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(saved, tmp_path_factory, name):
    """The disk as it is before each operation on it is what a kill there would leave."""
    moments, copies = [], tmp_path_factory.mktemp("moments")

    def watching(operation):
        def watched(*args, **kwargs):
            moments.append(shutil.copytree(saved.parent, copies / str(len(moments))))
            return operation(*args, **kwargs)

        return watched

    operations = {
        key: watching(getattr(os, key)) for key in ("fsync", "rename", "replace", "unlink", "rmdir")
    }
    with mock.patch.multiple(os, **operations):
        t5.save(saved.parent / name, Small(), extra="second")
    found = [t5.load(moment / name, Small()) if (moment / name).exists() else None for moment in moments]
    assert list(dict.fromkeys(found)) == ["first" if name == "c" else None, "second"]
    for moment in moments:
        for partial in moment.rglob("*.partial-*"):
            os.utime(partial, (0, 0))
        t5.save(moment / name, Small())
        assert len(list((moment / name).iterdir())) == 2 and not list(moment.glob(".*"))


def test_other_files_in_the_folder_stay(saved):
    (saved / "notes.txt").write_text("mine")
    t5.save(saved, Small())
    assert (saved / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["c", "new"])
def test_two_writers_of_one_path_leave_a_whole_checkpoint(saved, name):
    gate, path = threading.Event(), saved.parent / name
    with held_back(gate):
        slow = threading.Thread(target=t5.save, args=(path, Small(), None, "slow"))
        slow.start()
        while not list(saved.parent.rglob("*.partial-*")):
            slow.join(0.01)
        gate.set()
        t5.save(path, Small(), extra="quick")
        slow.join()
    assert t5.load(path, Small()) in ("slow", "quick") and len(list(path.iterdir())) == 2


def test_bad_arguments(tmp_path):
    model, loop = Small(), []
    loop.append(loop)
    scheduler = torch.optim.lr_scheduler.StepLR(adamw(model), 1)
    with torch.device("meta"):
        meta = Small()
    for arguments, message in [
        ((model, tmp_path), "model is a PosixPath"),
        ((3, model), "path is a int"),
        (("s3://bucket/run", model), "is a URL"),
        ((tmp_path, meta), "gain is on the meta device"),
        ((tmp_path, model, [scheduler]), "holds a StepLR"),
        ((tmp_path, model, adamw(Small())), "that is not the model's"),
        ((tmp_path, model, [adamw(model), adamw(model)]), "Two optimizers have gain"),
        ((tmp_path, model, None, {"a": [object()]}), r"extra\['a'\]\[0\] is a object"),
        ((tmp_path, model, None, loop), "contains itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            t5.save(*arguments, wait=False)
    assert not files(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(t5.CheckpointError, match="is a file"):
        t5.save(tmp_path / "file", model)
    assert "Not a directory" in str(t5.save(tmp_path / "file/below", model, wait=False).exception())


def test_snapshots_follow_a_state_that_changes_its_shape(tmp_path):
    optimizer = adamw(model := Small())
    for step in range(3):
        before, extra = state(model), torch.arange(step * 50)
        t5.save(tmp_path, model, optimizer, extra, wait=False)
        step_small(model, optimizer)
        assert_same(t5.load(tmp_path, loaded := Small()), extra)
        assert_same(state(loaded), before)
