"""fp8 and MXFP4 checkpoints, against transformers' own dequantised load."""

import json
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.testing._internal.common_utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import torch_5d as t5
from tests import tiny
from tests.invariant import InvariantTest, Layout
from torch_5d.core.shard_spec import corner
from torch_5d.weights import quantised, weight_files

SINGLE = "model.safetensors"


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high), dtype=torch.uint8)


def publish(folder, tensors, settings):
    save_file(tensors, folder / SINGLE, {"format": "pt"})
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | {"quantization_config": settings}))


def in_fp8(folder):
    tiny.tiny("deepseek_v3").bfloat16().save_pretrained(folder)
    tensors = load_file(folder / SINGLE)
    for key in [key for key in tensors if "_proj" in key]:
        rows, columns = tensors[key].shape
        tensors[key] = (100 * tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = noise(rows // 2, columns // 4).abs() / 100
    publish(
        folder, tensors, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [2, 4]}
    )
    return FineGrainedFP8Config(dequantize=True)


def in_mxfp4(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8}
    config = AutoConfig.for_model(
        "gpt_oss", **tiny._COMMON | sizes, num_local_experts=4, num_experts_per_tok=2
    )
    tiny.randomise(AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / SINGLE)
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = random_bytes(0, 256, experts, outputs, inputs // 32, 16)
        tensors[f"{key}_scales"] = random_bytes(118, 125, experts, outputs, inputs // 32)
    publish(folder, tensors, {"quant_method": "mxfp4"})
    return Mxfp4Config(dequantize=True)


class TestQuantised(InvariantTest):
    @parametrize(
        "write, layout, dtype",
        [
            (in_fp8, Layout(tp=2, ep=2), torch.bfloat16),
            (in_fp8, Layout(), torch.float32),
            (in_mxfp4, Layout(ep=2), torch.bfloat16),
        ],
        name_fn=lambda write, layout, _: f"{write.__name__}_{layout}",
    )
    def test_the_load_is_transformers_own_and_the_export_is_plain(self, write, layout, dtype):
        with self.folder() as folder:
            settings = [write(folder / "source") if self.rank == 0 else None]
            dist.broadcast_object_list(settings)
            theirs = AutoModelForCausalLM.from_pretrained(
                folder / "source", quantization_config=settings[0], dtype=dtype
            ).state_dict()
            with torch.device("meta"):
                empty = AutoModelForCausalLM.from_config(
                    AutoConfig.from_pretrained(folder / "source"), dtype=dtype
                )
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".* does not use")
                model = layout.apply(empty, weights=folder / "source")
            self.assertEqual(t5.full_state_dict(model), dict(theirs), atol=0, rtol=0, exact_dtype=False)
            t5.export_hf(folder / "export", model)
            self.assertNotIn("quant", (folder / "export/config.json").read_text())
            self.assertFalse([key for key in load_file(folder / "export" / SINGLE) if "scale" in key])
            self.assertEqual(
                AutoModelForCausalLM.from_pretrained(folder / "export").state_dict(), theirs, atol=0, rtol=0
            )


def read(folder, tensors, **settings):
    publish(folder, tensors, {"quant_method": "fp8"} | settings)
    return weight_files.tensors_of(weight_files.open_weights(folder))


CODES = (50 * noise(13, 22)).to(torch.float8_e4m3fn)
PAIRS = random_bytes(0, 256, 13, 11)
HALVES = torch.stack([PAIRS % 16, PAIRS // 16], -1).flatten(1).float()
# From E2M1's bits: a sign, two of the exponent, and one of the mantissa.
FP4 = (1 - 2 * (HALVES // 8)) * torch.where(
    HALVES % 8 < 2, HALVES % 2 / 2, (1 + HALVES % 2 / 2) * 2 ** (HALVES % 8 // 2 - 1)
)
EXPONENTS = random_bytes(120, 130, 4, 3)


@pytest.mark.parametrize(
    "codes, name, scales, values, factors",
    [
        (CODES, "weight_scale_inv", noise(4, 3), CODES.float(), noise(4, 3)),
        (CODES, "weight_scale_inv", torch.tensor(0.3), CODES.float(), torch.full((4, 3), 0.3)),
        (CODES, "weight_scale_inv", EXPONENTS, CODES.float(), 2 ** (EXPONENTS - 127.0)),
        (
            PAIRS.view(torch.int8),
            "scale",
            EXPONENTS.view(torch.float8_e8m0fnu),
            FP4,
            2 ** (EXPONENTS - 127.0),
        ),
    ],
)
def test_any_box_of_blocks_with_short_edges(codes, name, scales, values, factors, tmp_path, monkeypatch):
    monkeypatch.setattr(quantised, "_SLAB", 50)
    tensors = {"x.weight": codes, f"x.{name}": scales, "x.activation_scale": noise(1), "norm": noise(3)}
    found = read(tmp_path, tensors, weight_block_size=[4, 8])
    assert found.keys() == {"x.weight", "norm"}
    expected, draw = values * torch.kron(factors, torch.ones(4, 8))[:13, :22], random.Random(0)
    boxes = [tuple(slice(*sorted(draw.sample(range(n + 1), 2))) for n in (13, 22)) for _ in range(20)]
    for box in corner((13, 22)), *boxes:
        assert torch.equal(found["x.weight"].read(box, torch.float32), expected[box])


def test_any_box_of_mxfp4(tmp_path):
    blocks, scales = random_bytes(0, 256, 2, 5, 3, 16), random_bytes(120, 130, 2, 5, 3)
    found = read(tmp_path, {"w_blocks": blocks, "w_scales": scales}, quant_method="mxfp4")["w"]
    expected, draw = convert_moe_packed_tensors(blocks, scales), random.Random(0)
    for _ in range(20):
        box = tuple(slice(*sorted(draw.sample(range(n + 1), 2))) for n in expected.shape)
        assert torch.equal(found.read(box, torch.bfloat16), expected[box])


@pytest.mark.parametrize(
    "tensors, settings, message",
    [
        ({"weight": CODES, "weight_scale_inv": noise(3, 3)}, {}, r"scales \[3, 3\], which is no grid"),
        ({"weight": CODES, "weight_scale_inv": noise(4, 3)}, {"weight_block_size": 4}, "Use sizes"),
        ({"w_blocks": PAIRS, "w_scales": EXPONENTS}, {}, "which is not MXFP4"),
        ({"weight": CODES}, {"quant_method": "awq"}, "quantised with awq, .* only fp8 and mxfp4"),
    ],
)
def test_files_that_cannot_be_read(tensors, settings, message, tmp_path):
    with pytest.raises(t5.PlanError, match=message):
        read(tmp_path, tensors, **settings)
