import pytest

from torch_5d import PlanError
from torch_5d.config.hardware import MeasuredCollective, presets
from torch_5d.planner import Hardware
from torch_5d.planner.cost.links import Group, Links
from torch_5d.planner.report import files


def test_presets():
    found = {name: Hardware.load(name.upper()) for name in presets()}
    peaks = {"a100": 312, "a100-40gb": 312, "b200": 2250, "h100": 989, "h200": 989, "h800": 989}
    assert {name: x.peak_tflops for name, x in found.items()} == peaks
    assert all(x.attention_tflops < x.matmul_tflops < x.peak_tflops for x in found.values())


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "ours.toml").write_bytes(b'\xef\xbb\xbfbase = "H200"\r\n\r\nnetwork_gb_per_s = 12.5\r\n')
    expected = vars(Hardware.load("h200")) | {"name": "ours", "network_gb_per_s": 12.5}
    assert Hardware.load(tmp_path / "ours.toml") == Hardware(**expected)


def test_a_file_comes_back_as_it_was_written(tmp_path):
    changes = {"name": 'a "b" \\ \n\x7f é', "measured": (MeasuredCollective("send", 2, 1, 30.0, 1.5),)}
    hardware = Hardware(**vars(Hardware.load("a100")) | changes)
    files.save(tmp_path / "x.toml", files.as_toml(["A note."], hardware.as_dict()))
    assert Hardware.load(tmp_path / "x.toml") == hardware


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory_gib = 24", "It lacks peak_tflops"),
        ('base = "h10"', "Did you mean 'h100'"),
        ('base = "h100"\nmemory_gb = 24', "Did you mean 'memory_gib'"),
        ('base = "h100"\nmatmul_tflops = 0', "matmul_tflops = 0"),
        ('base = "h100"\nnode_gb_per_s = nan', "node_gb_per_s = nan"),
        ('base = "h100"\noverlap = "high"', "from 0 to 1"),
        ('base = "h100"\ngpus_per_node = 2.5', "whole number"),
        ('base = "h100"\nmemory_gib = 2', "leaves nothing"),
        ('base = "h100"\nmeasured = 3', "as a \\[\\[measured"),
        ('base = "h100"\n[[measured]]\ncollective = "send"', "ranks = None"),
        ("base = ", "cannot be read as TOML"),
        ("#" * 2**21, "at most 1,048,576"),
    ],
    ids=range(12),
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "x.toml").write_text(text)
    with pytest.raises(PlanError, match=message):
        Hardware.load(tmp_path / "x.toml")


@pytest.mark.parametrize(
    ("ranks", "stride", "gpus", "nodes"),
    [
        (8, 1, 64, 1),
        (2, 4, 64, 1),
        (16, 1, 64, 2),
        (4, 4, 64, 2),
        (4, 16, 64, 4),
        (3, 1, 24, 2),
        (3, 1, 6, 1),
    ],
)
def test_the_nodes_that_a_group_touches(ranks, stride, gpus, nodes):
    assert Links(Hardware.load("h100"), gpus).nodes(Group(ranks, stride)) == nodes


def test_a_measurement_serves_groups_of_its_own_kind():
    plain = Hardware.load("h100")
    timed = Hardware(**vars(plain) | {"measured": (MeasuredCollective("all_gather", 4, 2, 1000.0, 2.0),)})
    assert Links(timed, 8).seconds("all_gather", 1e9, Group(4, 2)) == pytest.approx(0.501)
    assert Links(timed, 8).seconds("all_gather", 1e9, Group(4, 1)) == pytest.approx(1 / 367 + 3e-6)
