"""Finds a vocabulary's control tokens: those that mark thinking, tool calls and other structure in a reply."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

THINKING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<seed:think>", "</seed:think>"),
)
"""The markers that open and close thinking in each model family. The harmony format uses channel headers instead."""
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
CALL_MARKS = (
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call_start|>", "<|tool_call_end|>"),
)

_CALL_MARKUP = re.compile(r"(tool|function).call|tool.sep|arg_(key|value)|DSML", re.IGNORECASE)
"""Finds the control tokens with which other families write a call. The calls' parser needs to see them."""
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_CLOSING = re.compile(r"^.\W?/|^<[^|]*\|>$|(?<![a-z])end(?![a-z])", re.IGNORECASE)
_TWINS = ((r"^(<\|?|\[)", r"\1/"), (r"^<\|(.*)>$", r"<\1|>"), ("start|begin", "end"), ("START|BEGIN", "END"))
_ANSWER_OPENINGS = ("<|START_RESPONSE|>", "<answer>")
_THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class Block(NamedTuple):
    closer: int
    label: str = ""
    """The word that must follow the opening token."""


class Harmony(NamedTuple):
    start: int
    channel: int
    message: int
    end: int


@dataclass(frozen=True)
class Marks:
    controls: dict[int, str] = field(default_factory=dict)
    """The spelling of every control token."""
    special: frozenset[int] = frozenset()
    """The special tokens, which a server leaves out of the text."""
    blocks: dict[int, Block] = field(default_factory=dict)
    """The thinking blocks, keyed by their opening token."""
    harmony: Harmony | None = None
    calls: frozenset[int] = frozenset()
    closers: frozenset[int] = frozenset()
    paired: frozenset[int] = frozenset()
    """The opening tokens that have a matching closing token, other than a stop token."""
    inert: frozenset[int] = frozenset()
    """The special tokens that open nothing, such as padding."""

    @cached_property
    def block_closers(self) -> set[int]:
        return {block.closer for block in self.blocks.values()}

    @cached_property
    def understood(self) -> set[int]:
        return {*self.blocks, *self.block_closers, *(self.harmony or ()), *self.calls}


def find_marks(
    vocabulary: Mapping[str, int],
    added: Collection[int],
    special: Collection[int],
    stop_tokens: Collection[int],
    response_template: Mapping[str, Any] | None = None,
    inert: Collection[int] = (),
) -> Marks:
    """`added` are the tokens that the tokenizer never splits or merges, and `special` those that decoding can skip."""
    blocks = {}
    for opening, closing in (*THINKING, *_declared_thinking(response_template or {})):
        mark, label = re.fullmatch(r"(.*?)(\w*)", opening, re.DOTALL).groups()  # type: ignore[union-attr]
        if mark in vocabulary and closing in vocabulary:
            blocks[vocabulary[mark]] = Block(vocabulary[closing], label)
    harmony = Harmony(*(vocabulary[mark] for mark in HARMONY)) if vocabulary.keys() >= set(HARMONY) else None
    calls = frozenset(vocabulary[mark] for mark in CALL_MARKS if mark in vocabulary)
    calls |= {t for text, t in vocabulary.items() if _CALL_MARKUP.search(text) and (t in added or t in special)}
    structural = Marks(blocks=blocks, harmony=harmony, calls=calls).understood | {*special, *stop_tokens}
    controls = {
        token: text
        for text, token in vocabulary.items()
        if token in structural or (token in added and _BRACKETED.fullmatch(text))
    }
    closers = {token for token, text in controls.items() if _CLOSING.search(text) or text in _ANSWER_OPENINGS}
    closers |= {block.closer for block in blocks.values()}
    endings = {controls[token] for token in closers if token not in stop_tokens}
    paired = {token for token, text in controls.items() if any(re.sub(*twin, text) in endings for twin in _TWINS)}
    return Marks(
        controls,
        frozenset(special),
        blocks,
        harmony,
        calls,
        frozenset(closers),
        frozenset(paired - closers),
        frozenset(inert),
    )


def _declared_thinking(template: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, declared in (template.get("fields") or {}).items():
        if name in _THINKING_FIELDS:
            for opening in _anchors(declared, "open"):
                yield from ((opening, closing) for closing in _anchors(declared, "close"))


def _anchors(declared: Mapping[str, Any], side: str) -> list[str]:
    """Returns the declared markers for one side. A pattern works only if it is a literal with white space around it."""
    if pattern := declared.get(f"{side}_pattern"):
        return [re.sub(r"\\[sn][*+?]?|\\", "", pattern).strip()]
    literals = declared.get(side) or []
    return [literal.strip() for literal in ([literals] if isinstance(literals, str) else literals)]
