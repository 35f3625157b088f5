import threading

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils.checkpoint import checkpoint

from torch_5d.core.overlap import run_overlapped, yield_to_peer


def turns(log, name, count):
    def side():
        for turn in range(count):
            if turn:
                yield_to_peer()
            log.append(f"{name}{turn}")

    return side


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (3, 3, "a0 b0 a1 b1 a2 b2"),
        (4, 2, "a0 b0 a1 b1 a2 a3"),
        (2, 4, "a0 b0 a1 b1 b2 b3"),
        (1, 2, "a0 b0 b1"),
    ],
)
def test_sides_take_turns(first, second, expected):
    log, threads = [], threading.active_count()
    run_overlapped(turns(log, "a", first), turns(log, "b", second))
    yield_to_peer()
    assert " ".join(log) == expected
    assert threading.active_count() == threads


def test_without_a_handover_no_thread_starts():
    threads = []
    run_overlapped(lambda: None, lambda: threads.append(threading.current_thread()))
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("failing", "ab")
@pytest.mark.parametrize("turn", [0, 1, 2])
def test_an_error_on_either_side_is_raised_and_stops_the_other(failing, turn):
    class Log(list):
        def append(self, entry):
            super().append(entry)
            if entry == f"{failing}{turn}":
                raise KeyError(entry)

    log, threads = Log(), threading.active_count()
    with pytest.raises(KeyError, match=f"{failing}{turn}"):
        run_overlapped(turns(log, "a", 3), turns(log, "b", 3))
    assert log[-1] == f"{failing}{turn}"
    assert threading.active_count() == threads


def test_the_second_side_has_the_callers_settings():
    seen = []

    def first():
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield_to_peer()

    def second():
        x = torch.ones(2, 2)
        seen.append((torch.is_grad_enabled(), (x @ x).dtype, isinstance(x, FakeTensor), x.device.type))

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        run_overlapped(first, second)
    with FakeTensorMode():
        run_overlapped(first, second)
    with torch.device("meta"):
        run_overlapped(first, second)
    assert seen == [
        (False, torch.bfloat16, False, "cpu"),
        (True, torch.float32, True, "cpu"),
        (True, torch.float32, False, "meta"),
    ]


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        yield_to_peer()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        yield_to_peer()
        return grad


def test_dropout_with_recomputation_is_as_if_one_ran_after_the_other():
    def block(x, weight):
        return F.dropout(Dispatch.apply(F.dropout(x @ weight)).sin())

    def step(run):
        torch.manual_seed(0)
        weight, losses = torch.randn(8, 8, requires_grad=True), []

        def forward():
            x = torch.randn(4, 8)
            for _ in range(3):
                x = checkpoint(block, x, weight, use_reentrant=False)
            losses.append(x.sum())

        forward()
        run(forward, losses[0].backward)
        losses[1].backward()
        return weight.grad, losses[1], torch.rand(3)

    torch.testing.assert_close(step(run_overlapped), step(lambda a, b: (a(), b())), rtol=0, atol=0)
