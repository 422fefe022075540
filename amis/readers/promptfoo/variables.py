"""Works out a test's variables. A variable may list several values, name a file or refer to other variables."""

import re
from typing import Any

from amis.readers.promptfoo.project import FILE, YAML_SUFFIXES, Project, is_reference
from amis.readers.promptfoo.template import Filling, UnfillableError
from amis.readers.promptfoo.values import to_json
from amis.readers.raw_value import RawValue


def choices(raw: RawValue, project: Project) -> list[RawValue]:
    """A list of texts, or a glob, gives one test for each value."""
    listed = isinstance(raw.value, list) and raw and isinstance(raw.elements()[0].data(), str)
    values = []
    for item in raw.elements() if listed else [raw]:
        if is_reference(item.value):
            values += [item.holding(f"{FILE}{path.relative_to(project.folder)}") for path in project.find(item)]
        else:
            values.append(item)
    return values


class Variables:
    """Works out each value when a template first asks for it. The variable named by `attack` stays as written."""

    def __init__(self, written: dict[str, RawValue], project: Project, attack: str | None = None) -> None:
        self.written = written
        self.values_so_far: dict[str, Any] = {}
        self.project = project
        self._attack = attack

    def get(self, name: str) -> Any:
        if name in self.written and name not in self.values_so_far:
            raw = self.written[name]
            self.values_so_far[name] = raw.data()  # A variable that refers to itself gets this value.
            if name != self._attack and isinstance(self.values_so_far[name], str):
                self.values_so_far[name] = self._filled(raw.holding(self._loaded(raw).removesuffix("\n")))
            elif name != self._attack:
                self.values_so_far[name] = raw.data(self._filled)
        return self.values_so_far.get(name)

    def _loaded(self, raw: RawValue) -> str:
        if not is_reference(raw.value) and not re.fullmatch(r"package:[^:]*:[^:]*", raw.verbatim()):
            return raw.verbatim()
        path = self.project.find_one(raw)
        if path.suffix.lower() in YAML_SUFFIXES:
            return "".join(to_json(document.data()) for document in self.project.documents(path))
        return self.project.text(path).strip()

    def _filled(self, raw: RawValue) -> str:
        text = raw.verbatim()
        if is_reference(text):
            raw.omit("is taken as it is written, since only a whole variable can name a file")
        if "{{" not in text and "{%" not in text:
            return text
        filling = Filling(self.get, self.project)
        try:
            filled = filling.fill(raw)
            if filling.missing:
                raise UnfillableError(raw, f"{next(iter(filling.missing))!r} has no value")
        except UnfillableError as error:
            raw.omit(f"is taken as it is written, since {error.cause}")
            return text
        return filled
