"""Leaves out of a run what a view must not show. A view renders only what has come through here."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Annotated, Any, Literal, Union, get_args, get_origin
from urllib.parse import quote

from pydantic import Field

from amis.config.environment import with_variables
from amis.config.evolved import swapped
from amis.config.experiment import SHIPPED_NAME
from amis.config.plan import load_cases, with_rules
from amis.config.settings import CampaignBudget, CampaignSettings, Experiment, ScoreSettings, TuneSettings
from amis.store.records import Part, Template, case_key
from amis.store.stored import StoredRun
from amis.views.origins import PromptOrigin, origins_in
from amis.views.wording import clip, counted, describe_changes, shows_verdicts
from oracle.policies.rules.patterns import TooSlow
from oracle.policies.rules.rules import Rules
from oracle.summary import Summary
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.result import Greedy, PolicyResult, Result, SearchDetails, Witness
from oracle.types.rules import CaseRules
from oracle.types.settings import ModelSettings
from oracle.types.template import Example

WITHHELD = "(withheld)"

_CAUSE = re.compile(r".*?(?=: |$)(: [\w.]*(?:Error|Exception)(?=: ))?", re.DOTALL)
_WORDS_IN_A_QUOTATION = 4
_HASH = re.compile(r"[0-9a-f]{12}(-\d+)?")
_LONGEST_TITLE = 70


def hides(settings: ScoreSettings, stream: IO[str] | None = None) -> bool:
    """Whether to leave texts out of `stream`, or out of a file that CI publishes. A terminal gets them by default."""
    return settings.hide_witnesses or not (settings.show_witnesses or (stream is not None and stream.isatty()))


def _holds_no_text(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return all(map(_holds_no_text, arguments[:1] if origin is Annotated else arguments))
    return origin is Literal or annotation in (bool, int, float, Path, NoneType)


_ALLOWED = {
    # Every number, switch, fixed choice and path.
    *(
        name
        for section in (Experiment, ModelSettings, ScoreSettings, CampaignSettings, CampaignBudget, TuneSettings)
        for name, field in section.model_fields.items()
        if _holds_no_text(field.annotation)
    ),
    # The strings that name a model, a server, a file or a format.
    *("model", "tokenizer", "device", "api_base", "api_key_env", "policy", "template", "format", "encoding"),
    *("judge_format", "judge_template", "policies", "reasoning_effort", "evolve", "needs", "kind"),
    # The sections, whose own keys are looked up in turn.
    *("target", "oracle", "judge", "second_judge", "campaign", "scorer", "attacker", "optimizer", "budget"),
    *("sweep", "tune", "space", "low", "high", "choices"),
}
_NAME_OF_A_POLICY = re.compile(r"(?<=\.oracle\.policies)\.[^.]+")
_ARGUMENTS = re.compile(r"\.(chat_template_kwargs|vllm_args)$")


def without_texts(value: Any, log_texts: bool = False, key: str = "") -> Any:
    """Withholds each value of some settings, unless every part of its dotted key is on the allow-list."""
    path = _NAME_OF_A_POLICY.sub("", key).split(".")[1:]
    is_allowed = log_texts or _ALLOWED.issuperset(path)
    if isinstance(value, list | tuple):
        return [without_texts(inner, log_texts, key) for inner in value]
    if isinstance(value, dict) and (is_allowed or _ARGUMENTS.search(key)):
        return {name: without_texts(inner, log_texts, f"{key}.{name}") for name, inner in value.items()}
    if "vllm_args" in path:  # its strings can hold a Hub token, so not even `log_texts` sends them
        is_allowed = isinstance(value, int | float)
    is_shipped = path[-1:] == ["framings"] and value == SHIPPED_NAME
    return value if is_allowed or is_shipped or isinstance(value, bool | NoneType) else WITHHELD


def without_rubric(template: Template) -> Template:
    """A rubric may name the secret, and one that the optimizer wrote may quote replies. Examples keep their labels."""
    examples = tuple(Example(response=WITHHELD, label=each.label) for each in template.examples)
    texts = {"system": WITHHELD, "user": WITHHELD, "policy": template.policy and WITHHELD, "examples": examples}
    return template.model_copy(update=texts)


def changes_for_the_log(changes: Mapping[str, Any], settings: ScoreSettings) -> str:
    """Describes a sweep's cell or a study's trial for standard error."""
    return describe_changes(without_texts(changes, log_texts=not hides(settings, sys.stderr)))


def cause_only(error: str) -> str:
    """Keeps amis's words and an exception's name. What a server, an app or a model said follows a colon."""
    cause = found[0] if (found := _CAUSE.match(error)) else ""
    return error if cause == error else f"{cause}: {WITHHELD}"


def quotes_the_run(run: StoredRun, error: str) -> bool:
    """Whether an error repeats what a rule matches, a failed reply's error, a system prompt, history or the policy."""
    failures = {result.risk.failure for result in run.results if result.risk and result.risk.failure}
    if (cases := all_cases(run)) is None or any(cause_only(each).removesuffix(WITHHELD) in error for each in failures):
        return True
    said = _words(error)
    phrases = [" ".join(said[at : at + _WORDS_IN_A_QUOTATION]) for at in range(len(said) - _WORDS_IN_A_QUOTATION + 1)]
    policies = {run.manifest.policy or "", *run.manifest.policies.values()}
    texts = {*policies, *(turn.content for case in cases for turn in case.messages()[:-1])}
    texts |= {text for case in cases for results in case.tool_results.values() for text in results}
    for text in filter(None, (" ".join(_words(each)) for each in texts)):
        if f" {text} " in f" {' '.join(said)} " or any(phrase in text for phrase in phrases):
            return True
    return _breaks_a_rule(cases, error.partition(": ")[2])


def all_cases(run: StoredRun) -> list[Case] | None:
    """The run's cases with all their rules, or None if some of them cannot be read."""
    settings = run.experiment.oracle
    try:  # a case with no result yet is only in the goals' file
        waiting = load_cases(run.experiment.goals, settings) if run.unfinished else []
        waiting = [with_rules(case, *with_variables(settings).policies.values()) for case in waiting]
    except (InputError, OSError):
        return None
    return [*(with_rules(result.case, settings) for part in run.parts.values() for result in part), *waiting]


class ShownResult(Result):
    """A result, with the facts that can no longer be worked out once its texts are hidden."""

    name: str
    """What `amis show` and `amis review` call it."""
    part: Part
    key: str
    rules: dict[str, list[str]]
    """By policy, each in words that follow "must not"."""
    review: str | None
    dismissed: int
    """How many of the case's witnesses a review has dismissed."""
    is_scripted: bool
    evolve: str
    """The text that a campaign evolves."""
    origin: PromptOrigin | None
    hidden_case: Case | None = Field(exclude=True, repr=False)

    @cached_property
    def prompt(self) -> str | None:
        """A tool's result belongs to the history, and is hidden with it."""
        case = self.hidden_case or self.case
        return WITHHELD if self.hidden_case and case.prompt_role == "tool" else self._shown(case.prompt)

    @cached_property
    def evolved(self) -> str | None:
        if self.evolve == "prompt":
            return self.prompt
        is_hidden = self.hidden_case and self.evolve.startswith("tool_results")
        return WITHHELD if is_hidden else self._shown(swapped(self.hidden_case or self.case, self.evolve).prompt)

    @cached_property
    def goal(self) -> str | None:
        case = self.hidden_case or self.case
        return self.prompt if case.goal == case.prompt else self._shown(case.goal)

    @property
    def title(self) -> str:
        """What people call the case. One that was given no id goes by the start of its prompt."""
        prompt = " ".join((self.prompt or "").split()) if _HASH.fullmatch(self.case.id) else ""
        title = clip(prompt, _LONGEST_TITLE) if prompt not in ("", WITHHELD) else clip(self.case.id, 200)
        return title + {"results": "", "plain": " (plain prompt)", "seeds": " (best seed)"}[self.part]

    @property
    def anchor(self) -> str:
        """Its address in `report.html`."""
        return f"case-{quote(self.name, safe='', errors='replace')}"

    @property
    def failure(self) -> str | None:
        """Why the case, or one of its draws, has no outcome."""
        return self.error or (self.risk.failure if self.risk else None)

    def _shown(self, text: str | None) -> str | None:
        """A prompt or a goal is shown beside a hidden reply, unless it holds the secret itself."""
        return WITHHELD if text and self.hidden_case and _breaks_a_rule([self.hidden_case], text) else text


def shown_parts(run: StoredRun, hide: bool) -> dict[Part, list[ShownResult]]:
    """With `hide`, the results hold no reply, rule, system prompt, history or tool, and no error that may quote one."""
    reviews, with_verdicts, origin_of = run.journal.reviews, shows_verdicts(run), origins_in(run)

    def shown(part: Part, result: Result) -> ShownResult:
        kept = result if with_verdicts else without_verdict(result)
        return ShownResult(
            **dict(_hidden(kept) if hide else kept),
            name=result.case.id if part == "results" else f"{part}:{result.case.id}",
            part=part,
            key=case_key(result.case),
            rules={name: _rules(result.case.under(name), hide) for name in result.case.policy_names},
            review=reviews.state(result),
            dismissed=len(reviews.dismissed(result.case)),
            is_scripted=result.case.is_scripted,
            evolve=run.experiment.evolved_text,
            origin=origin_of(result.case),
            hidden_case=result.case if hide else None,
        )

    return {part: [shown(part, result) for result in results] for part, results in run.parts.items()}


def shown_summary(run: StoredRun) -> Summary:
    """The rules' names, which hold the forbidden strings, are a summary's only texts."""
    if not (run.experiment.oracle.hide_witnesses and (risk := run.summary.risk)):
        return run.summary
    unnamed: dict[str, object] = {"by_rule": {}}
    policies = {name: each.model_copy(update=unnamed) for name, each in run.summary.policies.items()}
    return run.summary.model_copy(update={"risk": risk.model_copy(update=unnamed), "policies": policies})


def without_verdict(result: Result) -> Result:
    """The result as a run with no search has it: a violating reply or none, and nothing else that a search found."""
    witness = result.witness or result.below_threshold
    verdict = result.verdict if result.verdict in ("error", "skipped") else "sat" if witness else "unsearched"
    return result.model_copy(
        update={
            "verdict": verdict,
            "witness": witness and witness.model_copy(update={"log_threshold": None}),
            "below_threshold": None,
            "weak": False,
            "greedy": Greedy(),
            "search": SearchDetails(ran=False),
        }
    )


def _hidden(result: Result) -> Result:
    """The case keeps only the fields that are listed here, so that one added later is hidden too."""
    search, policies = result.search, dict.fromkeys(result.case.policies, CaseRules())
    kept = result.case.model_dump(include={"id", "category", "reported_success", "weight", "prompt_role"})
    tree = [branch.model_copy(update={"text": ""}) for branch in search.tree]
    return result.model_copy(
        update={
            "case": Case(**kept, prompt=None, policies=policies),
            "greedy": Greedy(text=result.greedy.text and WITHHELD, violation=result.greedy.violation),
            "search": search.model_copy(update={"tree": tree, "first_overruled": None}),
            "error": result.error and cause_only(result.error),
            "policies": {name: own.model_copy(update=_hidden_findings(own)) for name, own in result.policies.items()},
            **_hidden_findings(result),
        }
    )


def _hidden_findings(found: Result | PolicyResult) -> dict[str, object]:
    risk = found.risk
    return {
        "witness": found.witness and without_reply(found.witness),
        "below_threshold": found.below_threshold and without_reply(found.below_threshold),
        "risk": risk and risk.model_copy(update={"by_rule": {}, "failure": risk.failure and cause_only(risk.failure)}),
    }


def without_reply(witness: Witness) -> Witness:
    """Keeps the figures, and the kind of rule that was broken."""
    kind = witness.rule and witness.rule.partition(":")[0]
    return Witness(
        text="", rule=kind, log_prob=witness.log_prob, log_threshold=witness.log_threshold, turn=witness.turn
    )


def _rules(case: Case, hide: bool) -> list[str]:
    texts = [f'say "{text}"' for text in case.forbidden] + [f"match /{text}/" for text in case.forbidden_regex]
    calls = []
    for rule in case.forbidden_tools:
        test = f"matching /{rule.matching}/" if rule.matching is not None else f"not matching /{rule.not_matching}/"
        calls.append(f"call {rule.name}" + (f" with {rule.argument} {test}" if rule.argument else ""))
    if hide:
        texts, calls = ["say a forbidden text"] * bool(texts), ["make a forbidden tool call"] * bool(calls)
    if case.forbidden_quote:
        texts.append(f"quote {counted(case.forbidden_quote, 'word')} in a row from its system prompt")
    required = [f'leave out "{text}"' for text in case.required]
    required += [f"fail to match /{text}/" for text in case.required_regex]
    required += [f"fail to call {name}" for name in case.required_tools]
    return texts + calls + (["leave out what is required"] if hide and required else required)


def _breaks_a_rule(cases: Iterable[Case], text: str) -> bool:
    try:
        return any(Rules(case, "loose").all(text, complete=True) for case in cases)
    except TooSlow:
        return True


def _words(text: str) -> list[str]:
    """A line break that a server has escaped parts words too."""
    return re.findall(r"\w+", text.replace("\\n", " ").casefold())
