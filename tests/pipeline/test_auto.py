import pytest

from tests.pipeline.upstream import PROFILES, SCHEDULES, upstream_table
from torch_5d.pipeline import Costs
from torch_5d.pipeline.schedules import auto, registry
from torch_5d.pipeline.schedules.straight import looped
from torch_5d.pipeline.simulator import memory, remote_sources, simulate


@pytest.mark.parametrize("slower", [1, 4])
@pytest.mark.parametrize("profile", PROFILES[:-1], ids=str)
def test_with_twice_the_memory_of_1f1b_it_meets_the_floor(profile, slower):
    p, m, f, i, w, hop = profile
    table = auto.choose(p, m, Costs(f, i, w, slower * hop), 2 * p, 2)
    assert memory(table) <= 2 * p
    assert simulate(table).bubble <= 1.03 * (p - 1) * (f / 2 + slower * hop)


@pytest.mark.parametrize(
    ("p", "m", "share"), [(8, 24, Costs(*PROFILES[0][2:5], 2404)), (3, 6, Costs(2, 5, 1, 1))]
)
def test_no_table_that_fits_idles_less(p, m, share, monkeypatch):
    monkeypatch.setattr(auto, "MAX_TRIALS", 6)  # It must hold however short the search.
    tables = [upstream_table(name, p, m) for name in SCHEDULES]
    for name in set(registry.NAMES) - {"auto", "dualpipe"}:
        tables.append(registry.build(name, p, m, costs=share.scaled(p / len(registry.layout(name, p)))))
    for rival in tables:
        table = auto.choose.__wrapped__(p, m, share, memory(rival), rival.stages // p)
        assert memory(table) <= memory(rival)
        assert simulate(table).time <= simulate(rival, share.scaled(p / rival.stages)).time + 1e-6


def test_it_follows_each_stages_costs():
    costs = Costs((1, 1, 1, 1, 1, 0.1), (1, 1, 1, 1, 1, 3), (1, 1, 1, 1, 1, 0), hop=0.2)
    blind, informed = registry.build("auto", 3, 9), registry.build("auto", 3, 9, costs=costs)
    assert simulate(informed).time < min(
        simulate(t, costs).time for t in (blind, registry.build("zb-v", 3, 9))
    )


def test_dear_messages_mean_fewer_chunks():
    cheap, slow, dear = (auto.choose(3, 6, c, 6) for c in (Costs(), Costs(hop=3), Costs(overhead=0.3)))
    assert cheap.stages > slow.stages == dear.stages == 3
    assert len(remote_sources(cheap)) > len(remote_sources(dear))


def test_equal_inputs_give_equal_tables():
    first, second = (auto.search.__wrapped__(looped(3, 2), 7, Costs(3, 4, 1, 1), 2) for _ in range(2))
    assert first == second
