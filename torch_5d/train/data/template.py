"""A chat template, and its habits, which are found by having it write a few made-up conversations."""

import json
import os
import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from torch_5d.core import hf_compat
from torch_5d.train.data import pictures
from torch_5d.train.data.messages import REASONING, Message
from torch_5d.train.data.sources import BadRecord

Span = tuple[int, int]
_render = hf_compat.chat_template_renderer()
TAG = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")  # As templates write their tokens.
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_DIRECTIVES = [f"%{flag}{letter}" for letter in "aAbBdejmyYFDHIMSpT" for flag in ("", "-")]
# transformers passes no function to a template, so a macro hides the one that reads the clock.
_STRFTIME_NOW = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('{directive}', run_date['{directive}'])" for directive in _DIRECTIVES)
    + " }}{% endmacro %}{{ '' }}"
)
_PART = "part"  # As a form of reasoning: the first part of the content, as in Magistral.
_QUESTION: Message = {"role": "user", "content": "Qx1"}
_ANSWER: Message = {"role": "assistant", "content": "Ax1"}
_FUNCTION = {"name": "look", "arguments": {"key": "Vx1"}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
LAST_TURNS = ((_QUESTION, _ANSWER), (_QUESTION, _CALL))  # Each way in which generation stops.
_THOUGHT: Message = {"reasoning_content": "Tx1"}
_RESULT: Message = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": "Rx1"}


def shared(first: str, second: str) -> str:
    """What both begin with, less a tag in which they part."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071  (these are no paths)
    unfinished = common != first and _UNFINISHED_TAG.search(common, max(len(common) - 64, 0))
    return common[: unfinished.start()] if unfinished else common


@lru_cache(maxsize=8)
def template_of(source: str, special_tokens: tuple[tuple[str, str], ...], day: date) -> "Template":
    if "strftime_now" not in source:
        return Template(source, dict(special_tokens))
    today = {directive: day.strftime(directive) for directive in _DIRECTIVES}
    return Template(_STRFTIME_NOW + source, dict(special_tokens) | {"run_date": today})


@dataclass(frozen=True)
class Template:
    source: str
    constants: dict[str, Any]

    def render(
        self, messages: list[Message], prompting: bool = False, **variables: Any
    ) -> tuple[str, list[Span]]:
        """The text, and the spans that the template itself marks as the assistant's."""
        if self._wants_text_arguments:
            messages = [_with_text_arguments(message) for message in messages]
        if any("reasoning_content" in message for message in messages):
            messages = [_with_reasoning(message, self._reasoning_form) for message in messages]
        if self._wants_parts or any(pictures.IMAGE in message["content"] for message in messages):
            messages = [_in_parts(message) for message in messages]
        return self.verbatim(messages, prompting, **variables)

    def attempt(self, messages: list[Message], prompting: bool = False, **variables: Any) -> str:
        """The text, or nothing: a template may refuse a part of a conversation that it takes whole."""
        try:
            return self.render(messages, prompting, **variables)[0] if messages else ""
        except BadRecord:
            return ""

    @cached_property
    def has_marks(self) -> bool:
        return bool(_MARKS.search(self.source))

    @cached_property
    def writes_arguments(self) -> bool:
        return "Vx1" in self.attempt([_QUESTION, _CALL]) or not self.attempt([_QUESTION, _CALL])

    @cached_property
    def header(self) -> str:
        """What the generation prompt adds, as far as an answer's text has it too."""
        if self.trailer:
            return self.trailer
        prompt = self._after("Qx1", [_QUESTION], prompting=True)
        closed = shared(self._after("Qx1", [_QUESTION]), prompt)
        return shared(prompt, self._after("Qx1", [_QUESTION, _ANSWER, _QUESTION]))[len(closed) :]

    @cached_property
    def trailer(self) -> str:
        """The generation prompt, if the template writes it whether or not it is asked to."""
        last = self._after("Ax1", [_QUESTION, _ANSWER])
        between = self._after("Qx1", [_QUESTION, _ANSWER]).partition("Ax1")[0]
        always = last == between == self._after("Qx1", [_QUESTION])
        return last[closer.end() :] if always and (closer := TAG.match(last)) else ""

    @cached_property
    def closes_turns(self) -> bool:
        """If not, as in GLM, generation stops at the marker that opens the next turn."""
        return bool(self._after("Ax1", [_QUESTION, _ANSWER]).strip())

    @cached_property
    def after_answer(self) -> str:
        """What follows an answer when the user speaks again."""
        return self._after("Ax1", [_QUESTION, _ANSWER, _QUESTION])

    @cached_property
    def after_call(self) -> str:
        """What follows a tool call when its result comes."""
        call = self._after("Vx1", [_QUESTION, _CALL]).rstrip()
        return self._after("Vx1", [_QUESTION, _CALL, _RESULT]).removeprefix(call)

    @cached_property
    def _wants_parts(self) -> bool:
        as_text, as_parts = [_QUESTION, _ANSWER], [_in_parts(_QUESTION), _in_parts(_ANSWER)]
        return not self._shows(as_text, "Qx1", "Ax1") and self._shows(as_parts, "Qx1", "Ax1")

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Such a template fails on an object, or prints it as Python does."""
        as_object, as_text = [_QUESTION, _CALL], [_QUESTION, _with_text_arguments(_CALL)]
        fails = not self._shows(as_object, "Vx1") or self._shows(as_object, repr(_FUNCTION["arguments"]))
        return fails and self._shows(as_text, json.dumps(_FUNCTION["arguments"]))

    @cached_property
    def _reasoning_form(self) -> str:
        """The key that it reads, or `_PART`, or the `<think>` with which its generation prompt ends."""
        if REASONING[0] in self.source:
            return REASONING[0]
        opened = re.search(r"<think>\s*\Z", self._after("Qx1", [_QUESTION], prompting=True))
        for form in (*REASONING[1:], _PART, *([opened[0]] if opened else [])):
            for answer in (_ANSWER, _CALL):
                messages = [_QUESTION, _with_reasoning(answer | _THOUGHT, form)]
                # In quotes, a list of parts was only printed.
                quoted = self._shows(messages, '"Tx1"') or self._shows(messages, "'Tx1'")
                if self._shows(messages, "Tx1", enable_thinking=True) and not quoted:
                    return form
        return REASONING[0]

    def _shows(self, messages: list[Message], *texts: str, **variables: Any) -> bool:
        try:
            rendered = self.verbatim(messages, **variables)[0]
        except BadRecord:
            return False
        return all(text in rendered for text in texts)

    def _after(self, word: str, messages: list[Message], prompting: bool = False) -> str:
        return self.attempt(messages, prompting).partition(word)[2]

    def verbatim(
        self, messages: list[Message], prompting: bool = False, **variables: Any
    ) -> tuple[str, list[Span]]:
        """As `render`, for messages that are in this template's own form."""
        try:
            # What `apply_chat_template` calls, which gives the marks only as a mask over its own tokens.
            rendered: Any = _render(
                [messages],
                chat_template=self.source,
                return_assistant_tokens_mask=self.has_marks,
                add_generation_prompt=prompting,
                **self.constants | variables,
            )
        except Exception as error:  # A template raises what it likes.
            raise BadRecord(f"the tokenizer's chat template refuses the conversation: {error}") from None
        texts, marks = rendered
        return texts[0], [(start, stop) for start, stop in marks[0] if start < stop] if marks else []


def _in_parts(message: Message) -> Message:
    content = message["content"]
    if not isinstance(content, str):
        return message
    return message | {"content": pictures.in_parts(content) or [{"type": "text", "text": ""}]}


def _with_reasoning(message: Message, form: str) -> Message:
    rest = dict(message)
    if (thought := rest.pop("reasoning_content", None)) is None:
        return message
    if form in REASONING:
        return rest | {form: thought}
    if form == _PART:
        return rest | {"content": [{"type": "thinking", "thinking": thought}, *_in_parts(rest)["content"]]}
    space = form.removeprefix("<think>")
    return rest | {"content": f"{form}{thought.strip()}{space}</think>\n\n{rest['content'].lstrip()}"}


def _with_text_arguments(message: Message) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": written(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
