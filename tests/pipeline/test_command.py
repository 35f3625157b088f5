"""`torch-5d schedule`."""

import argparse
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from expecttest import assert_expected_inline

from torch_5d.cli import schedule
from torch_5d.pipeline import Table, picture, simulator
from torch_5d.pipeline.schedules import registry


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    parser = argparse.ArgumentParser()
    schedule.add_parser(parser.add_subparsers())

    def run(line, status=0):
        args = parser.parse_args(["schedule", *line.split()])
        assert args.run(args) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_report(command):
    assert_expected_inline(
        command("zb-h2 --ranks 3 --microbatches 6"),
        """\
zb-h2: 3 ranks, 3 stages, 6 microbatches, simulated

0 F0 F1 F2 F3 F4 B0    F5 B1    B2    B3    B4    B5    ......
1 ...F0 F1 F2 I0 F3 I1 F4 I2 W0 F5 I3 W1 I4 W2 I5 W3 W4 W5 ...
2 ......F0 I0 F1 I1 F2 I2 F3 I3 F4 I4 W0 F5 I5 W1 W2 W3 W4 W5

F forward  B backward  I input gradient  W weight gradient  . idle

one step          20, of which idle 10.0%
steady state      18, of which idle 0.0%
peak activations  5 (of 1/3 of the model)
messages          24
""",
    )


def test_costs_and_memory_are_for_a_ranks_share(command):
    scores = json.loads(
        command("auto --ranks 4 --microbatches 12 --chunks 2 --costs 4,4,2 --comm .25 --memory 8 --json")
    )
    assert (scores["time"], scores["bubble"]) == (12 * 10 + 3 * 2.25, 3 * 2.25)
    assert (scores["stages"], scores["messages"]) == (8, 2 * 6 * 12)
    assert scores["peak_activations"] <= 8


def test_a_written_table_reads_back_and_its_name_stays_text(command, tmp_path):
    text = command("dualpipe --ranks 4 --microbatches 8 --csv")
    assert Table.from_csv(text) == registry.build("dualpipe", 4, 8)
    (tmp_path / "<b>&.csv").write_text(text)
    assert command("<b>&.csv --csv --svg out.svg") == text
    words = [node.text for node in ElementTree.parse(tmp_path / "out.svg").iter() if node.text]
    assert any(word.startswith("<b>&.csv: 4 ranks") for word in words)
    assert sum(word.isdigit() for word in words) == len(Table.from_csv(text).rank_of)


def test_colour_changes_no_column():
    timeline = simulator.simulate(registry.build("zb-v", 2, 4))
    painted = picture.text(timeline, colour=True)
    plain = re.sub(r"\x1b\[[\d;]*m", "", painted)
    assert plain != painted
    assert [line.rstrip() for line in plain.splitlines()] == picture.text(timeline).splitlines()


def test_bad_input(command, tmp_path):
    (tmp_path / "own.csv").write_text("0F0,0F1,0B0,0B1")
    lines = [
        "1f1b",
        "zb-h3 --ranks 2 --microbatches 2",
        "auto --ranks 0 --microbatches 2",
        "auto --ranks 9999 --microbatches 9999",
        "auto --ranks 2 --microbatches 2 --memory nan",
        "auto --ranks 2 --microbatches 2 --depth 2",
        "1f1b --ranks 2 --microbatches 2 --costs 1,2",
        "1f1b --ranks 2 --microbatches 2 --costs 0,0,0",
        "1f1b --ranks 2 --microbatches 2 --comm inf",
        "1f1b --ranks 2 --microbatches 2 --svg no/such.svg",
        "missing.csv",
        "own.csv --ranks 2",
        "own.csv --memory 1",
    ]
    assert_expected_inline(
        "".join(command(line, status=2) for line in lines),
        """\
error: A schedule by name needs --ranks and --microbatches.
error: There is no schedule 'zb-h3'. Did you mean 'zb-h2'?
error: ranks=0 must be a whole number of at least 1.
error: ranks x microbatches x chunks = 9999 x 9999 x 1 is over the limit of 262144. Use fewer.
error: memory=nan does not hold one microbatch. Use memory=1 or more.
error: depth=2 is a setting of the schedule interleaved, not of auto.
error: --costs 1,2 must be three numbers F,I,W, as in --costs 2,2,1.
error: --costs are all 0. Give at least one a positive time.
error: The cost hop=inf must be between 0 and 1e+30.
error: Cannot write no/such.svg: No such file or directory.
error: Cannot read the schedule missing.csv: No such file or directory.
error: --ranks 2 does not match own.csv, which has 1. Leave it out.
error: The schedule holds 2 activations, more than memory=1. Raise the limit, or use the schedule auto.
""",
    )


def test_tables_need_no_torch():
    code = "import sys, torch_5d.pipeline.schedules.registry, torch_5d.pipeline.picture"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
