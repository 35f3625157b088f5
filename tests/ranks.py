"""The base class of tests that run on several ranks."""

import multiprocessing
import os
from datetime import timedelta

import torch
from torch.testing._internal.common_distributed import MultiProcContinuousTest

from benchmarks.gpu.processes import share_gpu

SHARED_GPU = bool(os.environ.get("RANKS_SHARE_A_GPU"))  # as in `make gpu-check`


class RanksTest(MultiProcContinuousTest):
    """Runs each test on `world_size` ranks, which the tests of a class share.

    With a GPU for each rank, or one that they share, meshes are on CUDA and NCCL. gloo then carries only a
    test's own CPU tensors.
    """

    world_size = 2
    timeout = timedelta(seconds=60)

    @classmethod
    def backend_str(cls, device=None):
        return "cpu:gloo,cuda:nccl" if cls.device_type() == "cuda" else "gloo"

    @classmethod
    def device_type(cls):
        return "cuda" if SHARED_GPU or torch.cuda.device_count() >= max(cls.world_size, 2) else "cpu"

    @classmethod
    def _spawn_processes(cls, world_size):
        if (
            cls.device_type() == "cuda"
        ):  # The fork server's imports ask for CUDA, and then no fork can use it.
            multiprocessing.set_start_method("spawn", force=True)
            cls.addClassCleanup(multiprocessing.set_start_method, "forkserver", force=True)
        super()._spawn_processes(world_size)

    @classmethod
    def _init_pg(cls, rank, *args):
        if SHARED_GPU:
            share_gpu(rank)
        if cls.device_type() == "cuda":
            torch.cuda.set_device(0 if SHARED_GPU else rank)
            cls.timeout *= 3  # Kernels compile while other ranks wait.
        if hasattr(os, "SCHED_BATCH"):  # An arriving message then preempts no rank, which is much quicker.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        super()._init_pg(rank, *args)
        if SHARED_GPU:
            os.environ["LOCAL_RANK"] = "0"  # The harness has set it to the rank.

    @classmethod
    def tearDownClass(cls):
        # After a failure the other ranks may still wait in a collective.
        if cls.poison_pill:
            for process in cls.processes:
                process.kill()
        super().tearDownClass()
