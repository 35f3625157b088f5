"""The protocols with thousands of ranks, played in one process over one store."""

# ruff: noqa: E501

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch.distributed as dist
from expecttest import assert_expected_inline

from torch_5d.core.comm.consistency import ConsistencyCheck
from torch_5d.health.rank_state import RankState
from torch_5d.health.state_exchange import StateExchange
from torch_5d.health.straggler import StageTimes, slowest


class Counting:
    def __init__(self, store):
        self.store, self.requests = store, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.store, name)


def note(rank):
    stage, place = rank // 512, "in forward_backward (call 9), stage {}, microbatch 3 (forward)"
    if rank // 8 == 2001 // 8:
        return RankState(rank, place.format(stage), "all-gather over tp", [2001], idle=600)
    return RankState(rank, place.format(stage), "receive over pp", [(rank + 512) % 2048], idle=600)


def test_an_exchange_of_2048_ranks():
    store = dist.HashStore()
    exchanges = [StateExchange(store, rank, 2048) for rank in range(2048) if rank != 2001]
    for exchange in exchanges:
        exchange.store = Counting(exchange.store)
    assert 2048 / exchanges[0].period <= 1000
    answered, sleep = threading.Event(), threading.Event().wait
    with mock.patch("time.sleep", lambda _: answered.wait()), ThreadPoolExecutor() as pool:
        asking = pool.submit(exchanges[0].ask, lambda: note(0), "Cause.", 600)
        while not exchanges[1].store.store.check(["news/0"]):
            sleep(0.01)
        for exchange in exchanges[1:]:
            exchange.listen(lambda exchange=exchange: note(exchange.rank))
            exchange.ask(lambda exchange=exchange: note(exchange.rank), "Cause.", 600)
        answered.set()
        asking.result()
    (text,) = {exchange.listen(None)["text"] for exchange in exchanges}
    assert max(exchange.store.requests for exchange in exchanges[1:]) <= 7
    assert_expected_inline(
        text,
        """\
Rank 2001 does not answer: dead, stopped by a signal, or cut off. Cause.
  ranks 2000, 2002-2007 in forward_backward (call 9), stage 3, microbatch 3 (forward): all-gather over tp, waiting for rank 2001
  ranks 1024-1535 in forward_backward (call 9), stage 2, microbatch 3 (forward): receive over pp, waiting for ranks 1536-2047
  ranks 1536-1999, 2008-2047 in forward_backward (call 9), stage 3, microbatch 3 (forward): receive over pp, waiting for ranks 0-463, 472-511
  ranks 0-511 in forward_backward (call 9), stage 0, microbatch 3 (forward): receive over pp, waiting for ranks 512-1023
  ranks 512-1023 in forward_backward (call 9), stage 1, microbatch 3 (forward): receive over pp, waiting for ranks 1024-1535""",
    )


def test_a_consistency_check_of_300_ranks():
    store = dist.HashStore()

    def attend(rank):
        facts = {"plan.seed": str(int(rank % 20 == 7)), "plan.ep": "1"}
        return ConsistencyCheck(store, "parallelize", rank, 300, facts).attend("", 60)

    with ThreadPoolExecutor(300) as pool:
        (text,) = set(pool.map(attend, range(300)))
    assert_expected_inline(
        text,
        """Ranks called parallelize with different arguments: plan.seed is 0 on ranks 0-6, 8-26, 28-46, 48-66, 68-86, 88-106 and 183 more but 1 on ranks 7, 27, 47, 67, 87, 107 and 9 more. Pass the same on all ranks.""",
    )


def test_slow_ranks_among_stages_of_different_costs():
    even = [StageTimes(1.0, 1.1, 0), StageTimes(3.0, 3.2, 9), StageTimes(1.0, 1.0, 17)]
    assert slowest(even, [1, 3, 1]) is None
    assert slowest(even, [1, 1, 1]) == (9, 3.2, 1.0)
    assert slowest([*even, StageTimes(1.0, 1.6, 30)], [1, 3, 1, 1]) == (30, 1.6, 1.0)
    assert slowest([StageTimes(0.01, 0.09, 1)], [1]) is None
