# ruff: noqa: E501  (expected messages stand on one line)
"""Every chat template that TRL ships, read where it is installed."""

import importlib.util
import itertools
import re
from collections import Counter
from datetime import date
from functools import cache
from pathlib import Path

import pytest
from expecttest import assert_expected_inline
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from tests.train.corpora import BYTES
from torch_5d.train.data import chat
from torch_5d.train.data.messages import conversation_in
from torch_5d.train.data.sources import BadRecord
from torch_5d.train.data.tokenizer import Tokenizer

if not (TRL := importlib.util.find_spec("trl")):
    pytest.skip("The templates are TRL's.", allow_module_level=True)
TEMPLATES = {path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))}
TAG = re.compile(r"</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]")  # noqa: RUF001  (DeepSeek's bars)
WORD = re.compile(r"[A-Z]{4,}\d")
BEGIN, END = "<s>", "</s>"


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, **more):
    function = {"name": "weather", "arguments": {"city": f"ARGUMENT{number}"}}
    return answer(
        "", tool_calls=[{"type": "function", "id": f"call0000{number}", "function": function}], **more
    )


def result(number):
    return {
        "role": "tool",
        "name": "weather",
        "tool_call_id": f"call0000{number}",
        "content": f"RESULT{number}",
    }


CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city."}},
    "required": [],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "SCHEMA1", "parameters": CITY}}]
FIRST = [user("USER1"), answer("ANSWER1"), user("USER2")]
RECORDS = {
    "turns": {"messages": [*FIRST, answer("ANSWER2"), user("USER3"), answer("ANSWER3")]},
    "system": {"messages": [{"role": "system", "content": "SYSTEM1"}, *FIRST, answer("ANSWER2")]},
    "short": {"messages": [user("a"), answer("a"), user("assistant"), answer("user")]},
    "earlier inline reasoning": {
        "messages": [FIRST[0], answer("<think>\nTHOUGHT1\n</think>\n\nANSWER1"), FIRST[2], answer("ANSWER2")]
    },
    "inline reasoning": {"messages": [*FIRST, answer("<think>\nTHOUGHT2\n</think>\n\nANSWER2")]},
    "reasoning": {
        "messages": [
            *(FIRST[0], answer("ANSWER1", reasoning_content="THOUGHT1")),
            *(FIRST[2], answer("ANSWER2", reasoning_content="THOUGHT2")),
        ],
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "calls": {"messages": [*FIRST, call(1), result(1), answer("ANSWER2")]},
    "tools": {
        "messages": [FIRST[0], call(1, thinking="THOUGHT1"), result(1), *FIRST[1:], call(2)],
        "tools": TOOLS,
        "chat_template_kwargs": {"enable_thinking": True},
    },
}


@cache
def tokenizer_of(name):
    """Bytes, and a special token for each tag. It does not say at which of them generation stops."""
    source = TEMPLATES[name].read_text(encoding="utf-8")
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    backend = Backend.from_str(BYTES.backend.to_str())
    backend.add_special_tokens(sorted({BEGIN, END, *roles, *TAG.findall(source)}))
    loaded = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BEGIN, eos_token=END, chat_template=source
    )
    return Tokenizer(loaded.backend_tokenizer, (), (loaded.eos_token_id,), loaded)


def runs_of(ids, counted, tokenizer):
    """The text, and its stretches that count."""
    runs, last = [], None
    for token, counts in zip(ids, map(bool, counted), strict=True):
        runs += [[]] * (counts != last)
        runs[-1], last = [*runs[-1], token], counts
    texts = [tokenizer.backend.decode(run, skip_special_tokens=False) for run in runs]
    return "".join(texts), texts[int(not counted[0]) :: 2]


@cache
def outcome(name, record):
    """The text and what counts of it, or the reason for which it is refused."""
    try:
        found = chat.encode(conversation_in(RECORDS[record], ""), tokenizer_of(name), date.today())
    except BadRecord as problem:
        return str(problem)
    return runs_of(found.ids, found.counted, tokenizer_of(name))


def own_rendering(name, record, **keys):
    """By transformers alone, with contents and arguments in whichever form the template shows."""
    record, loaded = RECORDS[record], tokenizer_of(name).loaded
    keys |= {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    plain = record["messages"]
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
    for messages in (plain, in_parts):
        try:
            if plain[-1]["content"] in (text := loaded.apply_chat_template(messages, tokenize=False, **keys)):
                return text, messages, keys
        except Exception:
            continue
    return None


def essence(runs):
    """Without spaces, and the empty reasoning of which templates count different parts."""
    return re.sub(r"\s|</?think>", "", "".join(runs))


def faults_of_training(name, record):
    """Every answer counts with its stop token, and nothing else does."""
    text, runs = outcome(name, record)
    own, messages = own_rendering(name, record), RECORDS[record]["messages"]
    answered = {word for word in WORD.findall(text) if word.startswith(("ANSWER", "ARGUMENT", "THOUGHT"))}
    counted = set(WORD.findall(" ".join(runs)))
    if own and lost_from(own[0], record):  # It takes reasoning only inline, where we have put it.
        text = re.sub(r"<think>\s*THOUGHT\d\s*</think>\s*", "", text)
    if name.endswith("_training"):  # Their marks may leave out reasoning that the prompt would have closed.
        counted |= answered & {"THOUGHT1", "THOUGHT2"}
    checks = {
        "the words that count": counted == answered,
        "nothing is lost": not lost_from(outcome(name, record)[0], record),
        "a stretch for each answer": len(runs) == sum(m["role"] == "assistant" for m in messages),
        "each ends with a token": all(re.search(r">\s*$", run) for run in runs),
        "the template's own text": not own or re.fullmatch(r"(<\|\w+\|>)?", text.removeprefix(own[0])),
    }
    return [f"{check}: {runs}" for check, holds in checks.items() if not holds]


def faults_of_refusal(name, record):
    """A conversation is refused only if the template cannot write it, and with the reason."""
    reason, own = outcome(name, record), own_rendering(name, record)
    justified = (not own or lost_from(own[0], record)) and re.search("template (drops|refuses) the", reason)
    return [] if justified else [reason]


def lost_from(text, record):
    return {word for word in WORD.findall(str(RECORDS[record])) if word not in text} - {"THOUGHT1"}


def disagreement_with_trl(name, record):
    """With the masks of its training template. None if there are none to compare with."""
    if f"{name}_training" not in TEMPLATES or not (own := own_rendering(f"{name}_training", record)):
        return None
    tokenizer, (text, runs) = tokenizer_of(f"{name}_training"), outcome(name, record)
    marked = tokenizer.loaded.apply_chat_template(own[1], return_assistant_tokens_mask=True, **own[2])
    their_text, their_runs = runs_of(marked["input_ids"], marked["assistant_masks"], tokenizer)
    if "THOUGHT" in text and "THOUGHT" not in "".join(their_runs):
        # With thinking off, TRL leaves out the reasoning that a record gives. We count every answer whole.
        runs = [re.sub(r"THOUGHT\d", "", run) for run in runs]
    if essence([text]) == essence([their_text]):
        same = essence(runs) == essence(their_runs)
    else:  # Some keep the reasoning that the original drops, or end the last turn otherwise.
        same = [x for x in WORD.findall("".join(their_runs)) if x in text] == WORD.findall("".join(runs))
    return [f"{runs} != {their_runs}"] * (not same)


@pytest.mark.slow
def test_no_template_is_wrong():
    """Prints its counts, under `-s`."""
    wrong, trained, compared = [], Counter(), Counter()
    for name, record in itertools.product(TEMPLATES, RECORDS):
        if isinstance(outcome(name, record), str):
            faults = faults_of_refusal(name, record)
        else:
            theirs = disagreement_with_trl(name, record)
            faults = faults_of_training(name, record) + (theirs or [])
            trained[record], compared[record] = trained[record] + 1, compared[record] + (theirs is not None)
        wrong += [f"{name}, {record}: {fault}" for fault in faults]
    print(*wrong, f"Of {len(TEMPLATES)}, trained: {trained}. Compared with TRL: {compared}.", sep="\n")
    assert not wrong
    assert min(compared[record] for record in RECORDS) > 20
    for record in ("turns", "short", "system", "earlier inline reasoning"):
        assert trained[record] >= 0.95 * len(TEMPLATES)


def test_the_templates_that_went_wrong():
    cases = [("gptoss", "turns"), ("gptoss", "tools"), ("glm4moe", "short"), ("glm4moe", "tools")]
    cases += [("smolvlm", "short"), ("qwen3_5_think", "earlier inline reasoning"), ("smollm2", "calls")]
    cases += [("deepseekv3_v2", "calls"), ("deepseek_r1_distill", "inline reasoning")]
    outcomes = [outcome(*case) for case in cases]
    lines = [x if isinstance(x, str) else " ... ".join(x[1]) for x in outcomes]
    assert_expected_inline(
        "\n".join(ascii(line) for line in lines),
        """\
'<|channel|>final<|message|>ANSWER1<|end|> ... <|channel|>final<|message|>ANSWER2<|end|> ... <|channel|>final<|message|>ANSWER3<|return|>'
' to=functions.weather<|channel|>commentary json<|message|>{"city": "ARGUMENT1"}<|call|> ... <|channel|>final<|message|>ANSWER1<|end|> ...  to=functions.weather<|channel|>commentary json<|message|>{"city": "ARGUMENT2"}<|call|>'
'\\n<think></think>\\na<|user|> ... \\n<think></think>\\nuser<|user|>'
'\\n<think></think>\\n<tool_call>weather\\n<arg_key>city</arg_key>\\n<arg_value>ARGUMENT1</arg_value>\\n</tool_call><|observation|> ... \\n<think></think>\\nANSWER1<|user|> ... \\n<think></think>\\n<tool_call>weather\\n<arg_key>city</arg_key>\\n<arg_value>ARGUMENT2</arg_value>\\n</tool_call><|observation|>'
' a<end_of_utterance> ...  user<end_of_utterance>'
'ANSWER1<|im_end|> ... \\n</think>\\n\\nANSWER2<|im_end|>'
'the chat template drops the tool_calls of message 4 (assistant). Take it out, or name a template that writes it in torch_5d.chat_template.'
'ANSWER1<\\uff5cend\\u2581of\\u2581sentence\\uff5c> ... <\\uff5ctool\\u2581calls\\u2581begin\\uff5c><\\uff5ctool\\u2581call\\u2581begin\\uff5c>function<\\uff5ctool\\u2581sep\\uff5c>weather\\n```json\\n{"city": "ARGUMENT1"}\\n```<\\uff5ctool\\u2581call\\u2581end\\uff5c><\\uff5ctool\\u2581calls\\u2581end\\uff5c><\\uff5cend\\u2581of\\u2581sentence\\uff5c> ... ANSWER2<\\uff5cend\\u2581of\\u2581sentence\\uff5c>'
'the chat template drops the reasoning of message 4 (assistant). Take it out, or name a template that writes it in torch_5d.chat_template.'""",
    )
