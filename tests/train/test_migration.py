"""A place in the data that release 0772fbe stored goes on at the same record."""

import json
from datetime import date, timedelta
from pathlib import Path

import pytest

from tests.train import stored_places
from tests.train.corpora import BYTES, files, packed
from torch_5d.train.data import DataChanged, Stream
from torch_5d.train.data.sources import lines

STORED = json.loads(stored_places.STORED.read_text())


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored_places.write_data()


def resumed(case, state=None):
    path, seed, _ = stored_places.CASES[case]
    tokenizer = stored_places.templated(BYTES)
    data = packed(files(path), stored_places.LENGTH, repeat=True, seed=seed, tokenizer=tokenizer)
    later = date.fromisoformat(STORED["date"]) + timedelta(40)
    return Stream(data.dated(later), state=state or STORED[case]["state"])


def text_of(batch):
    return BYTES.decode(batch["input_ids"].flatten().tolist())


@pytest.mark.parametrize(
    ("case", "said"),
    [
        *((case, False) for case in ("text", "shuffled text", "tokens", "a long line")),
        ("dated conversations", True),
    ],
)
def test_the_next_rows_are_those_that_the_release_would_have_given(case, said):
    stream = resumed(case)
    assert any("now read differently" in note for note in stream.notes()) == said
    for each in (resumed(case, stream.state()), stream):
        rows = {key: x.tolist() for key, x in each.take(2).items()}
        assert rows | {"state": STORED[case]["state"]} == STORED[case]


@pytest.mark.parametrize("case", ["before a held-out file", "in a held-out file", "shuffled splits"])
def test_a_held_out_file_trains_no_longer_and_the_epoch_loses_nothing_else(case):
    stream, text = resumed(case), ""
    assert "without splits/test.jsonl" in stream.notes()[0]
    for _ in range(20):
        text += text_of(stream.take(1))
        stream = resumed(case, json.loads(json.dumps(stream.state())))
    would_have = BYTES.decode([token for row in STORED[case]["input_ids"] for token in row])
    kept = [line for line in would_have.split(".")[1:-1] if not line.startswith("test")]
    assert "test" not in text and stream.epoch >= 2
    assert ".".join(kept) in text[:80]
    assert case != "in a held-out file" or text.startswith("train line 0.")


def test_a_place_within_a_record_that_is_now_read_in_parts(monkeypatch):
    monkeypatch.setattr(lines, "PIECE", 2)
    stream = resumed("text")
    for each in (resumed("text", stream.state()), stream):
        assert each.take(2)["input_ids"].tolist() == STORED["text"]["input_ids"]
    assert stream.state()["part"]


def test_a_record_that_is_now_read_in_another_way_says_so():
    stream = resumed("text beside messages")
    (note,) = stream.notes()
    assert "now read differently" in note and "both.jsonl:4" in note
    assert "q4answer 4" in text_of(stream.take(1))


@pytest.mark.parametrize("case", ["text", "in a held-out file", "dated conversations"])
def test_data_that_has_changed_since_is_still_refused(case):
    for path in Path().rglob("*.jsonl"):
        path.write_text(path.read_text().replace("line", "lime").replace("answer", "anzwer"))
    with pytest.raises(DataChanged):
        resumed(case)
