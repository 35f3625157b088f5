# ruff: noqa: E501  (expected messages stand on one line)
import gzip
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.train.corpora import BYTES, Documents, files, packed, records_of, texts
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D
from torch_5d.train.data import Readers, Stream
from torch_5d.train.data.corpus import open_corpus
from torch_5d.train.data.encoder import Encoder
from torch_5d.train.data.sources import lines
from torch_5d.train.data.tokenizer import byte_level


def test_documents_are_packed_with_positions_that_restart():
    (batch,) = packed(Documents(["abc", "defgh"]), 6).batches(3)
    assert [BYTES.decode(row) for row in batch["input_ids"].tolist()] == ["abcde", "fgh"]
    assert batch["input_ids"][0, 3] == batch["input_ids"][1, 3] == BYTES.end[0]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 1]]
    counted = batch["labels"] != -100
    assert counted.int().tolist() == [[0, 1, 1, 1, 0, 1], [0, 1, 1, 1, 0, 0]]
    assert torch.equal(batch["labels"][counted], batch["input_ids"][counted])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.text("abé", min_size=1, max_size=30), min_size=1), st.integers(2, 9), st.integers(1, 4))
def test_the_global_batch_does_not_depend_on_the_number_of_ranks(documents, length, size):
    data = packed(Documents(documents), length)
    shares = [data.batches(2, rank, size) for rank in range(size)]
    seen = []
    for whole, *parts in zip(data.batches(2 * size), *shares, strict=True):
        for key, value in whole.items():
            assert torch.equal(torch.cat([part[key] for part in parts]), value)
        seen += whole["input_ids"].flatten().tolist()
    assert BYTES.decode(seen) == "".join(documents)


def test_ranks_share_the_tokenising_and_meet_a_bad_record_together(monkeypatch):
    size, calls, encode = 8, [], Encoder.__call__
    data = packed(Documents([f"{i:031}" for i in range(1024)] + [{"text": ["a"]}]), 32)
    wanted = Stream(data).take(1024)["input_ids"]
    monkeypatch.setattr(Encoder, "__call__", lambda *a, **k: calls.append(1) or encode(*a, **k))
    barrier, posted = threading.Barrier(size, timeout=30), [None] * size

    def rank(index):
        def total(numbers):
            posted[index] = numbers
            barrier.wait()
            sums = [sum(column) for column in zip(*posted, strict=True)]
            barrier.wait()
            return sums

        stream = Stream(data, Readers(index, size, total))
        mine = stream.take(1024, size - 1 - index, size)["input_ids"]
        with pytest.raises(InputError, match="must be Unicode text"):
            stream.take(1, index, size)
        return mine

    with ThreadPoolExecutor(size) as pool:
        assert torch.equal(torch.cat(list(pool.map(rank, range(size)))[::-1]), wanted)
    assert len(calls) <= 2 * 1024 + size + 1  # Each rank alone would make 1,024.


def test_training_data_starts_over():
    batch = next(packed(Documents(["ab"]), 4, repeat=True).batches(3))
    assert [BYTES.decode(row) for row in batch["input_ids"].tolist()] == ["aba", "bab", "ab"]


def test_a_long_text_file_is_one_document(tmp_path, monkeypatch):
    text = "one\ntwo\n\nthree\nfour"
    (tmp_path / "a.txt").write_text(text)
    monkeypatch.setattr(lines, "PIECE", 4)
    assert len(texts(files(tmp_path))) > 2
    (batch,), (wanted,) = (packed(source, 8).batches(3) for source in (files(tmp_path), Documents([text])))
    torch.testing.assert_close(batch, wanted)


def test_folders_globs_and_files_as_people_save_them(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.TXT").write_bytes("\ufeffé\r\nb\r\n".encode())
    (tmp_path / "b[1].jsonl").write_bytes(
        '\ufeff{"text": "c\u2028d"}\r\n\r\n{"text": ""}\r\n{"text": "e"}'.encode()
    )
    (tmp_path / "deep/c.json.gz").write_bytes(gzip.compress(b'{"id": 1, "text": "f"}\n'))
    for stray in ("README.md", ".hidden.txt", "picture.png"):
        (tmp_path / stray).write_text("not data")
    assert texts(files(tmp_path)) == ["é\nb\n", "c\u2028d", "e", "f"]
    assert texts(files(tmp_path / "b[1].jsonl")) == ["c\u2028d", "e"]
    assert texts(files(tmp_path / "**/*.json*")) == ["c\u2028d", "e", "f"]


def test_bad_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lines, "MAX_LINE", 50)
    good = b'{"text": "a"}\n\n'
    messages = []
    for name, content in {
        "cut.jsonl": good + b'{"text": "a\n',
        "array.json": b'[{"text": "a"},\n{"text": "b"}',
        "comma.json": b'[{"text": "a"},\n\n{"text": "b",}]',
        "cells.csv": b"id,text\n1,a\n2,b,c",
        "quote.csv": b'text\na\n"b\nc',
        "string.jsonl": b'"a"',
        "key.jsonl": good + b'{"content": "a"}',
        "list.jsonl": good + b'{"text": ["a"]}',
        "surrogate.jsonl": good + rb'{"text": "\ud800"}',
        "latin1.txt": b"a\n\xe9",
        "utf16.txt": "a".encode("utf-16-le"),
        "long.jsonl": good + b"a" * 60,
        "cut.txt.gz": gzip.compress(b"abc")[:-9],
        "empty.txt": b" \n",
        "table.xlsx": b"a",
        "vocabulary.jsonl": good + b'{"text": "a b"}',
    }.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError) as caught:
            next(packed(files(name), 64, repeat=True, vocab_size=200).batches(1))
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
cut.jsonl:3: not JSON (Invalid control character at: column 12). Each line must be one whole object.
array.json:2: the array does not end. The file is cut short.
comma.json:3: not JSON (Expecting property name enclosed in double quotes), or a record of more than 50 characters.
cells.csv:3: not CSV (3 cells under a header of 2). Put a cell in quotes if it holds ',', a line break or a quote, and double its own quotes.
quote.csv:3: not CSV (unexpected end of data). Put a cell in quotes if it holds ',', a line break or a quote, and double its own quotes.
string.jsonl:1: each record must be one object, such as {"text": "..."}.
key.jsonl:3: no 'text' among ['content']. Name the text's key in torch_5d.text_key.
list.jsonl:3: 'text' must be Unicode text, not ["a"].
surrogate.jsonl:3: 'text' must be Unicode text, not "\\ud800".
latin1.txt:2: this is not UTF-8 text. Save the file as UTF-8.
utf16.txt:1: a NUL, as in UTF-16 or binary data. Use UTF-8 text.
long.jsonl:3: a line has at most 50 characters.
cut.txt.gz cannot be read: Compressed file ended before the end-of-stream marker was reached.
The training data holds no text.
training.dataset_path: table.xlsx is of no format that we read (.txt, .md, .rst, .jsonl, .ndjson, .json, .csv, .tsv, each also with .gz, .bz2, .xz, .zst, .zstd; .parquet, .pq, .arrow, .feather, .bin, .npy).
vocabulary.jsonl:3: token id 221 is outside the model's vocabulary of 200. Set torch_5d.config.vocab_size = 257, which grows the embedding.""",
    )


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, name):
    def peak(count):
        (tmp_path / name).write_text((json.dumps({"text": "word " * 200}) + "\n") * count)
        tracemalloc.start()
        try:
            assert sum(record.size for record in records_of(files(tmp_path))) >= 1000 * count
            next(packed(files(tmp_path), 64).batches(2))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.5 * peak(200)


def test_no_held_out_paragraph_is_trained_on():
    training, held_out = (
        {
            line
            for text in texts(open_corpus("training", name, "", Torch5D(), 257))
            for line in text.splitlines()
        }
        for name in ("pydoc", "pydoc_validation")
    )
    assert len(training) > 10 * len(held_out) > 0
    assert not training & held_out


def test_every_rank_learns_the_same_byte_pairs():
    source, text = (
        texts(open_corpus("training", "pydoc_validation", "", Torch5D(), 257)),
        "the object 🐍\r\n\t",
    )
    first, second = (byte_level(600, source) for _ in range(2))
    assert first.backend.to_str() == second.backend.to_str()
    assert first.backend.get_vocab_size() == 600
    assert len(first.encode(text)) < len(BYTES.encode(text)) == len(text.encode())
    assert first.decode(first.encode(text)) == text
