"""Reading the stack of a thread that runs does it no harm."""

import gc
import multiprocessing
import threading
import time

from torch_5d.health import rank_state


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)


def descend_in_wider_frames(depth, a=1, b=2, c=3):
    return descend_in_wider_frames(depth - 1) if depth else time.sleep(0)


def read_between_collections():
    def work():
        while True:
            descend(50)
            descend_in_wider_frames(30)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    gc.freeze()
    gc.set_threshold(20)
    gc.callbacks.append(lambda phase, info: time.sleep(1e-5))  # lets the worker run, as a finalizer may
    assert max(len(rank_state.stack(worker.ident)) for _ in range(2000)) > 30


def test_a_collection_while_the_stack_is_read_crashes_nothing():
    process = multiprocessing.Process(target=read_between_collections)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_the_collector_is_left_as_it_was():
    try:
        gc.disable()
        rank_state.stack(threading.get_ident())
        assert not gc.isenabled()
    finally:
        gc.enable()
    rank_state.stack(threading.get_ident())
    assert gc.isenabled()
