# ruff: noqa: E501  (expected messages stand on one line)
"""The files that are read are those that the user meant, and any container gives the same tokens."""

import contextlib
import csv
import gzip
import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from expecttest import assert_expected_inline

from tests.train.corpora import Documents, files, packed, texts
from tests.train.test_formats import megatron_index
from tests.train.test_records import ANSWER, QUESTION, TOOLS, with_template
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D
from torch_5d.train.data import DataChanged, Stream, corpus, prepare
from torch_5d.train.data.corpus import open_corpus
from torch_5d.train.data.files import select


@pytest.fixture(autouse=True)
def here(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.chdir(tmp_path)


def write(folder, names):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("data" * (9 if "big" in name else 1))


def chosen(pattern, section="training", split="train", **more):
    try:
        paths = select(f"{section}.dataset_path", pattern, split, **more).paths
    except InputError as error:
        return str(error).split(" (.txt")[0]
    return " ".join(str(Path(*path.parts[1:])) for path in paths)


def test_which_files_of_a_folder_train():
    folders = [
        "train.bin val.bin LICENSE.txt input.txt meta.pkl prepare.py",
        "train.csv LICENSE.txt README.md notes.txt",
        "train.jsonl validation.jsonl test.jsonl extra.jsonl",
        "train/a.txt dev/a.txt test/a.txt",
        "data/train_sft-00000-of-00002.parquet data/test_sft-00000-of-00001.parquet",
        "wiki.train.txt wiki.valid.txt wiki.test.txt",
        "blood-test.txt contest.txt latest.txt test.txt",
        "a.jsonl.zstd readmes-00.jsonl licenses.jsonl README.txt",
        "a.jsonl a.jsonl.gz b.jsonl.gz __MACOSX/a.jsonl",
        "a.txt a.bin a.idx model/model.safetensors model/special.json",
        "big.bin notes.txt",
        "big.h5 notes.txt",
        "a.jsonl b.jsonl.lz4",
        "a.jsonl a.parquet",
        "test.jsonl LICENSE.txt",
        "LICENSE.txt",
        "wiki_train.txt wiki_test.txt",
        "books.txt wiki_validation.txt",
        "a.md b.md c.md d.md e.md f.md blood-test.md wiki-0.txt wiki-test-0.txt",
        "traindata.jsonl testdata.jsonl evalset.jsonl",
    ]
    for number, names in enumerate(folders):
        write(f"d{number}", names)
    assert_expected_inline(
        "\n".join(chosen(f"d{number}") for number in range(len(folders))),
        """\
train.bin
train.csv
extra.jsonl train.jsonl
train/a.txt
data/train_sft-00000-of-00002.parquet
wiki.train.txt
blood-test.txt contest.txt latest.txt
a.jsonl.zstd licenses.jsonl readmes-00.jsonl
a.jsonl b.jsonl.gz
a.txt
training.dataset_path = 'd10' holds both d10/big.bin and d10/notes.txt, and one may be a copy of the other, or a note on it. Name the data with a glob, such as 'd10/*.bin'.
training.dataset_path = 'd11' holds d11/big.h5, of no format that we read
training.dataset_path = 'd12' holds d12/b.jsonl.lz4, of no format that we read
training.dataset_path = 'd13' holds both d13/a.jsonl and d13/a.parquet, and one may be a copy of the other, or a note on it. Name the data with a glob, such as 'd13/*.jsonl'.
training.dataset_path = 'd14' holds no file of the split 'train', by their names: d14/test.jsonl. Name a file itself, or spell out its split in a glob.
training.dataset_path = 'd15' holds no file of a format that we read
wiki_train.txt
books.txt
a.md b.md blood-test.md c.md d.md e.md f.md wiki-0.txt
traindata.jsonl""",
    )


def test_splits_links_globs_and_the_runs_own_folder():
    write("d", "v1/train.jsonl v1/val.jsonl v1/test.jsonl v1/more.jsonl out/hf/x.json LICENSE.txt")
    Path("d/latest").symlink_to("v1")
    Path("d/v1/loop").symlink_to("..")
    ours = {"outputs": [Path("d/out")]}
    found = [
        chosen("d", **ours),
        chosen("d", **ours, held_out=[Path("d/latest/more.jsonl")]),
        chosen("d", "validation", "validation", **ours),
        chosen("d", split="test", **ours),
        chosen("d/v1/*.jsonl"),
        chosen("d/v1/test*.jsonl"),
        chosen("d/v1/test.jsonl"),
        chosen("d/v1/t*.jsonl", "validation", "validation"),
        chosen("d/v1/[mt][or]*.jsonl", "validation", "validation"),
    ]
    assert_expected_inline(
        "\n".join(found),
        """\
v1/more.jsonl v1/train.jsonl
v1/train.jsonl
v1/val.jsonl
v1/test.jsonl
v1/more.jsonl v1/train.jsonl
v1/test.jsonl
v1/test.jsonl
v1/test.jsonl
validation.dataset_path = 'd/v1/[mt][or]*.jsonl' holds no file of the split 'validation', by their names: d/v1/more.jsonl, d/v1/train.jsonl. Name a file itself, or spell out its split in a glob.""",
    )


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


FLAT = [
    {"instruction": 'say "a, b";\r\nthen\tc', "input": "", "output": "é\n", "system": "be"},
    {"instruction": "add", "input": "1 1", "output": "2"},
    {"instruction": "nothing", "output": ""},
    {"text": "NA"},
    {"prompt": " 007", "completion": "null"},
]
NESTED = [
    {"messages": [QUESTION, calling(x=1), {"role": "tool", "content": "r"}, ANSWER | {"weight": 0}]},
    {"messages": [QUESTION, calling(y="z")], "tools": [{"name": "f", "parameters": {"type": "object"}}]},
    {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 1, 1, 1]},
    {"text": "plain"},
]


def containers(rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("array.json").write_text("\ufeff" + json.dumps(rows, indent=2, ensure_ascii=False), newline="\r\n")
    Path("line.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    Path("objects.json").write_text("\n".join(json.dumps(row, indent=1) for row in rows))
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, "a.arrow")
    datasets.Dataset(table).with_format("torch").save_to_disk("saved")
    for number, part in enumerate((table[:2], table[2:])):
        datasets.Dataset(part).save_to_disk(f"part-{number}")
    for name, delimiter in {"a.csv": ",", "excel.csv": ";", "a.tsv": "\t"}.items():
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            cells = [[row.get(name, "") for name in names] for row in rows]
            cells = [[json.dumps(x) if isinstance(x, list) else x for x in row] for row in cells]
            header = [["My data"], [], [f"{x.title()} " for x in names]] if delimiter == ";" else [names]
            csv.writer(file, delimiter=delimiter).writerows([*header, *cells, [""] * len(names)])
    return [*sorted(map(str, Path().glob("[!.p]*"))), "part-*", "saved/data-00000-of-00001.arrow"]


@pytest.mark.parametrize("rows", [FLAT, NESTED], ids=["flat", "nested"])
def test_every_container_gives_the_same_tokens_and_goes_on_from_any_place(rows):
    tokens = with_template(TOOLS)
    wanted = next(packed(Documents(rows), 128, repeat=True, tokenizer=tokens).batches(5))
    names = containers(rows)
    assert len(names) == 12
    for name in names:
        data, state = packed(files(name), 128, repeat=True, tokenizer=tokens), None
        for index in range(5):
            batch, state = (stream := Stream(data, state=state)).take(1), stream.state()
            torch.testing.assert_close(
                batch, {key: x[index : index + 1] for key, x in wanted.items()}, msg=name
            )


def test_a_csv_with_a_space_after_each_comma():
    Path("a.csv").write_text('id, text\n1, a b\n2, "c, d"\n')
    assert texts(files("a.csv")) == ["a b", "c, d"]


def test_the_index_that_pandas_writes_in_a_csv_is_no_field():
    datasets.Dataset.from_list(
        [{"text": "raw", "messages": json.dumps([QUESTION, ANSWER])}]
    ).to_pandas().to_csv("a.csv")
    assert texts(files("a.csv")) == ["user:\nq\nassistant:\na"]


def test_json_columns_of_datasets_are_decoded():
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    rows = [{"messages": [QUESTION, calling(x=None)]}]
    saved = datasets.Dataset.from_list(rows, features=features)
    saved.save_to_disk("saved")
    saved.to_parquet("a.parquet")
    sources = [Documents(rows), files("saved"), files("a.parquet")]
    wanted, *others = (next(packed(x, 64, tokenizer=with_template(TOOLS)).batches(1)) for x in sources)
    torch.testing.assert_close(others, [wanted] * 2)


def test_megatrons_index_gives_the_documents():
    np.array([5, 6, 7, 8, 0, 9, 10, 11, 12], "int32").tofile("m.bin")
    Path("m.idx").write_bytes(megatron_index([2, 1, 3, 3], firsts=[0, 2, 3, 4]))
    (batch,) = packed(files("m"), 9).batches(1)
    assert batch["position_ids"].tolist() == [[0, 1, 2] * 3]
    (batch,) = packed(files("m"), 4, packing=False).batches(9)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 0], [8, 0, 9, 0], [10, 11, 12, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0]] * 3
    Path("m.bin").write_bytes(Path("m.bin").read_bytes()[:-4])
    with pytest.raises(InputError, match=r"it has 32 bytes, and m\.idx describes 36"):
        files("m").shards(None)


def test_without_packing_each_document_has_its_own_rows():
    (batch,) = packed(
        Documents(["a", "bcdef", {"prompt": "g", "completion": "h"}]), 4, packing=False
    ).batches(9)
    assert batch.keys() == {"input_ids", "attention_mask", "labels"}
    assert batch["attention_mask"].sum(1).tolist() == [2, 4, 2, 3]
    assert (batch["labels"] != -100).sum(1).tolist() == [1, 3, 1, 2]


def hub_like(rows):
    Path("hub/data").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), "hub/data/train-0.parquet", row_group_size=4)
    return open_corpus("training", "hub", "", Torch5D(), 257)


def test_a_streamed_data_set_goes_on_from_its_row_group(monkeypatch):
    data = packed(hub_like([f"{i:07}" for i in range(40)]), 8)
    stream = Stream(data)
    stream.take(30)
    groups, read = [], pyarrow.parquet.ParquetFile.iter_batches
    monkeypatch.setattr(
        pyarrow.parquet.ParquetFile, "iter_batches", lambda *a, **k: groups.extend(a[2]) or read(*a, **k)
    )
    resumed = Stream(data, state=stream.state()).take(10)
    assert groups == [7, 8, 9]
    torch.testing.assert_close(resumed, stream.take(10))


def store(path, lines):
    rows = [{"text": line} for line in lines]
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".parquet"):
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.endswith(".json"):
        Path(path).write_text(json.dumps(rows))
    else:
        Path(path).write_text("\n".join(lines if path.endswith(".txt") else map(json.dumps, rows)))


LINES = [f"wrong {number}" for number in range(8)]


@pytest.mark.parametrize("rows", [11, 18])  # In the second file, and in the second epoch.
@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "txt"])
def test_trained_records_may_move_and_be_added_to_but_not_change(suffix, rows):
    store(f"v1/a.{suffix}", LINES)
    store("v1/b.jsonl", LINES)
    stream = Stream(packed(files("v1"), 8, repeat=True))
    stream.take(rows)
    state = json.loads(json.dumps(stream.state()))
    Path("v1").rename("v2")
    store("v2/b.jsonl", [*LINES, "more"])
    if (suffix, rows) != ("txt", 18):  # There the file is one record, and the one at the place.
        store(f"v2/a.{suffix}", [*LINES, "more"])
    store("v2/c.jsonl" if rows == 11 else "v2/ab.jsonl", ["new"])
    assert Stream(packed(files("v2"), 8, repeat=True), state=state).state() == state
    store("v2/b.jsonl", [LINES[0], "right 1", *LINES[2:]])
    with pytest.raises(DataChanged, match="records that were trained on have changed"):
        Stream(packed(files("v2"), 8, repeat=True), state=state)


def test_of_shuffled_records_only_those_that_have_not_trained_may_be_mended():
    store("a.jsonl", LINES)
    stream = Stream(data := packed(files("a.jsonl"), 8, repeat=True, seed=1))
    seen = data.tokenizer.decode(stream.take(4)["input_ids"].flatten().tolist())
    for line in LINES:
        store("a.jsonl", [x.replace("wrong", "right") if x == line else x for x in LINES])
        with pytest.raises(DataChanged) if line in seen else contextlib.nullcontext():
            Stream(data, state=stream.state())


def test_large_files_are_sampled_to_their_end(monkeypatch):
    monkeypatch.setattr(corpus, "CHECKSUM_BYTES", 2**8)
    sums = set()
    for text in ("a" * 999, "a" * 990 + "b" * 9, "a" * 1000):
        Path("a.txt").write_text(text)
        sums.add(files("a.txt").checksum())
    assert len(sums) == 3


def test_only_a_file_that_is_named_twice_both_trains_and_validates():
    def check(training, validation):
        held_out = open_corpus("validation", "", validation, Torch5D(), 257)
        trained = open_corpus("training", "", training, Torch5D(), 257, held_out=held_out.paths)
        return prepare._check_held_out(trained, held_out)

    store("d/chats.jsonl", LINES)
    Path("link").symlink_to("d")
    for pair in [("d", "d"), ("d/*.jsonl", "link"), ("d/chats.jsonl", "d"), ("d", "d/chats.jsonl")]:
        with pytest.raises(InputError, match=r"both give d/chats\.jsonl"):
            check(*pair)
    (warning,) = check("d/chats.jsonl", "link/chats.jsonl")
    assert "both training and validation" in warning
    store("d/validation.jsonl", LINES)
    rows = datasets.Dataset.from_dict({"text": LINES})
    datasets.DatasetDict(train=rows, validation=rows).save_to_disk("saved")
    assert check("d", "d") == check("saved", "saved") == []
