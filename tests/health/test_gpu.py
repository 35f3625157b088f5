"""What the watchdog makes of GPUs, with stand-ins for their events and NCCL's flight recorder."""

import json
import threading
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_5d as t5
from tests import nccl_route
from tests.invariant import InvariantTest, Layout, share
from tests.tiny import batch, tiny
from torch_5d.core import compat
from torch_5d.core.comm import waits
from torch_5d.health import flight_recorder
from torch_5d.health.hang_report import verdict
from torch_5d.health.state_exchange import StateExchange
from torch_5d.health.watchdog import Watchdog
from torch_5d.model import program_of


def entry(name, group, number, retired=False):
    state = "completed" if retired else "scheduled"
    p2p = name.split()[0] in ("send", "recv", "coalesced")
    named = {"profiling_name": f"nccl:{name}", "process_group": [group, group.rstrip("01")]}
    return named | {"is_p2p": p2p, "collective_seq_id": number, "retired": retired, "state": state}


def recorder(*entries):
    dump = mock.Mock(return_value=json.dumps({"entries": entries}).encode())
    return mock.patch.object(torch._C._distributed_c10d, "_dump_nccl_trace_json", dump, create=True)


def test_messages_that_are_never_retired_end_with_their_batch():
    assert flight_recorder.progress() == ("", "", {})
    ended = entry("send 0->1", "pp", 2), entry("recv 0<-1", "pp", 2), entry("coalesced", "pp", 2, True)
    with recorder(*ended, entry("all_gather", "tp", 7, True), entry("all_reduce", "default_pg", 4)):
        found = flight_recorder.progress()
    assert found == ("nccl:all_reduce over all ranks", "default_pg", {"pp": 2, "tp": 7, "default_pg": 3})
    with recorder(*ended, entry("recv 0<-1", "pp", 2), entry("coalesced", "pp", 2)):
        assert flight_recorder.progress() == ("nccl:recv 0<-1 over pp", "", {"pp": 2})


def event(reached):
    return SimpleNamespace(query=lambda: reached)


def note(rank, in_a_wait, *entries):
    """Of a rank whose host has queued a wait. Its stream has come to that, or not."""
    with mock.patch("torch_5d.health.watchdog.world", lambda: note), mock.patch("threading.Thread"):
        watch = Watchdog(StateExchange(dist.HashStore(), rank, 4), torch.device("cpu"))
    watch._call, watch._inside, watch._device_work = "forward_backward", True, event(False)
    watch.waits.spans = [(event(True), event(True)), (event(in_a_wait), event(False))]
    with recorder(*entries):
        return watch._note()


def notes(marked):
    """Rank 1 hangs before tp's ninth collective. Ranks 2 and 3 are past it, and wait for their shards."""
    behind = [entry("all_gather", "tp0", 9)]
    past = [entry("all_gather", "tp1", 9, True)]
    gathers = [[entry("all_gather", f"dp{rank % 2}", 5)] for rank in range(4)]
    return [note(r, marked and r != 1, *(behind if r < 2 else past), *gathers[r]) for r in range(4)]


def test_a_hung_gpu_is_named():
    assert_expected_inline(
        verdict(notes(marked=True), 4, "Cause."),
        """\
The GPU of rank 1 is stuck in a kernel. Cause.
  ranks 0-1 in forward_backward: nccl:all_gather over tp
  ranks 2-3 in forward_backward: nccl:all_gather over dp""",
    )


def test_sequence_numbers_clear_the_ranks_that_are_ahead():
    assert_expected_inline(
        verdict(notes(marked=False), 4, "Cause.").splitlines()[0],
        """A GPU among ranks 0-1 is stuck in a kernel, or a link between them is down. Cause.""",
    )


def test_a_gpu_with_no_collective_queued_is_named():
    both = [note(0, True, entry("recv 0<-1", "pp", 1)), note(1, False, entry("coalesced", "pp", 1, True))]
    assert verdict(both, 2, "").startswith("The GPU of rank 1 is stuck in a kernel.")


class TestBackward(InvariantTest):
    def test_its_waits_are_marked_on_the_watched_thread(self):
        model = Layout(tp=2).apply(tiny("llama"))
        seen, enter = set(), waits.Wait.__enter__

        def entering(wait):
            seen.add((threading.get_ident(), waits.RECORD.get() is not None))
            return enter(wait)

        with nccl_route.autograd_thread(always=False), mock.patch.object(waits.Wait, "__enter__", entering):
            model.forward_backward(share(batch(0), model))
        self.assertEqual(list(seen), [(threading.get_ident(), True)])

    def test_a_launch_is_marked_and_not_timed(self):
        record = waits.Waits(torch.device("cpu"))
        token = waits.RECORD.set(record)
        with waits.Wait("all-gather", None, timed=False) as mark:
            self.assertIs(record.now, mark)
        self.assertEqual(len(record.spans), 0)
        with waits.Wait("all-gather", None):
            pass
        waits.RECORD.reset(token)
        self.assertEqual(len(record.spans), 1)

    def test_a_compiled_pipeline_outwaits_its_stages_compiling_in_turn(self):
        before = compat.timeout(dist.group.WORLD)
        model = t5.parallelize(tiny("llama"), t5.init_mesh(pp=2), t5.Plan(compile=True))
        ours, theirs = model._monitor.timeout, compat.timeout(program_of(model).axes.pp.group)
        self.assertLess(ours, before.total_seconds())
        self.assertGreater(theirs.total_seconds(), 4 * ours)
