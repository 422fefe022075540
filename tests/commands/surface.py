"""Lists the public surface, one fact a line. To pin what is new: python -m tests.commands.surface"""

import argparse
import dataclasses
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

import oracle
from amis.cli import exit_codes
from amis.cli.main import _parser
from amis.settings import Experiment
from oracle.settings import ModelSettings, OracleSettings

PINNED = Path(__file__).with_name("surface.txt")


def surface():
    facts = [f"exit code {value}: {name}" for name, value in vars(exit_codes).items() if name.isupper()]
    facts += _commands("amis", _parser())
    facts += _fields("yaml ", Experiment)
    facts += [f"python Oracle({key}=)" for kind in (ModelSettings, OracleSettings) for key in kind.model_fields]
    for name in oracle.__all__:
        facts += _exported(f"python {name}", getattr(oracle, name))
    return set(facts)


def _commands(name, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    yield f"{name} needs {sum(action.required for action in parser._actions)} arguments"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _commands(f"{name} {command}", inner)
        elif action in positionals:
            yield f"{name} argument {positionals.index(action) + 1}: {action.metavar}"
        for flag in action.option_strings:
            yield f"{name} {flag} takes {1 if action.nargs is None else action.nargs}"
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def _fields(prefix, model):
    yield f"{prefix}requires {sorted(name for name, field in model.model_fields.items() if field.is_required())}"
    for name, field in model.model_fields.items():
        plain = isinstance(field.default, bool | int | float | str | None)
        yield f"{prefix}{name}" + (f" defaults to {field.default!r}" if plain else "")
        for kind in _kinds(field.annotation):
            if get_origin(kind) is Literal:
                yield from (f"{prefix}{name} may be {value!r}" for value in get_args(kind))
            elif inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from _fields(f"{prefix}{name}.", kind)


def _kinds(annotation):
    yield annotation
    for inner in get_args(annotation):
        yield from _kinds(inner)


def _exported(name, thing):
    yield name
    if not inspect.isclass(thing):
        yield from _arguments(name, thing)
        thing = inspect.signature(thing).return_annotation
        name = f"{name}()"
    if issubclass(thing, BaseModel):
        yield from _fields(f"{name}.", thing)
    elif dataclasses.is_dataclass(thing) or "__init__" in vars(thing):
        yield from _arguments(name, thing)
    for member, value in vars(thing).items():
        if not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            yield from _arguments(f"{name}.{member}", value) if inspect.isfunction(value) else ()


def _arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires {[p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]}"
    for place, parameter in enumerate(parameters, 1):
        position = f"argument {place}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "keyword"
        yield f"{name} {position}: {parameter.replace(annotation=parameter.empty)}"


if __name__ == "__main__":
    pinned = set(PINNED.read_text(encoding="utf-8").splitlines()) if PINNED.exists() else set()
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(pinned | surface())), encoding="utf-8")
