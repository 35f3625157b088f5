import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, conversion_mapping
from transformers import core_model_loading as loading

from tests.checkpoint.support import FAMILIES, assert_same, build, read, tensors
from torch_5d.core.errors import PlanError
from torch_5d.weights import stored_tensor
from torch_5d.weights.sources import open_source

pytestmark = pytest.mark.filterwarnings("error:.*does not use")

INDEX = "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"


def save(family, folder, dtype=torch.float32, shard="1GB", **changes):
    """Every weight is random, so that a norm or bias that is not loaded shows."""
    torch.manual_seed(0)
    model = build(family, "cpu", **changes)
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return tensors(model)


def rewrite(folder, change):
    state = load_file(folder / "model.safetensors")
    save_file(change({key: value.clone() for key, value in state.items()}), folder / "model.safetensors")


def without(state, key):
    return {k: v for k, v in state.items() if k != key}


def assert_loads_as_transformers(family, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same(read(build(family), folder, parts=2), tensors(expected))


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_sixteen_bit_folder(family, tmp_path):
    save(family, tmp_path, torch.bfloat16, shard="40KB")
    assert (tmp_path / INDEX).exists()
    assert_loads_as_transformers(family, tmp_path)


def test_no_base_model_prefix_and_ignored_keys(tmp_path):
    save("gpt2", tmp_path)
    mask = {"h.0.attn.bias": torch.ones(4)}
    rewrite(tmp_path, lambda s: {k.removeprefix("transformer."): v for k, v in s.items()} | mask)
    assert_loads_as_transformers("gpt2", tmp_path)


def test_experts_that_are_stored_merged(tmp_path):
    expected = save("mixtral", tmp_path)
    rewrite(tmp_path, lambda _: {k: v.detach() for k, v in expected.items() if "inv_freq" not in k})
    assert_same(read(build("mixtral"), tmp_path, parts=3), expected)


def test_only_the_experts_in_the_box_are_read(tmp_path, monkeypatch):
    name, box = "model.layers.1.mlp.experts.gate_up_proj", (slice(10, 11), slice(40, 60), slice(3, 9))
    expected = save("mixtral", tmp_path)[name][box]
    source = open_source(build("mixtral"), tmp_path, 0)
    shown, show = [], stored_tensor.Window.show
    monkeypatch.setattr(
        stored_tensor.Window, "show", lambda w, x, part: shown.append(x.shape) or show(w, x, part)
    )
    source.fill(name, box, out := torch.empty(1, 20, 6))
    assert_same(out, expected)
    assert shown == [(8, 6), (12, 6)]


@pytest.mark.parametrize("keys", [["lm_head.weight"], ["lm_head.weight", EMBEDDING]])
def test_tied_weight_under_either_name(keys, tmp_path):
    expected = save("llama", tmp_path)
    rewrite(tmp_path, lambda s: without(s, EMBEDDING) | {key: s[EMBEDDING].clone() for key in keys})
    assert_same(read(build("llama"), tmp_path), expected)


def test_files_replace_real_values_and_leave_other_buffers(tmp_path):
    expected = save("llama", tmp_path)
    model = build("llama", "cpu")
    expected["model.rotary_emb.inv_freq"] = model.model.rotary_emb.inv_freq.mul_(2)
    assert_same(read(model, str(tmp_path / "model.safetensors")), expected)


def test_plain_module_with_a_scalar_and_an_absent_buffer(tmp_path):
    real = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    real(torch.randn(4, 3))
    save_file(without(real.state_dict(), "1.running_var"), tmp_path / "net.safetensors")
    expected = tensors(real) | {"1.running_var": torch.ones(5)}
    assert_same(read(real.to("meta"), tmp_path / "net.safetensors", parts=4), expected)


def test_unused_tensors_get_one_warning(tmp_path):
    save("llama", tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(build("llama", num_hidden_layers=1), tmp_path)
    assert len(caught) == 1
    assert "does not use model.layers.1.input_layernorm.weight" in str(caught[0].message)
    assert "and 6 more" in str(caught[0].message)


def fuse_and_transpose(state):
    for layer in ("model.layers.0.mlp.", "model.layers.1.mlp."):
        parts = [state.pop(f"{layer}{part}_proj.weight") for part in ("gate", "up")]
        state[layer + "fused"] = torch.cat(parts).T.contiguous()
    return state


def use_mapping(monkeypatch, operations):
    converter = loading.WeightConverter(
        "mlp.fused", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], operations
    )
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: [converter])


@pytest.mark.parametrize("cut", [loading.Chunk, loading.Split])
def test_mapping_that_transposes_and_splits(cut, tmp_path, monkeypatch):
    expected = save("llama", tmp_path)
    rewrite(tmp_path, fuse_and_transpose)
    use_mapping(monkeypatch, [loading.Transpose(), cut(0)])
    assert_same(read(build("llama"), tmp_path, parts=3), expected)


def test_mapping_that_needs_whole_tensors_is_refused(tmp_path, monkeypatch):
    save("llama", tmp_path)
    rewrite(tmp_path, fuse_and_transpose)
    use_mapping(monkeypatch, [loading.Interleave(), loading.Chunk()])
    with pytest.raises(PlanError, match=r"cannot be read by slices \(Interleave, Chunk\)"):
        read(build("llama"), tmp_path)


EXPERT = "model.layers.0.block_sparse_moe.experts.4.{}.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save("mixtral", folder / "single", num_hidden_layers=1)
    save("mixtral", folder / "sharded", shard="200KB", num_hidden_layers=1)
    return folder


def mixtral(**changes):
    return build("mixtral", num_hidden_layers=1, **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: without(s, "model.norm.weight"), r"lacks model\.norm\.weight\. Build"),
        (lambda s: {"x." + k: v for k, v in s.items()}, r"lacks .* It holds x\.lm_head\.weight, .* instead"),
        (lambda s: without(s, EXPERT.format("w1")), r"gate_up_proj do not fit .*\[10, 48, 64\]"),
        (lambda s: without(s, EXPERT.format("w2")), r"\[11, 64, 48\] in the model and \[10, 64, 48\] in"),
        (lambda s: s | {EMBEDDING: torch.ones(5, 64)}, r"\[101, 64\] in the model and \[5, 64\] in"),
        (lambda s: s | {EMBEDDING: s[EMBEDDING].to(torch.int8)}, "is quantised: .* is I8"),
        (lambda s: {k: v.to(torch.float8_e4m3fn) for k, v in s.items()}, "is quantised: .* is F8_E4M3"),
    ],
)
def test_tensors_that_do_not_fit(change, message, saved, tmp_path):
    rewrite(shutil.copytree(saved / "single", tmp_path, dirs_exist_ok=True), change)
    with pytest.raises(PlanError, match=message):
        read(mixtral(), tmp_path)


def test_tied_model_with_untied_weights(saved):
    with pytest.raises(
        PlanError, match=r"ties lm_head\.weight to model\.embed_tokens\.weight, but they differ"
    ):
        read(mixtral(tie_word_embeddings=True), saved / "single")


def shard(folder):
    return min(folder.glob("*.safetensors"))


def index(weight_map):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def pickle_only(folder):
    for file in folder.glob("model*"):
        file.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"never read")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-1]), "00001-of-.* is truncated"),
        (lambda f: shard(f).write_bytes(b""), "is truncated"),
        (lambda f: shard(f).unlink(), "00001-of-.*, which is missing"),
        (lambda f: index({"a": shard(f).name})(f), "puts a in .*, which does not hold it"),
        (index({"a": "../model.safetensors"}), "outside its folder"),
        (lambda f: index({"a": str(f.parent / "model.safetensors")})(f), "outside its folder"),
        (index({"a": "weights.bin"}), "Pickles .* never opened"),
        (index([]), "has no weight_map"),
        (lambda f: (f / INDEX).write_text("{"), "cannot be read as JSON"),
        (lambda f: (f / INDEX).unlink(), "has neither"),
        (lambda f: (f / "config.json").write_text('{"quantization_config": {"bits": 4}}'), "is quantised"),
        (pickle_only, "only pickled weights"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_damaged_folder(damage, message, saved, tmp_path):
    damage(shutil.copytree(saved / "sharded", tmp_path, dirs_exist_ok=True))
    with pytest.raises(PlanError, match=message):
        read(mixtral(), tmp_path)


def test_state_dict_is_no_source():
    with pytest.raises(PlanError, match="or a hub name, not OrderedDict"):
        read(nn.Linear(1, 1), nn.Linear(1, 1).state_dict())
