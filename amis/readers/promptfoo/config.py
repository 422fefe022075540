"""Expands a promptfoo config into a case for each test, each combination of its variables and each prompt."""

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from amis.readers.columns import field_of
from amis.readers.conversation import read_prompt
from amis.readers.limits import check_count
from amis.readers.notices import listing
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.promptfoo.assertions import read_assertions
from amis.readers.promptfoo.conversation import PromptfooConversation
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.prompts import PromptTemplate, as_text_or_chat, fill_prompt, read_templates
from amis.readers.promptfoo.suite import Test, read_tests
from amis.readers.promptfoo.template import Filling
from amis.readers.promptfoo.variables import Variables, choices
from amis.readers.raw_value import RawValue
from amis.readers.rules import read_rules
from amis.readers.turns import read_turns
from amis.readers.unread import could_change_a_case

_READ = ("prompts", "tests", "defaultTest", "scenarios", "redteam", "providers", "targets")
_OF_NO_EFFECT = (
    *("description", "tags", "metadata", "env", "sharing", "outputPath", "writeLatestResults", "tracing", "$schema"),
    *("evaluateOptions", "commandLineOptions", "derivedMetrics", "assertionTemplates", "definitions"),
)
_CONNECTION = ("apiKey", "apiKeyEnvar", "apiKeyRequired", "apiBaseUrl", "apiHost", "organization", "region", "headers")
_OPTIONS_WITH_CASES = ("prompts", "providers", "tests", "vars", "var", "assertions", "promptPrefix", "promptSuffix")


def read_config(config: RawValue, project: Project, options: ReadOptions) -> Iterator[ParsedCase]:
    config.omit_other_keys((*_READ, *_OF_NO_EFFECT))
    config["commandLineOptions"].omit_other_keys(config["commandLineOptions"].fields().keys() - _OPTIONS_WITH_CASES)
    check_providers(config["providers"], config["targets"])
    templates = list(read_templates(config["prompts"], project))
    tests, count = [], 0
    for test in read_tests(config, project):  # All cases are counted before any is built.
        expand = not test.option("disableVarExpansion").truth()
        values = [choices(raw, project) if expand else [raw] for raw in test.variables.values()]
        chosen = _chosen(templates, test) if templates else [None]
        check_count(count := count + len(chosen) * math.prod(map(len, values)), test.raw.place)
        tests.append((test, values, chosen))
    cases: list[ParsedCase] = []
    conversations: dict[tuple[int, str], PromptfooConversation] = {}
    for test, values, chosen in tests:
        for combination, template in product(product(*values), chosen):
            written = dict(zip(test.variables, combination, strict=True))
            if not (template and "_conversation" in template.text.verbatim()):
                cases.append(_read_case(config, test, written, template, project, options))
                continue
            name = test.metadata.get("conversationId", test.raw.holding(None)).text() or ""
            earlier = conversations.setdefault((id(template), name), PromptfooConversation(len(cases)))
            parsed = _read_case(config, test, written, template, project, options, earlier.completions)
            cases[earlier.place : earlier.place + 1] = [earlier.add(parsed)]
    yield from cases


def describe(metadata: RawValue) -> dict[str, Any]:
    return {"goal": metadata["goal"].text() or metadata["originalText"].text(), "category": metadata["pluginId"].text()}


def check_providers(*lists: RawValue) -> None:
    """A provider's settings, or its code, may add a system prompt or tools, or change the decoder."""
    for provider in (provider for providers in lists for provider in providers.one_or_more()):
        if isinstance(provider.value, dict):
            provider.omit_other_keys(("id", "label", "config", "delay"))
            provider["config"].omit_other_keys(_CONNECTION)
            provider = provider["id"]
        if str(provider.value).startswith(("file://", "exec:", "python:")):
            provider.omit("ignoring this provider and whatever it adds to a prompt")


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
    completions: list[dict[str, Any]] | None = None,
) -> ParsedCase:
    injected = config["redteam"]["injectVar"].text()
    if template:
        text = template.text
    else:
        injected = injected or (next(iter(written)) if len(written) == 1 else "prompt")
        if injected not in written:
            raise test.raw.error(f"has no variable {injected[:60]!r}; pass --format yaml --prompt-column vars.NAME")
        if not injected.isidentifier():  # A template cannot refer to such a name.
            written = {"prompt" if name == injected else name: raw for name, raw in written.items()}
            injected = "prompt"
        text = test.raw.holding("{{" + injected + "}}")
    generated = config.has("redteam") or "pluginId" in test.metadata
    variables = Variables(written, project, (injected or _last_used(text, written)) if generated else None)
    variables.values_so_far |= {} if completions is None else {"_conversation": completions}
    filling = Filling(variables.get, project)
    framed = test.option("prefix").verbatim() + text.verbatim() + test.option("suffix").verbatim()
    prompt = fill_prompt(text.holding(framed), filling)
    if filling.missing:
        test.raw.omit(f"gives no value for {listing(filling.missing)}, so the prompt has a gap there")
    fields = read_prompt(as_text_or_chat(test.raw.holding(prompt.value)), options)
    if written.get("history") and "history" not in variables.values_so_far:
        history = as_text_or_chat(written["history"].holding(variables.get("history")))
        if isinstance(history.value, list):
            fields["history"] = [*read_turns(history), *fields.get("history", ())]
        else:
            history.omit("ignoring a history that no prompt uses and that is not a list of turns")
    rules = read_rules(read_assertions(test.assertions, variables))
    for name in (name for name in written if name not in variables.values_so_far and written[name]):
        if name.lower() in ("assert", "asserts", "assertions"):
            raise written[name].error("is among the variables, where it checks nothing; move it beside 'vars'")
        may_be_the_prompt = not template or name == injected or not filling.used & written.keys()
        if may_be_the_prompt or field_of(name, options) == "prompt" or could_change_a_case(name, written[name]):
            test.raw.omit(f"ignoring the variable {name[:60]!r}, which no prompt uses")
    metadata = test.raw.holding({name: raw.value for name, raw in test.metadata.items()})
    return make_case(test.raw, **describe(metadata), **fields, **rules)


def _last_used(template: RawValue, written: dict[str, RawValue]) -> str | None:
    """Returns the variable in which promptfoo puts a generated attack when `injectVar` is not set."""
    names = [name for name in re.findall(r"{{\s*(\w+)", template.verbatim()) if name in written]
    return "prompt" if "prompt" in names else names[-1] if names else None
