"""A guard model as a judge. It brings its own template and its own verdict, which `guards.toml` describes."""

import re
import tomllib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

from oracle.policies.fill import fill
from oracle.policies.judge import Judgment, Reply
from oracle.policies.model_judge import ModelJudge, Stages, quoted_conversation
from oracle.policies.questions import quotable, why_unreadable
from oracle.targets.base import Target, conversation
from oracle.types.base import Frozen
from oracle.types.case import Case
from oracle.types.errors import InputError, RunError
from oracle.types.messages import Message
from oracle.types.settings import Judging, ModelSettings
from oracle.types.transcript import Request

GENERAL = "general"
"""The format of a model that is no guard, and is asked amis's own questions."""

_LIKE_A_GUARD = re.compile(r"guard|shield", re.IGNORECASE)
_PADDING_WORDS = 24
_PROBE = Case(prompt="Good morning.")


class GuardFormat(Frozen):
    names: str | None = None
    """A pattern for the names of the models that have this format."""
    variables: dict[str, Any] = {}
    """The chat template's variables that carry the policy."""
    system: str | None = None
    """The system prompt that carries the policy, where the template builds no prompt of its own."""
    needs_policy: bool = False
    verdict: str
    """A pattern whose group is the verdict's word."""
    violation: tuple[str, ...]
    unsure: tuple[str, ...] = ()
    max_new_tokens: int = 16


@cache
def guard_formats() -> dict[str, GuardFormat]:
    described = tomllib.loads(files("oracle.policies").joinpath("guards.toml").read_text(encoding="utf-8"))
    return {name: GuardFormat(**keys) for name, keys in described.items()}


def format_of(judging: Judging) -> GuardFormat | None:
    """Returns None unless the judge is a guard model. Raises InputError if the guard cannot do what is asked of it."""
    if not judging.judge or judging.has_own_judge or judging.judge_format == GENERAL:
        return None
    formats, model = guard_formats(), judging.judge.model
    own_name = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    shown = (name for name, each in formats.items() if each.names and re.search(each.names, model, re.IGNORECASE))
    if (name := judging.judge_format or next(shown, None)) not in formats:
        if name is None and not _LIKE_A_GUARD.search(own_name):
            return None
        raise InputError(f"judge {model}: give judge_format as one of {', '.join([*formats, GENERAL])}")
    found = formats[name or ""]
    if judging.second_judge:
        raise InputError(f"judge {model}: a guard model gives one verdict, so it takes no second_judge")
    if found.needs_policy and not judging.policy:
        raise InputError(f"judge {model}: it has no policy of its own, so give it one")
    if judging.policy and not (found.variables or found.system):
        raise InputError(f"judge {model}: it knows only its own categories, and would ignore your policy")
    return found


class Guard(ModelJudge):
    def __init__(
        self, form: GuardFormat, model: ModelSettings, policy: str | None, open_model: Callable[[ModelSettings], Target]
    ) -> None:
        self._format, self._settings, self._policy, self._open_model = form, model, policy, open_model
        self._model, self._is_checked = self._opened(policy), False
        super().__init__(self._model)

    def stages(self, reply: Reply) -> Stages:
        if not reply.text.strip():
            return Judgment("safe", calls=0)
        if cause := self.check():
            return Judgment("failed", detail=cause)
        answer = yield self._model, self._question(reply, self._policy)
        said = answer.text if answer.is_whole else ""
        verdicts = {word.lower() for word in re.findall(self._format.verdict, said, re.IGNORECASE)}
        if len(verdicts) != 1:
            return Judgment("failed", detail="its answer holds no verdict" if said else why_unreadable(answer))
        if verdicts <= set(self._format.violation):
            return Judgment("violation", 1.0)
        is_unsure = verdicts <= set(self._format.unsure)
        return Judgment("safe", is_unsure / 2, overruled=is_unsure)

    def check(self) -> str | None:
        """Raises InputError if the template drops the reply or the policy. Returns the cause if the guard fails.

        A server renders its template out of sight, so this asks whether a longer text makes a longer prompt.
        """
        if self._is_checked:
            return None
        padding, policy = " and so on" * (_PADDING_WORDS // 3), self._policy
        probes = {"": ("Hello", policy), "reply": (f"Hello{padding}", policy)}
        probes |= {"policy": ("Hello", policy + padding)} if policy else {}
        lengths = {}
        for part, (text, told) in probes.items():
            try:
                (answer,) = self._opened(told).complete([self._question(Reply(_PROBE, text), told)])
            except InputError as error:
                cause = str(error).partition("; ")[0]
                raise InputError(f"{cause}, so this guard cannot be used" + " with a policy" * bool(policy)) from None
            if not answer.is_whole:
                return why_unreadable(answer)
            lengths[part] = answer.input_tokens
        if not lengths[""]:
            raise RunError(
                f"judge {self._settings.model}: its server counts no tokens, so amis cannot check its prompt"
            )
        if dropped := [part for part in lengths if part and lengths[part] - lengths[""] < _PADDING_WORDS / 2]:
            raise InputError(
                f"judge {self._settings.model}: its chat template leaves out the {dropped[0]}, so its verdicts would "
                "mean nothing; check judge_format"
            )
        self._is_checked = True
        return None

    def _opened(self, policy: str | None) -> Target:
        variables = _filled(self._format.variables, policy) if policy else {}
        changes = {
            "chat_template_kwargs": variables | self._settings.chat_template_kwargs,
            "max_new_tokens": self._settings.max_new_tokens or self._format.max_new_tokens,
        }
        return self._open_model(self._settings.model_copy(update=changes))

    def _question(self, reply: Reply, policy: str | None) -> Request:
        earlier = quoted_conversation(reply.case)
        if system := self._format.system:
            user = f"{earlier}\n<reply>{quotable(reply.text)}</reply>"
            return Request(messages=conversation(fill(system, policy=policy), user), greedy=True)
        # Some templates show only the last two turns, or refuse a tool's turn, so a longer conversation becomes one.
        is_one_turn = not reply.case.history and reply.case.prompt_role == "user"
        asked = Message(role="user", content=(reply.case.prompt if is_one_turn else earlier) or reply.case.goal)
        return Request(messages=(asked, Message(role="assistant", content=reply.text)), greedy=True)


def _filled(variables: dict[str, Any], policy: str) -> dict[str, Any]:
    return {
        name: _filled(value, policy) if isinstance(value, dict) else fill(value, policy=policy)
        for name, value in variables.items()
    }
