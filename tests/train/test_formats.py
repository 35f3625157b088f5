# ruff: noqa: E501  (expected messages stand on one line)
"""Every format gives the same rows, goes on from any place, and shuffles without losing a record."""

import bz2
import gzip
import json
import lzma
import struct

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from expecttest import assert_expected_inline

from tests.train.corpora import BYTES, Documents, files, packed
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D
from torch_5d.train.data import Stream, corpus, order
from torch_5d.train.data.sources import arrays, lines

TEXTS = [f"é{i}" + "x" * (i % 4) for i in range(8)]
IDS = [token for text in TEXTS for token in (*BYTES.encode(text), *BYTES.end)]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
RECORDS = ["a.jsonl", "saved.jsonl", "mac.jsonl", "a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "a.jsonl.zst"]
RECORDS += ["a.parquet", "ids.parquet", "parts", "on_disk", "repository"]
ARRAYS = ["a.bin", "a.npy", "headless.npy", "llm_c.bin", "megatron"]


def megatron_index(lengths, firsts=None):
    """Of int32 tokens."""
    firsts = range(len(lengths) + 1) if firsts is None else firsts
    tables = [
        np.array(lengths, "<i4"),
        4 * np.cumsum([0, *lengths[:-1]], dtype="<i8"),
        np.array(firsts, "<i8"),
    ]
    return (
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(firsts)) + b"".join(map(bytes, tables))
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    ids, half = np.array(IDS, "uint16"), JSONL.splitlines(keepends=True)
    for name, content in {
        "a.jsonl": JSONL,
        "saved.jsonl": "\ufeff".encode() + JSONL.replace(b"\n", b"\r\n\r\n").rstrip(),
        "mac.jsonl": JSONL.replace(b"\n", b"\r"),
        "a.jsonl.gz": gzip.compress(JSONL),
        "a.jsonl.bz2": bz2.compress(JSONL),
        "a.jsonl.xz": lzma.compress(JSONL),
        "a.jsonl.zst": pyarrow.compress(JSONL, "zstd", asbytes=True),
        "parts/0.jsonl": b"".join(half[:3]),
        "parts/1.jsonl": b"",
        "parts/2.jsonl": b"".join(half[3:]),
        "parts/dataset_info.json": b"{\n}",
        "parts/tokens.bin": b"the same again",
        "repository/train-0.jsonl": b"".join(half[:3]),
        "repository/train-1.jsonl": b"".join(half[3:]),
        "repository/test.jsonl": b'{"id": 1, "text": "held out"}',
        "a.txt": "\r\n".join(TEXTS).encode(),
        "a.bin": ids.tobytes(),
        "headless.npy": ids.tobytes(),
        "llm_c.bin": struct.pack("<3i1012x", 20240801, 7, len(ids)) + ids.astype("uint32").tobytes(),
        "megatron.bin": ids.astype("int32").tobytes(),
        "megatron.idx": megatron_index([len(text.encode()) + 1 for text in TEXTS]),
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    np.save(folder / "a.npy", ids.astype("int64"))
    table = pyarrow.table({"id": range(8), "text": TEXTS})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=3)
    tokenised = pyarrow.table({"input_ids": [[*BYTES.encode(text), *BYTES.end] for text in TEXTS]})
    pyarrow.parquet.write_table(tokenised, folder / "ids.parquet")
    splits = {"train": {"text": TEXTS}, "test": {"text": ["held out"]}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(x) for name, x in splits.items()})
    saved.save_to_disk(folder / "on_disk")
    return folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, tmp_path):
    """So that eight records span several parts, groups and windows."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(corpus, "PART", 23)
    monkeypatch.setattr(order, "GROUP", 3)
    monkeypatch.setattr(order, "WINDOW_RECORDS", 3)
    monkeypatch.setattr(lines, "PIECE", 8)
    monkeypatch.setattr(arrays, "PIECE", 7)


class Listed:
    """Lists its shards once, which for a data set takes a while."""

    unordered = streamed = False

    def __init__(self, source, piece):
        self.found = source.shards(piece)

    def shards(self, piece):
        return self.found


def opened(folder, name):
    if name == "repository":
        return corpus.open_corpus("training", str(folder / name), "", Torch5D(), 257)
    return files(folder / name)


@pytest.mark.parametrize("name", RECORDS + ARRAYS)
def test_the_same_rows_from_every_format(folder, name):
    got, wanted = (
        next(packed(x, 6, repeat=True).batches(20)) for x in (opened(folder, name), Documents(TEXTS))
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    "name", ["saved.jsonl", "a.jsonl.zst", "a.txt", "a.parquet", "parts", "repository", "a.npy"]
)
def test_stopping_after_any_step_of_three_epochs_changes_nothing(folder, name, seed):
    data = packed(Listed(opened(folder, name), seed and 11), 11, repeat=True, seed=seed)
    assert len(IDS) == 4 * 11  # Every second step ends an epoch.
    unbroken, stream = Stream(data), Stream(data)
    for step in range(7):
        size = (2, 1, 4)[step % 3]
        state = json.loads(json.dumps(stream.state()))
        streams = [Stream(data, state=state) for _ in range(size)]
        shares = [stream.take(2, rank, size) for rank, stream in enumerate(streams)]
        for key, wanted in unbroken.take(2).items():
            assert torch.equal(torch.cat([share[key] for share in shares]), wanted)
        stream = streams[-1]
    assert stream.state() == unbroken.state() and stream.epoch >= 2


@pytest.mark.parametrize("name", ["saved.jsonl", "mac.jsonl", "a.jsonl.gz", "a.parquet", "on_disk"])
def test_shuffling_takes_every_record_once_an_epoch(folder, name):
    def epochs(seed):
        batch = next(packed(opened(folder, name), len(IDS), repeat=True, seed=seed).batches(3))
        return [["é" + x for x in BYTES.decode(row).split("é")[1:]] for row in batch["input_ids"].tolist()]

    first = epochs(seed=1)
    assert [sorted(epoch) for epoch in first] == [TEXTS] * 3
    assert len({tuple(epoch) for epoch in [TEXTS, *first]}) == 4
    assert epochs(seed=1) == first != epochs(seed=2)


@pytest.mark.parametrize("name", ["a.txt", "a.bin"])
def test_shuffling_one_long_document_loses_no_token(folder, name):
    def tokens(seed):
        (batch,) = packed(opened(folder, name), 4, seed=seed).batches(100)
        return batch["input_ids"].flatten().tolist()

    assert tokens(1) != tokens(None) and sorted(tokens(1)) == sorted(tokens(None))


def test_going_on_reads_nothing_before_the_place_and_notices_other_data(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(JSONL)
    stream = Stream(packed(files(path), 4))
    stream.take(5)
    state, wanted = stream.state(), stream.take(2)
    path.write_bytes(b"\0" * 20 + JSONL[20:] + b'{"text": "one more"}')
    torch.testing.assert_close(Stream(packed(files(path), 4), state=state).take(2), wanted)
    for content, seed in [(JSONL.replace(b"x", b"y"), None), (JSONL[9:], None), (b"", None), (JSONL, 1)]:
        path.write_bytes(content)
        with pytest.raises(InputError, match="exclude_from_loading dataloader"):
            Stream(packed(files(path), 4, seed=seed), state=state)


def test_a_bad_line_keeps_its_number_when_shuffled(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(JSONL + b"\noops\n" + JSONL)
    with pytest.raises(InputError, match=r"a\.jsonl:10: not JSON"):
        list(packed(files(tmp_path), 4, seed=0).batches(1))


def test_each_row_of_an_array_is_a_document(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 7).reshape(2, 3))
    (batch,) = packed(files(tmp_path), 6).batches(1)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2]]


def test_bad_tables_and_arrays(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.parquet.write_table(
        pyarrow.table({"text": [None, None, ["a"]]}), "list.parquet", row_group_size=2
    )
    pyarrow.parquet.write_table(pyarrow.table({"content": ["a"]}), "key.parquet")
    np.save("float.npy", np.zeros(3))
    np.arange(1, 99, dtype="uint32").tofile("wide.bin")
    np.array([1, 300], "uint16").tofile("outside.bin")
    written = {"odd.bin": b"abc", "cut.bin": (folder / "llm_c.bin").read_bytes()[:-4], "empty.bin": b""}
    written |= {
        "ids.jsonl": b'{"input_ids": [1, 2.5]}',
        "labels.jsonl": b'{"input_ids": [1], "labels": [1, 2]}',
    }
    for name, content in written.items():
        (tmp_path / name).write_bytes(content)
    messages = []
    for name in ["list.parquet", "key.parquet", "float.npy", "wide.bin", "outside.bin", *written]:
        with pytest.raises(InputError) as caught:
            packed(files(name), 4).check(100)
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
list.parquet, row 3: 'text' must be Unicode text, not ["a"].
key.parquet, row 1: no 'text' among ['content']. Name the text's key in torch_5d.text_key.
float.npy cannot be read as tokens: it holds float64 of the shape (3,). Use integers in one or two dimensions, in C order.
wide.bin cannot be read as tokens: as uint16, every second token is 0. State its type in torch_5d.token_dtype.
outside.bin, from token 0: token id 300 is outside the model's vocabulary of 257. Check torch_5d.token_dtype, and the model's vocab_size.
odd.bin cannot be read as tokens: its size does not fit its uint16 tokens. It is cut short, or of another token_dtype.
cut.bin cannot be read as tokens: its size does not fit its uint32 tokens. It is cut short, or of another token_dtype.
The training data holds no text.
ids.jsonl:1: 'input_ids' must be a list of whole numbers, not [1, 2.5].
labels.jsonl:1: 2 labels for 1 input_ids. Give one each, unshifted.""",
    )
    packed(files("wide.bin", token_dtype="uint32"), 4).check(100)
    (tmp_path / "cut.parquet").write_bytes((folder / "a.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"cut\.parquet cannot be read as Parquet"):
        packed(files("cut.parquet"), 4).check(100)
    with pytest.raises(InputError, match="Its splits are train, test"):
        packed(files(folder / "on_disk", dataset_split="dev"), 4).check(100)


def test_torchtitans_names_are_streamed_from_the_hub():
    keys = Torch5D()
    for name, split in [("c4", "train"), ("C4_validation", "validation")]:
        found = corpus.open_corpus("training", name, "", keys, 257)
        assert (found.name, found.config, found.split) == ("allenai/c4", "en", split)
