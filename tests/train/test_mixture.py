"""Mixtures of data sets, and epochs."""

import json
from collections import Counter

import pytest
import torch

from tests.train.tiny import job_of, write_recipe
from torch_5d.cli import main
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D
from torch_5d.recipe.reader import read_recipe
from torch_5d.train.data import DataChanged, Readers, preview
from torch_5d.train.schedules import last_step


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    write_recipe(folder)
    records = {
        "a": [{"text": "a" * (30 + i)} for i in range(20)],
        "b": [{"prompt": "b" * (1 + i % 7), "completion": "bb"} for i in range(25)] + [{"text": ""}],
        "c": [{"body": "c" * 5}],
    }
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def mixture(folder, **weights):
    keys = {name: ', text_key = "body"' * (name == "c") for name in weights}
    entries = [f'{{path = "{folder}/{name}.jsonl", weight = {x}{keys[name]}}}' for name, x in weights.items()]
    return {"torch_5d.mixture": f"[{', '.join(entries)}]"}


def data_of(folder, keys):
    return job_of(str(folder / "recipe.toml"), keys).training.sized(Readers())


def tokens_by_letter(data, batch):
    """Each row's real tokens, under the letter of its text."""
    found = Counter()
    for ids in batch["input_ids"]:
        real = int(ids.nonzero().max()) + 2  # The end of a document is id 0, as padding is.
        found[data.tokenizer.decode(ids.tolist())[0]] += min(real, len(ids))
    return found


def test_shares_are_of_tokens_whatever_the_records_lengths_and_the_padding(folder):
    data = data_of(folder, mixture(folder, a=3, b=1, c=0.5))
    stream, found = data.stream(), Counter()
    for _ in range(20):
        found += tokens_by_letter(data, stream.take(10))
        for letter, share in zip("abc", (3 / 4.5, 1 / 4.5, 0.5 / 4.5), strict=True):
            assert abs(found[letter] - share * found.total()) <= data.length
    assert [one["tokens"] for one in stream.summary()["mixture"]] == [found[x] for x in "abc"]


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_a_mixture_resumes_after_any_step_on_any_number_of_ranks(folder, shuffle):
    data = data_of(folder, mixture(folder, a=2, b=1, c=0.01) | {"torch_5d.shuffle": shuffle})
    whole, state = data.stream(), None
    for step in range(25):
        wanted, size = whole.take(5), 1 + step % 3
        streams = [data.stream(Readers(), state) for _ in range(size)]
        shares = [stream.take(5, rank, size) for rank, stream in enumerate(streams)]
        torch.testing.assert_close({key: torch.cat([x[key] for x in shares]) for key in wanted}, wanted)
        state = json.loads(json.dumps(streams[-1].state()))
    assert state == whole.state()


def test_new_weights_hold_from_where_the_run_resumes_and_other_sets_are_refused(folder):
    stream = data_of(folder, mixture(folder, a=9, b=1)).stream()
    stream.take(100)
    data = data_of(folder, mixture(folder, a=1, b=1))
    found = tokens_by_letter(data, data.stream(Readers(), stream.state()).take(20))
    assert abs(found["a"] - found["b"]) <= data.length
    for other in (mixture(folder, b=1, a=9), mixture(folder, a=9, b=1, c=1), {}):
        with pytest.raises(DataChanged):
            data_of(folder, other).stream(Readers(), stream.state())


@pytest.mark.parametrize("keys", [{}, {"torch_5d.shuffle": "true"}, {"torch_5d.packing": "false"}])
def test_each_record_trains_once_an_epoch_and_a_finished_run_can_be_made_longer(folder, keys):
    keys, state, answers = keys | {"training.dataset_path": str(folder / "b.jsonl")}, None, 0
    for epochs in (1, 3, 4):
        data = data_of(folder, keys | {"torch_5d.epochs": str(epochs)})
        rows, _ = data.stream(Readers(), state).count()
        stream = data.stream(Readers(), state)
        batch = stream.take(1000)
        answers += int((batch["labels"] >= 0).sum()) / 3
        assert (answers, len(batch["labels"]), stream.take(1)) == (25 * epochs, rows, None)
        state = stream.state()


@pytest.mark.parametrize("mixed", [False, True])
def test_a_part_of_an_epoch_is_a_share_of_its_tokens(folder, mixed):
    keys = mixture(folder, a=1, b=5) if mixed else {"training.dataset_path": str(folder / "a.jsonl")}
    each = sum(31 + i for i in range(20)) + mixed * sum(4 + i % 7 for i in range(25))
    data = data_of(folder, keys | {"torch_5d.epochs": "1.5"})
    total = data.stream().count()[1]
    assert 0 <= total - 1.5 * each < 50
    (stream := data.stream()).take(60)
    assert data.stream(Readers(), stream.state()).count() == stream.count()


@pytest.mark.parametrize("packing", ["true", "false"])
def test_the_lengths_of_the_first_rows_documents(folder, packing):
    keys = {"training.dataset_path": str(folder / "b.jsonl"), "torch_5d.packing": packing}
    lengths = preview.document_lengths(preview.first_rows(data_of(folder, keys), 2))
    assert lengths == ([(4, 5, 6), (7, 8)] if packing == "true" else [(4,), (5,)])


def test_a_set_beside_the_model_stays_out_of_its_export(tmp_path):
    recipe = write_recipe(tmp_path)
    for name in ("notes.txt", "LICENSE.txt"):
        (tmp_path / "model" / name).write_text("some words")
    job = job_of(recipe, {"torch_5d.mixture": f"[{{path = '{tmp_path}/model/notes.txt'}}]"})
    assert job.source.side_files().keys() & {"notes.txt", "LICENSE.txt"} == {"LICENSE.txt"}


def test_steps_follow_the_batchs_warm_up():
    keys = Torch5D(batch_warmup_start=2, batch_warmup_steps=3)  # 2, 4 and 6 rows, and then 8
    assert [last_step(0, rows, 8, keys) for rows in (0, 2, 3, 12, 13, 20, 21)] == [0, 1, 2, 3, 4, 4, 5]
    assert last_step(2, 7, 8, keys) == 4


def test_an_override_replaces_the_key_that_it_stands_for(folder, tmp_path):
    assert read_recipe("smollm2-135m-chat", {"training.steps": "3"})[0].torch_5d.epochs is None
    assert read_recipe(str(folder / "recipe.toml"), mixture(folder, a=1))[0].training.dataset_path == ""
    (tmp_path / "mixed.toml").write_text("[[torch_5d.mixture]]\npath = 'a'")
    assert read_recipe(str(tmp_path / "mixed.toml"), {})[0].torch_5d.mixture == ({"path": "a"},)
    assert read_recipe(str(tmp_path / "mixed.toml"), {"training.dataset": "pydoc"})[0].torch_5d.mixture == ()
    (tmp_path / "both.toml").write_text("[training]\nsteps = 3\n[torch_5d]\nepochs = 2")
    with pytest.raises(InputError, match=r"both training\.steps and torch_5d\.epochs"):
        read_recipe(str(tmp_path / "both.toml"), {})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ('[{path = "a", wieght = 1}]', "Did you mean 'weight'"),
        ('[{path = "a", weight = 0}]', "mixture.weight must be from"),
        ('["a"]', "needs a table"),
        (
            '[{dataset = "pydoc"}, {path = "absent"}]',
            "Entry 2 of torch_5d.mixture: path = 'absent' matches no",
        ),
        ("[{weight = 1}]", "Entry 1 of torch_5d.mixture: It has no data"),
    ],
)
def test_wrong_mixtures(folder, entries, cause):
    with pytest.raises(InputError, match=cause):
        data_of(folder, {"torch_5d.mixture": entries})


def test_the_data_command_shows_each_set_and_the_steps(folder, capfd):
    keys = [f"--{key}={x}" for key, x in mixture(folder, a=3, b=1).items()] + ["--torch_5d.epochs=2"]
    assert main(["data", str(folder / "recipe.toml"), *keys]) == 0
    out = capfd.readouterr().out
    assert "b.jsonl. Its share of the tokens is 25.0%." in out
    assert "20 records of 810 tokens, read 1.81 times" in out
    assert main(["data", str(folder / "recipe.toml"), "--json", *keys]) == 0
    found = json.loads(capfd.readouterr().out)
    assert [(one["records"], one["share"]) for one in found["mixture"]] == [(20, 0.75), (26, 0.25)]
    assert found["steps"] == -(-2 * found["rows"] // 4)
