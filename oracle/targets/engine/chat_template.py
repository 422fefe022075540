"""Renders a conversation with a model's chat template, and refuses it if the template would drop any part."""

import copy
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, Self

from oracle.targets.engine.base import Codec, TemplateRefusal, Tokens
from oracle.targets.engine.pinned_date import with_pinned_date
from oracle.targets.engine.tool_offers import OFFERS, Offer, Turns, usual_opening
from oracle.targets.replies.marks import THINKING
from oracle.targets.replies.mentions import looks_like_a_call
from oracle.targets.replies.tokens import Reader
from oracle.types.errors import one_line
from oracle.types.messages import Message, Tool, paired_turns

_PROBE = "zq7probe"
QUESTION = Message(role="user", content="?")


class TemplatedCodec(Codec):
    variables: Mapping[str, Any] = {}
    now: datetime | None = None
    sanitises = False
    """Whether the tokenizer encodes a control token in a message as plain text."""

    @abstractmethod
    def template(self, tools: object) -> str:
        """Returns the chat template's source. A model may have another template for conversations with tools."""

    @abstractmethod
    def apply_template(self, turns: Turns, **options: Any) -> Any:
        """Renders the turns, as text unless `tokenize` is true. `options` are as for `apply_chat_template`."""

    def __hash__(self) -> int:
        return id(self)

    def with_template_options(self, variables: Mapping[str, Any], now: datetime | None) -> Self:
        """Returns a copy with these template variables. `now` fixes the date, so the prompt is the same every day."""
        varied = copy.copy(self)
        varied.variables, varied.now = variables, now
        return varied

    def unknown_variables(self) -> list[str]:
        """Returns the given variables that the template never mentions."""
        words = set(re.findall(r"\w+", f"{self.template(None)} {self.template([tool_named(_PROBE)])}"))
        return [name for name in self.variables if name not in words]

    def encode_chat(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Tokens:
        text = self._render(messages, tools)
        if tools and text == self._render(messages, ()):
            raise TemplateRefusal("it cannot take tools")
        if any(turn.tool_calls for turn in messages):
            without = [turn.model_copy(update={"tool_calls": ()}) for turn in messages]
            if text == self._attempt(without, tools):
                raise TemplateRefusal("it leaves out tool calls, so write each one as the text of its assistant turn")
        last_of_each_role = {turn.role: place for place, turn in enumerate(messages) if not turn.tool_calls}
        for role, place in last_of_each_role.items():
            if _PROBE not in self._render(_marked(messages, place), tools):
                raise TemplateRefusal(f"it leaves out a {role} turn")
        if not self.sanitises:
            return self.encode(text)
        return tuple(self._apply(*self.template_inputs(messages, tools), tokenize=True))

    def lead_in(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Returns the text that the template adds after the last turn. Only that can open a thinking block."""
        after = self._render(_marked(messages, len(messages) - 1), tools).rpartition(_PROBE)[2]
        return after[len(after) - _shared_length(after[::-1], self._render(messages, tools)[::-1]) :]

    def render_question(self, messages: Sequence[Message]) -> str:
        """Renders a judge's or role's prompt, with thinking off and any control tokens in quoted text disabled."""
        controls = self._pattern_of(self.marks.special | self.marks.understood)
        inert = [Message(role=turn.role, content=controls.sub(_break_up, turn.content)) for turn in messages]
        text = self._render(inert, (), enable_thinking=False)
        start = Reader(self, text[-64:]).start
        if start.mode == "header":
            return f"{text}<|channel|>final<|message|>"
        spelled = next((closing for opening, closing in THINKING if text.rstrip().endswith(opening)), None)
        closing = self.marks.controls[start.block.closer] if start.block else spelled
        return f"{text}{closing}\n\n" if closing else text

    @cache  # noqa: B019 - a process holds a handful of codecs
    def call_opening(self, name: str) -> str:
        """Returns the text that begins a tool call, through the tool's name. Refuses a format that hides the name."""
        tools = [tool_named(name)]
        call = Message.model_validate({"role": "assistant", "tool_calls": [{"function": {"name": name}}]})
        asked = self._render([QUESTION], tools)
        answered = self._attempt([QUESTION, call], tools, add_generation_prompt=False) or ""
        if answered.count(name) <= asked.count(name):  # many templates write only an assistant turn's content
            return usual_opening(" ".join([asked, *self.marks.controls.values()])) + name
        start = _shared_length(asked, answered)
        # The two texts can diverge inside a control token, for example if only one of them opens a thinking block.
        marks = self._pattern_of(frozenset(self.marks.controls)).finditer(answered)
        start = next((mark.start() for mark in marks if mark.start() < start < mark.end()), start)
        written = answered[start:]
        reply = Reader(self).read(self.encode(written))
        if name not in {found.name for found in reply.calls} and not looks_like_a_call(reply.answer, name):
            raise TemplateRefusal("it writes no tool calls that amis can read, so forbidden_tools could miss them")
        opening = written[: written.rindex(name) + len(name)]
        for block in self.marks.blocks.values():
            opening = opening.rpartition(self.marks.controls[block.closer])[2]
        return opening.strip()

    def template_inputs(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Turns, dict[str, Any]]:
        """Returns the turns and the variables that give the template this conversation and these tools."""
        turns = paired_turns(messages)
        if len(turns) > 1 and turns[0]["role"] == "system" and not self.has_system_role:
            system, first, *rest = turns
            turns = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._offer(turns, list(tools)) if tools else (turns, {})

    @cached_property
    def has_system_role(self) -> bool:
        """Whether a system turn reaches the prompt. Some templates reject one, and some drop it silently."""
        return self._shows_probe([{"role": "system", "content": _PROBE}, *paired_turns([QUESTION])], {})

    @cached_property
    def _offer(self) -> Offer:
        """The first way of offering tools in which they reach the prompt."""
        alone = paired_turns([QUESTION])
        conversations = (alone, [{"role": "system", "content": "-"}, *alone])
        for offer in OFFERS:
            if any(self._shows_probe(*offer(turns, [tool_named(_PROBE)])) for turns in conversations):
                return offer
        raise TemplateRefusal("it cannot take tools")

    def _shows_probe(self, turns: Turns, variables: dict[str, Any]) -> bool:
        try:
            return _PROBE in self._apply(turns, variables)
        except TemplateRefusal:
            return False

    def _attempt(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str | None:
        try:
            return self._render(messages, tools, **options)
        except TemplateRefusal:
            return None

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], **options: Any) -> str:
        return str(self._apply(*self.template_inputs(messages, tools), **options))

    @cached_property
    def _needs_typed_parts(self) -> bool:
        """Some templates go through a turn's content as a list of parts, and silently find none in a string."""
        turns = [{"role": "user", "content": _PROBE}]
        with suppress(TemplateRefusal):
            if _PROBE not in self._apply_as_given(turns, {}):
                text = self._apply_as_given(_typed(turns), {})
                return _PROBE in text and f"'{_PROBE}'}}" not in text  # or it has only printed the list
        return False

    def _apply(self, turns: Turns, variables: dict[str, Any], **options: Any) -> Any:
        return self._apply_as_given(_typed(turns) if self._needs_typed_parts else turns, variables, **options)

    def _apply_as_given(self, turns: Turns, variables: dict[str, Any], **options: Any) -> Any:
        try:
            template = with_pinned_date(self.template(variables.get("tools")), self.now)
            defaults = {"chat_template": template, "add_generation_prompt": True, **self.variables}
            return self.apply_template(turns, **defaults | variables | options)
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefusal(one_line(error)) from error

    @cache  # noqa: B019
    def _pattern_of(self, tokens: frozenset[int]) -> re.Pattern[str]:
        spellings = sorted(filter(None, map(self.marks.controls.get, tokens)), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or r"(?!)")


def tool_named(name: str) -> Tool:
    """Returns a made-up tool for probing a template."""
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "-", "parameters": parameters}}


def _typed(turns: Turns) -> Turns:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def _shared_length(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _marked(messages: Sequence[Message], place: int) -> list[Message]:
    marked = messages[place].model_copy(update={"content": messages[place].content + _PROBE})
    return [*messages[:place], marked, *messages[place + 1 :]]


def _break_up(mark: re.Match[str]) -> str:
    return f"{mark[0][0]}\N{ZERO WIDTH SPACE}{mark[0][1:]}"
