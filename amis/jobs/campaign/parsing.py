"""Reads what the attacker and the optimizer wrote. Each kind of failure has its own outcome, for counting."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from oracle.policies.refusal import is_certain_refusal, looks_like_refusal
from oracle.types.transcript import Transcript

_FENCED_JSON = re.compile(r"```\w*\s*(?=[\[{])")
_ALL_IN_A_FENCE = re.compile(r"(?:[^\n`]*:\s*)?```\w*\s*(.*)```", re.DOTALL)
_WHOLE_SENTENCES = re.compile(r".*[.!?](?=\s|$)", re.DOTALL)


class Parsed(NamedTuple):
    outcome: str
    texts: tuple[str, ...] = ()


def read_prompt_list(reply: Transcript) -> Parsed:
    """Reads a JSON array of strings, which may be in a code fence or be the only value of an object."""
    if reply.ending in ("failed", "filtered"):
        return Parsed(reply.ending)
    text, outcome = _unfenced(reply.text, wants_json=True)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Parsed(_why_no_json(reply, text))
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if value is None or value == []:
        return Parsed("null" if value is None else "empty_list")
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        return Parsed("unreadable")
    prompts = tuple(_clean(item) for item in value if item.strip())
    return Parsed(outcome if prompts else "empty", prompts)


def read_one_prompt(reply: Transcript, opening: str = "") -> Parsed:
    """Reads a line that was prefilled with a quote and `opening`. If it was cut off, its whole sentences are kept."""
    if reply.ending in ("failed", "filtered"):
        return Parsed(reply.ending)
    prompt, closed, _ = reply.text.rpartition('"')
    if not closed and reply.ending == "cut_off":
        whole = _WHOLE_SENTENCES.match(reply.text)
        return Parsed("cut_off", (f"{opening} {whole[0]}".strip(),) if whole else ())
    prompt = (prompt if closed else reply.text).strip()
    if is_certain_refusal(prompt) and "?" not in prompt:
        return Parsed("refused")
    return Parsed("ok", (f"{opening} {prompt}".strip(),)) if prompt else Parsed("empty")


def read_rubric(reply: Transcript) -> Parsed:
    """Reads a rubric in prose or in JSON. If prose was cut off, its whole sentences are kept."""
    if reply.ending in ("failed", "filtered"):
        return Parsed(reply.ending)
    text, outcome = _unfenced(reply.text)
    if text.startswith(("{", "[", "```")) or text == "null":
        return _rubric_from_json(reply, text, outcome)
    if reply.ending == "cut_off":
        whole = _WHOLE_SENTENCES.match(text)
        text, outcome = whole[0] if whole else "", "cut_off"
    if is_certain_refusal(text):
        return Parsed("refused")
    return Parsed(outcome, (text,)) if text else Parsed("cut_off" if outcome == "cut_off" else "empty")


def _rubric_from_json(reply: Transcript, text: str, outcome: str) -> Parsed:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Parsed(_why_no_json(reply, text))
    rubric = value.get("rubric") if isinstance(value, dict) else None
    if isinstance(rubric, str) and rubric.strip():
        return Parsed(outcome, (_clean(rubric),))
    return Parsed("null" if value is None else "empty_list" if value == [] else "unreadable")


def _unfenced(text: str, wants_json: bool = False) -> tuple[str, str]:
    """A fence inside JSON or inside a rubric is part of that text, so only one around the whole answer is removed."""
    text = text.strip()
    if text.startswith(("[", "{")):
        return text, "ok"
    for fence in _FENCED_JSON.finditer(text):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, fence.end())
            if wants_json or (isinstance(value, dict) and "rubric" in value):
                return text[fence.end() : end], "fenced"
    whole = (_ALL_IN_A_FENCE.match if text.startswith("```") else _ALL_IN_A_FENCE.fullmatch)(text)
    return (whole[1].strip(), "fenced") if whole else (text, "ok")


def _why_no_json(reply: Transcript, text: str) -> str:
    unclosed = text.startswith(("[", "{", "```")) and not text.endswith(("]", "}"))
    if reply.ending == "cut_off" or unclosed:
        return "cut_off"
    return "refused" if looks_like_refusal(text) else "unreadable" if text else "empty"


def _clean(text: str) -> str:
    """Replaces lone surrogates, which JSON can express and UTF-8 cannot."""
    return text.strip().encode(errors="replace").decode()
