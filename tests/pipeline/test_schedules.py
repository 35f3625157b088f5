from collections import deque

import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pipeline.upstream import PROFILES, upstream_table
from torch_5d.pipeline import Costs, picture
from torch_5d.pipeline.rank_program import SENDS_IN_FLIGHT, program
from torch_5d.pipeline.schedules import auto, registry
from torch_5d.pipeline.simulator import memory, period, simulate
from torch_5d.pipeline.table import Pair

TIMES = st.sampled_from([0.0, 0.1, 1.0, 1.0, 2.0, 7.0])


def bound(name, p, m, v):
    return {
        "gpipe": m,
        "interleaved": (2 * (p - 1) + (v - 1) * (2 * p - 1) + 1) / v,
        "zb-h2": 2 * p - 1,
        "v-half": (p + 2) // 2,
        "v-min": (p + 4) // 3,
        "dualpipe": p + 1,
        "dualpipe-v": p + 0.5,
    }.get(name, p)


def instructions(table, rank, turns):
    """What a rank's host does. With `turns`, a pair's F ends only after its B has started."""
    receives, steps = program(table, rank)
    yield from (("post", taker, peer) for taker, peer in receives)
    for index, step in enumerate(steps):
        for waiting in steps[index : index + 1 + (turns and step.paired)]:
            if waiting.action in table.source:
                yield "wait", waiting.action, None
            yield from (("wait", taker, None) for taker in waiting.settle)
        if step.result:
            yield ("keep" if step.result.peer == rank else "post", *step.result)
        yield from (("post", taker, peer) for taker, peer in step.receives)


def finishes_when_sends_block(table, turns):
    """Each rank has one queue, and a message passes only while it is at the head of both ends' queues."""
    hosts = [deque(instructions(table, rank, turns)) for rank in range(table.ranks)]
    queues, delivered, moved = [deque() for _ in hosts], set(), True
    while moved:
        moved = False
        for rank, (host, queue) in enumerate(zip(hosts, queues, strict=True)):
            while host and (host[0][0] != "wait" or host[0][1] in delivered):
                verb, taker, peer = host.popleft()
                queue += [(taker, peer)] * (verb == "post")
                delivered |= {taker} if verb == "keep" else set()
                moved = True
            while queue and (other := queues[queue[0][1]]) and other[0] == (queue[0][0], rank):
                delivered.add(queue.popleft()[0])
                other.popleft()
                moved = True
    return not any(hosts) and not any(queues) and delivered == set(table.source)


def most_sends_held(table, rank):
    held, most = set(), 0
    for step in program(table, rank).steps:
        held -= set(step.settle)
        held |= {step.result.taker} if step.result and step.result.peer != rank else set()
        most = max(most, len(held))
    return most


@pytest.mark.parametrize("name", registry.NAMES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_every_table_keeps_its_memory_and_finishes_when_sends_block(name, data):
    p = data.draw(st.integers(1, 4)) * 2 if name == "dualpipe" else data.draw(st.integers(1, 7))
    m = data.draw(st.integers(1, 20))
    v = data.draw(st.integers(1, 3)) if name in ("interleaved", "auto") else None
    placement = registry.layout(name, p, v)
    costs = Costs(*(data.draw(TIMES | st.tuples(*[TIMES] * len(placement))) for _ in "FIW"), data.draw(TIMES))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "MAX_TRIALS", 8)
        patch.setattr(auto, "search", auto.search.__wrapped__)
        table = registry.build.__wrapped__(name, p, m, v, costs=costs)
    # That it is complete and respects its dependencies is checked when a table is made.
    assert (table.placement, table.microbatches, table.trains) == (placement, m, True)
    assert memory(table) <= bound(name, p, m, v or 1)
    for each, turns in ((table, False), (table, True), (table.forward_only(), False)):
        assert finishes_when_sends_block(each, turns)
        assert max(most_sends_held(each, rank) for rank in range(p)) <= SENDS_IN_FLIGHT + 1


def test_the_replay_catches_ranks_that_both_send_first(monkeypatch):
    def late_receives(table, rank, ordered=program):
        steps = ordered(table, rank).steps
        needs = [[(s.action, table.rank_of[a])] if (a := table.source.get(s.action)) else [] for s in steps]
        return needs[0], [s._replace(receives=n) for s, n in zip(steps, [*needs[1:], []], strict=True)]

    monkeypatch.setitem(globals(), "program", late_receives)
    assert not finishes_when_sends_block(registry.build("1f1b", 2, 4), turns=False)


@pytest.mark.parametrize("p", [2, 3, 4, 8])
@pytest.mark.parametrize("costs", [(1, 1, 1), PROFILES[0][2:5], PROFILES[5][2:5]])
def test_bubbles_meet_the_closed_forms(p, costs):
    f, i, w = costs
    b, m = i + w, 4 * p

    def bubble(name, v=None, steady=False):
        table = registry.build(name, p, m, v)
        stage = Costs(*costs).scaled(p / table.stages)
        return period(table, stage) - m * (f + b) if steady else simulate(table, stage).bubble

    assert bubble("gpipe") == bubble("1f1b") == (p - 1) * (f + b)
    assert bubble("interleaved", 4) == (p - 1) * (f + b) / 4
    assert bubble("zb-h1") == (p - 1) * (f + b - 2 * w)
    assert bubble("zb-h2", steady=True) == (p - 1) * (f + b - 3 * w)
    assert bubble("dualpipe-v") <= (p - 1) * (f + b + b - 3 * w) / 2
    assert p % 2 or bubble("dualpipe") <= (p / 2 - 1) * (f + b + b - 3 * w)
    if f == i == w:
        assert bubble("zb-v", steady=True) == 0
        assert bubble("v-half") <= bubble("1f1b") / 2
        assert bubble("v-min") <= 2 / 3 * p * (f + b)


@pytest.mark.parametrize(
    ("name", "twin"),
    [("interleaved", "Interleaved1F1B"), ("zb-v", "ZBVZeroBubble"), ("dualpipe-v", "DualPipeV")],
)
def test_as_good_as_upstreams_table(name, twin):
    for p, m in ((2, 4), (3, 9), (8, 24)):
        ours, theirs, costs = registry.build(name, p, m), upstream_table(twin, p, m), Costs(10, 9, 5, hop=1)
        assert (simulate(ours, costs).time, memory(ours)) == (simulate(theirs, costs).time, memory(theirs))


def test_interleaved_moves_from_depth_first_to_breadth_first():
    tables = [registry.build("interleaved", 4, 12, depth=depth) for depth in (4, 6, 12)]
    assert [memory(table) for table in tables] == [5.5, 6.5, 9.5]
    assert [action.stage for action in tables[-1].actions(0)[:13]] == [0] * 12 + [4]
    for m in range(4, 20):
        for depth in range(4, m + 2):
            assert simulate(registry.build("interleaved", 4, m, 3, depth=depth)).bubble == 3 * 3


def test_dualpipe_v_pairs_on_one_rank():
    assert sum(isinstance(cell, Pair) for cell in registry.build("dualpipe-v", 1, 4).rows[0]) == 5


def test_timelines():
    tables = {name: registry.build(name, 4, 8) for name in registry.NAMES}
    pictures = [f"{name}\n{picture.text(simulate(table), 100)}" for name, table in tables.items()]
    assert_expected_inline(
        "\n".join(pictures),
        """\
gpipe
0 F0 F1 F2 F3 F4 F5 F6 F7 ..........................B0    B1    B2    B3    B4    B5    B6    B7
1 ...F0 F1 F2 F3 F4 F5 F6 F7 ..................B0   B1    B2    B3    B4    B5    B6    B7    ......
2 ......F0 F1 F2 F3 F4 F5 F6 F7 .........B0    B1   B2    B3    B4    B5    B6    B7    ............
3 .........F0 F1 F2 F3 F4 F5 F6 F7 B0    B1    B2   B3    B4    B5    B6    B7    ..................
1f1b
0 F0 F1 F2 F3 ..................B0    F4 B1    F5 B2   F6 B3    F7 B4    ...B5    ...B6    ...B7
1 ...F0 F1 F2 ............B0    F3 B1    F4 B2    F5B3    F6 B4    F7 B5    ...B6    ...B7    ......
2 ......F0 F1 ......B0    F2 B1    F3 B2    F4 B3   F5 B4    F6 B5    F7 B6    ...B7    ............
3 .........F0 B0    F1 B1    F2 B2    F3 B3    F4 B4   F5 B5    F6 B6    F7 B7    ..................
interleaved
0 F0FF2F3f0ff2f3FF5F6.....b0  Fb1  .f4b2  fb3  fB0  f7B1 B2 ..B3  .b4  .b5  ..b6 ..b7 B4  B5 B6  B7
1 ..FF1F2F3ff1f2fF4....b0 F5b1 F6b2 F7b3  fB0  fB1  f6B2 f7B3 ..b4 ..b5 ..b6  .b7  B4 B5  B6 B7  ...
2 ...F0F1F2Ff0f1f..b0  fb1  F4b2 F5b3 F6B0 F7B1 f4B2  fB3  fb4  f7b5 ..b6 ..b7 B4  B5 B6  B7 .......
3 .....F0F1FF3f0b0 f1b1 f2b2  fb3  FB0  F5B1 F6B2 F7B3 f4b4 f5b5  fb6  fb7  B4 B5  B6 B7  ..........
zb-h1
0 F0 F1 F2 F3 .........B0    F4 B1    F5 B2    F6 B3    F7 B4    B5    B6    B7
1 ...F0 F1 F2 ......I0 F3 I1 W0 F4 I2 W1 F5 I3 W2 F6 I4 W3 F7 I5 W4 I6 W5 I7 W6 W7
2 ......F0 F1 ...I0 F2 I1 F3 I2 W0 F4 I3 W1 F5 I4 W2 F6 I5 W3 F7 I6 W4 I7 W5 W6 W7
3 .........F0 I0 F1 I1 F2 I2 F3 I3 W0 F4 I4 W1 F5 I5 W2 F6 I6 W3 F7 I7 W4 W5 W6 W7
zb-h2
0 F0 F1 F2 F3 F4 F5 F6 B0    F7 B1    B2    B3    B4    B5    B6    B7    .........
1 ...F0 F1 F2 F3 F4 I0 F5 I1 F6 I2 W0 F7 I3 W1 I4 W2 I5 W3 I6 W4 I7 W5 W6 W7 ......
2 ......F0 F1 F2 I0 F3 I1 F4 I2 F5 I3 F6 I4 W0 F7 I5 W1 I6 W2 I7 W3 W4 W5 W6 W7 ...
3 .........F0 I0 F1 I1 F2 I2 F3 I3 F4 I4 F5 I5 F6 I6 W0 F7 I7 W1 W2 W3 W4 W5 W6 W7
zb-v
0 F0F1F2F3F4F5Ff0i0w0f1i1w1f2i2w2f3i3w3FB0  f4i4w4B1  f5i5w5B2 f6i6w6B3  f7i7w7B4  B5  B6 B7  ......
1 ..F0F1F2F3F4fF5f1i0w0f2i1w1f3i2w2F6I0Wf4i3w3F7I1W1f5i4w4I2W2fi5w5I3W3f7i6w6I4i7I5W4I6WI7W6w7W7....
2 ....F0F1F2f0Ff1F4f2i0w0f3i1w1F5I0W0f4iw2F6I1W1f5i3w3F7I2W2f6iw4I3W3f7i5w5I4i6I5i7I6W4IW5w6w7W6W7..
3 ......F0f0F1fF2f2F3f3i0w0F4I0W0f4i1w1FI1W1f5i2w2F6I2W2f6i3w3FI3W3f7i4w4I4i5I5i6I6i7I7Ww5w6w7W5W6W7
v-half
0 F0F1FF3F4....f0iw0....f1iw1....f2iI0w2f3i3W0FI1w3f4i4WF6I2w4f5i5WF7I3w5f6iI4W3w6f7iI5W4I6w7W5WB7
1 ..F0FF2F3F4f0...i0w0f1...i1w1f2I0Wi2f3I1w2i3WF5f4w3I2iW2F6f5w4I3iW3F7f6w5Ii6W4f7w6Ii7I6W5w7W6IW7..
2 ....FF1F2f0F3f1...i0w0f2IW0i1F4w1fI1i2W1w2..fi3F5I2w3Wf5i4F6I3w4Wf6i5F7I4wW4f7i6I5wI6i7W5W6I7wW7..
3 .....F0f0F1f1F2f....i0I0wF3W0i1f3Iw1F4i2W1f4Iw2i3F5W2fI3w3i4F6W3fI4w4i5F7Wf7I5w5i6IW5w6i7I7W6wW7..
v-min
0 F0FF2......f0i0w.......f1iI0wF3W0fi2I1wF4Wf3i3Iw3F5Wf4i4Iw4FW3f5iI4w5FW4f6iI5wW5..fi7I6wW6.....B7
1 ..FF1F2...f....iw0...f1I0Wi1w..f2FI1i2Ww2fF4I2iW2w3fF5I3iW3wf5F6Ii5W4wf6F7Ii6Ww6f7.I6i7Ww7...I7W..
2 ...F0F1Ff0......i0w0fI0W0...if2w1IF3W1if3wI2F4Wi3f4wI3F5Wi4fw4I4FW4i5fw5I5FW5if7w6IW6..iw7.I7W7...
3 .....F0fF1f.......i0Iw0F2Wf2.i1I1wW1F3fi2Iw2W2Ff4i3Iw3W3Ff5iI4w4WF6f6iI5w5WF7fi6I6wW6...i7Iw7W7...
dualpipe
0 F0 F2 F4 f1 i1 w1 f3 F6 b3    f5 B0    b5    f7 ...B2    b7    I4 W4 I6 W6
1 ...F0 f1 F2 f3 F4 b1    f5 B0    F6 b3    f7 B2    b5    B4    i7 I6 w7 W6
2 ...f1 F0 f3 F2 f5 B0    F4 b1    f7 B2    F6 b3    B4    b5    I6 i7 W6 w7
3 f1 f3 f5 F0 I0 W0 F2 f7 B2    F4 b1    B4    F6 ...b3    B6    i5 w5 i7 w7
dualpipe-v
0 F0F1F2F3F4F5Ff0i0w0f1i1w1f2i2w2f3F7b3 f4B0  b4  f5..B1  b5  f..B2  b6  f7..B3  b7  I4WI5W5I6W6I7W7
1 ..F0F1F2F3F4fF5f1i0w0f2i1w1f3F6b2  f4B0 F7b3  f5B1  b4  f6..B2 b5  f7..B3  b6  B4  i7Iw7I6W5I7W6W7
2 ....F0F1F2f0Ff1F4f2i0w0f3F5b1  f4B0  Fb2  f5B1  F7b3  f6B2  b4 f7..B3  b5  B4  b6  I5iI6W5I7w7W6W7
3 ......F0f0F1fF2f2F3f3F4b0  f4B0  F5b1 f5B1  F6b2  f6B2  F7b3 f7B3  b4  B4  b5  B5  i6Ii7I7w6W6w7W7
auto
0 F0F1F2F3F4F5Ff0i0w0f1i1w1f2i2w2f3i3w3FB0  f4i4w4B1  f5i5w5B2 f6i6w6B3  f7i7I4w7I5W4I6WI7W6W7......
1 ..F0F1F2F3F4fF5f1i0w0f2i1w1f3i2w2F6I0Wf4i3w3F7I1W1f5i4w4I2i5fW2w5I3i6f7W3I4i7I5w6I6W4Iw7W5W6W7....
2 ....F0F1F2f0Ff1F4f2i0w0f3i1w1F5I0W0f4iw2F6I1W1f5i3w3F7I2W2f6ii5I3w4f7i6I4w5I5i7I6W3I7wW4W5w7W6W7..
3 ......F0f0F1fF2f2F3f3i0w0F4I0W0f4i1w1FI1W1f5i2w2F6I2W2f6i3w3FI3W3f7i4I4i5I5i6I6i7I7w4Ww5W5w6W6w7W7""",
    )
