"""A dry run against the same step on real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_5d as t5
from tests.dry_run.support import config_of, step_of
from torch_5d.dry_run.meter import measure
from torch_5d.dry_run.step import dry_run
from torch_5d.testing.ranks import on_ranks

MESHES = {"pp_tp": {"pp": 2, "tp": 2, "dp": 1}, "cp_dp": {"cp": 2, "dp": 2}}


def really(step):
    model = t5.parallelize(step.build(), t5.init_mesh(**step.mesh, device="cpu"), step.plan)
    optimizer = step.optimizer(model)
    for _ in range(2):
        optimizer.zero_grad()
        with measure(model, optimizer) as measured:
            model.forward_backward({"input_ids": torch.arange(step.rows)[:, None].expand(-1, step.length)})
            model.clip_grad_norm_(1.0)
            optimizer.step()
    return measured


def step_on(mesh):
    unwatched = {"compare_every": 0, "skip_nonfinite": False}  # A dry run has no values to check.
    return step_of(config_of(), mesh, 4, 256, param_dtype=None, zero=1, microbatches=2, **unwatched)


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
@pytest.mark.long
def test_traffic_is_that_of_real_ranks(mesh):
    step = step_on(mesh)
    real = on_ranks(4, lambda: really(step), 60)
    for rank in (0, 3):
        assert dry_run(step, rank).measured.sent_by("dimension") == real[rank].sent_by("dimension")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_memory_is_near_that_of_real_tensors(mesh):
    """On a fake group, since gloo's detours keep buffers that a GPU does not have."""
    step = step_on(mesh)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        real = really(step)
    finally:
        dist.destroy_process_group()
    assert dry_run(step, 0).measured.memory == pytest.approx(real.memory, rel=0.05)
