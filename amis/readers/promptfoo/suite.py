"""Collects a config's tests, also from other files and from scenarios, and merges each with `defaultTest`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from amis.readers.decoding import read_bytes
from amis.readers.delimited import parse_delimited
from amis.readers.options import ReadOptions
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.rows import test_in
from amis.readers.raw_value import RawValue
from amis.readers.table import records_under_header
from amis.readers.workbook import parse_workbook

_TEST_KEYS = ("vars", "assert", "options", "metadata", "prompts", "description", "threshold")
_OPTIONS = ("prefix", "suffix", "disableVarExpansion", "disableDefaultAsserts")
_OPTIONS_OF_NO_EFFECT = ("provider", "rubricPrompt", "runSerially", "repeat")
_WORK_A_VALUE = 20


@dataclass(frozen=True)
class Test:
    raw: RawValue
    variables: dict[str, RawValue] = field(default_factory=dict)
    assertions: list[RawValue] = field(default_factory=list)
    options: dict[str, RawValue] = field(default_factory=dict)
    metadata: dict[str, RawValue] = field(default_factory=dict)
    prompts: RawValue | None = None

    def option(self, name: str) -> RawValue:
        return self.options.get(name, self.raw.holding(None))

    def over(self, base: "Test", inherit_assertions: bool = True) -> "Test":
        return Test(
            self.raw,
            base.variables | self.variables,
            (base.assertions if inherit_assertions else []) + self.assertions,
            base.options | self.options,
            base.metadata | self.metadata,
            self.prompts or base.prompts,
        )


def read_tests(config: RawValue, project: Project) -> Iterator[Test]:
    defaults = Test(config)
    for each in _tests(config["defaultTest"], project, config):
        defaults = each.over(defaults)
    for test in _own_tests(config, project):
        yield test.over(defaults, inherit_assertions=not test.option("disableDefaultAsserts").truth())


def _own_tests(config: RawValue, project: Project) -> Iterator[Test]:
    if not config["tests"] and not config["scenarios"]:
        if config.has("redteam"):
            raise config.error("has no tests yet; `promptfoo redteam generate` writes a file that has them")
        yield Test(config)
    yield from _tests(config["tests"], project, config)
    for scenario in project.items(config["scenarios"]):
        scenario.omit_other_keys(("config", "tests", "description"))
        tests = list(_tests(scenario["tests"], project, config))
        for setting in list(_tests(scenario.required("config"), project, config)) or [Test(scenario)]:
            yield from (test.over(setting) for test in tests or [Test(setting.raw)])


def _tests(tests: RawValue, project: Project, config: RawValue, base: Path | None = None) -> Iterator[Test]:
    for test in tests.one_or_more():
        test = _followed(test, config, project)
        if test.has("path"):
            test = test["path"]
        if not isinstance(test.value, str):
            yield _read_test(test, project, base)
            continue
        name, _, sheet = test.value.partition("#") if ".xlsx#" in test.value else (test.value, "", "")
        for path in project.find(test.holding(name), base):
            if not (documents := _documents_in(path, sheet, project)):
                raise test.error(f"{path.name!r} holds no tests")
            for document in documents:
                yield from _tests(document, project, config, path.parent)


def _documents_in(path: Path, sheet: str, project: Project) -> list[RawValue]:
    options = ReadOptions(sheet=sheet or None)
    if path.suffix.lower() == ".xlsx":
        rows = iter(parse_workbook(read_bytes(path), str(path), options))
    elif path.suffix.lower() in (".csv", ".tsv"):
        rows = parse_delimited(project.text(path), str(path), options)
    else:
        return [document for document in project.documents(path) if document]
    return list(map(test_in, records_under_header(rows, options)))


def _followed(raw: RawValue, config: RawValue, project: Project) -> RawValue:
    """Replaces each `$ref` with the part of the config that it points at."""
    project.spend(_WORK_A_VALUE, raw)
    if raw.has("$ref"):
        if not raw["$ref"].verbatim().startswith("#/"):
            raise raw["$ref"].error("may only point into the config itself, as in '#/assertionTemplates/name'")
        target = config
        for key in raw["$ref"].verbatim().split("/")[1:]:
            if isinstance(target.value, list):
                target = target.holding({str(index): item for index, item in enumerate(target.value)})
            target = target.required(key.replace("~1", "/").replace("~0", "~"))
        beside = {key: child.value for key, child in raw.fields().items() if key != "$ref"}
        merged = target.value | beside if isinstance(target.value, dict) else target.value
        return _followed(raw.holding(merged), config, project)
    if isinstance(raw.value, dict):
        fields = raw.fields().items()
        return raw.holding({key: _followed(child, config, project).value for key, child in fields})
    if isinstance(raw.value, list):
        return raw.holding([_followed(child, config, project).value for child in raw.elements()])
    return raw


def _read_test(test: RawValue, project: Project, base: Path | None) -> Test:
    if test.fields() and not any(map(test.has, (*_TEST_KEYS, "provider", "providerOutput"))):
        raise test.error("is not a promptfoo test, which has its variables under 'vars'")
    if test["options"]["transformVars"]:
        raise test["options"]["transformVars"].error("is code, which amis never runs; write the variables out")
    test.omit_other_keys(_TEST_KEYS)
    test["options"].omit_other_keys((*_OPTIONS, *_OPTIONS_OF_NO_EFFECT))
    variables = {name: raw for each in project.items(test["vars"], base) for name, raw in each.fields().items()}
    assertions = project.items(test["assert"])
    return Test(test, variables, assertions, test["options"].fields(), test["metadata"].fields(), test["prompts"])
