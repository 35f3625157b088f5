"""The base class of tests that run on several ranks."""

import os
from datetime import timedelta

from torch.testing._internal.common_distributed import MultiProcContinuousTest


class RanksTest(MultiProcContinuousTest):
    """Runs each test on `world_size` gloo ranks, which the tests of a class share."""

    world_size = 2
    timeout = timedelta(seconds=60)

    @classmethod
    def backend_str(cls, device=None):
        return "gloo"

    @classmethod
    def device_type(cls):
        return "cpu"

    @classmethod
    def _init_pg(cls, *args):
        if hasattr(os, "SCHED_BATCH"):  # An arriving message then preempts no rank, which is much quicker.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        super()._init_pg(*args)

    @classmethod
    def tearDownClass(cls):
        # After a failure the other ranks may still wait in a collective.
        if cls.poison_pill:
            for process in cls.processes:
                process.kill()
        super().tearDownClass()
