"""That the benchmarks run and reckon rightly. No time is judged."""

import subprocess
import sys
from statistics import mean
from xml.etree import ElementTree

import pytest
from expecttest import assert_expected_inline

from benchmarks import busiest, real_batches
from benchmarks.step import contest, report
from benchmarks.step.cases import SUITE, Case


def test_a_peer_with_another_update_disagrees():
    assert not contest.disagreement([8.00001, 7.0], [8.0, 7.0], "fp32")
    assert contest.disagreement([8.0, 7.003], [8.0, 7.0], "fp32")
    assert contest.disagreement([8.1, 7.1], [8.0, 7.0], "bf16")


def test_a_row_is_against_the_fastest_peer_and_the_leanest():
    first = {
        name: {"memory": mib * 2**20, "sent": 72 * 2**20} for name, mib in (("ours", 5), ("a", 6), ("b<", 9))
    }
    row = report.Row(
        {
            "case": Case("wide", "tp", 2048, "bf16")._asdict(),
            "seconds": {"ours": [2, 2, 4], "a": [5, 5, 5], "b<": [3, 4, 5], "limit": [1.8, 1.8, 1.8]},
            "first": first,
            "loss_alone": {"stock": [2, 3], "fused": [1.2, 3]},
        }
    )
    assert_expected_inline(
        str(row),
        """| wide | tp | 2,048 | bf16 | loopback | b< | 1,024 | 1.50x (1.25 to 2.00) | 1.25x | 90% | 5 | 6 | 72 | 1.00x |""",
    )
    assert "1.50x  b<" in "".join(ElementTree.fromstring(report.chart([row])).itertext())


def test_each_model_meets_both_sizes_precisions_and_links():
    for model in ("smollm2", "wide", "moe", "long"):
        own = [case for case in SUITE if case.model == model and case.possible]
        assert len({x for case in own for x in (case.tokens, case.precision, *case.links)}) == 6


def test_real_batches_have_the_stated_shapes():
    assert real_batches.chat(8, 384, 50)["attention_mask"].float().mean() == pytest.approx(0.4, abs=0.01)
    ids = real_batches.answers(2, 8, 64, 500)["input_ids"].unflatten(0, (2, 8))
    assert (ids == ids[:, :1]).all(1).tolist() == [[True] * 48 + [False] * 16] * 2


def test_the_busiest_of_64_ranks_comes_within_a_tenth_of_the_mean():
    given, _, lent = (mean(x[0] for x in steps) for steps in busiest.count(*busiest.CASES[0], 4).values())
    assert given > 1.5 and lent < 1.1


@pytest.mark.long
@pytest.mark.parametrize("case", ["chat", "answers", "dp", "cp", "pp"])
def test_the_peers_train_as_we_do_on_real_batches(case):
    """The program raises if one does not."""
    command = [sys.executable, "-m", "benchmarks.step", "--real", case, "--rounds", "1"]
    assert "x (" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
