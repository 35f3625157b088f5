"""A step's rows, dealt to data ranks by their cost."""

import json
import random
from collections import Counter

import pytest
import torch

from tests.train.tiny import job_of, write_recipe
from torch_5d.context.costs import TokenCosts
from torch_5d.train.data import Readers
from torch_5d.train.data.dealing import work_of

COSTS = TokenCosts(4)


def data_of(folder, records, packing):
    write_recipe(folder)
    (folder / "set.jsonl").write_text("\n".join(map(json.dumps, records)))
    keys = {"training.dataset_path": str(folder / "set.jsonl"), "torch_5d.packing": packing}
    return job_of(str(folder / "recipe.toml"), keys | {"training.seq_len": "64"}).training


def texts(count=400):
    draw = random.Random(0)
    return [{"text": "abcdefgh"[i % 8] * min(int(draw.lognormvariate(2, 1.2)) + 1, 60)} for i in range(count)]


def counted_work(batch):
    if "attention_mask" in batch:
        return int(COSTS.before(batch["attention_mask"].sum(1)).sum())
    return int((COSTS.token + 1 + batch["position_ids"]).sum())


def rows_of(batches):
    return Counter(tuple(row.tolist()) for x in batches for row in torch.cat(list(x.values()), 1))


@pytest.mark.parametrize("packing", ["true", "false"])
def test_the_global_batch_and_the_place_stay_and_the_work_evens_out(tmp_path, packing):
    data, busiest = data_of(tmp_path, texts(), packing), Counter()
    whole = data.stream(Readers())
    ranks = {costs: [data.stream(Readers()) for _ in range(3)] for costs in (None, COSTS)}
    for rows in (24, 20, 2):
        expected = rows_of([whole.take(rows)])
        for costs, streams in ranks.items():
            batches = [stream.take(rows, rank, 3, costs) for rank, stream in enumerate(streams)]
            assert rows_of(batches) == expected
            assert max(len(x["input_ids"]) for x in batches) == -(-rows // 3)
            assert all(stream.state() == whole.state() for stream in streams)
            busiest[costs] += max(map(counted_work, batches))
    assert busiest[COSTS] < 0.95 * busiest[None]


def test_documents_within_a_record_count(tmp_path):
    records = [{"input_ids": [50] * 64, "position_ids": [i % n for i in range(64)]} for n in (4, 64, 16)]
    stream = data_of(tmp_path, records, "true").stream(Readers())
    rows = [stream.row(10**4) for _ in records]
    counted = [counted_work(stream._batch([row])) for row in rows]
    assert work_of(rows, COSTS) == pytest.approx(counted, rel=0.1) and counted[1] > 2 * counted[2]
