"""Against real steps, and on real links."""

import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.planner import real
from tests.planner.support import saved
from tests.ranks import RanksTest
from torch_5d import planner
from torch_5d.config.hardware import COLLECTIVES
from torch_5d.planner.calibrate.calibration import calibrate
from torch_5d.planner.calibrate.microbenchmarks import BenchSizes

pytestmark = pytest.mark.long


class TestRealRanks(RanksTest):
    world_size = 4

    def test_memory_and_bytes(self):
        for family, pins in [
            ("llama", {"cp": 2, "zero": 3}),
            ("gpt2", {"pp": 2, "tp": 2, "schedule": "v-half"}),
            ("mixtral", {"ep": 2, "tp": 2, "zero": 3}),
        ]:
            layout = real.predicted(config := real.CONFIGS[family], real.CPU, 256, 8, **pins)
            memory, sent, details = real.errors(config, layout, 256, 8)
            self.assertLess(abs(memory), 0.05, (layout, details))
            self.assertLess(abs(sent), 0.02, (layout, details))

    def test_calibrate_times_each_dimension_alike_on_all_ranks(self):
        hardware = calibrate(
            {"pp": 2, "tp": 2}, 1, "cpu", "float32", sizes=BenchSizes(1, 32, 32, 64, 16, 1, 2**14), repeats=1
        )
        everyone = [None] * 4
        dist.all_gather_object(everyone, hardware)
        self.assertTrue(all(other == hardware for other in everyone))
        groups = [(2, 1), (2, 2), (4, 1)]  # tp, pp, and the node
        self.assertEqual({m[:3] for m in hardware.measured}, {(c, *g) for c in COLLECTIVES for g in groups})


def test_calibrate_then_plan_then_train(tmp_path):
    def run(*words):
        subprocess.run(
            [sys.executable, "-m", "torch_5d", *map(str, words)], check=True, cwd=tmp_path, timeout=120
        )

    run("calibrate", "--nproc", 2, "--device", "cpu")
    hardware = planner.Hardware.load(tmp_path / "hardware.toml")
    assert (hardware.gpus_per_node, hardware.dtype, len(hardware.measured)) == (
        2,
        "float32",
        len(COLLECTIVES),
    )
    job = ("--gpus", 2, "--gpu", "hardware.toml", "--seq-len", 32, "--global-batch", 4, "--pp", 2)
    run("plan", saved(tmp_path, real.CONFIGS["llama"]), *job, "--recipe", "best.toml")
    run("train", "best.toml", "--nproc", 2, "--device", "cpu", "--training.steps", 2)
