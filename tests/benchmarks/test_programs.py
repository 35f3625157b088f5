"""That the benchmarks run and reckon rightly. No time is judged."""

from xml.etree import ElementTree

from expecttest import assert_expected_inline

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
