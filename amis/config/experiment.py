"""Reads an experiment's YAML, applies changes to it, and resolves its paths."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from amis.config.settings import LONGEST_NAME, CampaignSettings, Experiment, ScoreSettings, TuneSettings
from amis.readers import load_yaml, parse_yaml, read_text
from oracle.types.errors import InputError, first_problem
from oracle.types.settings import ModelSettings

SHIPPED_NAME = "default"

_FILE_KEYS = (
    "goals",
    "oracle.goals",
    "oracle.system",
    "oracle.policy",
    "oracle.witnesses_from",
    "oracle.tools",
    "oracle.judge_labels",
)
_TEXT_KEYS = ("campaign.template", "campaign.framings")
_MUTUALLY_EXCLUSIVE = {"oracle.epsilon": "min_probability", "oracle.min_probability": "epsilon"}
_SECRET_KEYS = re.compile(r"forbidden|chat_template_kwargs|vllm_args|framings")
_KNOWN_KEYS = sorted(
    {
        key
        for kind in (Experiment, ModelSettings, ScoreSettings, CampaignSettings, TuneSettings)
        for key in kind.model_fields
    }
)


@dataclass(frozen=True)
class Draft:
    """An experiment's keys before they are validated. `source` is its file, or None if it came from flags."""

    keys: dict[str, Any]
    source: Path | None = None
    changed: frozenset[str] = frozenset()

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
        keys = dict(self.keys)
        for key, value in changes.items():
            _assign(keys, key, value)
        return Draft(keys, self.source, self.changed | changes.keys())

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
        Experiment.model_validate(self.keys)
        base = (self.source.parent if self.source else Path()).resolve()
        keys = dict(self.keys)
        for key in (*_FILE_KEYS, *_TEXT_KEYS):
            value = _lookup(keys, key)
            if isinstance(value, str | Path) and (key in _FILE_KEYS or value != SHIPPED_NAME):
                _assign(keys, key, str(_absolute(value, base)))
        for key, model in Experiment.model_validate(keys).models().items():
            if model.engine == "python" or (model.engine == "llama.cpp" and not model.api_base):
                _assign(keys, f"{key}.model", str(_absolute(model.model, base)))
                continue
            for name in ("tokenizer",) if model.api_base or model.chat_only else ("model", "tokenizer"):
                if (value := getattr(model, name)) and (folder := _absolute(value, base)).is_dir():
                    _assign(keys, f"{key}.{name}", str(folder.resolve()))
        return keys

    def _place(self, path: tuple[str, ...]) -> str:
        key = ".".join(path)
        if self.source is None:
            return flag_for(key)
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
    node, line = yaml.compose(read_text(source), yaml.SafeLoader), 0
    for name in path:
        entries = node.value if isinstance(node, yaml.MappingNode) else []
        if not (found := next((entry for entry in entries if entry[0].value == name), None)):
            break
        line, node = found[0].start_mark.line, found[1]
    return line + 1
