# ruff: noqa: E501  (expected messages stand on one line)
"""A record gives the tokens of its whole text, and each field that bears on the loss is honoured or refused."""

import dataclasses
import json
from datetime import date

import pytest
import torch
from expecttest import assert_expected_inline
from tokenizers import AddedToken, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from tests.train.corpora import BYTES, Documents, files, packed
from tests.train.test_chat import shown
from torch_5d.recipe.errors import InputError
from torch_5d.train.data import Stream, tokenizer
from torch_5d.train.data.sources import held, lines

PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + PLAIN.replace("<|end", CALLS + "<|end")
MARKED = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}{{ m.content[:1] }}{% generation %}{{ m.content[1:] }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
A, B, C, D = BYTES.encode("abcd")


def with_template(source):
    return BYTES.with_template(source)


def refusal(record, tokens=BYTES, **keys):
    with pytest.raises(InputError) as caught:
        shown(record, tokens, **keys)
    return str(caught.value)


def test_masks_and_surroundings_are_honoured():
    ids = {"input_ids": [A, B, C, D]}
    alpaca = {"instruction": "add", "output": 2}
    records = [
        {"input_ids": [A, B, C, 0, 0], "attention_mask": [1, 1, 1, 0, 0]},
        {"input_ids": [0, A, B, C], "attention_mask": [0, 1, 1, 1], "labels": [0, A, -100, C]},
        ids | {"completion_mask": [0, 0, 1, 1]},
        ids | {"assistant_masks": [False, True, False, True], "text": "raw"},
        {"messages": [QUESTION, ANSWER | {"train": False}, QUESTION, ANSWER | {"train": True}]},
        alpaca | {"system": "be", "history": [["q", "a"]], "context": "1 1", "text": "raw"},
        alpaca | {"input": float("nan"), "text": None, "messages": None},
        {"instruction": "add", "context": "1 1", "response": "2"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "system": "be"},
        {"messages": json.dumps([QUESTION, ANSWER]), "text": ""},
        {"messages": [QUESTION, ANSWER], "text": "raw"},
        {"prompt": "q", "completion": [ANSWER]},
        {"prompt": "q", "completion": '["a"]', "text": "raw"},
        {"text": "review", "labels": 1},
    ]
    assert_expected_inline(
        "\n".join(map(shown, records)),
        """\
a[bc]
ab[c]
ab[cd]
a[b]c[d]
user: q assistant: a$ user: q assistant: [a$]
system: be user: q assistant: [a$] user: add  1 1 assistant: [2$]
user: add assistant: [2$]
user: add  1 1 assistant: [2$]
system: be user: q assistant: [a$]
user: q assistant: [a$]
user: q assistant: [a$]
user: q assistant: [a$]
q[["a"]$]
r[eview$]""",
    )


def test_documents_that_were_packed_before_stay_apart():
    ids = {"input_ids": [A, B, C, D]}
    for more in ({"position_ids": [0, 1, 0, 1]}, {"seq_lengths": [2, 2]}, {"attention_mask": [1, 1, 2, 2]}):
        (batch,) = packed(Documents([ids | more]), 4).batches(1)
        assert batch["position_ids"].tolist() == [[0, 1, 0, 1]]


def test_tool_calls_in_every_form_give_the_same_tokens():
    function, schema = {"name": "f", "arguments": {"x": "é"}}, {"name": "f", "parameters": {}}
    as_text = function | {"arguments": json.dumps(function["arguments"])}
    tools, result = [{"type": "function", "function": schema}], {"role": "tool", "content": "r"}

    def calling(**fields):
        return [QUESTION, {"role": "assistant", "content": None, **fields}, result, ANSWER]

    shared = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "r"), ("gpt", "a")]
    records = [
        {"messages": calling(tool_calls=[{"type": "function", "function": function}]), "tools": tools},
        {"messages": calling(tool_calls=[{"function": as_text}]), "tools": json.dumps(tools)},
        {"messages": calling(function_call=as_text), "functions": [schema]},
        {"conversations": [{"from": x, "value": y} for x, y in shared], "tools": json.dumps([schema])},
    ]
    (text,) = {shown(record, with_template(TOOLS)) for record in records}
    assert_expected_inline(
        text.replace("é", "e"),
        """[{"type": "function", "function": {"name": "f", "parameters": {}}}]<user>q$<assistant>[f{"x": "e"}$]<tool>r$<assistant>[a$]""",
    )


def test_a_templates_own_marks_are_used_and_the_stop_token_counts():
    long = ANSWER | {"content": "abc"}
    record = {"messages": [QUESTION, long | {"weight": 0}, QUESTION, long]}
    assert_expected_inline(
        shown(record, with_template(MARKED)), """<user>q$<assistant>abc$<user>q$<assistant>a[bc$]"""
    )


def test_reasoning_is_given_to_a_template_in_the_form_that_it_reads():
    keyed = PLAIN.replace("{{ m.content }}", "{% if m.KEY %}({{ m.KEY }}){% endif %}{{ m.content }}")
    parts = "{% for p in m.content %}{{ '(' + p.thinking + ')' if p.thinking else p.text }}{% endfor %}"
    sources = [keyed.replace("KEY", key) for key in ("reasoning_content", "thinking", "reasoning", "thought")]
    sources += [PLAIN.replace("{{ m.content }}", parts)]
    for key in ("reasoning_content", "thinking", "reasoning"):
        record = {"messages": [QUESTION, ANSWER | {key: "hm"}] * 2}
        assert {shown(record, with_template(x)) for x in sources} == {"<user>q$<assistant>[(hm)a$]" * 2}
    opening = with_template(PLAIN.replace("<assistant>", "<assistant><think>"))
    assert shown(record, opening) == "<user>q$<assistant><think>[hm</think>  a$]" * 2
    printing = with_template(
        PLAIN.replace("m.content", "m.content if m.content is string else m.content | tojson")
    )
    assert "drops the reasoning" in refusal(record, printing)


def test_a_marker_that_swallows_the_answers_first_space_does_not_count():
    backend = Backend.from_str(BYTES.backend.to_str())
    backend.add_special_tokens([AddedToken("<assistant>", rstrip=True)])
    tokens = dataclasses.replace(BYTES, backend=backend).with_template(PLAIN)
    encoder = packed(Documents(), 8, tokenizer=tokens, vocab_size=258).encoder
    labels = encoder(held({"messages": [QUESTION, ANSWER | {"content": " a"}]}, "here")).labels
    assert labels[labels >= 0].tolist() == [A, *BYTES.end]


def test_a_template_that_never_ends_an_answer_gets_the_end_token():
    source = PLAIN.replace("<|endoftext|>", " ")
    assert shown({"messages": [QUESTION, ANSWER]}, with_template(source)) == "<user>q <assistant>[a $]"


def test_a_template_that_looks_into_its_messages():
    switch = "{% if messages[0].content == 'on' %}!{% endif %}"
    ending = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ '.' if not m.content.endswith('?') }}")
    record = {"messages": [QUESTION | {"content": "why?"}, ANSWER]}
    assert shown(record, with_template(ending)) == "<user>why?$<assistant>[a.$]"
    text = shown(record | {"system": "on"}, with_template(switch + PLAIN))
    assert text == "!<system>on$<user>why?$<assistant>[a$]"
    assert "rewrites the messages" in refusal(
        record, with_template("{{ messages[0].content | length }}" + PLAIN)
    )


def test_a_tokenizer_that_would_spell_out_a_special_token():
    careful = with_template(PLAIN)
    careful.loaded.sanitize_control_tokens = True
    assert shown({"messages": [QUESTION, ANSWER]}, careful) == "<user>q$<assistant>[a$]"
    record = {"messages": [QUESTION | {"content": "<|endoftext|>"}, ANSWER]}
    assert "sanitize_control_tokens" in refusal(record, careful)


def test_what_cannot_be_honoured_is_refused_by_name():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    plain, all_marked = (
        with_template(PLAIN),
        with_template("{% generation %}" + PLAIN + "{% endgeneration %}"),
    )
    no_system = with_template(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
    picture = QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": "q"}]}
    messages = [
        refusal({"messages": [QUESTION, call]}, plain),
        refusal({"messages": [QUESTION, ANSWER], "tools": [{"name": "f"}]}, plain),
        refusal({"messages": [QUESTION, ANSWER | {"thinking": "hm"}]}, plain),
        refusal({"messages": [QUESTION, ANSWER], "system": "be"}, no_system),
        refusal({"messages": [QUESTION, ANSWER]}, all_marked),
        refusal({"messages": [QUESTION, call]}),
        refusal({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}),
        refusal({"messages": [QUESTION | {"train": True}, ANSWER]}),
        refusal({"messages": [picture, ANSWER]}),
        refusal({"messages": [QUESTION, call | {"tool_calls": [{"name": "f", "arguments": "{x"}]}]}),
        refusal({"prompt": "q", "completion": "a", "label": False}),
        refusal({"text": "ab", "labels": [-100, B]}),
        refusal({"input_ids": [A, B], "loss_weights": [1, 2]}),
        refusal({"messages": [QUESTION, ANSWER | {"train_detail": [{"end_offset": 0, "train": False}]}]}),
        refusal({"messages": [QUESTION, ANSWER | {"content": [{"text": "a", "train": False}]}]}),
        refusal({"input_ids": [A, B], "completion_mask": [1]}),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
here: the chat template drops the tool_calls of message 2 (assistant). Take it out, or name a template that writes it in torch_5d.chat_template.
here: the chat template drops the record's tools. Take it out, or name a template that writes it in torch_5d.chat_template.
here: the chat template drops the reasoning of message 2 (assistant). Take it out, or name a template that writes it in torch_5d.chat_template.
here: the chat template drops the content of message 1 (system). Take it out, or name a template that writes it in torch_5d.chat_template.
here: the chat template writes the content of message 1 (user) inside an answer. Name another template in torch_5d.chat_template.
here: 'tool_calls' needs a chat template. Name one in torch_5d.chat_template.
here: a message has 'weight': 0.5. Use 1 to learn it, or 0 to leave it out.
here: a user message has 'train': true, and only the assistant's can be learnt.
here: the conversation has images, and the recipe's model takes only text.
here: a tool call's arguments must be an object, or one as JSON text, not "{x".
here: 'label' is false, which marks a completion to avoid. Leave such records out.
here: 'labels' is about tokens, and the record has no 'input_ids'. Add them.
here: torch-5d train cannot honour 'loss_weights'. Use unshifted 'labels', or 'loss_mask'.
here: a message has 'train_detail', and only whole messages count. Use 'train', or 'labels'.
here: a message's part has 'train', and only whole messages count. Put it on the message.
here: 1 completion_mask for 2 input_ids. Give one each, unshifted.""",
    )


def test_text_that_a_template_wrote_gets_no_second_first_or_last_token():
    framing = dataclasses.replace(BYTES, begin=BYTES.end)
    encoder = packed(Documents(), 8, tokenizer=framing).encoder
    for record in (
        "ab",
        "<|endoftext|>ab<|endoftext|>",
        {"prompt": "<|endoftext|>a", "completion": "b<|endoftext|>"},
    ):
        assert encoder(held(record, "here")).ids.tolist() == [*BYTES.end, A, B, *BYTES.end]


@pytest.fixture(scope="module")
def words():
    """As SentencePiece, it puts a space before whatever it is given."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator(["seven words\n\n of résumé text, seven"] * 9, trainer)
    return tokenizer.Tokenizer(backend, (), (0,), PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.mark.parametrize("chunk", [4, 100])
def test_a_prompt_and_its_completion_are_tokenised_as_one_text(words, monkeypatch, chunk):
    monkeypatch.setattr(tokenizer, "CHUNK", chunk)
    tokens = packed(Documents(), 8, tokenizer=words).encoder(
        held({"prompt": "seven ", "completion": "words"}, "")
    )
    assert tokens.ids.tolist() == [*words.loaded.encode("seven words"), 0]
    assert "".join(words.backend.id_to_token(x) for x in tokens.labels if x >= 0) == "▁words</s>"


@pytest.mark.parametrize("end", [" ", "\n\n ", "\r\n"])
def test_a_text_that_is_read_in_pieces_gives_the_tokens_of_the_whole(words, tmp_path, monkeypatch, end):
    text = f"seven words of résumé text,{end}" * 40
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text.replace("\r", "")}))
    monkeypatch.setattr(lines, "PIECE", 14)
    monkeypatch.setattr(tokenizer, "CHUNK", 11)
    wanted = [*words.loaded.encode(text.replace("\r", "")), 0]
    assert max(record.size for record in packed(files(tmp_path / "a.txt"), 8).records()) <= 28
    for name in ("a.txt", "a.jsonl"):
        data, state, ids = packed(files(tmp_path / name), 32, tokenizer=words), None, []
        while batch := (stream := Stream(data, state=state)).take(1):
            ids, state = ids + batch["input_ids"][0].tolist(), stream.state()
        assert ids[: len(wanted)] == wanted and not any(ids[len(wanted) :])


@pytest.mark.parametrize("seed", [None, 0])
def test_a_long_record_gives_the_same_rows_and_no_step_waits_for_all_of_it(words, monkeypatch, seed):
    text = "seven words of résumé text, " * 200
    records = [
        {"text": text, "url": "u"},
        {"text": "seven"},
        {"text": text, "prompt": "of", "completion": " text"},
    ]
    data = packed(Documents(records), 64, repeat=True, seed=seed, tokenizer=words)
    wanted = Stream(data).take(40)
    monkeypatch.setattr(lines, "PIECE", 100)
    sizes, encode = [], tokenizer.Tokenizer.encode
    monkeypatch.setattr(tokenizer.Tokenizer, "encode", lambda *a: sizes.append(len(a[1])) or encode(*a))
    data.check(64)
    stream = Stream(data)
    for index in range(40):
        torch.testing.assert_close(stream.take(1), {key: x[index : index + 1] for key, x in wanted.items()})
        assert index or sum(sizes) < len(text) / 4
        stream = Stream(data, state=json.loads(json.dumps(stream.state())))
    assert stream.epoch and max(sizes) == 100


def test_a_long_conversation_keeps_its_beginning_and_is_reported():
    pairs = [("ab", "cdefghij"), ("abcdefgh", "i"), ("", ""), ("a", "b")]
    stream = Stream(packed(Documents({"prompt": x, "completion": y} for x, y in pairs), 6, repeat=True))
    batch = stream.take(3)
    assert [BYTES.decode(row) for row in batch["input_ids"].tolist()] == ["abcdef", "ab", "abcdef"]
    assert (batch["labels"] != -100).sum(1).tolist() == [4, 2, 4]
    assert_expected_inline(
        "\n".join([*stream.notes(), stream.totals()]),
        """\
here has 11 tokens, and keeps its first 6 (seq_len). Others like it are counted.
here is left out: none of its first 6 tokens counts (seq_len = 6). Others like it are counted.
Epoch 2: the training data starts over.
Training data, in epoch 2: 5 records; 2 cut to seq_len, by 10 tokens in all; 1 left out, with no counted token within seq_len; 1 empty""",
    )
    assert stream.notes() == []
    resumed = Stream(dataclasses.replace(stream.data, length=8), state=stream.state())
    assert resumed.statistics == stream.statistics
    assert BYTES.decode(resumed.take(1)["input_ids"][0].tolist()) == "ab"
    with pytest.raises(
        InputError, match="No record of the training data has a token that counts within its first 2"
    ):
        packed(Documents([{"prompt": "abc", "completion": "d"}]), 2).check(100)


def test_a_run_keeps_the_date_on_which_it_began():
    dated = with_template("{{ strftime_now('%d %b %Y') }}\n" + PLAIN)
    data = packed(Documents([{"messages": [QUESTION, ANSWER]}]), 40, repeat=True, tokenizer=dated)
    stream = Stream(data.dated(date(2024, 2, 29)))
    first = stream.take(1)["input_ids"]
    assert BYTES.decode(first[0].tolist()) == "29 Feb 2024\n<user>q<assistant>a"
    resumed = Stream(data, state=json.loads(json.dumps(stream.state())))
    assert resumed.take(1)["input_ids"].equal(first)
    assert next(data.like(resumed.data).batches(1))["input_ids"].equal(first)


def test_a_records_own_switches_and_label_hold_in_every_form():
    answered = [
        {"messages": [QUESTION, ANSWER]},
        {"instruction": "q", "output": "a"},
        {"prompt": "q", "completion": "a"},
        {"prompt": "q", "response": "a"},
    ]
    encoder = packed(Documents(), 8).encoder
    for record in [*answered, {"text": "q"}, {"input_ids": [A, B]}]:
        assert shown(record | {"weight": 1.0, "train": "True"}) == shown(record)
        for off in ({"weight": 0}, {"weight": "0.0"}, {"train": False}):
            assert not len(encoder(held(record | off, "here")).ids)
        assert "'weight': 0.5" in refusal(record | {"weight": 0.5})
    for record in answered:
        assert "'label' is false" in refusal(record | {"label": False})
    assert not encoder.parts(held({"text": "long " * lines.PIECE, "weight": 0}, "here"))


def test_a_response_is_a_completion():
    for more in ({"response": "a"}, {"response": "a", "text": "raw"}, {"output": "a"}):
        assert shown({"prompt": "q"} | more) == "q[a$]"
    assert shown({"prompt": [QUESTION], "response": "a"}) == shown({"messages": [QUESTION, ANSWER]})
    assert "'prompt' and 'completion'" in refusal({"question": "q", "answer": "a"})
