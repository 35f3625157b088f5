import dataclasses
import json

import pytest
from transformers import AutoConfig

import torch_5d as t5
from tests.testing.faults import FAULTS
from torch_5d.cli import check, main
from torch_5d.core.mesh import DIMENSIONS


@pytest.fixture
def folder(tmp_path):
    """Of a model with 1.2B parameters."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 50257}
    AutoConfig.for_model("llama", num_key_value_heads=8, **sizes).save_pretrained(tmp_path)
    return str(tmp_path)


def test_every_setting_is_a_flag():
    assert tuple(check.MESH) == DIMENSIONS
    assert {*check.PLAN, "routing"} == {field.name for field in dataclasses.fields(t5.Plan)}
    assert set(check.ROUTING) == {field.name for field in dataclasses.fields(t5.Routing)}


def test_a_model_is_shrunk_with_its_stages(folder, capfd):
    assert main(["check", folder, "--pp", "2", "--stage-layers", "9,7", "--microbatches", "2", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["passed"], report["layout"]) == (True, "pp=2 microbatches=2 stage_layers=(2, 1)")


@pytest.mark.slow
def test_a_fault_is_status_1(folder, capfd):
    with FAULTS["no_sum_over_tensor_ranks"].plant():
        assert main(["check", folder, "--tp", "2"]) == 1
    assert capfd.readouterr().out.endswith("that differs is model.norm.weight. The cause is tp=2.\n")


@pytest.mark.slow
def test_a_recipe_with_flags_over_it(capfd):
    assert (
        main(["check", "demo", "--pp", "1", "--cp", "1", "--dp", "1", "--no-sequence-parallel", "--json"])
        == 0
    )
    assert {"tp=2", "ep=2", "sequence_parallel=False"} <= {
        *json.loads(capfd.readouterr().out)["layout"].split()
    }


@pytest.mark.parametrize(
    "flags,message",
    [
        ("--tp 64", "more than the model's 32 heads"),
        ("--pp 2 --stage-layers 2,1", "the model has 16"),
        ("--pp 3 --schedule DualPipe", "even number of pipeline ranks"),
        ("--tp 2 --world-size 3", "does not match the world of 3"),
        ("--context rnig", "Did you mean 'ring'?"),
        ("--balance-loss 0.1", "the model has no experts"),
        ("--training.steps 3", "is a model"),
    ],
)
def test_a_layout_is_refused_for_the_model_at_full_size(folder, capfd, flags, message):
    assert main(["check", folder, *flags.split(), "--json"]) == 2
    out, err = capfd.readouterr()
    assert message in json.loads(out)["error"]
    assert message in err
    assert "Traceback" not in err
