import dataclasses
import random

import pytest

from tests.planner.support import LLAMA_8B, LLAMA_70B, PLAIN, SMALL
from torch_5d import PlanError, planner
from torch_5d.config.options import PINS
from torch_5d.pipeline import simulator
from torch_5d.planner.families import shape_of
from torch_5d.planner.layout import Workload
from torch_5d.planner.search.best_first import Search
from torch_5d.planner.search.pins import Pins

H100 = planner.Hardware.load("h100")
MOE = SMALL | {"model_type": "mixtral", "tie_word_embeddings": True}
JOB = {"gpus": 16, "seq_len": 4096, "global_batch": 32}


def search(config, hardware=H100, pins=None, **job):
    return Search(Workload(shape=shape_of(config, ""), hardware=hardware, **JOB | job), Pins(**pins or {}))


def every(found):
    sharded = (x._replace(zero=zero) for x in found.batches() for zero in found.space.zeros(x))
    return [x for layout in sharded for one in found.scheduled(layout) for x in found.space.offloads(one)]


@pytest.mark.parametrize("gib", [80, 1.3])
def test_it_finds_what_trying_everything_finds(gib):
    hardware = dataclasses.replace(H100, memory_gib=gib, reserved_gib=0, gpus_per_node=2)
    found = search(SMALL, hardware, {"cp": 1}, gpus=4, global_batch=4)
    estimates = [found.estimator.estimate(layout) for layout in every(found)]
    roomy = [x.step_seconds for x in estimates if x.memory_gib <= hardware.safe_gib]
    assert found.best(1)[0].step_seconds == pytest.approx(min(roomy))
    assert gib == 80 or not min(estimates, key=lambda x: x.step_seconds).fits


def test_it_leaves_room_for_fragmentation_unless_nothing_else_fits():
    def fastest(gib, **pins):
        hardware = dataclasses.replace(H100, memory_gib=gib, reserved_gib=0)
        return search(SMALL, hardware, pins, gpus=4, global_batch=4).best(1)[0]

    free = fastest(80)
    tight = 1.01 * free.memory_gib
    assert fastest(tight).memory_gib <= 0.95 * tight
    pinned = fastest(tight, **{key: getattr(free, key) for key in PINS})
    assert pinned.fits
    assert "fragmentation" in pinned.warnings[0]
    assert not free.warnings


def test_windows_are_priced_at_the_variable_length_kernels_rate():
    def seconds(config, share):
        hardware = dataclasses.replace(H100, varlen_share=share, block_us=0)
        return search(config, hardware, PLAIN | {"dp": 16}).best(1)[0].step_seconds

    windowed = SMALL | {"model_type": "mistral", "sliding_window": 1024}
    assert seconds(windowed, 0.5) > seconds(windowed, 1.0)
    assert seconds(SMALL, 0.5) == seconds(SMALL, 1.0)


def test_so_are_a_recipes_packed_rows():
    packed, apart = (
        planner.plan("llama3-8b-128k", overrides={"torch_5d.packing": x}).layouts[0] for x in (True, False)
    )
    assert packed.step_seconds > 1.2 * apart.step_seconds


@pytest.mark.parametrize(("pins", "factor"), [({"dp": 2}, 1), ({"tp": 2}, 1.5), ({"dp": 2, "zero": 3}, 1.9)])
def test_a_slow_host_sets_the_pace(pins, factor):
    hardware = dataclasses.replace(H100, block_us=1e6, jitter=0)
    pins = PLAIN | {"dp": 1} | pins
    (found,) = search(SMALL, hardware, pins, gpus=2, global_batch=pins["dp"]).best(1)
    assert found.step_seconds == pytest.approx(SMALL["num_hidden_layers"] * factor, rel=0.01)


@pytest.mark.parametrize("config", [SMALL, MOE])
def test_the_screen_errs_low(config):
    found = search(config, gpus=4, global_batch=16)
    for layout in random.Random(0).sample(every(found), 80):
        exact = found.estimator.estimate(layout)
        assert found.bounds.memory(layout, found.bounds.state(layout)) <= exact.memory_gib * 2**30, layout
        assert found.bounds.host(layout) <= exact.host_gib * 2**30, layout
        assert found.bounds.seconds(layout, found.bounds.priced(layout)) <= 1.05 * exact.step_seconds, layout


@pytest.mark.parametrize(
    ("schedule", "chunks"), [("1f1b", 1), ("interleaved", 3), ("zb-v", 2), ("dualpipe", 2)]
)
def test_a_long_step_is_as_if_simulated_whole(schedule, chunks):
    pins = PLAIN | {"pp": 4, "dp": 1, "schedule": schedule, "chunks": chunks}
    found = search(LLAMA_8B, pins=pins, gpus=4, global_batch=50)
    step = found.estimator.step(found.leanest())
    whole = simulator.simulate(step.stages.table(50), step.costs())
    assert step.pipeline() == pytest.approx(whole.time, rel=0.01)


def test_layouts_fit_reach_the_batch_and_come_fastest_first():
    layouts = planner.plan(LLAMA_8B, **JOB).layouts
    assert len({(x.pp, x.dp, x.cp, x.tp) for x in layouts}) == 10
    assert [x.step_seconds for x in layouts] == pytest.approx(sorted(x.step_seconds for x in layouts))
    for x in layouts:
        assert x.fits
        assert x.memory_gib == pytest.approx(sum(x.memory.values()))
        assert x.step_seconds == pytest.approx(sum(x.seconds.values()))
        assert (x.pp * x.dp * x.cp * x.tp, x.dp * x.micro_batch * x.microbatches) == (16, 32)
        (pinned,) = planner.plan(LLAMA_8B, **JOB, **{key: getattr(x, key) for key in PINS}).layouts
        assert pinned.as_dict() == x.as_dict()


@pytest.mark.parametrize(
    "pin",
    [
        {"pp": 8},
        {"dp": 2},
        {"cp": 4},
        {"tp": 8},
        {"ep": 8},
        {"zero": 2},
        {"schedule": "dualpipe"},
        {"chunks": 3},
        {"micro_batch": 4},
        {"recompute": "full"},
        {"dp_replicate": 2},
        {"expert_tp": 2},
    ],
)
def test_a_pin_holds(pin):
    layouts = planner.plan(MOE, gpus=8, seq_len=512, global_batch=8, top=2, **pin).layouts
    assert [{key: getattr(x, key) for key in pin} for x in layouts] == [pin, pin]


def test_nothing_fits():
    job = {"seq_len": 8192, "global_batch": 64, "top": 1, "offload_weights": False}
    report = planner.plan(LLAMA_70B, gpus=8, **job)
    assert (report.layouts, report.closest.fits, report.gpus_needed) == ([], False, 16)
    assert "GiB over" in report.explanation[0]
    assert planner.plan(LLAMA_70B, gpus=16, **job).layouts[0].fits


def test_a_layout_that_is_all_pinned_is_reported_though_it_cannot_fit():
    report = planner.plan(LLAMA_70B, **JOB, **PLAIN | {"dp": 16, "zero": 0})
    assert [x.fits for x in report.layouts] == [False]
    assert report.gpus_needed is None
    assert "More GPUs would not help" in report.explanation[-1]


def test_rows_that_do_not_divide():
    def step(rows, micro_batch):
        pins = PLAIN | {"dp": 2, "micro_batch": micro_batch}
        return planner.plan(LLAMA_8B, gpus=2, seq_len=2048, global_batch=rows, **pins).layouts[0]

    assert step(8, 2).step_seconds < step(10, 4).step_seconds < step(12, 3).step_seconds
    assert step(10, 4).memory_gib == step(12, 3).memory_gib
    assert "does not divide the 7 sequences" in step(7, 1).warnings[0]
    with pytest.raises(PlanError, match="No layout of 13 GPUs"):
        planner.plan(SMALL, gpus=13, seq_len=8, global_batch=2)


@pytest.mark.parametrize(("ep", "warns"), [(8, False), (16, True), (64, False), (128, True)])
def test_routings_nodes_should_be_real_ones(ep, warns):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
    report = planner.plan(config, gpus=128, seq_len=4096, global_batch=128, **PLAIN | {"dp": 128, "ep": ep})
    assert any("Routing has 8 nodes of experts" in warning for warning in report.warnings) == warns
