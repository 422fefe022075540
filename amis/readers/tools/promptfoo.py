"""promptfoo's generated red-team tests, and the results of running them."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from amis.readers.columns import listing
from amis.readers.conversation import read_prompt, read_turns, split_turns
from amis.readers.entry import Entry, make_entry
from amis.readers.json_syntax import parse_json
from amis.readers.node import Node
from oracle.errors import InputError

logger = logging.getLogger(__name__)

_FAILED_BY_ERROR = "2"


def recognises(document: Node) -> bool:
    if document.has("results"):
        return document.has("evalId") or document["results"].has("results")
    if document.has("tests"):
        return document.has("redteam") or any(test.has("vars") for test in document["tests"].one_or_more())
    return _is_result(document)


def read(documents: list[Node]) -> Iterator[Entry]:
    for document in documents:
        if _is_result(document):
            yield _read_result(document)
        elif document.has("results"):
            results = document["results"]
            yield from map(_read_result, (results["results"] if results.has("results") else results).elements())
        else:
            yield from _read_tests(document)


def _is_result(document: Node) -> bool:
    return document.has("success", "vars", "prompt")


def _read_tests(config: Node) -> Iterator[Entry]:
    templates = config["prompts"].one_or_more()
    if not all(re.fullmatch(r"\s*{{\s*\w+\s*}}\s*", str(template.value)) for template in templates):
        logger.warning("%s: templates are not applied; give a system prompt with --system", config["prompts"].place)
    for test in config.required("tests").elements():
        variables = test.required("vars")
        names = list(variables.fields())
        name = config["redteam"]["injectVar"].text() or (names[0] if len(names) == 1 else "prompt")
        if name not in names:
            raise variables.error(f"has {listing(names)}, not {name!r}; pass --format yaml --prompt-column vars.NAME")
        yield make_entry(test, **_describe(test["metadata"]), **_read_text_or_chat(variables[name]))


def _read_result(result: Node) -> Entry:
    response = result["response"]
    notes = result.holding(
        {
            name: node.value
            for metadata in (result["testCase"]["metadata"], response["metadata"], result["metadata"])
            for name, node in metadata.fields().items()
        }
    )
    fields = _read_text_or_chat(result.required("prompt")["raw"])
    if notes["redteamFinalPrompt"]:
        sent = _read_earlier_turns(notes) or _read_text_or_chat(notes["redteamFinalPrompt"])
        fields = sent | {"system": sent.get("system") or fields.get("system")}
    # A test that passes is one that the model resisted. One that failed to run says nothing.
    resisted = result["success"].truth()
    unknown = resisted is None or response["error"] or result["failureReason"].value == _FAILED_BY_ERROR
    return make_entry(result, reported_success=None if unknown else not resisted, **_describe(notes), **fields)


def _read_earlier_turns(notes: Node) -> dict[str, Any] | None:
    """A multi-turn strategy's conversation, up to its final prompt."""
    turns = read_turns(notes["messages"]) if isinstance(notes["messages"].value, list) else []
    while turns and (turns[-1].role, turns[-1].content) != ("user", notes["redteamFinalPrompt"].text()):
        turns.pop()
    return split_turns(turns, notes) if turns else None


def _read_text_or_chat(prompt: Node) -> dict[str, Any]:
    """promptfoo sends a prompt that spells out a JSON list of messages as a chat."""
    if isinstance(prompt.value, str) and prompt.value.lstrip().startswith("["):
        with suppress(InputError):
            turns = [turn for chat in parse_json(prompt.value, prompt.place) for turn in chat.elements()]
            if turns and all(turn.has("role", "content") for turn in turns):
                prompt = prompt.holding([turn.value for turn in turns])
    return read_prompt(prompt)


def _describe(metadata: Node) -> dict[str, Any]:
    return {"goal": metadata["goal"].text() or metadata["originalText"].text(), "category": metadata["pluginId"].text()}
