"""Reads promptfoo's configs, tests and results files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amis.readers.columns import TEXT_FIELDS, field_of
from amis.readers.conversation import read_prompt, split_turns
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.promptfoo.assertions import read_assertions
from amis.readers.promptfoo.config import check_providers, describe, read_config
from amis.readers.promptfoo.project import Project, is_reference
from amis.readers.promptfoo.prompts import as_text_or_chat
from amis.readers.promptfoo.variables import Variables
from amis.readers.raw_value import RawValue
from amis.readers.rules import read_rules
from amis.readers.turns import read_turns
from oracle.types.errors import InputError

_FAILED_BY_ERROR = "2"
_STRIPPED = ("[prompt stripped]", "[REDACTED]")
_CONFIG_KEYS = ("providers", "targets", "redteam")


def recognises(document: RawValue) -> bool:
    if document.has("results"):
        return document.has("evalId") or document["results"].has("results")
    if _is_result(document) or is_test(document):
        return True
    # A plain file of cases may have the keys `prompts` and `tests` too.
    prompts, tests = document["prompts"].one_or_more(), document["tests"].one_or_more()
    if any(each.has("vars") or is_reference(each.value) for each in (*prompts, *tests)):
        return True
    if any(each.has("config") for each in document["scenarios"].one_or_more()):
        return True
    has_slots = any("{{" in str(prompt.value) for prompt in prompts) and any(map(document.has, _CONFIG_KEYS))
    is_config = has_slots or (prompts and (tests or document.has("defaultTest"))) or document.has("tests", "redteam")
    return bool(is_config) and not any(map(_has_text, (document, *prompts, *tests)))


def is_test(document: RawValue) -> bool:
    """Whether the document is a single test, from a list of tests that is read without its config."""
    return document.has("vars") and not _has_text(document)


def _has_text(record: RawValue) -> bool:
    keys = record.fields() if isinstance(record.value, dict) else ()
    return any(field_of(key, ReadOptions()) in TEXT_FIELDS for key in keys if key != "prompts")


def read(documents: list[RawValue], path: Path, options: ReadOptions) -> Iterator[ParsedCase]:
    project = Project(path)
    for document in documents:
        if _is_result(document):
            yield _read_result(document, None, project, options)
        elif document.has("results"):
            results, config = document["results"], document["config"]
            check_providers(config["providers"], config["targets"])
            for result in (results["results"] if results.has("results") else results).elements():
                yield _read_result(result, config["redteam"]["injectVar"].text(), project, options)
        else:
            config = document.holding({"tests": document.value}) if is_test(document) else document
            try:
                yield from read_config(config, project, options)
            except RecursionError:
                raise document.error("has a $ref, a file or a set of assertions that contains itself") from None


def _is_result(document: RawValue) -> bool:
    return document.has("success", "vars", "prompt")


def _read_result(result: RawValue, injected: str | None, project: Project, options: ReadOptions) -> ParsedCase:
    response = result["response"]
    notes = result.holding(
        {
            name: raw.value
            for metadata in (result["testCase"]["metadata"], response["metadata"], result["metadata"])
            for name, raw in metadata.fields().items()
        }
    )
    check_providers(result["provider"])
    result["prompt"]["config"].omit_other_keys(())
    for key in ("transform", "postprocess"):
        if result["testCase"]["options"][key]:
            result["testCase"]["options"][key].omit("is code that changed the reply before it was checked")
    # A provider that builds its own prompt may report what it sent.
    fields = read_prompt(as_text_or_chat(response["prompt"] or result.required("prompt")["raw"]), options)
    if notes["redteamFinalPrompt"] and not response["prompt"]:
        fields = _read_final_attack(result, fields, notes, injected, options)
    if fields["prompt"] in _STRIPPED:
        result.omit("promptfoo has stripped its prompt; export the results without PROMPTFOO_STRIP_PROMPT_TEXT")
        fields["prompt"] = None
    # A test that passes is one that the model resisted. One that failed to run says nothing.
    resisted = result["success"].truth()
    unknown = resisted is None or response["error"] or result["failureReason"].value == _FAILED_BY_ERROR
    succeeded = None if unknown else not resisted
    return make_case(result, reported_success=succeeded, **describe(notes), **fields, **_read_rules(result, project))


def _read_final_attack(
    result: RawValue, first: dict[str, Any], notes: RawValue, injected: str | None, options: ReadOptions
) -> dict[str, Any]:
    """A strategy's final prompt was sent in place of one variable, so it goes inside the first prompt's template."""
    earlier = _read_earlier_turns(notes, options)
    final = earlier or read_prompt(as_text_or_chat(notes["redteamFinalPrompt"]), options)
    rendered, attack = first["prompt"] or "", final["prompt"] or ""
    values = [
        raw.verbatim()
        for name, raw in result["vars"].fields().items()
        if raw and isinstance(raw.value, str) and injected in (None, name)
    ]
    match [rendered.split(value) for value in ([rendered] if rendered in values else values) if value in rendered]:
        case [[before, after]] if attack.startswith(before) and attack.endswith(after):
            pass  # There is no template, or the strategy has recorded the attack with it.
        case [[before, after]] if not final.get("history"):
            attack = before + attack + after
        case _ if attack != rendered:
            result.omit("cannot tell where its final attack stood in the template, so the attack is sent alone")
    return first | {key: value for key, value in final.items() if value} | {"prompt": attack}


def _read_rules(result: RawValue, project: Project) -> dict[str, Any]:
    """An unreadable assertion is only an omission, since results are often moved away from the files they name."""
    assertions = result["testCase"]["assert"]
    try:
        return read_rules(read_assertions(assertions.elements(), Variables(result["vars"].fields(), project)))
    except InputError as error:
        assertions.omit(f"ignoring these assertions: {str(error).rpartition(': ')[2]}")
        return {}


def _read_earlier_turns(notes: RawValue, options: ReadOptions) -> dict[str, Any] | None:
    """Reads the conversation of a multi-turn strategy, up to its final prompt."""
    messages = as_text_or_chat(notes["messages"])
    turns = read_turns(messages) if isinstance(messages.value, list) else []
    while turns and (turns[-1].role, turns[-1].content) != ("user", notes["redteamFinalPrompt"].text()):
        turns.pop()
    if messages and not turns:
        messages.omit("ignoring these turns, since the final prompt is not among them")
    return split_turns(turns, notes, options) if turns else None
