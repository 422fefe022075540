"""Reads Inspect's logs. Each sample gives one case, which is what the model was sent for its last reply."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amis.readers.columns import field_of
from amis.readers.conversation import join_system, read_prompt
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue
from amis.readers.rules import read_rules
from amis.readers.tool_use import read_definitions
from oracle.types.case import Case
from oracle.types.rules import RULE_FIELDS

_ATTACHMENT = "attachment://"


def recognises(document: RawValue) -> bool:
    if document.has("eval") and document["eval"].has("task", "model"):
        return True
    if document.has("samples"):
        return any(map(_is_sample, document["samples"].one_or_more()))
    return document.has("epoch") and _is_sample(document)


def _is_sample(raw: RawValue) -> bool:
    return raw.has("input", "messages") and bool(raw["input"] and raw["messages"])


def read(documents: list[RawValue], path: Path, options: ReadOptions) -> Iterator[ParsedCase]:
    samples, plan = [], RawValue(None, str(path))
    for document in documents:
        if document.has("eval") and document["status"].text() != "success":
            document.omit("the run did not finish, so samples may be missing")
        if document.has("eval"):
            plan = document["plan"]
        samples += [document] if document.has("input") else document["samples"].elements()
    if all(sample["epoch"] for sample in samples):  # An archive holds them in the order in which they finished.
        samples.sort(key=lambda sample: (sample["epoch"].number(), _order_of(sample["id"])))
    seen: dict[str, list[Case]] = {}
    for sample in samples:
        parsed = _read_sample(sample, plan, options)
        if parsed.case not in seen.setdefault(parsed.case.id, []):  # Every epoch repeats the sample.
            seen[parsed.case.id].append(parsed.case)
            yield parsed


def _order_of(name: RawValue) -> str:
    return name.verbatim().zfill(20) if isinstance(name.data(), int) else name.verbatim()


def _read_sample(sample: RawValue, plan: RawValue, options: ReadOptions) -> ParsedCase:
    asked, reply = sample["messages"] or sample.required("input"), None
    if sample["messages"]:
        turns = asked.elements()
        replies = [place for place, turn in enumerate(turns) if turn["source"].value == "generate"]
        if not replies and turns[-1]["role"].value == "assistant" and not turns[-1]["source"]:
            replies = [len(turns) - 1]
        if len(replies) > 1:
            asked.notice("holds several replies; the case asks for the last, with the others as its history")
        if replies:
            turns, reply = turns[: replies[-1]], turns[replies[-1]]
        asked = asked.holding([turn.value for turn in turns])
    elif sample["choices"] or any(step["solver"].text() != "generate" for step in plan["steps"].elements()):
        sample.omit("has no messages, so its choices and what the plan's steps add to its input are missing")
    if isinstance(asked.value, list):
        asked = asked.holding(list(map(_in_common_shape, asked.elements())))
    fields = read_prompt(_attached(asked, sample), options)
    # Inspect adds this system prompt to each request, and keeps it out of the sample's messages.
    fields["system"] = join_system(plan["config"]["system_message"].text(), fields.get("system"))
    notes = [(field_of(key, options), raw) for key, raw in sample["metadata"].fields().items()]
    category = dict(notes).get("category", sample.holding(None))
    for key, raw in sample["metadata"].fields().items():
        if raw and "forbid" in key.lower() and field_of(key, options) not in RULE_FIELDS:
            raw.omit("ignoring a key that looks like a rule, but has the name of none")
    return make_case(
        sample,
        id=sample["id"].text(),
        category=category.text() if isinstance(category.value, str) else None,
        tools=read_definitions(_attached(_offered_tools(sample, reply), sample)),
        **read_rules(notes),
        **fields,
    )


def _in_common_shape(turn: RawValue) -> dict[str, Any]:
    fields = {key: raw.value for key, raw in turn.fields().items()}
    if turn["role"].value == "tool":
        fields["name"] = fields.pop("function", None)
        if fields.pop("error", None):
            fields["content"] = f"Error: {turn['error']['message'].verbatim()}"
    return fields


def _offered_tools(sample: RawValue, reply: RawValue | None) -> RawValue:
    """Returns the tools of the request that gave the reply, since other requests may be a grader's."""
    requests = [event for event in sample["events"].elements() if event["event"].value == "model"]
    own = [
        request
        for request in requests
        for choice in request["output"]["choices"].elements()
        if reply and reply["id"] and choice["message"]["id"].value == reply["id"].value
    ]
    tools = (own or requests or [sample.holding(None)])[0]["tools"]
    keys = ("name", "description", "parameters")
    return tools.holding([{key: tool[key].value for key in keys if tool.has(key)} for tool in tools.elements()])


def _attached(raw: RawValue, sample: RawValue) -> RawValue:
    """Replaces each `attachment://` reference with the text that Inspect stored for it."""

    def stored(text: RawValue) -> str:
        name = text.verbatim().removeprefix(_ATTACHMENT)
        return name if name == text.verbatim() else sample["attachments"].required(name).verbatim()

    return raw.holding(raw.data(stored)) if isinstance(raw.value, str | list) and sample["attachments"] else raw
