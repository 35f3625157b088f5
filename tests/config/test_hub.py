"""The hub is asked once for a job, at one commit, and its refusals are told as they are."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants, hf_api
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.checkpoint.support import assert_same, read
from tests.config.hub import Hub
from tests.config.support import (
    assert_same_model,
    edit_config,
    publish,
    recipe_file,
    recipe_of,
    save_tokenizer,
    side_files_in,
)
from torch_5d import PlanError, export_hf
from torch_5d.config import hub as client
from torch_5d.recipe.architecture import source_of
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.subject import open_subject

NAME = "someone/tiny"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps its first endpoint.
        yield hub
        hub.shutdown()


def from_hub(tmp_path, name=NAME, **options):
    return source_of(recipe_of(tmp_path, {"model.hf_assets_path": name}), **options)


@pytest.mark.parametrize("shard", ["1GB", "4KB"])
def test_only_what_is_read_is_downloaded(shard, hub, tmp_path):
    tiny.tiny("llama").save_pretrained(remote := tmp_path / "remote", max_shard_size=shard)
    needed = sorted(os.listdir(remote))
    for other in ("consolidated.safetensors", "pytorch_model.bin"):
        (remote / other).write_text("never read")
    hub.push(NAME, remote)
    open_subject(NAME)
    assert hub.downloads() == ["config.json"]
    assert_same(read(tiny.tiny("llama"), NAME), read(tiny.tiny("llama"), remote))
    assert hub.downloads() == needed


def test_a_run_stays_at_its_commit(hub, tmp_path):
    first = hub.push(NAME, publish(tmp_path / "first"))
    (source := from_hub(tmp_path)).save(tmp_path / "stored")
    assert (hub.api_calls(), source.origins["weights"]) == (1, f"{NAME}@{first}")
    second = hub.push(NAME, publish(tmp_path / "second", rms_norm_eps=0.5))
    hub.requests.clear()
    resumed = from_hub(tmp_path, stored=tmp_path / "stored", resumes=tmp_path / "step-1")
    assert (resumed.identity(), resumed.origins["weights"]) == (source.identity(), f"{NAME}@{first}")
    assert not hub.requests
    assert from_hub(tmp_path).origins["weights"] == f"{NAME}@{second}"
    assert from_hub(tmp_path, f"{NAME}@{first}").identity() == source.identity()


def revision(folder, number):
    def change(tensors):
        return {key: x + number for key, x in tensors.items()} | {"mtp.weight": torch.full((2,), number)}

    (publish(folder, change=change) / "chat_template.jinja").write_text(f"template {number}")
    return folder


def test_from_pretrained_exports_the_revision_that_it_read(hub, tmp_path):
    hub.push(NAME, revision(tmp_path / "main", 0.0))
    hub.push(NAME, revision(tmp_path / "v1", 0.5), "v1")
    commit = hub.push(NAME, revision(tmp_path / "v2", 1.0), "v2")
    for number, (asked, folder) in enumerate([("v1", "v1"), ("main", "main"), (commit, "v2"), ("v1", "v1")]):
        export_hf(out := tmp_path / str(number), AutoModelForCausalLM.from_pretrained(NAME, revision=asked))
        assert_same_model(out, tmp_path / folder)


def test_files_that_may_be_of_another_revision_are_left_out(hub, tmp_path):
    hub.push(NAME, publish(tmp_path / "main"))
    save_tokenizer(publish(tmp_path / "v1"), size=20)
    hub.push(NAME, tmp_path / "v1", "v1")
    elsewhere = AutoModelForCausalLM.from_pretrained(NAME, cache_dir=tmp_path / "elsewhere")
    with pytest.warns(UserWarning, match="not in the Hugging Face cache"):
        export_hf(tmp_path / "bare", elsewhere)
    models = [AutoModelForCausalLM.from_pretrained(NAME, revision=x) for x in ("main", "v1")]
    with pytest.warns(UserWarning, match="the same weights and other tokenizers"):
        export_hf(tmp_path / "out", models[1])
    expected = {name: x for name, x in side_files_in(tmp_path / "v1").items() if "tokenizer" not in name}
    assert side_files_in(tmp_path / "out") == expected


def test_a_refusal_has_its_real_cause(hub, tmp_path, monkeypatch):
    hub.push(NAME, publish(tmp_path / "remote"))
    for name, state, message in [
        ("someone/else", {}, "the hub has none of that name"),
        (f"{NAME}@v2", {}, "no such revision"),
        (NAME, {"gated": True}, "it is gated"),
        (NAME, {"gated": False, "status": 429}, "limits your requests"),
    ]:
        vars(hub).update(state)
        with pytest.raises(InputError, match=message):
            from_hub(tmp_path, name)
    hub.status = 200
    for cached, message in [
        (False, "no such model can be had"),
        (True, "weights of .* cannot be downloaded"),
    ]:
        if cached:
            from_hub(tmp_path, weights=False)
        with (
            monkeypatch.context() as patch,
            pytest.raises(InputError, match=f"{message}: HF_HUB_OFFLINE is set"),
        ):
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            from_hub(tmp_path)
    online = from_hub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert from_hub(tmp_path).weights == online.weights


def test_a_quantised_model_is_refused_before_its_download(hub, tmp_path):
    edit_config(remote := publish(tmp_path / "remote"), quantization_config={"quant_method": "gptq"})
    hub.push(NAME, remote)
    with pytest.raises(InputError, match="is quantised"):
        from_hub(tmp_path)
    with pytest.raises(PlanError, match="is quantised"):
        read(tiny.tiny("llama"), NAME)
    assert hub.downloads() == ["config.json"]


def test_ranks_share_a_failure_and_then_an_answer(hub, tmp_path):
    store = dist.HashStore()
    with pytest.raises(PlanError, match="none of that name"):
        client.resolve(NAME, "main", store)
    commit = hub.push(NAME, publish(tmp_path / "first"))
    assert client.resolve(NAME, "main", store).commit == commit
    hub.push(NAME, publish(tmp_path / "second"))
    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: client.resolve(NAME, "main", store, "restarted").commit, range(4)))
    assert (found, hub.api_calls()) == ({commit}, 2)


@pytest.mark.slow
def test_under_torchrun_the_job_asks_once(hub, tmp_path):
    hub.push(NAME, remote := publish(tmp_path / "remote"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "torch_5d", "train"]
    recipe = recipe_file(tmp_path, {"model.hf_assets_path": NAME})
    done = subprocess.run([*launch, recipe, "--device", "cpu"], env=env, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    assert (hub.api_calls(), hub.downloads()) == (1, sorted(os.listdir(remote)))
    assert_same_model(tmp_path / "run/hf", remote)
