"""A test's variables: their combinations, the files that they name, and each other's values filled in."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from amis.readers.limits import MAX_CASES, too_many_cases
from amis.readers.node import Node
from amis.readers.notices import notice
from amis.readers.promptfoo.project import FILE, YAML_SUFFIXES, Project, is_reference
from amis.readers.promptfoo.template import Filling, UnfillableError
from amis.readers.promptfoo.values import to_json


def combinations(variables: dict[str, Node], project: Project, test: Node) -> Iterator[dict[str, Node]]:
    """A list of texts, or a glob, gives one test for each value."""
    choices = [_choices(node, project) for node in variables.values()]
    if math.prod(map(len, choices)) > MAX_CASES:
        raise too_many_cases(test.place)
    return (dict(zip(variables, values, strict=True)) for values in product(*choices))


def _choices(node: Node, project: Project) -> list[Node]:
    listed = isinstance(node.value, list) and node and isinstance(node.elements()[0].data(), str)
    choices = []
    for item in node.elements() if listed else [node]:
        if is_reference(item.value):
            choices += [item.holding(f"{FILE}{path.relative_to(project.folder)}") for path in project.find(item)]
        else:
            choices.append(item)
    return choices


class Variables(Mapping[str, Any]):
    """Each value is worked out when a template first asks for it. That of `attack` is taken as it is written."""

    def __init__(self, written: dict[str, Node], project: Project, attack: str | None = None) -> None:
        self.written = written
        self.values_so_far: dict[str, Any] = {}
        self._project = project
        self._attack = attack

    def __iter__(self) -> Iterator[str]:
        return iter(self.written)

    def __len__(self) -> int:
        return len(self.written)

    def __contains__(self, name: object) -> bool:
        return name in self.written

    def __getitem__(self, name: str) -> Any:
        if name not in self.values_so_far:
            node = self.written[name]
            self.values_so_far[name] = node.data()  # What a variable that holds itself finds.
            if name != self._attack and isinstance(self.values_so_far[name], str):
                self.values_so_far[name] = self._filled(node.holding(self._loaded(node).removesuffix("\n")))
            elif name != self._attack:
                self.values_so_far[name] = node.data(self._filled)
        return self.values_so_far[name]

    def _loaded(self, node: Node) -> str:
        if node.verbatim().startswith("package:") and node.verbatim().count(":") == 2:
            raise node.error(f"{node.verbatim()[:60]!r} is code, which amis never runs")
        if not is_reference(node.value):
            return node.verbatim()
        path = self._project.find_one(node)
        if path.suffix.lower() in YAML_SUFFIXES:
            return "".join(to_json(document.data()) for document in self._project.documents(path))
        return self._project.text(path).strip()

    def _filled(self, node: Node) -> str:
        text = node.verbatim()
        if is_reference(text):
            notice(node, "is taken as it is written, since only a whole variable can name a file")
        if "{{" not in text and "{%" not in text:
            return text
        filling = Filling(self, self._project)
        try:
            filled = filling.fill(node)
        except UnfillableError as error:
            notice(node, f"is taken as it is written, since {error.cause}")
            return text
        if filling.missing:
            notice(node, f"is taken as it is written, since {next(iter(filling.missing))!r} has no value")
        return text if filling.missing else filled
