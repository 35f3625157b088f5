"""What the table sends to the host, and what that costs in the simulator."""

import pytest

from torch_5d.pipeline import offload, simulator
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.offload import OffloadOrder, Pass, StashSize
from torch_5d.pipeline.schedules import registry

# The recipe llama3-70b, as `benchmarks/memory.py` finds it: seconds of a stage, and bytes of a block.
LAYERS = [10, 10, 10, 10, 10, 10, 11, 9]
COSTS = Costs(
    (0.04748, *[0.04648] * 5, 0.05112, 0.04183),
    (0.06774, *[0.06674] * 5, 0.07341, 0.07067),
    (*[0.02891] * 6, 0.03180, 0.02602),
    0.00036,
)
STASH, LINK = {"F": StashSize(196 * 2**20, 196 * 2**20), "I": StashSize(716 * 2**20, 268 * 2**20)}, 55e9


def test_what_is_needed_last_goes_and_what_is_needed_soon_stays():
    table = registry.build("1f1b", 2, 4)
    first, last = (OffloadOrder(table.actions(r), lambda s: range(4 * s, 4 * s + 4), 2) for r in range(2))
    assert [first.taker(Pass("F", block, 1)) for block in range(4)] == [Pass("B", b, 1) for b in range(4)]
    assert [block for block in range(4, 8) if last.taker(Pass("F", block, 1))] == [4]
    assert first.due(Pass("F", 2, 1), lambda _: 1) == [Pass("F", 2, 1), Pass("F", 3, 1), Pass("B", 3, 0)]
    assert len(first.due(Pass("F", 2, 1), lambda _: offload.IN_FLIGHT)) == 2


@pytest.mark.parametrize("name", ["zb-h1", "1f1b"])
def test_it_halves_the_70b_recipes_activations_for_two_percent(name):
    table = registry.build(name, 8, 32)
    kept, sent, slow = (offload.simulate(table, COSTS, LAYERS, STASH, x) for x in (None, LINK, LINK / 4))
    assert kept.time == pytest.approx(simulator.simulate(table, COSTS).time) and not any(kept.host)
    assert max(sent.device) < max(kept.device) / 2 and sent.time < 1.02 * kept.time
    assert slow.time > 1.2 * kept.time


def test_auto_uses_as_much_room_as_the_link_keeps_up_with():
    rooms = None, offload.schedule_memory("auto", 8, None), 16
    tables = (registry.build("auto", 8, 32, 1, costs=COSTS, memory=room) for room in rooms)
    usual, roomy, greedy = (offload.simulate(table, COSTS, LAYERS, STASH, LINK) for table in tables)
    assert roomy.time < min(usual.time, greedy.time)
    assert offload.schedule_memory("auto", 4, 3) == 3 and offload.schedule_memory("1f1b", 4, None) is None
