"""Data for `test_migration.py`. Run with release 0772fbe on the path, it writes the places that it stored."""

import dataclasses
import json
import os
import tempfile
from datetime import date
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

STORED = Path(__file__).with_suffix(".json")
LENGTH = 32
TEMPLATE = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
# The path, the seed, and the rows taken before the place.
CASES = {
    "text": ("plain", None, 3),
    "shuffled text": ("plain", 1, 3),
    "tokens": ("a.bin", None, 2),
    "a long line": ("line.txt", None, 2500),
    "before a held-out file": ("splits", None, 1),
    "in a held-out file": ("splits", None, 4),
    "shuffled splits": ("splits", 1, 2),
    "dated conversations": ("chat.jsonl", None, 2),
    "text beside messages": ("both.jsonl", None, 2),
}


def write_data():
    def rows(name, records):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))

    def talk(i):
        return [{"role": "user", "content": f"q{i}"}, {"role": "assistant", "content": f"answer {i}"}]

    for name in ("plain/a", "plain/b", "splits/a", "splits/test", "splits/train"):
        rows(f"{name}.jsonl", ({"text": f"{Path(name).name} line {i}."} for i in range(9)))
    rows("chat.jsonl", ({"messages": talk(i)} for i in range(9)))
    rows("both.jsonl", ({"messages": talk(i), "text": f"the text of record {i}"} for i in range(9)))
    Path("line.txt").write_text(" ".join(map(str, range(20_000))) + "\nend\n")
    np.arange(200, dtype="uint16").tofile("a.bin")


def templated(tokenizer):
    loaded = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, chat_template=TEMPLATE)
    return dataclasses.replace(tokenizer, loaded=loaded)


def main():
    from tests.train.corpora import BYTES, files, packed
    from torch_5d.train.data import Stream

    os.chdir(tempfile.mkdtemp())
    write_data()
    stored = {"date": date.today().isoformat()}
    for name, (path, seed, rows) in CASES.items():
        stream = Stream(packed(files(path), LENGTH, repeat=True, seed=seed, tokenizer=templated(BYTES)))
        stream.take(rows)
        state, batch = stream.state(), stream.take(2)
        stored[name] = {"state": state, **{key: x.tolist() for key, x in batch.items()}}
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in stored.items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
