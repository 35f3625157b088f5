"""Conversations with images, from the forms in which people store them to an export."""

import base64
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image

from tests.models import vision_zoo
from tests.train.command import train  # noqa: F401
from tests.train.tiny import job_of
from torch_5d.cli import main
from torch_5d.models.hf.shrink import shrink
from torch_5d.recipe.errors import InputError
from torch_5d.train.data import tokenizer

# ruff: noqa: F811
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|endoftext|>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
RECIPE = """
[job]
dump_folder = '{folder}/outputs'
[model]
hf_assets_path = '{folder}/model'
[checkpoint]
initial_load_in_hf = true
[training]
dataset_path = '{folder}/data/train.jsonl'
local_batch_size = 2
seq_len = 224
steps = 2
mixed_precision_param = "float32"
[metrics]
log_freq = 1
"""


def picture(seed, size=(20, 12)):
    values = torch.randint(256, (size[1], size[0], 3), generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(values.byte().numpy())


def png(seed):
    picture(seed).save(stored := io.BytesIO(), "PNG")
    return stored.getvalue()


def turn(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts],
    }


IMAGE = {"type": "image"}
TURNS = [turn("user", IMAGE, "What?"), turn("assistant", "Red")]


@pytest.fixture
def recipe(tmp_path):
    """Idefics3, which SmolVLM is: it cuts a picture into tiles, and writes other tokens between them."""
    words = tokenizer.byte_level()._wrapped()
    words.add_special_tokens({"additional_special_tokens": ["<user>", "<assistant>"], "pad_token": "<pad>"})
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    processor = transformers.Idefics3Processor(images, words, image_seq_len=4, chat_template=TEMPLATE)
    config = shrink(vision_zoo.stock("idefics3", pad_token_id=0), vocabulary=len(words))
    config.image_token_id = processor.image_token_id
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    (tmp_path / "data/img").mkdir(parents=True)
    for seed in range(3):
        (tmp_path / f"data/img/{seed}.png").write_bytes(png(seed))
    (tmp_path / "recipe.toml").write_text(RECIPE.format(folder=tmp_path))
    return tmp_path / "recipe.toml"


def write(recipe, *records):
    (recipe.parent / "data/train.jsonl").write_text("\n".join(map(json.dumps, records)))


def first_batch(recipe, rows=1, **overrides):
    keys = {"torch_5d.packing": "false"} | overrides
    return next(job_of(str(recipe), keys).training.batches(rows))


def processed(folder, turns, images):
    """By transformers alone. Labels are those after each generation prompt, through the turn's end."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = dict(processor(text=processor.apply_chat_template(turns), images=images, return_tensors="pt"))
    ids, answering = inputs["input_ids"][0].tolist(), False
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for place, token in enumerate(processor.tokenizer.convert_ids_to_tokens(ids)):
        inputs["labels"][0, place] = ids[place] if answering else -100
        answering = token == "<assistant>" or (answering and token != "<|endoftext|>")
    return inputs


def assert_holds(batch, expected):
    length = expected["input_ids"].size(1)
    assert batch.keys() == expected.keys()
    for key, x in expected.items():
        assert torch.equal(batch[key] if "pixel" in key else batch[key][:, :length], x), key


def test_every_form_gives_the_processors_tokens_and_pixels(recipe):
    url, answer = f"data:image/png;base64,{base64.b64encode(png(0)).decode()}", TURNS[1]
    expected = processed(recipe.parent / "model", TURNS, [picture(0)])
    shared = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Red"}]
    for record in [
        {"messages": TURNS, "images": ["img/0.png"]},
        {
            "messages": [
                turn("user", IMAGE | {"path": str(recipe.parent / "data/img/0.png")}, "What?"),
                answer,
            ]
        },
        {"messages": [turn("user", {"type": "image_url", "image_url": {"url": url}}, "What?"), answer]},
        {"conversations": shared, "image": "img/0.png"},
        {"prompt": "What?", "completion": "Red", "image": {"bytes": None, "path": "img/0.png"}},
    ]:
        write(recipe, record)
        assert_holds(first_batch(recipe), expected)
    table = pyarrow.Table.from_pylist([{"messages": TURNS, "images": [{"bytes": png(0), "path": None}]}])
    pyarrow.parquet.write_table(table, path := recipe.parent / "train.parquet")
    assert_holds(first_batch(recipe, **{"training.dataset_path": str(path)}), expected)


def test_answers_between_images(recipe):
    """The question holds the same words as the first answer."""
    turns = [turn("user", "Red", IMAGE), TURNS[1], turn("user", IMAGE), turn("assistant", "Red too")]
    write(recipe, {"messages": turns, "images": ["1.png", "2.png"]})
    keys = {"torch_5d.image_folder": str(recipe.parent / "data/img")}
    assert_holds(
        first_batch(recipe, **keys), processed(recipe.parent / "model", turns, [picture(1), picture(2)])
    )


def test_no_image_is_cut(recipe, capsys):
    late = [turn("user", "A"), TURNS[1], turn("user", IMAGE, IMAGE, IMAGE), TURNS[1]]
    write(recipe, {"messages": late, "images": ["img/0.png"] * 3}, {"messages": TURNS, "image": "img/1.png"})
    assert torch.equal(
        first_batch(recipe)["pixel_values"],
        processed(recipe.parent / "model", TURNS, [picture(1)])["pixel_values"],
    )
    assert main(["data", str(recipe), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["left_out"] == 1


def test_refusals_name_the_record_and_the_cause(recipe):
    (recipe.parent / "data/img/cut.png").write_bytes(png(0)[:200])
    for change, message in [
        ({"images": ["img/9.png"]}, "there is no image .*9.png.*image_folder"),
        ({"images": ["img/cut.png"]}, "cannot be read"),
        ({"images": ["train.jsonl"]}, "none of the formats"),
        ({"images": ["https://example.invalid/a.png"]}, "is not fetched"),
        ({"images": [3]}, "must be a path"),
        ({"images": ["img/0.png"] * 2}, "1 places for images, and the record lists 2"),
        ({"images": []}, "1 places for images, and the record lists 0"),
        ({"messages": [turn("user", "What?"), turn("assistant", IMAGE)]}, "an answer has an image"),
        ({"messages": [turn("user", IMAGE, "<image>"), TURNS[1]]}, "the processor refuses"),
    ]:
        write(recipe, {"messages": TURNS, "images": ["img/0.png"]} | change)
        with pytest.raises(InputError, match=f"train.jsonl:1: .*{message}"):
            first_batch(recipe)
    with pytest.raises(InputError, match="do_image_splitting"):
        first_batch(recipe, **{"torch_5d.image_processor.do_image_spliting": "false"})


def test_a_recipes_table_reaches_the_processor(recipe):
    write(recipe, {"messages": TURNS, "images": ["img/0.png"]})
    assert first_batch(recipe)["pixel_values"].size(1) > 1
    recipe.write_text(f"{recipe.read_text()}[torch_5d]\nimage_processor = {{ do_image_splitting = false }}")
    assert first_batch(recipe)["pixel_values"].size(1) == 1


def test_a_processor_that_makes_labels_is_refused(recipe, monkeypatch):
    """PaliGemma's does. It marks a whole conversation as a prompt, whose tokens all see each other."""
    call = transformers.Idefics3Processor.__call__
    monkeypatch.setattr(
        transformers.Idefics3Processor, "__call__", lambda *x, **y: dict(call(*x, **y), labels=None)
    )
    write(recipe, {"messages": TURNS, "images": ["img/0.png"]})
    with pytest.raises(InputError, match="apart from its prompt"):
        first_batch(recipe)


@pytest.mark.slow
def test_a_pipeline_trains_as_transformers_resumes_and_exports_the_processor(train, recipe):
    folder, text = recipe.parent, [turn("user", "Hi"), turn("assistant", "Hello")]
    records = [{"messages": TURNS, "images": [f"img/{i}.png"]} for i in range(3)]
    write(recipe, records[0], {"messages": text}, *records[1:])
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")
    each = [processed(folder / "model", TURNS, [picture(i)]) for i in range(3)]
    each.insert(1, processed(folder / "model", text, None))
    counts = [int((x["labels"] != -100).sum()) for x in each]
    loss = sum(model(**x).loss * count for x, count in zip(each, counts, strict=True)) / sum(counts)
    loss.backward()
    length = sum(x["labels"].numel() for x in each[:2])
    keys = [str(recipe), "--json", "--nproc=2", "--checkpoint.enable", "--checkpoint.last_save_in_hf"]
    keys += [f"--training.seq_len={length}", "--training.local_batch_size=3", "--lr_scheduler.total_steps=2"]
    (step,) = train(*keys, "--training.steps=1", "--parallelism.pipeline_parallel_degree=2").summary()[
        "training"
    ]
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)

    assert train(*keys, "--parallelism.context_parallel_degree=2").summary()["training"][-1]["step"] == 2
    exported = transformers.AutoModelForImageTextToText.from_pretrained(folder / "outputs/hf")
    assert exported(**processed(folder / "outputs/hf", TURNS, [picture(0)])).loss < model(**each[0]).loss
