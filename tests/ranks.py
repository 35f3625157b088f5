"""The base class of tests that run on several ranks."""

import os
from datetime import timedelta

import torch
from torch.testing._internal.common_distributed import MultiProcContinuousTest


class RanksTest(MultiProcContinuousTest):
    """Runs each test on `world_size` ranks, which the tests of a class share.

    With a GPU for each rank, meshes are on CUDA and NCCL. gloo then carries only a test's own CPU tensors.
    """

    world_size = 2
    timeout = timedelta(seconds=60)

    @classmethod
    def backend_str(cls, device=None):
        return "cpu:gloo,cuda:nccl" if cls.device_type() == "cuda" else "gloo"

    @classmethod
    def device_type(cls):
        return "cuda" if torch.cuda.device_count() >= max(cls.world_size, 2) else "cpu"

    @classmethod
    def _init_pg(cls, rank, *args):
        if cls.device_type() == "cuda":
            torch.cuda.set_device(rank)
        if hasattr(os, "SCHED_BATCH"):  # An arriving message then preempts no rank, which is much quicker.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        super()._init_pg(rank, *args)

    @classmethod
    def tearDownClass(cls):
        # After a failure the other ranks may still wait in a collective.
        if cls.poison_pill:
            for process in cls.processes:
                process.kill()
        super().tearDownClass()
