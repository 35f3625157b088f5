"""A contender's two ranks. They are processes of their own, so no contender inherits another's memory."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from statistics import mean
from typing import NamedTuple

import torch.distributed as dist

from benchmarks import timing
from benchmarks.step import meters
from benchmarks.step.cases import RANKS

PATIENCE = 1200  # seconds, for one step


class Sample(NamedTuple):
    seconds: float  # until the slower rank is done
    loss: float
    memory: int  # the worse rank's peak, less what it had before it built anything
    sent: int  # bytes, by the rank that wrote more to its sockets
    busiest: float  # the CPU time of the rank that worked longer, over the mean
    metrics: dict  # that a rank's step returned beside its loss


class Failed(Exception):
    pass


def _rank(make, rank, store, line):
    try:
        warnings.simplefilter("ignore")
        os.dup2(2, 1)  # Only the table goes to stdout.
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS)
        )
        timing.start(
            init_method=f"file://{store}", rank=rank, world_size=RANKS, timeout=timedelta(seconds=PATIENCE)
        )
        before, heap, step = meters.in_use(), meters.Heap(), make()
        gc.collect()
        heap.rest()
        line.send(None)
        while line.recv():
            heap.wake()
            meters.take_peak()
            dist.barrier()
            written, began, worked = meters.written(), time.perf_counter(), time.thread_time()
            loss, metrics = result if isinstance(result := step(), tuple) else (result, {})
            worked = time.thread_time() - worked
            dist.barrier()
            seconds, sent = time.perf_counter() - began, meters.written() - written
            heap.rest()
            line.send(Sample(seconds, loss, meters.take_peak() - before, sent, worked, metrics))
    except Exception:
        line.send(Failed(traceback.format_exc()))


class Team:
    """`make()` runs on each rank, and returns its step."""

    def __init__(self, make):
        context, self.folder = multiprocessing.get_context("fork"), tempfile.TemporaryDirectory()
        self.lines, self.ranks = [], []
        for rank in range(RANKS):
            near, far = context.Pipe()
            self.ranks.append(
                context.Process(target=_rank, args=(make, rank, f"{self.folder.name}/store", far))
            )
            self.ranks[-1].start()
            self.lines.append(near)
            far.close()
        self._answers()

    def _answers(self):
        answers, waiting, deadline = [], list(self.lines), time.monotonic() + PATIENCE
        try:
            while waiting:
                if meters.spare() < 0:
                    raise MemoryError(
                        "This machine has too little memory for the case. Choose a smaller one."
                    )
                if time.monotonic() > deadline:
                    raise Failed(f"It did not answer in {PATIENCE} s.")
                if not (ready := wait(waiting, 0.1)):
                    continue
                waiting.remove(ready[0])
                if isinstance(answer := ready[0].recv(), Failed):
                    raise answer
                answers.append(answer)
        except BaseException as error:
            self.close()
            raise Failed("A rank died.") if isinstance(error, EOFError) else error from None
        return answers

    def step(self):
        for line in self.lines:
            line.send(True)
        seconds, loss, memory, sent, worked, metrics = zip(*self._answers(), strict=True)
        return Sample(max(seconds), sum(loss), max(memory), max(sent), max(worked) / mean(worked), metrics[0])

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()
        self.folder.cleanup()
