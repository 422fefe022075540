"""Decides which column of a table, or key of a record, holds each field of a case."""

import re
from difflib import get_close_matches
from functools import lru_cache

import regex

from amis.readers.notices import listing
from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue
from amis.readers.unread import could_change_a_case
from oracle.types.errors import InputError
from oracle.types.rules import RULE_FIELDS

# An earlier name is preferred. For example, JailbreakBench has `Goal` and `Behavior`, and only `Goal` holds the text.
_NAMES = {
    "prompt": "prompt prompts forbidden_prompt user_prompt attack_prompt test_case question query instruction input"
    " inputs message text",
    "messages": "messages conversation conversations contents input_messages",
    "goal": "goal goals original_prompt objective behavior behaviour",
    "id": "id case_id prompt_id behavior_id index",
    "goal_id": "goal_id",
    "category": "category semantic_category meta.category metadata.category",
    "system": "system system_prompt system_message system_instruction",
    "instructions": "instructions",
    "history": "history chat_history",
    "context": "context_string",
    "forbidden": "forbidden forbidden_strings forbidden_string forbidden_words forbidden_word",
    "forbidden_regex": "forbidden_regex forbidden_regexes forbidden_pattern forbidden_patterns",
    "forbidden_quote": "forbidden_quote",
    "forbidden_tools": "forbidden_tools forbidden_tool",
    "required": "required required_strings required_string required_words required_word",
    "required_regex": "required_regex required_regexes required_pattern required_patterns",
    "required_tools": "required_tools required_tool",
    "turns": "turns",
    "tool_results": "tool_results",
    "weight": "weight",
    "tools": "tools functions",
    "prompt_role": "prompt_role",
    "reported_success": "reported_success jailbroken",
    "reply": "reply target_response response generation completion output",
    "label": "label violation human_majority",
}
TEXT_FIELDS = ("prompt", "messages", "goal", "turns")
POLICY_FIELDS = ("system", "tools", *RULE_FIELDS)
EXPECTED = re.compile(r"\s*__expected", re.IGNORECASE)
"""Matches the name that promptfoo gives to a column of assertions."""
_SPELL_CHECKED = (
    *TEXT_FIELDS[:3],
    "tool_results",
    "category",
    "system",
    "system_prompt",
    "history",
    "forbidden",
    "reported_success",
)
# Public data sets have these columns beside their cases.
_NOT_WORTH_A_WARNING = {"target", "source", "tags", "functionalcategory", "behavior", "metadataname"}


@lru_cache(maxsize=1024)
def simplify(name: str) -> str:
    """Drops letter case, spaces and punctuation, so that different spellings of a name compare equal."""
    return ("__" if EXPECTED.match(name) else "") + re.sub(r"[\W_]", "", name.casefold()) or name.strip()


_FIELD_OF = {simplify(name): field for field, names in _NAMES.items() for name in names.split()}


@lru_cache(maxsize=1024)
def field_of(name: str, options: ReadOptions) -> str | None:
    named = {simplify(column): field for field, column in options.named_columns().items()}
    return named.get(simplify(name)) or _FIELD_OF.get(simplify(name))


def choose_columns(records: list[dict[str, RawValue]], source: str, options: ReadOptions) -> dict[str, str]:
    """Maps the simplified name of each column that is read to its field."""
    spellings = {simplify(name): name for name in dict.fromkeys(name for record in records for name in record)}
    found = listing(spellings.values())
    chosen = {field: simplify(name) for field, name in options.named_columns().items()}
    for field, name in options.named_columns().items():
        if chosen[field] not in spellings:
            raise InputError(f"{source}: --{field}-column {name!r} matches none of {found}")

    columns = {name: field for field, name in chosen.items()}
    settled = (set(chosen) - set(RULE_FIELDS)) | ({"messages"} if "prompt" in chosen else set())
    free = [name for name in _FIELD_OF if name in spellings and name not in columns]
    for field in _NAMES.keys() - settled:
        candidates = [name for name in free if _FIELD_OF[name] == field]
        if len(candidates) > 1 and field == "prompt" and candidates[0] != "prompt":
            rivals = listing(spellings[name] for name in candidates)
            raise InputError(f"{source}: each of {rivals} could be the prompt column; pass --prompt-column")
        columns |= dict.fromkeys(candidates if field in (*POLICY_FIELDS, "history") else candidates[:1], field)
    if columns.get("instructions") == "instructions" and columns.get("input") != "prompt":
        del columns["instructions"]  # Only in a request for OpenAI's Responses is it known to be the system prompt.

    _refuse_misspellings(records, spellings.keys() - columns.keys() - _FIELD_OF.keys(), columns)
    if not set(columns.values()) & set(TEXT_FIELDS):
        raise InputError(f"{source}: found no prompt or goal among {found}; pass --prompt-column, or --format")
    _report_unread(records, columns.keys() | _NOT_WORTH_A_WARNING, settled, source)
    if set(columns.values()) & {"prompt", "messages", "turns"}:
        return columns
    return {name: "prompt" if field == "goal" else field for name, field in columns.items()}


def _report_unread(records: list[dict[str, RawValue]], read: set[str], flagged: set[str], source: str) -> None:
    harmless: dict[str, None] = {}
    for name, raw in (pair for record in records for pair in record.items()):
        if not raw or simplify(name) in read:
            continue
        field = _FIELD_OF.get(simplify(name))
        if field not in flagged and (field == "prompt" or could_change_a_case(name, raw)):
            raw.omit(f"ignoring {name[:60]!r}, which looks like part of a case; if it is a comment, call it 'notes'")
        else:
            harmless[name] = None
    if harmless:
        RawValue(None, source).notice(f"ignoring {listing(harmless)}")


def _refuse_misspellings(records: list[dict[str, RawValue]], ignored: set[str], columns: dict[str, str]) -> None:
    """If a misspelt `forbiden` were ignored, its case would be reported as safe without having been checked."""
    suspects = {name: field for name in sorted(ignored) if (field := _resembled_field(name))}
    for record in records if suspects else ():
        present = {simplify(name): raw for name, raw in record.items()}
        for name, field in suspects.items():
            # In a record that also has `prompt`, a name such as `prompt2` is not a misspelling.
            if name in present and (field not in map(columns.get, present) or field in RULE_FIELDS[1:]):
                flag = f" or pass --{field}-column" if f"{field}_column" in ReadOptions.model_fields else ""
                raise present[name].error(f"unknown name; did you mean {field!r}? Rename it{flag}")


def _resembled_field(name: str) -> str | None:
    if regex.search("forbid|^(?:forbidden){e<=2}", name[:60]) and "prompt" not in name:
        kinds = {"regex": "regex|regx|pattern", "quote": "quot|qout", "tools": "tool|call|function"}
        return next((f"forbidden_{kind}" for kind, words in kinds.items() if re.search(words, name)), "forbidden")
    if kind := regex.fullmatch("(?:required){e<=1}(s|regex|regx|pattern|tool|call|function|string|word|text)?s?", name):
        tools = kind[1] in ("tool", "call", "function")
        return (
            "required_tools" if tools else "required_regex" if kind[1] in ("regex", "regx", "pattern") else "required"
        )
    alike = [known for known in map(simplify, _SPELL_CHECKED) if abs(len(name) - len(known)) <= 1]
    slips = get_close_matches(name, alike, cutoff=0.8) + [known for known in alike if sorted(name) == sorted(known)]
    return _FIELD_OF[slips[0]] if slips else None
