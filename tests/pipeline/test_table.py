import pytest
from expecttest import assert_expected_inline

from tests.pipeline.upstream import SCHEDULES, upstream_table
from torch_5d.core.errors import PlanError
from torch_5d.pipeline import Costs, Table, simulator
from torch_5d.pipeline.schedules import registry


def refusals(*calls):
    lines = []
    for call in calls:
        with pytest.raises(PlanError) as error:
            call()
        lines.append(str(error.value))
    return "\n".join(lines)


@pytest.mark.parametrize("name", registry.NAMES)
def test_csv_round_trip(name):
    table = registry.build(name, 4, 9)
    read = Table.from_csv(table.to_csv())
    assert (read, hash(read)) == (table, hash(table))


def test_idle_cells_messages_and_sharding_in_a_csv_are_skipped():
    text = "\ufeff0UNSHARD,0F0,0SEND_F0,, 0RECV_B0,0B0,0REDUCE_GRAD,0RESHARD\r\n,1F0,1I0,1W0\r\n\r\n"
    assert Table.from_csv(text).to_csv() == "0F0,0B0\n1F0,1I0,1W0\n"


def test_a_csv_as_spreadsheets_save_it():
    table = registry.build("dualpipe-v", 2, 4)
    text = table.to_csv()
    quoted = "\n".join(";".join(f'"{cell}"' for cell in line.split(",")) for line in text.splitlines())
    assert "OVERLAP" in text
    for saved in (
        *(text.replace(",", x) for x in (";", "\t", " , ")),
        quoted,
        text.lower(),
        f",,\n{text},,\n",
        f"sep=,\nMy 1F1B schedule,,\n\n{text}",
    ):
        assert Table.from_csv(saved) == table


@pytest.mark.parametrize("name", registry.NAMES)
def test_too_many_ranks_are_refused_before_any_work(name):
    with pytest.raises(PlanError, match="100000 pipeline ranks are over the limit of 256"):
        registry.build(name, 100_000, 1)


@pytest.mark.parametrize("name", SCHEDULES)
def test_upstreams_tables_are_read(name):
    table = upstream_table(name, 4, 8)
    assert (table.ranks, table.stages, table.microbatches, table.trains) == (4, 8, 8, True)


def test_illegal_tables_are_refused_with_the_reason():
    texts = [
        "",
        "0F0,0X0",
        "0F0,0B0,0F0",
        "0F0,0B0,0F2,0B2",
        "0F0,0I0",
        "0F0,0B0,0W0",
        "0F0,0B0\n1F0",
        "0F0,1B0\n1F0,0B0",
        "0B0,0F0",
        "0F0,0W0,0I0",
        "0F0,0B0,0F1,0B1\n1F1,1F0,1B0,1B1",
        "(0F0;0B0)OVERLAP_F_B",
        "(0F0;0F1)OVERLAP_F_B",
        "0F0\n0F1\n0F2",
        "0F0\n1UNSHARD\n1F0",
        "0F999999999",
    ]
    assert_expected_inline(
        refusals(*(lambda text=text: Table.from_csv(text) for text in texts)),
        """\
The table has no actions.
Rank 0 has '0X0', which is no action. Write them like 0F3, 2B1, 7I0, 7W0 or (0F7;7B3)OVERLAP_F_B.
0F0 appears a second time, on rank 0.
The table lacks 0F1.
The table has 0F0 and 0I0. After 0F0 it needs either 0B0, or 0I0 and 0W0.
The table has 0F0 and 0B0 and 0W0. After 0F0 it needs either 0B0, or 0I0 and 0W0.
The table has 1F0. After 1F0 it needs either 1B0, or 1I0 and 1W0.
The table has 0F0 on rank 0, 0B0 on rank 1. A backward pass runs where its forward pass ran.
The table cannot finish: rank 0 waits at 0B0 for 0F0.
The table cannot finish: rank 0 waits at 0W0 for 0I0.
The table cannot finish: rank 0 waits at 0B0 for 1B0; rank 1 waits at 1F1 for 0F1.
The table cannot finish: rank 0 waits at (0F0;0B0)OVERLAP_F_B for 0F0.
(0F0;0F1)OVERLAP_F_B is no pair: a pair is an F, then a B or an I.
Stage 0 is on ranks (0, 1, 2). A stage has at most two copies.
Rank 1 holds no stage. Give every row an action.
stages x microbatches = 1 x 1000000000 is over the limit of 262144. Use fewer.""",
    )


def test_illegal_counts_are_refused_with_the_way_out():
    build = registry.build
    assert_expected_inline(
        refusals(
            lambda: build("zbv", 2, 4),
            lambda: build("1f1b", 0, 4),
            lambda: build("1f1b", 2, 0),
            lambda: build("1f1b", 2, 4, 2),
            lambda: build("zb-v", 2, 4, 3),
            lambda: build("dualpipe", 3, 8),
            lambda: build("interleaved", 4, 8, depth=2),
            lambda: build("gpipe", 4, 8, depth=4),
            lambda: build("gpipe", 4, 8, memory=4),
            lambda: build("auto", 4, 8, memory=0.5),
            lambda: build("auto", 256, 1024),
            lambda: build("zb-h1", 4, 8, costs=Costs((1, 2, 3))),
            lambda: Costs(hop=-1),
            lambda: Costs(float("nan")),
        ),
        """\
There is no schedule 'zbv'. Did you mean 'zb-v'?
ranks=0 must be a whole number of at least 1.
microbatches=0 must be a whole number of at least 1.
1f1b holds 1 stage a rank, not chunks=2. Use chunks=1, or the schedule interleaved or auto.
zb-v holds 2 stages a rank, not chunks=3. Use chunks=2, or the schedule interleaved or auto.
dualpipe needs an even number of pipeline ranks, not 3. Use 2 or 4, or the schedule dualpipe-v.
depth=2 cannot fill 4 ranks. Use depth=4 or more.
depth=4 is a setting of the schedule interleaved, not of gpipe.
The schedule holds 8 activations, more than memory=4. Raise the limit, or use the schedule auto.
memory=0.5 does not hold one microbatch. Use memory=1 or more.
stages x microbatches = 512 x 1024 is over the limit of 262144. Use fewer.
The costs of F, I and W are for 3, 4 and 4 stages, but the schedule has 4. Give one number, or one a stage.
The cost hop=-1 must be between 0 and 1e+30.
The cost forward=nan must be between 0 and 1e+30.""",
    )


def test_simulator_on_a_worked_example():
    table = Table.from_csv("0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1I1,1W0,1W1")
    timeline = simulator.simulate(table, Costs((1, 2), 3, (1, 4), hop=10, overhead=0.5))
    assert [timeline.spans[action] for action in table.actions(0)] == [
        (0, 1.5),
        (1.5, 3),
        (27, 31),
        (32.5, 36.5),
    ]
    assert (timeline.ends, timeline.bubble) == ((36.5, 30.5), 36.5 - 18)
    assert (simulator.peaks(table), len(simulator.remote_sources(table))) == ([2, 2], 4)
