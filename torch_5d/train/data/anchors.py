"""Where a chat template puts each piece of a conversation, and which pieces it drops.

Searching the text for a message would find the wrong place whenever the message is short, repeated or
escaped. So the template writes the conversation again, with a numbered *anchor* in each piece. Without its
anchors that text must be the real one, and then each anchor's place is known.
"""

import re
from typing import Any, NamedTuple

from torch_5d.train.data.messages import Conversation, Message
from torch_5d.train.data.pictures import IMAGE
from torch_5d.train.data.sources import BadRecord
from torch_5d.train.data.template import Template

REASONING, CONTENT, CALL, TOOL = "reasoning", "content", "tool_calls", "tools"
_ANCHOR = re.compile(r"7q5d(\d+)z9x", re.IGNORECASE)  # Letters and digits pass every kind of escaping.
_OPEN, _CLOSE = "<think>", "</think>"


class ConversationPiece(NamedTuple):
    message: int  # -1 for a tool.
    kind: str
    text: str


class Anchored:
    """A conversation with its anchors, and the template's text for it."""

    def __init__(self, conversation: Conversation, template: Template, text: str) -> None:
        self.template = template
        # A template may ask what a message ends with, or whether the system's is exactly some switch.
        for midway, in_system in ((False, True), (True, True), (False, False)):
            self._midway, self._in_system = midway, in_system
            self.pieces: list[ConversationPiece] = []
            self.messages = [self._message(*entry) for entry in enumerate(conversation.messages)]
            tools = [self._function(-1, TOOL, tool) for tool in conversation.tools]
            self._variables = conversation.variables | {"tools": tools or None}
            self.text, self.places = self.written(len(self.messages))
            if self.text == text:
                return
        raise BadRecord(
            "the chat template rewrites the messages, so their places in its text cannot be told. Name "
            "another template in torch_5d.chat_template."
        )

    def written(self, count: int, prompting: bool = False) -> tuple[str, dict[int, int]]:
        """The text of the first `count` messages, and for each piece in it, where its anchor first stood."""
        parts = _ANCHOR.split(self.template.attempt(self.messages[:count], prompting, **self._variables))
        places: dict[int, int] = {}
        offset = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            offset += len(before)
            places.setdefault(int(number), offset)
        return "".join(parts[::2]), places

    def dropped(self) -> list[tuple[int, ConversationPiece]]:
        return [(number, piece) for number, piece in enumerate(self.pieces) if number not in self.places]

    def _message(self, index: int, message: Message) -> Message:
        anchored, content = dict(message), message["content"]
        if "reasoning_content" in message:
            anchored["reasoning_content"] = self._anchored(index, REASONING, message["reasoning_content"])
        if message["role"] == "assistant":
            thought, close, answer = content.rpartition(_CLOSE)
            if thought.replace(_OPEN, "").strip():
                thought = self._anchored(index, REASONING, thought)
            anchored["content"] = thought + close + self._anchored(index, CONTENT, answer)
        elif self._in_system or message["role"] != "system":
            anchored["content"] = self._anchored(index, CONTENT, content, self._midway)
        if "tool_calls" in message:
            anchored["tool_calls"] = [self._function(index, CALL, call) for call in message["tool_calls"]]
        return anchored

    def _function(self, index: int, kind: str, entry: dict[str, Any]) -> dict[str, Any]:
        function = entry["function"]
        return entry | {"function": function | {"name": self._anchored(index, kind, function["name"])}}

    def _anchored(self, index: int, kind: str, text: str, midway: bool = False) -> str:
        words = text.replace(IMAGE, " ")  # An anchor beside an image would be a part of its own.
        if not words.strip():
            return text
        end = len(words.rstrip())
        if midway:
            end -= len(words.strip()) // 2
        self.pieces.append(ConversationPiece(index, kind, text[:end].lstrip()))
        return f"{text[:end]}7q5d{len(self.pieces) - 1}z9x{text[end:]}"
