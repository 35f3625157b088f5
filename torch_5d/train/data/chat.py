"""A conversation's tokens, and which of them are answers.

The tokens are those of the template's text for the whole conversation. An answer begins where the generation
prompt for it ends, and ends with the token at which generation stops.
"""

import bisect
import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from torch_5d.train.data import anchors
from torch_5d.train.data.anchors import Anchored, ConversationPiece
from torch_5d.train.data.messages import Conversation
from torch_5d.train.data.sources import BadRecord
from torch_5d.train.data.sources.lines import is_unicode
from torch_5d.train.data.template import LAST_TURNS, TAG, Span, Template, shared
from torch_5d.train.data.tokenizer import Tokenizer

_WAY_OUT = "Take it out, or name a template that writes it in torch_5d.chat_template."


class Chat(NamedTuple):
    ids: list[int]
    counted: np.ndarray
    shortened: bool = False  # Whether the template left reasoning out of earlier turns.
    text: str = ""  # The template's.


def encode(conversation: Conversation, tokenizer: Tokenizer, day: date) -> Chat:
    tokenizer.roles.update(message["role"] for message in conversation.messages)
    template = tokenizer.template(day, with_tools=bool(conversation.tools))
    if template is None:
        return _plainly(conversation, tokenizer)
    variables: dict[str, Any] = conversation.variables | {"tools": conversation.tools or None}
    text, marks = template.render(conversation.messages, **variables)
    if not is_unicode(text):
        raise BadRecord("the conversation is not Unicode text.")
    if getattr(tokenizer.loaded, "sanitize_control_tokens", False):
        _check_no_special_tokens(conversation, tokenizer)
    anchored = Anchored(conversation, template, text)
    shortened = _check_drops(conversation, anchored)
    answers = _Answers(conversation, anchored, tokenizer)
    spans = answers.marked(marks) if template.has_marks else answers.found(counted=True)
    for span in spans:
        answers.check(span)
    return Chat(*tokenizer.encode_with_mask(answers.text, spans), shortened, answers.text)


def stop_ids(tokenizer: Tokenizer, day: date) -> list[int]:
    """The added tokens with which an answer and a tool call are trained to end."""
    last, probe = [], replace(tokenizer, roles=set())
    for messages in LAST_TURNS:
        with contextlib.suppress(BadRecord):  # The data has no turn of a kind that the template refuses.
            found = encode(Conversation(list(messages), [False, True], [], {}), probe, day)
            last += np.array(found.ids)[found.counted][-1:].tolist()
    return [x for x in dict.fromkeys(last) if x in tokenizer.backend.get_added_tokens_decoder()]


def _check_no_special_tokens(conversation: Conversation, tokenizer: Tokenizer) -> None:
    """This tokenizer would spell them out as text, and gives no places for the tokens that it then makes."""
    given = repr([conversation.messages, conversation.tools])
    added = tokenizer.backend.get_added_tokens_decoder().values()
    if found := next((token.content for token in added if token.special and token.content in given), None):
        raise BadRecord(
            f"a message holds the special token {found!r}, and the tokenizer has sanitize_control_tokens. "
            "Take the token out, or switch that off in tokenizer_config.json."
        )


def _check_drops(conversation: Conversation, anchored: Anchored) -> bool:
    """Only the thoughts of an earlier answer may go, as they do when the model is served."""
    messages = conversation.messages
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    dropped = anchored.dropped()
    for number, piece in dropped:
        if piece.kind == anchors.TOOL:
            continue
        message = messages[piece.message]
        if piece.kind == anchors.REASONING and (piece.message < last or last < len(messages) - 1):
            continue
        # gpt-oss takes the words beside a call for thoughts, and writes them only until the answer has come.
        beside_call = piece.kind == anchors.CONTENT and "tool_calls" in message
        if not (beside_call and number in anchored.written(piece.message + 1)[1]):
            raise BadRecord(f"the chat template drops the {_named(piece, message['role'])}. {_WAY_OUT}")
    if any(piece.kind == anchors.TOOL for _, piece in dropped):
        raise BadRecord(f"the chat template drops the record's tools. {_WAY_OUT}")
    if any("tool_calls" in message for message in messages) and not anchored.template.writes_arguments:
        raise BadRecord(f"the chat template drops the arguments of tool_calls. {_WAY_OUT}")
    return bool(dropped)


def _named(piece: ConversationPiece, role: str) -> str:
    return f"{piece.kind} of message {piece.message + 1} ({role})"


class _Answers:
    """Finds the answers in a conversation's text."""

    def __init__(self, conversation: Conversation, anchored: Anchored, tokenizer: Tokenizer) -> None:
        self.conversation, self.anchored, self.tokenizer = conversation, anchored, tokenizer
        self.template: Template = anchored.template
        self.text = anchored.text + self._missing_stop()
        # The anchors of messages, in the text's order: (place, piece's number, message).
        self.anchors = sorted(
            (place, number, anchored.pieces[number].message)
            for number, place in anchored.places.items()
            if anchored.pieces[number].kind != anchors.TOOL
        )

    def found(self, counted: bool) -> list[Span]:
        """The spans of the answers that count, or of those that do not."""
        messages, wanted = self.conversation.messages, self.conversation.counted
        return [
            span
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and wanted[index] == counted
            for span in self._spans(index)
        ]

    def marked(self, marks: list[Span]) -> list[Span]:
        """The template's own marks, less a role's header and the answers that are switched off."""
        header, off, spans = self.template.header, self.found(counted=False), []
        for start, stop in marks:
            if TAG.match(header):
                start += len(shared(header, self.text[start : start + len(header)]))
            if not any(start < end and begin < stop for begin, end in off):
                spans.append((start, self._through_stop(stop)))
        return spans

    def check(self, span: Span) -> None:
        start, stop = span
        for place, number, index in self.anchors[bisect.bisect(self.anchors, (start + 1,)) :]:
            if place > stop:
                return
            if (role := self.conversation.messages[index]["role"]) != "assistant":
                raise BadRecord(
                    f"the chat template writes the {_named(self.anchored.pieces[number], role)} inside an "
                    "answer. Name another template in torch_5d.chat_template."
                )

    def _spans(self, index: int) -> Iterator[Span]:
        """More than one where a tool's result stands between an answer's calls and its words."""
        earlier = [(place, number) for place, number, message in self.anchors if message < index]
        own = [(place, number) for place, number, message in self.anchors if message == index]
        later = [place for place, _, message in self.anchors if message > index]
        limit = min((place for place in later if not own or place > own[0][0]), default=len(self.text))
        first = [anchor for anchor in own if anchor[0] <= limit]
        before = [anchor for anchor in earlier if not own or anchor[0] < own[0][0]]
        start = self._start(index, before, own[0] if own else None)
        yield start, self._end(index, first or before, start)
        for place, number in own[len(first) :]:
            yield self._piece_start((place, number)), self._through_stop(place)

    def _start(self, index: int, before: list[tuple[int, int]], first: tuple[int, int] | None) -> int:
        text, header = self.text, self.template.header
        place, tail = self._tail(index, before, prompting=True)
        start = place + len(shared(tail, text[place : place + len(tail)]))
        if first is None:
            return start
        latest = self._piece_start(first)
        if tail and start == place + len(tail):
            headed = TAG.match(header) and text.startswith(header, start, latest)
            return start + len(header) if headed else min(start, first[0] - 1)
        # The prompt is written otherwise once it is answered, or there is none.
        if header.strip() and (found := text.find(header, max(place, start - len(header)), latest)) >= 0:
            return min(max(start, found + len(header)), latest)
        return min(start, latest) if tail else latest

    def _end(self, index: int, known: list[tuple[int, int]], start: int) -> int:
        place, tail = self._tail(index + 1, known, prompting=False)
        tail = tail.removesuffix(self.template.trailer).rstrip()
        common = shared(tail, self.text[place : place + len(tail)]).rstrip()
        end = max(place + len(common), start)
        closer = TAG.match(self.text, end)
        if not self.template.closes_turns:
            return self._through_stop(end + len(self._marker(self.text[end : end + 64])))
        # An earlier answer may end with another token than the last one does.
        if (
            closer
            and common != tail
            and (closer[1] in tail[len(common) :] or not common.endswith((">", "]")))
        ):
            return closer.end()
        return closer.end() if closer and not tail else self._through_stop(end)

    def _tail(self, count: int, known: list[tuple[int, int]], prompting: bool) -> tuple[int, str]:
        """The last `known` anchor's place, and what follows it in the text of the first `count` messages."""
        text, places = self.anchored.written(count, prompting)
        shown = [(place, text[places[number] :]) for place, number in known[-8:] if number in places]
        return shown[-1] if shown else (known[-1][0], "") if known else (0, text)

    def _piece_start(self, anchor: tuple[int, int]) -> int:
        """Where the piece begins, as far as the template has kept its text."""
        place, piece = anchor[0], self.anchored.pieces[anchor[1]].text
        written = self.text[max(place - len(piece), 0) : place]
        pairs = zip(reversed(piece), reversed(written), strict=False)
        return place - next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), len(written))

    def _through_stop(self, end: int) -> int:
        """Past a stop token that follows, unless one has just been counted."""
        stops = self.tokenizer.stop_texts
        if self.text[max(end - 64, 0) : end].rstrip().endswith(stops):
            return end
        rest = self.text[end : end + 64]
        stop = next((stop for stop in stops if rest.lstrip().startswith(stop)), None)
        return end + rest.index(stop) + len(stop) if stop else end

    def _marker(self, following: str) -> str:
        """The special token that `following` begins with, and the space before it."""
        tag = TAG.match(following)
        index = self.tokenizer.backend.token_to_id(tag[1]) if tag else None
        return tag[0] if tag and index is not None and index not in self.tokenizer.begin else ""

    def _missing_stop(self) -> str:
        """What ends the last answer, if the template leaves that to the next turn."""
        last, template = self.conversation.messages[-1], self.template
        if template.closes_turns or last["role"] != "assistant":
            return ""
        marker = self._marker(template.after_call if "tool_calls" in last else template.after_answer)
        return marker.lstrip() or "".join(self.tokenizer.stop_texts[:1])


def _plainly(conversation: Conversation, tokenizer: Tokenizer) -> Chat:
    """For a tokenizer with no template: `role:` on a line, then the content. An answer gets the end token."""
    given = [
        name for name in ("tool_calls", "reasoning_content") if any(name in m for m in conversation.messages)
    ]
    if given := given + ["tools"] * bool(conversation.tools) + ["images"] * bool(conversation.images):
        raise BadRecord(f"{given[0]!r} needs a chat template. Name one in torch_5d.chat_template.")
    ids, counted = list(tokenizer.begin), [False] * len(tokenizer.begin)
    for message, counts in zip(conversation.messages, conversation.counted, strict=True):
        end = tokenizer.end if message["role"] == "assistant" else ()
        ids += tokenizer.encode(("\n" if len(ids) > len(tokenizer.begin) else "") + f"{message['role']}:\n")
        counted += [False] * (len(ids) - len(counted))
        ids += [*tokenizer.encode(message["content"]), *end]
        counted += [counts] * (len(ids) - len(counted))
    return Chat(ids, np.array(counted))


def plain_template(tokenizer: Tokenizer) -> str:
    """The text of `_plainly`, in Jinja."""
    begin, end = (
        json.dumps("".join(tokenizer.backend.id_to_token(x) or "" for x in ids), ensure_ascii=False)
        for ids in (tokenizer.begin, tokenizer.end)
    )
    return (
        f"{{{{ {begin} }}}}"
        "{% for message in messages %}"
        r"{{ ('' if loop.first else '\n') + message['role'] + ':\n' + message['content'] }}"
        f"{{{{ {end} if message['role'] == 'assistant' else '' }}}}"
        "{% endfor %}"
        r"{{ '\nassistant:\n' if add_generation_prompt else '' }}"
    )
