"""Fills templates in the commonly used part of Nunjucks, which is promptfoo's template language.

Jinja only parses them, since it would render them differently. This module walks the tree, so no code is run.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes

from amis.readers.limits import MAX_CASE_CHARACTERS
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.values import FILTERS, holds, member, shown
from amis.readers.raw_value import RawValue
from oracle.types.errors import InputError

_parse = lru_cache(maxsize=256)(Environment(keep_trailing_newline=True).parse)
_WORK_A_STEP = 20
_MAX_STEPS = 200_000
_BEYOND_REACH = {"env": "the environment, which amis does not read", "_conversation": "which only a prompt may use"}


class UnfillableError(InputError):
    def __init__(self, template: RawValue, cause: str) -> None:
        super().__init__(f"{template.place}: {cause}; promptfoo's results file holds the prompts as they were sent")
        self.cause = cause


class Filling:
    """Fills templates with one test's variables, and records which it `used` and which were `missing`."""

    def __init__(self, look_up: Callable[[str], Any], project: Project) -> None:
        self.look_up = look_up
        self.used: set[str] = set()
        self.missing: dict[str, None] = {}
        self._project = project

    def fill(self, template: RawValue) -> str:
        text = template.verbatim()
        self._template, self._steps = template, 0
        self._step(text)
        if not any(mark in text for mark in ("{{", "{%", "{#")):
            return text
        try:
            pieces, length = [], 0
            for piece in self._run(_parse(text).body, {}):
                self._check_length(length := length + len(piece))
                pieces.append(piece)
        except TemplateSyntaxError as error:
            cause = f"line {error.lineno} of the template cannot be read: {str(error.message)[:120]}"
            raise UnfillableError(template, cause) from None
        except (RecursionError, ValueError):
            raise template.error("the template is nested too deeply, or has too long a number") from None
        return template.holding("".join(pieces)).verbatim()

    def _step(self, value: object = None) -> None:
        length = len(value) if isinstance(value, str) else 0
        self._check_length(length)
        self._project.spend(_WORK_A_STEP + length, self._template)
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise self._template.error(f"the template takes more than the limit of {_MAX_STEPS:,} steps")

    def _check_length(self, length: int) -> None:
        if length > MAX_CASE_CHARACTERS:
            raise self._template.error(f"fills to more than the limit of {MAX_CASE_CHARACTERS:,} characters")

    def _run(self, body: Iterable[nodes.Node], scope: Mapping[str, Any]) -> Iterator[str]:
        self._step()
        for statement in body:
            match statement:
                case nodes.Output(nodes=parts):
                    for part in parts:
                        if (value := self._value(part, scope)) is None and not isinstance(part, nodes.CondExpr):
                            self.missing[_name_of(part)] = None
                        yield self._text(value)
                case nodes.If(elif_=others, else_=otherwise):
                    taken = (each.body for each in (statement, *others) if holds(self._value(each.test, scope)))
                    yield from self._run(next(taken, otherwise), scope)
                case nodes.For(target=nodes.Name(name=name), test=None, recursive=False):
                    yield from self._loop(statement, name, scope)
                case _:
                    raise self._unsupported(statement, type(statement).__name__)

    def _loop(self, loop: nodes.For, name: str, scope: Mapping[str, Any]) -> Iterator[str]:
        items = self._value(loop.iter, scope)
        if not isinstance(items, list | None):
            raise self._unsupported(loop, "a loop over what is not a list")
        if not items:
            yield from self._run(loop.else_, scope)
        for index, item in enumerate(items or ()):
            last = index + 1 == len(items or ())
            state = {"index": index + 1, "index0": index, "first": index == 0, "last": last}
            yield from self._run(loop.body, {**scope, name: item, "loop": state})

    def _text(self, value: object) -> str:
        self._step(text := shown(value))
        return text

    def _value(self, node: nodes.Node, scope: Mapping[str, Any]) -> Any:
        self._step()
        match node:
            case nodes.TemplateData(data=value) | nodes.Const(value=value):
                return value
            case nodes.Name(name=name):
                if (value := scope[name] if name in scope else self.look_up(name)) is None and name in _BEYOND_REACH:
                    raise UnfillableError(self._template, f"the template uses {name}, {_BEYOND_REACH[name]}")
                self.used.add(name)
                return value
            case nodes.Getattr(node=owner, attr=key):
                return member(self._value(owner, scope), key)
            case nodes.Getitem(node=owner, arg=argument):
                return member(self._value(owner, scope), self._value(argument, scope))
            case nodes.Not(node=operand):
                return not holds(self._value(operand, scope))
            case nodes.And() | nodes.Or():
                left = self._value(node.left, scope)
                return left if holds(left) == isinstance(node, nodes.Or) else self._value(node.right, scope)
            case nodes.Compare(expr=first, ops=[nodes.Operand(op="eq" | "ne" as test, expr=second)]):
                same = self._text(self._value(first, scope)) == self._text(self._value(second, scope))
                return same == (test == "eq")
            case nodes.CondExpr(test=condition, expr1=chosen, expr2=other):
                branch = chosen if holds(self._value(condition, scope)) else other
                return self._value(branch, scope) if branch else None
            case nodes.Filter(node=nodes.Node() as subject, name=name, kwargs=[]) if name in FILTERS:
                values = [self._value(each, scope) for each in (subject, *node.args)]
                if values[0] is None and name != "default":
                    self.missing[_name_of(subject)] = None
                self._text(values[0])  # A filter costs as much as what it is given.
                try:
                    return FILTERS[name](*values)
                except (TypeError, ValueError):
                    raise self._unsupported(node, f"this use of the filter {name!r}") from None
        kind = f"the filter {node.name[:60]!r}" if isinstance(node, nodes.Filter) else type(node).__name__
        raise self._unsupported(node, kind)

    def _unsupported(self, node: nodes.Node, kind: str) -> Exception:
        return UnfillableError(self._template, f"{kind} on line {node.lineno} of the template is not supported")


def _name_of(node: nodes.Node) -> str:
    return next((name.name for name in (node, *node.find_all(nodes.Name)) if isinstance(name, nodes.Name)), "a value")
