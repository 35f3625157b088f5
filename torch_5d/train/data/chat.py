"""Conversations: the forms in which people store them, their text, and which of its tokens are answers."""

import bisect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torch_5d.train.data.sources import BadRecord
from torch_5d.train.data.sources.lines import is_unicode
from torch_5d.train.data.tokenizer import Tokenizer

Message = dict[str, Any]
FIELDS = ("messages", "conversations", "tools", "prompt", "completion", "instruction", "input", "output")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


def messages_in(fields: Mapping[str, Any], key: str) -> list[Message] | None:
    """The conversation in a record, or None if it has none."""
    turns: Any
    if name := next((name for name in (key, "messages", "conversations") if name in fields), None):
        turns = fields[name]
    elif isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
        turns = [_message(turn) | {"weight": 0} for turn in fields["prompt"]] + fields["completion"]
    elif "instruction" in fields and "output" in fields:
        question = "\n\n".join(str(fields[name]) for name in ("instruction", "input") if fields.get(name))
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": fields["output"]}]
    else:
        return None
    if not isinstance(turns, list):
        raise BadRecord(f'{name!r} must be a list of messages, such as {{"role": "user", "content": "..."}}.')
    messages = [_message(turn) for turn in turns]
    if not any(map(_is_answer, messages)):
        raise BadRecord("the conversation has no message of the assistant's, so nothing to learn.")
    return messages


def encode(messages: list[Message], tools: Any, tokenizer: Tokenizer) -> tuple[list[int], np.ndarray]:
    """The conversation's tokens, and whether each belongs to an answer or ends one."""
    if tokenizer.templated is None:
        return _plainly(messages, tokenizer)
    text = _rendered(messages, tools, tokenizer)
    if not is_unicode(text):
        raise BadRecord("the conversation is not Unicode text.")
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    ids, offsets = encoding.ids, encoding.offsets
    starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
    counted = np.zeros(len(ids), bool)
    for start, stop in _answers(messages, tools, tokenizer, text):
        first = bisect.bisect_right(stops, start)
        if stop is None:
            closing = (i + 1 for i in range(first, len(ids)) if ids[i] in tokenizer.special)
            counted[first : next(closing, len(ids))] = True
        else:
            counted[first : bisect.bisect_left(starts, stop)] = True
    return ids, counted


def _answers(
    messages: list[Message], tools: Any, tokenizer: Tokenizer, text: str
) -> Iterator[tuple[int, int | None]]:
    """Where each answer begins and ends in `text`. With no end, it runs to the next special token."""
    for index, message in enumerate(messages):
        if not _is_answer(message):
            continue
        prompt = _rendered(messages[:index], tools, tokenizer, prompting=True) if index else ""
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071  (these are no paths)
        through = _rendered(messages[: index + 1], tools, tokenizer).rstrip()
        if not index or start < len(prompt.rstrip()):
            # The template writes a prompt otherwise once it is answered, so the answer is looked for.
            start = text.find(message["content"].strip(), start)
        if start < 0:
            raise BadRecord(f"the chat template does not show message {index + 1} as it is given.")
        # Some templates rewrite an answer when another follows it, as by dropping its reasoning.
        yield start, len(through) if text.startswith(through) else None


def _rendered(messages: list[Message], tools: Any, tokenizer: Tokenizer, prompting: bool = False) -> str:
    try:
        return tokenizer.templated.apply_chat_template(
            messages, tools=tools or None, tokenize=False, add_generation_prompt=prompting
        )
    except Exception as error:  # A template raises what it likes.
        raise BadRecord(f"the tokenizer's chat template refuses the conversation: {error}") from None


def _plainly(messages: list[Message], tokenizer: Tokenizer) -> tuple[list[int], np.ndarray]:
    """For a tokenizer with no template: `role:` on a line, then the content. An answer gets the end token."""
    ids, counted = list(tokenizer.begin), [False] * len(tokenizer.begin)
    for message in messages:
        if message.get("tool_calls"):
            raise BadRecord("tool calls need a tokenizer with a chat template.")
        end = tokenizer.end if message["role"] == "assistant" else ()
        ids += tokenizer.encode(("\n" if len(ids) > len(tokenizer.begin) else "") + f"{message['role']}:\n")
        counted += [False] * (len(ids) - len(counted))
        ids += [*tokenizer.encode(message["content"]), *end]
        counted += [_is_answer(message)] * (len(ids) - len(counted))
    return ids, np.array(counted)


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord('a message must be an object, such as {"role": "user", "content": "..."}.')
    given = {name: value for name, value in turn.items() if value is not None}  # Parquet fills in nulls.
    role = given.pop("role", given.pop("from", None))
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise BadRecord(f"a message's role is {role!r}. Use system, user, assistant or tool.")
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str) or not is_unicode(content):
        raise BadRecord(f"the content of a message must be Unicode text, not {ascii(content)[:40]}.")
    return given | {"role": known, "content": content}
