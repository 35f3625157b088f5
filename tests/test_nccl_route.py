"""The replay of ranks' calls can fail."""

import pytest

from tests.nccl_route import Collective, Message, replay

THERE, BACK = Message("pp", 0, 1, ("float32", 4)), Message("pp", 1, 0, ("float32", 4))
SUM, GATHER = (Collective(group, (0, 1), name, ()) for group, name in (("tp", "sum"), ("dp", "gather")))


def test_calls_in_one_order_pass():
    replay([[SUM, [THERE, BACK], GATHER], [SUM, [BACK], [THERE], GATHER]])


@pytest.mark.parametrize(
    "logs",
    [
        [[[THERE], [BACK]], [[BACK], [THERE]]],
        [[SUM, GATHER], [GATHER, SUM]],
        [[SUM, [THERE]], [[THERE], SUM]],
        [[SUM], []],
    ],
)
def test_a_deadlock_is_found(logs):
    with pytest.raises(AssertionError, match="Deadlock"):
        replay(logs)


@pytest.mark.parametrize(
    "logs", [[[SUM], [SUM._replace(name="gather")]], [[[THERE]], [[THERE._replace(tensor=("float32", 5))]]]]
)
def test_a_mismatch_is_found(logs):
    with pytest.raises(AssertionError, match="Mismatch"):
        replay(logs)
