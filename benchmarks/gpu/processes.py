"""Runs a module's checks on ranks that share one GPU. After a crash or a hang, new ranks take the next check.

This process never imports torch, so nothing that a GPU does can end it.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[2]


def share_gpu(rank):
    """NCCL refuses two ranks on one GPU of one host. So each poses as a host, and they talk over loopback."""
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", LOCAL_RANK="0"
    )


def _rank(function, rank, size, store, options, *args):
    os.setsid()  # What it starts, such as compilers, then ends with it.
    from benchmarks.gpu import worker

    getattr(worker, function)(worker.Place(rank, size, store), options, *args)


@contextlib.contextmanager
def ranks(function, options, arguments):
    """A process for each of `arguments`, in this function of `worker.py`. They end with the block."""
    context = multiprocessing.get_context("spawn" if options.device == "cuda" else "forkserver")
    with tempfile.TemporaryDirectory() as folder:
        shared = len(arguments), f"{folder}/store", options
        started = [
            context.Process(target=_rank, args=(function, rank, *shared, *own))
            for rank, own in enumerate(arguments)
        ]
        try:
            for process in started:
                process.start()
            yield started
        finally:
            for process in (process for process in started if process.pid):
                process.kill()
                end_session(process.pid)
                process.join(10)


def end_session(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


class _Lost(Exception):
    pass


def _hear(pipes, deadline):
    """Every rank's next message. It does not wait for the others if one cannot go on."""
    heard = {}
    while len(heard) < len(pipes):
        ready = wait([pipe for pipe in pipes if pipe not in heard], max(deadline - time.monotonic(), 0))
        if not ready:
            raise _Lost("It did not end in time.")
        for pipe in ready:
            try:
                heard[pipe] = message = pipe.recv()
            except EOFError:
                raise _Lost(f"The process of rank {pipes.index(pipe)} died.") from None
            if "fatal" in message:
                raise _Lost(message["fatal"])
    return [heard[pipe] for pipe in pipes]


def run_checks(module, options, deadline, size=1):
    """Yields a record for each of the module's checks. One that hangs gets half of the part's time."""
    done, names = 0, None
    while (names is None or done < len(names)) and time.monotonic() < deadline:
        pipes, ends = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(size)), strict=True)
        with ranks("run_checks", options, [(module, done, end) for end in ends]):
            for end in ends:
                end.close()
            try:
                names = _hear(pipes, deadline)[0]["names"]
            except _Lost as error:
                yield {"check": "starting", "failed": str(error)}
                return
            for name in names[done:]:
                done += 1
                try:
                    heard = _hear(pipes, min(deadline, time.monotonic() + options.seconds / 2))
                except _Lost as error:
                    yield {"check": name, "failed": str(error)}
                    break
                yield {"check": name} | next((x for x in heard if "failed" in x), heard[0])
    if names and (left := names[done:]):
        yield {"check": f"{len(left)} more, from {left[0]}", "failed": "The part had no time left for them."}
