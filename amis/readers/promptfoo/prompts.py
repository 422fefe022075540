"""Reads a config's prompt templates, and fills each to give a text or a chat."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from amis.readers.delimited import parse_delimited
from amis.readers.json_syntax import stream_json
from amis.readers.nesting import as_chat
from amis.readers.options import ReadOptions
from amis.readers.promptfoo.project import CODE, YAML_SUFFIXES, Project
from amis.readers.promptfoo.template import Filling
from amis.readers.promptfoo.values import to_json
from amis.readers.raw_value import RawValue
from amis.readers.table import records_under_header
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.types.errors import InputError

_NAMES_A_SOURCE = re.compile(
    r"file://.*|exec:.*|(langfuse|portkey|helicone)://.*|[^\s{]+\.(txt|md|j2|jsonl?|ya?ml|csv)"
)


class PromptTemplate(NamedTuple):
    text: RawValue
    names: tuple[str, ...] = ()
    """The ids and labels by which a test can choose this template."""


def read_templates(prompts: RawValue, project: Project) -> Iterator[PromptTemplate]:
    if isinstance(prompts.value, dict) and not (prompts.has("raw") or prompts.has("id")):
        prompts = prompts.holding([{"raw": raw, "label": label.value} for raw, label in prompts.fields().items()])
    for prompt in prompts.one_or_more():
        names: tuple[str, ...] = ()
        if isinstance(prompt.value, dict):
            prompt.omit_other_keys(("id", "raw", "label", "display"))
            names = tuple(prompt[key].verbatim() for key in ("id", "label") if prompt[key])
            prompt = prompt["raw"] or prompt.required("id")
        if isinstance(prompt.value, list):
            yield PromptTemplate(prompt.holding(to_json(prompt.data())), names)
        elif _names_files(prompt.verbatim(), project):
            for path in project.find(prompt):
                yield from (PromptTemplate(RawValue(text, str(path)), names) for text in _texts_in(path, project))
        else:
            yield PromptTemplate(prompt, names or (prompt.verbatim(),))


def _names_files(text: str, project: Project) -> bool:
    if _NAMES_A_SOURCE.fullmatch(text) or (re.fullmatch(r"[^\s{]+", text) and CODE.search(text)):
        return True
    with suppress(OSError, ValueError):
        return (project.folder / text).is_file()
    return False


def _texts_in(path: Path, project: Project) -> list[str]:
    text, suffix = project.text(path), path.suffix.lower()
    texts = [text]
    if suffix == ".txt":
        texts = [part.strip() for part in re.split(r"(?m)^[^\S\n]*+---[^\S\n]*$", text)]
    elif suffix == ".jsonl":
        texts = text.split("\n")
    elif suffix == ".csv":
        texts = _prompt_column(text, str(path))
    elif suffix in (".json", *YAML_SUFFIXES):
        documents = []
        with suppress(InputError):  # It may only become JSON or YAML once it is filled in.
            documents = project.documents(path)
        texts = [to_json(document.data(project.text_of)) for document in documents] or texts
    if not any(map(str.strip, texts)):
        raise InputError(f"{path}: holds no prompt")
    return [text for text in texts if text.strip()]


def _prompt_column(text: str, source: str) -> list[str]:
    if "," not in text:
        return re.sub(r"(?i)\A\s*prompt *\n", "", text).split("\n")
    rows = records_under_header(parse_delimited(text, source, ReadOptions()), ReadOptions())
    return [row.fields["prompt"].verbatim().strip() for row in rows if "prompt" in row.fields]


def fill_prompt(template: RawValue, filling: Filling) -> RawValue:
    """Inside JSON each string is filled by itself, so that a quote in a value breaks nothing."""
    structure = _json_in(template)
    return template.holding(filling.fill(template) if structure is None else to_json(structure.data(filling.fill), 2))


def as_text_or_chat(prompt: RawValue) -> RawValue:
    """promptfoo sends a prompt that spells out a list of messages, in JSON or YAML, as a chat."""
    if isinstance(prompt.value, str) and prompt.value.lstrip().startswith("- role:"):
        try:
            return prompt.holding(parse_yaml_as_text(prompt.value, prompt.place)[0].value)
        except InputError:
            prompt.omit("looks like a chat but is not valid YAML, so it is sent as one user turn")
    if (structure := _json_in(prompt) if isinstance(prompt.value, str) else None) and structure.has("messages"):
        prompt.omit("looks like a whole request and not a list of turns, so it is sent as one user turn")
    return as_chat(prompt) if re.match(r'\s*\[\s*\{\s*"', str(prompt.value)) else prompt


def _json_in(text: RawValue) -> RawValue | None:
    if text.verbatim().lstrip().startswith(("[", "{")):
        with suppress(InputError):
            first, *others = stream_json(text.verbatim(), text.place)
            return None if others else text.holding(first.value)
    return None
