"""A dry run against the same step on real ranks."""

import pytest
import torch

import torch_5d as t5
from tests.dry.support import config_of, step_of
from torch_5d.dry.meter import measure
from torch_5d.dry.step import dry_run
from torch_5d.testing.ranks import on_ranks


def really(step):
    model = t5.parallelize(step.build(), t5.init_mesh(**step.mesh, device="cpu"), step.plan)
    optimizer = step.optimizer(model)
    for _ in range(2):
        optimizer.zero_grad()
        with measure(model, optimizer) as measured:
            model.forward_backward({"input_ids": torch.zeros(step.rows, step.length, dtype=torch.long)})
            model.clip_grad_norm_(1.0)
            optimizer.step()
    return measured


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"pp": 2, "tp": 2, "dp": 1}, {"cp": 2, "dp": 2}], ids=["pp_tp", "cp_dp"])
def test_traffic_is_the_same_and_memory_is_near(mesh):
    unwatched = {"compare_every": 0, "skip_nonfinite": False}  # A dry run has no values to check.
    step = step_of(
        config_of(), mesh, rows=4, length=256, param_dtype=None, zero=1, microbatches=2, **unwatched
    )
    real = on_ranks(4, lambda: really(step), 60)
    for rank in (0, 3):
        dry = dry_run(step, rank).measured
        assert dry.sent_by("dimension") == real[rank].sent_by("dimension")
        assert dry.memory == pytest.approx(real[rank].memory, rel=0.05)
