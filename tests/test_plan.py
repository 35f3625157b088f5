"""Wrong meshes and plans. They are refused on one rank of a fake world, where no collective could help."""

import subprocess
import sys

import pytest
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_5d as t5
from tests.tiny import tiny


@pytest.fixture
def eight_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    yield
    dist.destroy_process_group()


def refusal(make):
    with pytest.raises(t5.PlanError) as caught:
        make()
    return str(caught.value)


def test_plans_that_no_mesh_could_run():
    wrong = [{"zero": 4}, {"schedule": "1F1B"}, {"recompute": True}, {"microbatches": 0}, {"ep": 2.0}]
    wrong += [{"param_dtype": "bf16"}, {"stage_layers": [2, -1]}]
    assert_expected_inline(
        "\n".join(refusal(lambda options=options: t5.Plan(**options)) for options in wrong),
        """\
Plan cannot take zero=4. Use 0, 1, 2 or 3.
Plan cannot take schedule='1F1B'. Did you mean '1f1b'?
Plan cannot take recompute=True. Use one of: none, selective, full.
Plan cannot take microbatches=0. Use a whole number from 1.
Plan cannot take ep=2.0. Use a whole number from 1.
Plan cannot take param_dtype='bf16'. Use one of: torch.float64, torch.float32, torch.bfloat16, torch.float16.
Plan cannot take stage_layers=[2, -1]. Use a list with the number of blocks in each stage.""",
    )


def test_meshes_that_do_not_match_the_world(eight_ranks):
    wrong = [
        lambda: t5.init_mesh(tp=3),
        lambda: t5.init_mesh(pp=4, tp=4),
        lambda: t5.init_mesh(dp=2, tp=2),
        lambda: t5.init_mesh(cp=0),
        lambda: t5.parallelize(tiny("llama"), t5.init_mesh(tp=2)["tp"]),
        lambda: t5.parallelize(tiny("llama"), init_device_mesh("cpu", (8,))),
        lambda: t5.parallelize(tiny("llama"), init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "ep"))),
        lambda: t5.parallelize(
            tiny("llama"), DeviceMesh("cpu", [3, 0, 1, 2, 4, 5, 6, 7], mesh_dim_names=["dp"])
        ),
    ]
    assert_expected_inline(
        "\n".join(map(refusal, wrong)),
        """\
A mesh of tp=3 does not match the world of 8. Either start a multiple of 3 ranks, or use tp=2 or tp=4.
A mesh of pp=4 x tp=4 does not match the world of 8. Either start a multiple of 16 ranks, or use pp=2, or use tp=2.
A mesh of dp=2 x tp=2 does not match the world of 8. Either start 4 ranks, or use dp=4, or use tp=4, or leave dp=-1 to take the rest.
cp=0 is no number of ranks. Use a whole number from 1.
The mesh has 2 ranks, but the world has 8. Pass a mesh of all ranks.
The mesh's dimensions have no names. Name them from: pp, dp_replicate, dp, cp, tp.
The mesh has an unknown dimension 'ep'. Use Plan(ep=...) instead.
The mesh's ranks are shuffled, and torch sorts the ranks of a group. Use init_mesh or init_device_mesh, with the dimensions in any order.""",
    )


def test_plans_that_clash_with_the_mesh_or_the_model(eight_ranks):
    def refused(mesh, **plan):
        return refusal(lambda: t5.parallelize(tiny("mixtral"), t5.init_mesh(**mesh), t5.Plan(**plan)))

    wrong = [
        refused({"tp": 4}, ep=3),
        refused({}, ep=4, expert_tp=4),
        refused({"tp": 8}),
        refused({"pp": 2}, schedule="1f1b", chunks=2),
        refused({}, schedule="dualpipe"),
        refused({"pp": 2}, schedule="missing.csv"),
        refused({}, routing=t5.Routing(nodes=4, max_nodes=1)),
    ]
    assert_expected_inline(
        "\n".join(wrong),
        """\
ep=3 does not divide dp x cp x tp = 2 x 1 x 4 = 8. Use ep=2 or ep=4.
ep x expert_tp = 4 x 4 does not divide dp x cp x tp = 8 x 1 x 1 = 8. Use expert_tp=2.
Cannot cut model.layers.0.self_attn.q_proj: tp=8 is more than the model's 4 heads. Use tp=4 or less.
1f1b holds 1 stage a rank, not chunks=2. Use chunks=1, or the schedule interleaved or auto.
dualpipe needs an even number of pipeline ranks, not 1. Use 2, or the schedule dualpipe-v.
Cannot read the schedule missing.csv: No such file or directory.
max_nodes=1 of nodes=4 reaches 1 experts, but a token takes 2. Use max_nodes=2 or more.""",
    )


def test_a_world_of_one_and_what_it_imports():
    program = """
import sys, torch, torch_5d as t5
mesh = t5.init_mesh(device="cpu")
[getattr(t5, name) for name in t5.__all__]
assert not {"transformers", "torchtitan"} & set(sys.modules)
print(mesh.mesh_dim_names, mesh.size(), type(mesh).__name__)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    ).stdout
    assert printed == "('pp', 'dp_replicate', 'dp', 'cp', 'tp') 1 DeviceMesh\n"
