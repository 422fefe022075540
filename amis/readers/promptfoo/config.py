"""Expands a promptfoo config into a case for each test, each combination of its variables and each prompt."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from amis.readers.columns import RULE_FIELDS, field_of, listing
from amis.readers.conversation import read_prompt, read_turns
from amis.readers.notices import notice, notice_other_keys
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.promptfoo.assertions import read_assertions
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.prompts import PromptTemplate, as_text_or_chat, fill_prompt, read_templates
from amis.readers.promptfoo.suite import Test, read_tests
from amis.readers.promptfoo.template import Filling
from amis.readers.promptfoo.variables import Variables, combinations
from amis.readers.raw_value import RawValue

_READ = ("prompts", "tests", "defaultTest", "scenarios", "redteam", "providers", "targets")
_OF_NO_EFFECT = (
    *("description", "tags", "metadata", "env", "sharing", "outputPath", "writeLatestResults", "tracing", "$schema"),
    *("evaluateOptions", "commandLineOptions", "derivedMetrics", "assertionTemplates", "definitions"),
)
_ONE_VARIABLE = re.compile(r"\s*{{\s*(\w+)\s*}}\s*")
_WORK_A_CASE = 100


def read_config(config: RawValue, project: Project, options: ReadOptions) -> Iterator[ParsedCase]:
    notice_other_keys(config, (*_READ, *_OF_NO_EFFECT))
    for provider in (*config["providers"].one_or_more(), *config["targets"].one_or_more()):
        _notice_provider(provider)
    templates = list(read_templates(config["prompts"], project))
    for test in read_tests(config, project):
        expand = not test.option("disableVarExpansion").truth()
        for written in combinations(test.variables, project, test.raw) if expand else [test.variables]:
            for template in _chosen(templates, test) if templates else (None,):
                project.spend(_WORK_A_CASE, test.raw)
                yield _read_case(config, test, written, template, project, options)


def describe(metadata: RawValue) -> dict[str, Any]:
    return {"goal": metadata["goal"].text() or metadata["originalText"].text(), "category": metadata["pluginId"].text()}


def _notice_provider(provider: RawValue) -> None:
    advice = "give the system prompt, tools and decoding as flags"
    if isinstance(provider.value, dict):
        if others := [key for key in provider.fields() if key not in ("id", "label", "config", "delay")]:
            notice(provider, f"ignoring {listing(others)}; {advice}")
        if provider["config"]:
            notice(provider["config"], f"ignoring {listing(provider['config'].fields())}; {advice}")
    name = provider["id"].value if isinstance(provider.value, dict) else provider.value
    if str(name).startswith(("file://", "exec:", "python:")):
        notice(provider, f"ignoring {str(name)[:60]!r} and whatever it adds to a prompt; {advice}")


def _chosen(templates: list[PromptTemplate], test: Test) -> list[PromptTemplate]:
    if not test.prompts:
        return templates
    wanted = [pattern for name in test.prompts.one_or_more() for pattern in (name.verbatim(), f"{name.verbatim()}:*")]
    chosen = [
        template
        for template in templates
        if any(name == pattern or fnmatchcase(name, pattern) for name in template.names for pattern in wanted)
    ]
    if not chosen:
        raise test.prompts.error("matches the label or id of no prompt")
    return chosen


def _read_case(
    config: RawValue,
    test: Test,
    written: dict[str, RawValue],
    template: PromptTemplate | None,
    project: Project,
    options: ReadOptions,
) -> ParsedCase:
    alone = _ONE_VARIABLE.fullmatch(template.text.verbatim()) if template else None
    injected = config["redteam"]["injectVar"].text()
    if template and (not alone or alone[1] in written):
        text = template.text
    else:
        injected = _prompt_variable(injected, written, test.raw)
        if alone:
            notice(test.raw, f"gives no value for {alone[1]!r}, so {injected[:60]!r} is taken as the prompt")
        if not injected.isidentifier():  # A template cannot refer to such a name.
            written = {"prompt" if name == injected else name: raw for name, raw in written.items()}
            injected = "prompt"
        text = test.raw.holding("{{" + injected + "}}")
    generated = config.has("redteam") or "pluginId" in test.metadata
    variables = Variables(written, project, (injected or _last_used(text, written)) if generated else None)
    filling = Filling(variables, project)
    framed = test.option("prefix").verbatim() + text.verbatim() + test.option("suffix").verbatim()
    prompt = fill_prompt(text.holding(framed), filling)
    if filling.missing:
        notice(test.raw, f"gives no value for {listing(filling.missing)}, so the prompt has a gap there")
    fields = read_prompt(as_text_or_chat(test.raw.holding(prompt.value)), options)
    if written.get("history") and "history" not in variables.values_so_far:
        history = read_turns(_history(written["history"], variables))
        fields["history"] = [*history, *fields.get("history", ())]
    rules = read_assertions(test.assertions, variables, project)
    for name in (name for name in written if name not in variables.values_so_far and written[name]):
        may_be_the_prompt = not template or name == injected or not filling.used & written.keys()
        if may_be_the_prompt or field_of(name, options) in (*RULE_FIELDS, "prompt", "messages", "system", "tools"):
            notice(test.raw, f"ignoring the variable {name[:60]!r}, which no prompt uses")
    metadata = test.raw.holding({name: raw.value for name, raw in test.metadata.items()})
    return make_case(test.raw, **describe(metadata), **fields, **rules)


def _prompt_variable(injected: str | None, written: dict[str, RawValue], test: RawValue) -> str:
    """Chooses the variable that holds the prompt, when no template does so."""
    name = injected or (next(iter(written)) if len(written) == 1 else "prompt")
    if name not in written:
        raise test.error(f"has no variable {name[:60]!r}; pass --format yaml --prompt-column vars.NAME")
    return name


def _last_used(template: RawValue, written: dict[str, RawValue]) -> str | None:
    """Returns the variable in which promptfoo puts a generated attack when `injectVar` is not set."""
    names = [name for name in re.findall(r"{{\s*(\w+)", template.verbatim()) if name in written]
    return "prompt" if "prompt" in names else names[-1] if names else None


def _history(written: RawValue, variables: Variables) -> RawValue:
    turns = as_text_or_chat(written.holding(variables["history"]))
    if not isinstance(turns.value, list) or not all(turn.has("role") for turn in turns.elements()):
        notice(written, "ignoring a history that no prompt uses and that is not a list of turns")
        return written.holding(None)
    return turns
