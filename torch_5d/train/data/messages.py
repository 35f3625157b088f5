"""Conversations in the forms in which people store them, brought into the one that chat templates take."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_5d.train.data import pictures
from torch_5d.train.data.sources import BadRecord
from torch_5d.train.data.sources.lines import is_unicode

Message = dict[str, Any]
CONVERSATIONS = ("messages", "conversations", "conversation")
RECORD_SWITCHES = ("weight", "train")
FIELDS = (
    *CONVERSATIONS,
    *("prompt", "completion", "instruction", "input", "output", "response"),
    *("system", "system_prompt", "history", "context", "tools", "functions"),
    *("chat_template_kwargs", "images", "image", "label", *RECORD_SWITCHES),
)
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool")
_CALLS = ("function_call", "tool_call")  # ShareGPT's roles for a call of the assistant's.
# Each trainer has its own name for whether a message counts.
_SWITCHES = (
    "weight",
    "train",
    "training",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
)
_SWITCHES_OF_PARTS = ("train_detail", "training_detail")
_EXAMPLE = '{"role": "user", "content": "..."}'


class Conversation(NamedTuple):
    messages: list[Message]
    counted: list[bool]  # For each message, whether it is an answer to learn.
    tools: list[Any]
    variables: dict[str, Any]  # For the template.
    images: Sequence[Any] = ()  # Their sources, for each `pictures.IMAGE` in the messages.


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without the empty fields: a table has every column in every row, and pandas writes NaN for none."""
    return {name: value for name, value in fields.items() if not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | list | dict) and not value)


def text_of(value: Any, name: str) -> str:
    """A number is its digits, as it would be in a CSV file."""
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str) or not is_unicode(value):
        raise BadRecord(f"{name} must be Unicode text, not {shown(value)}.")
    return value


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]


def parsed(value: Any) -> Any:
    """A list or an object, if `value` is one written as JSON text, as in a cell of a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def truth_of(value: Any) -> bool | None:
    """None unless it is 0 or 1, in any form that a cell of a CSV file may give them."""
    word = str(value).strip().lower()
    return True if word in ("true", "1", "1.0") else False if word in ("false", "0", "0.0") else None


def with_completion(fields: dict[str, Any]) -> dict[str, Any]:
    """Beside a `prompt`, and outside Alpaca's form, a `response` or an `output` is the completion."""
    answer = next((name for name in ("completion", "response", "output") if name in fields), None)
    if answer and "prompt" in fields and not _alpaca_answer(fields):
        return fields | {"completion": fields[answer]}
    return fields


def conversation_in(fields: Mapping[str, Any], key: str | None, sees: bool = False) -> Conversation | None:
    """The conversation among a record's `present` fields, or None. A model that `sees` takes images."""
    column = next((name for name in pictures.COLUMNS if name in fields), None)
    if name := next((name for name in (key, *CONVERSATIONS) if name in fields), None):
        if not isinstance(turns := parsed(fields[name]), list):
            raise BadRecord(f"{name!r} must be a list of messages, such as {_EXAMPLE}.")
        entries = [_message(turn) for turn in turns]
    elif _is_chat_completion(fields, bool(sees and column)):
        entries = [(message, False) for message, _ in _side(fields, "prompt", "user")]
        entries += _side(fields, "completion", "assistant")
    elif answer := _alpaca_answer(fields):
        asked = [name for name in ("instruction", "input") if name in fields]
        question = "\n\n".join(text_of(fields[name], repr(name)) for name in asked)
        entries = _exchange(question, text_of(fields[answer], repr(answer)))
    else:
        return None
    if not any(message["role"] == "assistant" for message, _ in entries):
        raise BadRecord("the conversation has no message of the assistant's, so nothing to learn.")
    entries = _with_surroundings(entries, fields)
    messages, listed = [m for m, _ in entries], parsed(fields[column]) if column else []
    if not sees and (column or any(pictures.IMAGE in message for message in messages)):
        raise BadRecord("the conversation has images, and the recipe's model takes only text.")
    images = pictures.placed(messages, listed if isinstance(listed, list) else [listed])
    return Conversation(messages, [c for _, c in entries], _tools(fields), _variables(fields), images)


def _alpaca_answer(fields: Mapping[str, Any]) -> str | None:
    answer = next((name for name in ("output", "response") if name in fields), None)
    return answer if "instruction" in fields or "input" in fields else None


def _is_chat_completion(fields: Mapping[str, Any], has_images: bool) -> bool:
    if "prompt" not in fields or "completion" not in fields:
        return False
    surrounded = any(name in fields for name in ("system", "system_prompt", "history", "tools"))
    return has_images or surrounded or any(_as_turns(fields[name]) for name in ("prompt", "completion"))


def _as_turns(value: Any) -> list[Any] | None:
    """A completion that is JSON text of some other kind is text."""
    if isinstance(value, list):
        return value
    turns = parsed(value)
    if isinstance(turns, list) and turns and all(isinstance(x, dict) and _is_message(x) for x in turns):
        return turns
    return None


def _is_message(turn: Mapping[str, Any]) -> bool:
    return "role" in turn and ("content" in turn or "tool_calls" in turn)


def _side(fields: Mapping[str, Any], name: str, role: str) -> list[tuple[Message, bool]]:
    turns = _as_turns(fields[name]) or [{"role": role, "content": text_of(fields[name], repr(name))}]
    return [_message(turn) for turn in turns]


def _exchange(question: Any, answer: Any) -> list[tuple[Message, bool]]:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return [_message(turn) for turn in turns]


def _with_surroundings(
    entries: list[tuple[Message, bool]], fields: Mapping[str, Any]
) -> list[tuple[Message, bool]]:
    """With the record's `system`, `history` and `context`."""
    systems = [message for message, _ in entries[:1] if message["role"] in ("system", "developer")]
    rest = entries[len(systems) :]
    if "context" in fields:
        context = text_of(fields["context"], "'context'")
        question = next((message for message, _ in rest if message["role"] == "user"), None)
        if question is None:
            raise BadRecord("the conversation has a 'context', and no message of the user's to put it in.")
        if not any(_quotes(message["content"], context) for message, _ in entries):
            question["content"] += f"\n\n{context}"
    for name in ("system", "system_prompt"):
        if name in fields:
            system = text_of(fields[name], repr(name))
            if not systems:
                systems = [{"role": "system", "content": system}]
            elif system.strip() not in systems[0]["content"]:
                systems[0]["content"] = f"{system}\n\n{systems[0]['content']}"
    return [*((message, False) for message in systems), *_history(fields.get("history", [])), *rest]


def _quotes(content: str, context: str) -> bool:
    """Many data sets keep the context both in a column and in the prompt that they made from it."""
    return len(context.split()) > 8 and context.strip() in content


def _history(given: Any) -> list[tuple[Message, bool]]:
    problem = BadRecord("'history' must be a list of [question, answer] pairs, or of messages.")
    if not isinstance(history := parsed(given), list):
        raise problem
    entries = []
    for past in history:
        if isinstance(past, dict):
            entries.append(_message(past))
        elif isinstance(past, list) and len(past) == 2:
            entries += _exchange(*past)
        else:
            raise problem
    return entries


def _message(turn: Any) -> tuple[Message, bool]:
    if not isinstance(turn := parsed(turn), dict):
        raise BadRecord(f"a message must be an object, such as {_EXAMPLE}.")
    given = present(turn)
    named = given.pop("role", given.pop("from", None))
    role, content = str(named).strip().lower(), given.pop("content", given.pop("value", None))
    calls = given.pop("tool_calls", given.pop("function_call", None))
    if role in _CALLS:
        role, content, calls = "assistant", None, content
    if role not in _ROLES:
        raise BadRecord(f"a message's role is {named!r}. Use system, user, assistant or tool.")
    role = _ROLES[role]
    if calls is not None:
        given["tool_calls"] = [_call(call) for call in _listed(calls, "a tool call")]
    reasoning = [given.pop(name) for name in REASONING if name in given][:1]
    if content is None and not (calls or reasoning or turn.get("content", turn.get("value")) in ("", [])):
        raise BadRecord("a message has no 'content'.")
    in_texts = _are_parts(content) and all("text" in x or pictures.is_image(x) for x in content)
    if role in ("tool", "ipython") and isinstance(content, dict | list) and not in_texts:
        content = json.dumps(content, ensure_ascii=False)
    if _are_parts(content):
        reasoning += [part.get("thinking", part.get("text")) for part in content if _is_thought(part)]
        if sources := [pictures.source_in(part) for part in content if pictures.is_image(part)]:
            given[pictures.IMAGE] = sources
        content = "".join(_text_part(part) for part in content if not _is_thought(part))
    else:
        content = text_of("" if content is None else content, "the content of a message")
    if reasoning:
        given["reasoning_content"] = "".join(
            text_of(part, "the reasoning of a message") for part in reasoning
        )
    counted = _counts(given, role)
    return given | {"role": role, "content": content}, counted


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part) for part in content
    )


def _is_thought(part: Mapping[str, Any]) -> bool:
    return part.get("type") in ("thinking", "reasoning")


def _text_part(part: Mapping[str, Any]) -> str:
    if pictures.is_image(part):
        return pictures.IMAGE
    if part.get("type") not in (None, "text", "input_text", "output_text"):
        raise BadRecord(f"a message has a part of the type {part['type']!r}, which is not text or an image.")
    if switch := next((name for name in _SWITCHES if part.get(name) not in (None, 1)), None):
        raise BadRecord(
            f"a message's part has {switch!r}, and only whole messages count. Put it on the message."
        )
    return text_of(part.get("text", part.get("content")), "the text of a message's part")


def _counts(message: Message, role: str) -> bool:
    """Takes the switches out of `message`."""
    if detail := next((name for name in _SWITCHES_OF_PARTS if name in message), None):
        raise BadRecord(f"a message has {detail!r}, and only whole messages count. Use 'train', or 'labels'.")
    switches = {name: message.pop(name) for name in (*_SWITCHES, "masked") if name in message}
    for name, value in switches.items():
        if value not in (0, 1):
            raise BadRecord(
                f"a message has {name!r}: {shown(value)}. Use 1 to learn it, or 0 to leave it out."
            )
    if role != "assistant" and (asked := next((x for x in ("train", "training") if switches.get(x)), None)):
        raise BadRecord(f"a {role} message has {asked!r}: true, and only the assistant's can be learnt.")
    return role == "assistant" and all(bool(value) != (name == "masked") for name, value in switches.items())


def _listed(given: Any, what: str) -> list[dict[str, Any]]:
    value = parsed(given)
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"{what} must be an object, or one as JSON text, not {shown(given)}.")
    return items


def _call(call: dict[str, Any]) -> dict[str, Any]:
    call = _as_function(present(call), "a tool call")
    function = call["function"]
    given = function.get("arguments") or function.pop("parameters", None) or {}
    if not isinstance(arguments := parsed(given), dict):
        raise BadRecord(
            f"a tool call's arguments must be an object, or one as JSON text, not {shown(given)}."
        )
    return call | {"function": function | {"arguments": arguments}}


def _as_function(given: dict[str, Any], what: str) -> dict[str, Any]:
    """ShareGPT has a function's fields without the object around them."""
    if "function" not in given:
        outer = {"id": given["id"]} if "id" in given else {}
        given = outer | {"function": {key: x for key, x in given.items() if key not in ("id", "type")}}
    function = parsed(given["function"])
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"{what} must have a 'name'.")
    return ({} if "type" in given else {"type": "function"}) | given | {"function": dict(function)}


def _tools(fields: Mapping[str, Any]) -> list[Any]:
    given = fields.get("tools", fields.get("functions", []))
    tools = [_as_function(tool, "each of 'tools'") for tool in _listed(given, "each of 'tools'")]
    for function in (tool["function"] for tool in tools if "parameters" in tool["function"]):
        function["parameters"] = parsed(function["parameters"])
    return tools


def _variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    variables = parsed(fields.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise BadRecord(f"'chat_template_kwargs' must be an object, not {shown(variables)}.")
    return {name: value for name, value in variables.items() if value is not None}
