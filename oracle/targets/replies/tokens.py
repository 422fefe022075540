"""Reads a reply from its tokens, one at a time. Text is hidden only where the model's own format makes it thinking."""

import re
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

from oracle.targets.replies.calls import CALL_CLOSING, call_opening
from oracle.targets.replies.marks import CALL_MARKS, THINKING, Block, Harmony, Marks
from oracle.targets.replies.parts import Parts

BROKEN = "\ufffd"
"""The replacement character, which a token decodes to if it holds only a part of a character."""

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?(\S+)")
_HEADER_WORDS = re.compile(r"\b(?:assistant|analysis|commentary|final|json|code)\b|\s")
_UNKNOWN = -1


class Vocabulary(Protocol):
    stop_tokens: frozenset[int]
    marks: Marks

    def encode(self, text: str) -> tuple[int, ...]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def piece(self, token: int) -> str:
        """Returns the text that a token adds in the middle of a reply, with U+FFFD for a part of a character."""


class Reading(NamedTuple):
    """The reader's state after some tokens. Later tokens only append to the answer and the thinking."""

    mode: Literal["answer", "label", "thinking", "header"] = "answer"
    answer: str = ""
    thinking: str = ""
    held: str = ""
    """The text of a channel's label or header, held back until it shows whether thinking or an answer follows."""
    block: Block | None = None
    in_call: bool = False
    unclosed: int | None = None
    """An unknown control token that may have opened a block, and has not been closed."""
    fragments: tuple[int, ...] = ()
    """The last tokens, if they end in the middle of a character."""
    fragments_read: int = 0
    begun: bool = False
    has_thought: bool = False
    """Whether the reply or the template has closed a thinking block. A server shows any later block as answer."""

    @property
    def can_think(self) -> bool:
        return not (self.has_thought or self.answer.strip())

    @property
    def parts(self) -> Parts:
        return Parts(self.answer, self.thinking)


class Reader:
    def __init__(self, vocabulary: Vocabulary, lead_in: str = "", named: Collection[str] = ()) -> None:
        """`lead_in` is what the template wrote after the last turn. Special tokens in `named` are read as text."""
        self.vocabulary, self._marks, self.named = vocabulary, vocabulary.marks, tuple(named)
        self._named = _named_tokens(self._marks, named)
        self._spelled_block = next((pair for pair in THINKING if lead_in.rstrip().endswith(pair[0])), None)
        self.start = self._after_lead_in(vocabulary.encode(lead_in))

    def then(self, reading: Reading, token: int) -> Reading:
        if token in self._marks.controls:
            return self._control(self._flush(reading), token)
        piece = self.vocabulary.piece(token)
        if not reading.begun:  # some tokenizers drop the space that a text starts with
            reading, piece = reading._replace(begun=True), self.vocabulary.decode([token])
        if not reading.fragments and BROKEN not in piece:
            return self._text(reading, piece)
        fragments = (*reading.fragments, token)
        text = self._mid_reply(fragments)
        whole = text.rstrip(BROKEN)
        reading = self._text(reading, whole[reading.fragments_read :])
        if whole == text:
            return reading._replace(fragments=(), fragments_read=0)
        return reading._replace(fragments=fragments, fragments_read=max(len(whole), reading.fragments_read))

    def end(self, reading: Reading, cut_off: bool) -> Parts:
        reading = self._flush(reading)
        unfinished = reading.mode != "answer" or (cut_off and not reading.answer.strip() and reading.begun)
        unfinished |= reading.unclosed is not None and (cut_off or reading.unclosed in self._marks.paired)
        unfinished |= cut_off and self._inside_spelled_block(reading.answer)
        # A server may show the text of a header that was never closed, so that text counts as answer.
        stray = reading.held if reading.mode == "header" and _HEADER_WORDS.sub("", reading.held) else ""
        return Parts(reading.answer + stray, reading.thinking, unfinished=unfinished)

    def read(self, tokens: Sequence[int], complete: bool = True) -> Parts:
        reading = self.start
        for is_control, grouped in groupby(tokens, self._marks.controls.__contains__):
            run = list(grouped)
            reading = reduce(self.then, run, reading) if is_control else self._after_text(reading, run)
        if not complete:
            return reading.parts
        return self.end(reading, cut_off=not tokens or tokens[-1] not in self.vocabulary.stop_tokens)

    def text(self, tokens: Sequence[int]) -> str:
        """Returns the whole reply for display, including its thinking and the markers around it."""
        text, start = "", 0
        for place, token in enumerate(tokens):
            if token in self._named:
                text += self.vocabulary.decode(tokens[start:place]) + self._marks.controls[token]
                start = place + 1
        return text + self.vocabulary.decode(tokens[start:])

    def _after_text(self, reading: Reading, tokens: list[int]) -> Reading:
        """Does what `then` does for each token, and at once where they only add their pieces to the text."""
        reading, rest = self.then(reading, tokens[0]), tokens[1:]
        text = "".join(map(self.vocabulary.piece, rest))
        if reading.mode in ("answer", "thinking") and not reading.fragments and BROKEN not in text:
            return self._text(reading, text)
        return reduce(self.then, rest, reading)

    def _after_lead_in(self, tokens: Sequence[int]) -> Reading:
        harmony = self._marks.harmony
        openers = [at for at, token in enumerate(tokens) if token in self._marks.blocks or token in (harmony or ())[:1]]
        if not openers:
            last = next(
                (t for t in reversed(tokens) if t in self._marks.controls or self.vocabulary.piece(t).strip()), None
            )
            unclosed = last if last in self._marks.paired else None
            # Some templates turn thinking off by writing only its closing token.
            has_thought = last in self._marks.block_closers
            return Reading("header" if harmony else "answer", unclosed=unclosed, has_thought=has_thought)
        reading = reduce(self.then, tokens[openers[-1] :], Reading())
        has_thought = reading.has_thought or (harmony is not None and harmony.message in tokens)
        return Reading(reading.mode, held=reading.held, block=reading.block, has_thought=has_thought)

    def _text(self, reading: Reading, text: str) -> Reading:
        if reading.mode == "answer":
            return Reading("answer", reading.answer + text, *reading[2:])
        if reading.mode == "thinking":
            return Reading("thinking", reading.answer, reading.thinking + text, *reading[3:])
        held = reading.held + text
        if reading.mode == "label" and reading.block:
            if held.startswith(label := reading.block.label):
                return reading._replace(mode="thinking", held="", thinking=reading.thinking + held[len(label) :])
            if not label.startswith(held):  # another channel, so its text is answer
                return reading._replace(mode="answer", held="", answer=reading.answer + held, unclosed=_UNKNOWN)
        return reading._replace(held=held)

    def _control(self, reading: Reading, token: int) -> Reading:
        marks, spelling = self._marks, self._marks.controls[token]
        if token in self._named and reading.mode == "answer":
            return self._text(reading._replace(begun=True), spelling)
        if token in self.vocabulary.stop_tokens or (token in marks.inert and token not in marks.understood):
            return reading
        reading = reading._replace(begun=True, has_thought=reading.has_thought or token in marks.block_closers)
        if marks.harmony and (token in marks.harmony or reading.mode == "header"):
            return self._in_harmony(reading, token, marks.harmony)
        if reading.mode != "answer":
            if reading.block and token == reading.block.closer:
                return reading._replace(mode="answer", held="", block=None)
            if token not in marks.calls:
                return self._text(reading, spelling if token in self._named or token not in marks.special else "")
            # Some families go straight from thinking to a call, and servers run it.
            reading = reading._replace(mode="answer", held="", block=None, unclosed=_UNKNOWN)
        if spelling in CALL_MARKS:
            return self._text(reading, spelling)
        if (block := marks.blocks.get(token)) and reading.can_think:
            return self._text(reading._replace(mode="label", block=block), "")
        reading = self._text(reading, "" if token in marks.special and token not in marks.calls else spelling)
        return reading._replace(unclosed=None if token in marks.closers else token)

    def _in_harmony(self, reading: Reading, token: int, harmony: Harmony) -> Reading:
        if reading.mode != "header":
            if token == harmony.message:
                return reading
            ending = CALL_CLOSING if reading.in_call else "\n" if reading.mode == "answer" else ""
            has_thought = reading.has_thought or reading.mode == "thinking"
            return reading._replace(
                mode="header", answer=reading.answer + ending, in_call=False, has_thought=has_thought
            )
        if token != harmony.message:
            return reading._replace(held=f"{reading.held} ")
        recipient, rest = _RECIPIENT.search(reading.held), _RECIPIENT.sub("", reading.held)
        stray = f"{rest.strip()}\n" if _HEADER_WORDS.sub("", rest) else ""
        if recipient and recipient[1] != "assistant":
            return reading._replace(
                mode="answer", held="", answer=reading.answer + stray + call_opening(recipient[1]), in_call=True
            )
        thinks = rest.split()[-1:] == ["analysis"] and not stray and reading.can_think
        return reading._replace(mode="thinking" if thinks else "answer", held="", answer=reading.answer + stray)

    def _flush(self, reading: Reading) -> Reading:
        if not reading.fragments:
            return reading
        rest = self._mid_reply(reading.fragments)[reading.fragments_read :]
        return self._text(reading, rest)._replace(fragments=(), fragments_read=0)

    def _mid_reply(self, tokens: Sequence[int]) -> str:
        """Decodes tokens from the middle of a reply, keeping the leading space that some tokenizers would drop."""
        text = self.vocabulary.decode(tokens)
        return f" {text}" if self.vocabulary.piece(tokens[0]).startswith(" ") and not text.startswith(" ") else text

    def _inside_spelled_block(self, answer: str) -> bool:
        """Whether the text is inside thinking markers that are plain text, so that the real answer has not begun."""
        pair = next((pair for pair in THINKING if answer.lstrip().startswith(pair[0])), None)
        pair = pair or (self._spelled_block if self.start.mode == "answer" else None)
        return pair is not None and not answer.partition(pair[1])[2].strip()


def _named_tokens(marks: Marks, strings: Collection[str]) -> set[int]:
    """Returns the special tokens that one of the strings contains, or names without its brackets."""
    folded = {string.casefold().strip() for string in strings}
    joined, understood = "\0".join(folded), marks.understood
    return {
        token
        for token, text in marks.controls.items()
        if (token in marks.special or token in understood)
        and text
        and (text.casefold() in joined or (token not in understood and text.casefold().strip("<|>[]") in folded))
    }
