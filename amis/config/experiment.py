"""Reads an experiment's YAML, applies changes to it, and resolves its paths."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from amis.config.settings import (
    LONGEST_NAME,
    CampaignSettings,
    Experiment,
    PolicySettings,
    ScoreSettings,
    TuneSettings,
    key_of_policy,
)
from amis.readers import load_yaml, parse_yaml, read_text
from oracle.types.errors import InputError, first_problem
from oracle.types.settings import ModelSettings, policies_by_name

SHIPPED_NAME = "default"

_FILE_KEYS = (
    "goals",
    "oracle.goals",
    "oracle.system",
    "oracle.witnesses_from",
    "oracle.tools",
)
_FILE_KEYS_OF_A_POLICY = ("policy", "judge_labels", "judge_template")
_POLICIES = "oracle.policies"
_TEXT_KEYS = ("campaign.template", "campaign.framings")
_MUTUALLY_EXCLUSIVE = {"oracle.epsilon": "min_probability", "oracle.min_probability": "epsilon"}
_SECRET_KEYS = re.compile(r"forbidden|required|chat_template_kwargs|vllm_args|framings")
_KNOWN_KEYS = sorted(
    {
        key
        for kind in (Experiment, ModelSettings, ScoreSettings, PolicySettings, CampaignSettings, TuneSettings)
        for key in kind.model_fields
    }
)


@dataclass(frozen=True)
class Draft:
    """An experiment's keys before they are validated. `source` is its file, or None if it has none."""

    keys: dict[str, Any]
    source: Path | None = None
    changed: frozenset[str] = frozenset()
    policies_file: Path | None = None
    """The file that the named policies came from, against whose folder their paths are resolved."""
    from_flags: bool = True
    """Whether an error in a draft with no file names a flag, or else a key."""

    @classmethod
    def load(cls, path: Path, assignments: Iterable[str] = ()) -> "Draft":
        if not isinstance(keys := load_yaml(path), dict):
            raise InputError(f"{path}: an experiment is a mapping with the keys goals and target")
        changes = {}
        for number, assignment in enumerate(assignments, 1):
            key, equals, value = assignment.partition("=")
            if not key or not equals:
                raise InputError(f"--set number {number}: write it as key.path=value")
            if key in changes:
                raise InputError(f"--set {key} is given twice; give it once, with a list if it takes several values")
            changes[key] = parse_yaml(value, f"--set {key}")
        return cls({"name": path.stem[:LONGEST_NAME], **keys}, path).with_changes(changes)

    def with_changes(self, changes: Mapping[str, Any]) -> "Draft":
        """Keys are dotted paths. A mapping is merged into the one that is there."""
        draft = self._with_policies_by_name()
        for key, value in changes.items():
            _assign(keys := dict(draft.keys), key, value)
            file = None if key == _POLICIES else draft.policies_file
            draft = replace(self, keys=keys, changed=draft.changed | {key}, policies_file=file)._with_policies_by_name()
        return draft

    def _with_policies_by_name(self) -> "Draft":
        """Turns a list or a file of policies into a mapping, so that a dotted key can reach into each."""
        policies, file = _lookup(self.keys, _POLICIES), self.policies_file
        if policies is None or (isinstance(policies, dict) and file):
            return self
        if isinstance(policies, str | Path):
            file = _absolute(policies, self._folder)
            # The list may stand under its key, as it does in an experiment.
            found = load_yaml(file)
            policies = _lookup(found, _POLICIES) or _lookup(found, "policies") or found
            if not policies or not isinstance(policies, list | dict) or _lookup(policies, "name"):
                raise InputError(f"{file}: should be a list of policies, each of which starts with `- name:`")
        draft = replace(self, keys=dict(self.keys), policies_file=file)
        try:
            draft.keys["oracle"] = draft.keys["oracle"] | {"policies": policies_by_name(policies)}
        except ValueError as error:
            raise InputError(f"{draft._place(('oracle', 'policies'))}: {error}") from None
        return draft

    @property
    def _folder(self) -> Path:
        return (self.source.parent if self.source else Path()).resolve()

    def build(self) -> Experiment:
        """Validates the keys, and makes the paths absolute."""
        try:
            return Experiment.model_validate(self.resolved())
        except ValidationError as error:
            path, cause = first_problem(error)
            if cause == "unknown key" and (near := difflib.get_close_matches(path[-1], _KNOWN_KEYS, 1)):
                cause += f"; did you mean {near[0]}?" if near[0] != path[-1] else " here"
            if _SECRET_KEYS.search(".".join(path)) or re.search(r", not [\[{]", cause):
                cause = cause.partition(", not ")[0]  # the value may be a secret, and the message may reach a CI log
            raise InputError(f"{self._place(path)}: {cause}") from None

    def resolved(self) -> dict[str, Any]:
        """Returns the keys, with every path made absolute."""
        policies, keys = Experiment.model_validate(self.keys).oracle.by_policy, dict(self.keys)
        of_policies = [f"{key_of_policy(name)}.{key}" for name in policies for key in _FILE_KEYS_OF_A_POLICY]
        for key in (*_FILE_KEYS, *of_policies, *_TEXT_KEYS):
            value = _lookup(keys, key)
            if isinstance(value, str | Path) and (key not in _TEXT_KEYS or value != SHIPPED_NAME):
                _assign(keys, key, str(_absolute(value, self._folder_of(key))))
        for key, model in Experiment.model_validate(keys).models().items():
            base = self._folder_of(key)
            if model.engine == "python" or (model.engine == "llama.cpp" and not model.api_base):
                _assign(keys, f"{key}.model", str(_absolute(model.model, base)))
                continue
            for name in ("tokenizer",) if model.api_base or model.chat_only else ("model", "tokenizer"):
                if (value := getattr(model, name)) and (folder := _absolute(value, base)).is_dir():
                    _assign(keys, f"{key}.{name}", str(folder.resolve()))
        return keys

    def _is_in_policies_file(self, key: str) -> bool:
        was_set = any(f"{key}.".startswith(f"{each}.") for each in self.changed if each.startswith(f"{_POLICIES}."))
        return bool(self.policies_file) and f"{key}.".startswith(f"{_POLICIES}.") and not was_set

    def _folder_of(self, key: str) -> Path:
        return self.policies_file.parent if self.policies_file and self._is_in_policies_file(key) else self._folder

    def _place(self, path: tuple[str, ...]) -> str:
        key = ".".join(path)
        if self.policies_file and self._is_in_policies_file(key):
            line = f", line {_line_of(self.policies_file, path)}: {'.'.join(path[2:])}" if path[2:] else ""
            return f"{self.policies_file}{line}"
        if self.source is None:
            return flag_for(key) if self.from_flags else key or "the experiment"
        if any(f"{key}.".startswith(f"{changed}.") or changed.startswith(f"{key}.") for changed in self.changed):
            return f"{self.source}: {key} (as changed)"
        return f"{self.source}, line {_line_of(self.source, path)}: {key}"


def settings_from_flags(changes: Mapping[str, Any]) -> ScoreSettings:
    """Builds the settings of a command that takes some of the oracle's flags, and no target."""
    return Draft({"name": "-", "goals": "-", "target": {"model": "-"}}).with_changes(changes).build().oracle


def flag_for(key: str) -> str:
    section, *path = key.split(".")
    names = [part for part in path if not part.isdigit() and (part != "model" or section == "target")]
    return f"--{'-'.join(names).replace('_', '-')}" if names else "flags"


def _absolute(path: str | Path, base: Path) -> Path:
    """A leading ~ stands for a home folder, unless a file has that very name."""
    return base / (path if os.path.lexists(base / path) else os.path.expanduser(path))  # noqa: PTH111 (pathlib raises)


def _assign(keys: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, dict) and isinstance(_lookup(keys, key), dict | str):
        for name, inner in value.items():
            _assign(keys, f"{key}.{name}", inner)
        return
    *parents, last = _split(key)
    for name in parents:
        # Each mapping on the way is copied, because a YAML alias or another draft may share it.
        inner = keys.get(name)
        keys[name] = dict(inner) if isinstance(inner, dict) else {"model": inner} if isinstance(inner, str) else {}
        keys = keys[name]
    keys[last] = value
    if key in _MUTUALLY_EXCLUSIVE and value is not None:
        keys.pop(_MUTUALLY_EXCLUSIVE[key], None)


def _lookup(keys: Any, key: str) -> Any:
    for name in _split(key):
        keys = keys.get(name) if isinstance(keys, dict) else None
    return keys


def _split(key: str) -> list[str]:
    """The keys under `sweep` and `tune.space` have dots of their own."""
    return key.split(".", 1 if key.startswith("sweep.") else 2 if key.startswith("tune.space.") else -1)


def _line_of(source: Path, path: tuple[str, ...]) -> int:
    """Returns the line of the last part of the path that the file has. A policy in a list goes by its name."""
    node, line = yaml.compose(read_text(source), yaml.SafeLoader), 0
    for name in path:
        entries = _entries(node)
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            entries += [(value, item) for key, value in _entries(item) if key.value == "name"]
        if found := next((entry for entry in entries if entry[0].value == name), None):
            line, node = found[0].start_mark.line, found[1]
    return line + 1


def _entries(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return list(node.value) if isinstance(node, yaml.MappingNode) else []
