"""Starts the default process group under torchrun, after a restart too.

torchrun keeps its store when it restarts the ranks, so they would read the addresses of dead ones. Its count
of restarts cannot tell attempts apart, since a node whose own ranks did not fail does not count. So each rank
draws a ticket, and rank 0's ticket names the attempt.
"""

import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout


def use_loopback(unless_set: bool = False) -> None:
    """For a job on one machine. gloo and NCCL would listen on its public address, and trust what connects."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if not (unless_set and name in os.environ):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"


def start_world(backend: str, timeout: timedelta | None = None) -> None:
    """As `init_process_group(backend)`: from the launcher's environment, or else a world of one.

    `timeout` bounds the wait for all ranks to join. It lengthens that of collectives, and never shortens it.
    """
    if os.environ.get("WORLD_SIZE") in (None, "1", os.environ.get("LOCAL_WORLD_SIZE")):
        use_loopback(unless_set=True)
    if "WORLD_SIZE" not in os.environ:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    patience = timeout or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    attempt = agree_on_attempt(dist.PrefixStore("torch_5d", store), rank, size, patience)
    fresh = dist.PrefixStore(f"attempt {attempt}", store)
    usual = default_pg_nccl_timeout if "nccl" in backend else None
    longer = timeout if timeout and timeout > (usual or dist.default_pg_timeout) else None
    store.set_timeout(max(patience, dist.default_pg_timeout))
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=longer)


def agree_on_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> int:
    """A number that these ranks share, and that no earlier users of the store had."""
    ticket = store.add("tickets", 1)
    if rank:
        attempt = int(store.get(f"answer {ticket}"))
        store.add(f"joined {attempt}", 1)
        return attempt
    deadline = time.monotonic() + patience.total_seconds()
    answered = max(ticket - size, 0)
    while (joined := store.add(f"joined {ticket}", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"Only {joined} of {size} ranks have joined in {patience.total_seconds():g} seconds."
            )
        drawn = store.add("tickets", 0)
        for other in range(answered + 1, drawn + 1):
            store.set(f"answer {other}", str(ticket))
        answered = drawn
        time.sleep(0.01)
    return ticket
