"""That every part of `make gpu-check` runs, at a tiny size on a CPU, and that it can fail."""

import contextlib
import json
import os
import signal
import sys
import time
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import benchmarks.gpu.__main__ as program
from benchmarks.gpu import models, offload, speed, suites
from benchmarks.gpu.compare import worst_error

FEWEST = {"kernels": 50, "attention": 40, "steps": 18, "speed": 5, "ranks-2": 20, "ranks-4": 18, "ring": 3}
FEWEST["offload"] = 11
REPEATS = ("ranks-4", "tests-2", "tests-4")  # They only run what other tests do.


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs it, and gives its status and its records."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "fp8"))])  # for torchao
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))

    def run(*words):
        fixed = ["--device", "cpu", "--small", "--out", str(tmp_path), "--wheels", str(tmp_path)]
        status = program.main([*fixed, *words])
        return status, [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=[pytest.mark.long] * (part in REPEATS)) for part in program.PARTS]
)
def test_a_part_passes_on_a_cpu(check, part):
    status, records = check(part)
    assert [record for record in records if "result" not in record] == []
    assert status == 0 and len(records) >= FEWEST.get(part, 1)


@pytest.mark.slow
@pytest.mark.parametrize("body, status", [("pass", 0), ("1 / 0", 1), ("pytest.skip()", 1)])
def test_a_suite_passes_only_if_all_its_tests_do(check, monkeypatch, tmp_path, body, status):
    assert all(Path(suites.ROOT, x.partition("::")[0]).exists() for xs in suites._TESTS.values() for x in xs)
    (file := tmp_path / "test_two.py").write_text(
        f"import pytest\ndef test_a(): pass\ndef test_b(): {body}\n"
    )
    monkeypatch.setitem(suites._TESTS, 2, [str(file)])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert check("tests-2", "--only", "test_")[0] == status


def test_a_batch_whose_route_rounding_could_change_is_passed_over():
    options = SimpleNamespace(small=True, device="cpu")
    plain, batch = models.build("mixtral", options), models.batch("packed", options)
    assert not models._has_a_tie(plain, batch, "cpu")
    router = plain.model.layers[1].mlp.gate
    router.weight.data[1] = router.weight.data[0]
    assert models._has_a_tie(plain, batch, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("fault, error", [("nan", "is off by inf"), ("scale", "is off by 0.05")])
def test_a_planted_fault_fails_it(check, fault, error):
    status, records = check("steps", "--only", "llama, packed", "--plant", fault)
    assert status == 1
    assert [error in record["failed"] for record in records] == [True, True]  # in bf16 and in fp32


@pytest.mark.slow
def test_fp8_without_torchao_fails(check, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:-1])
    status, (record,) = check("steps", "--only", "fp8")
    assert status == 1 and "needs torchao" in record["failed"]


@pytest.mark.parametrize(
    "spoil", [lambda x: x * torch.nan, lambda x: x.index_fill(0, torch.tensor(2), torch.inf), lambda x: x[:1]]
)
@pytest.mark.parametrize("exact", [torch.ones(3), torch.zeros(3)])
def test_what_is_no_number_or_has_another_shape_is_an_error_in_any_place(spoil, exact):
    with pytest.raises(AssertionError, match="second is off by inf"):
        worst_error({"first": (exact, exact), "second": (spoil(exact), exact), "third": (exact, exact)}, 0.1)


@pytest.mark.parametrize(
    "seconds, gib, passes", [(1.04, 9, True), (1.06, 9, False), (1.0, 10, False), (float("nan"), 9, False)]
)
def test_offloading_must_be_cheap_and_save_memory_on_an_h100(monkeypatch, seconds, gib, passes):
    runs = iter([{"seconds": [1] * 3, "memory_gib": 10}, {"seconds": [seconds] * 3, "memory_gib": gib}])
    monkeypatch.setattr(offload, "_measured", lambda *_, **__: next(runs))
    monkeypatch.setattr(offload.timing, "has_aims", lambda _: True)
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError, match="misses"):
        offload.cost(SimpleNamespace(small=False))


def test_mfu_counts_the_pairs_within_documents():
    config = {"hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"intermediate_size": 8, "vocab_size": 10}
    weights, pairs = 2 * (16 + 8 + 8 + 16 + 3 * 32) + 40, 6 + 3
    assert speed.flops(config, torch.tensor([[0, 1, 2, 0, 1]])) == 3 * (2 * weights * 5 + 2 * 4 * 4 * pairs)


def checks(options):
    """A part whose process dies, and then hangs."""
    return {
        "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "raises": lambda: 1 / 0,
        "hangs": lambda: time.sleep(600),
        "finds a wheel": lambda: __import__("packed").NAME,
    }


def with_time_to_start(module, options, deadline):
    return program.run_checks(module, options, deadline + 120)


@pytest.mark.slow
def test_checks_and_parts_survive_the_failure_of_others(check, monkeypatch, tmp_path):
    with zipfile.ZipFile(tmp_path / "packed-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("packed.py", "NAME = 'packed'")
    for name, module in (("missing", "no_such_module"), ("faulty", __name__)):
        monkeypatch.setitem(program.PARTS, name, partial(with_time_to_start, module))
    status, records = check("missing", "faulty", "--seconds", "4")
    assert status == 1
    assert [record.get("failed") or record["result"] for record in records] == [
        "ModuleNotFoundError: No module named 'no_such_module'",
        "The process of rank 0 died.",
        "ZeroDivisionError: division by zero",
        "It did not end in time.",
        "packed",
    ]
