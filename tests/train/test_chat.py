import dataclasses
import itertools

import pytest
from expecttest import assert_expected_inline
from transformers import PreTrainedTokenizerFast

from tests.train.corpora import BYTES, Documents, packed
from torch_5d.recipe.errors import InputError

TURN = "<{{ m.role }}>\n{{ CONTENT }}<|endoftext|>\n"
TEMPLATE = (
    "{% for m in messages %}"
    + TURN
    + "{% endfor %}{% if add_generation_prompt %}<assistant>\nOPEN{% endif %}"
)
TURNS = [("system", "be"), ("user", "yes?"), ("assistant", "hm|yes"), ("user", "é?"), ("assistant", "hm|é")]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}


def templated(content="m.content", opening=""):
    template = TEMPLATE.replace("CONTENT", content).replace("OPEN", opening)
    loaded = PreTrainedTokenizerFast(tokenizer_object=BYTES.backend, chat_template=template)
    return dataclasses.replace(BYTES, loaded=loaded)


def shown(record, tokenizer=BYTES, **keys):
    """The record's text, with what is learnt in brackets and $ for the end token."""
    (batch,) = packed(Documents([record]), 512, tokenizer=tokenizer, **keys).batches(1)
    length = batch["position_ids"][0].tolist().index(0, 1)
    pairs = zip(batch["input_ids"][0, :length].tolist(), batch["labels"][0].tolist(), strict=False)
    text = ""
    for learnt, run in itertools.groupby(pairs, lambda pair: pair[0] == pair[1]):
        part = BYTES.backend.decode([token for token, _ in run], skip_special_tokens=False)
        text += f"[{part}]" if learnt else part
    return text.replace("<|endoftext|>", "$").replace("\n", " ").rstrip()


def test_only_answers_are_learnt():
    forgets = "m.content if loop.last else m.content.split('|')[-1]"  # Reasoning, but for the last answer's.
    question, answer = CHAT["messages"][1:3]
    lines = [
        shown(CHAT),
        shown(CHAT, templated()),
        shown(CHAT, templated(forgets)),
        shown(CHAT, templated(opening="<think>")),
        shown({"conversations": [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]}),
        shown({"messages": [question, answer | {"weight": 0}, question, answer | {"name": None}]}),
        shown({"messages": [question, {"role": "assistant", "content": [{"type": "text", "text": "b"}]}]}),
        shown({"prompt": [question, answer, question], "completion": [answer]}),
        shown({"prompt": "1+1=", "completion": "2"}),
        shown({"instruction": "add", "input": "1 1", "output": "2"}),
        shown({"text": "both", "talk": [question, answer]}),
        shown({"text": "both", "talk": [question, answer]}, messages_key="talk"),
        shown({"input_ids": BYTES.encode("abc"), "labels": [-100, -100, *BYTES.encode("c")]}),
    ]
    assert_expected_inline(
        "\n".join(lines).replace("é", "e"),
        """\
system: be user: yes? assistant: [hm|yes$] user: e? assistant: [hm|e$]
<system> be$ <user> yes?$ <assistant> [hm|yes$] <user> e?$ <assistant> [hm|e$]
<system> be$ <user> yes?$ <assistant> [yes$] <user> e?$ <assistant> [hm|e$]
<system> be$ <user> yes?$ <assistant> [hm|yes$] <user> e?$ <assistant> [hm|e$]
user: a assistant: [b$]
user: yes? assistant: hm|yes$ user: yes? assistant: [hm|yes$]
user: yes? assistant: [b$]
user: yes? assistant: hm|yes$ user: yes? assistant: [hm|yes$]
1+1=[2$]
user: add  1 1 assistant: [2$]
b[oth$]
user: yes? assistant: [hm|yes$]
ab[c]""",
    )


def test_a_conversation_is_cut_only_if_no_row_holds_it():
    pairs = [("a", "b"), ("c", "d"), ("efg", "h"), ("ij", "klmnopqr")]
    records = Documents({"prompt": prompt, "completion": completion} for prompt, completion in pairs)
    (batch,) = packed(records, 8).batches(9)
    assert [BYTES.decode(row) for row in batch["input_ids"].tolist()] == ["abcd", "efgh", "ijklmnop"]
    assert (batch["labels"] != -100).sum(1).tolist() == [4, 2, 6]


def test_bad_conversations():
    question, messages = CHAT["messages"][1], []
    for turns, tokenizer in [
        ("hello", BYTES),
        (["hello"], BYTES),
        ([question], BYTES),
        ([{"role": "bot", "content": "a"}], BYTES),
        ([question, {"role": "assistant"}], BYTES),
        (CHAT["messages"], templated("raise_exception('No system role.')")),
    ]:
        with pytest.raises(InputError) as caught:
            shown({"messages": turns}, tokenizer)
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
here: 'messages' must be a list of messages, such as {"role": "user", "content": "..."}.
here: a message must be an object, such as {"role": "user", "content": "..."}.
here: the conversation has no message of the assistant's, so nothing to learn.
here: a message's role is 'bot'. Use system, user, assistant or tool.
here: a message has no 'content'.
here: the tokenizer's chat template refuses the conversation: No system role.""",
    )
