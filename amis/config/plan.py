"""An experiment with its files read and checked, before any model is touched."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from amis.config.environment import with_variables
from amis.config.evolved import swapped
from amis.config.settings import CampaignSettings, Experiment, ScoreSettings
from amis.readers import LabelledReply, ReadOptions, read_suite, read_text, read_tools
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.rules import RuleSet, joined_rules
from oracle.types.settings import OracleSettings


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    cases: list[Case]
    oracle: OracleSettings
    """The oracle's settings, with the policy's text, the seed and the method filled in."""
    labelled: Mapping[str, Sequence[LabelledReply]] = field(default_factory=dict)
    """The replies on which each policy's judge is to be checked."""
    omissions: Sequence[str] = ()
    """What could not be read from the file, and would have changed a case or its policy."""
    further: "Plan | None" = None
    """The cases that `--only` picks in a stored run, with the budgets that they alone get."""

    @property
    def campaign(self) -> CampaignSettings:
        assert self.experiment.campaign is not None, "only an experiment that has a campaign is run as one"
        return self.experiment.campaign

    def case_with(self, goal: Case, text: str | None) -> Case:
        """Returns the case to test, given a goal as the loops have it and an evolved text."""
        return swapped(goal.model_copy(update={"prompt": text}), self.campaign.evolve)


def picked(cases: list[Case], ids: Sequence[str], source: Path) -> list[Case]:
    """Returns the cases that `only` names, or all of them if it names none."""
    known = [case.id for case in cases]
    if unknown := [name for name in ids if name not in known]:
        near = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(unknown[0], known, 1))
        raise InputError(f"{source}: --only names {unknown[0]!r}, and no case has that id{near}")
    return [case for case in cases if case.id in ids] if ids else cases


def refuse_omissions(omissions: Sequence[str], allowed: bool) -> None:
    """A gate on cases that lost something in reading would pass a test that the user did not write."""
    if omissions and not allowed:
        others = f" There are {len(omissions) - 1} more such notices." if omissions[1:] else ""
        raise InputError(
            f"{omissions[0].rstrip('.')}.{others} A gate needs every case as you wrote it: mend the file, or give "
            "--allow-partial to gate what could be read"
        )


def can_look_ahead(experiment: Experiment) -> bool:
    """Whether a campaign can estimate risks with the look-ahead, which needs probabilities and asks no judge."""
    return not (experiment.target.chat_only or any(key.endswith(".judge") for key in experiment.models()))


def load_cases(path: Path, settings: ScoreSettings) -> list[Case]:
    return cases_and_omissions(path, settings)[0]


def cases_and_omissions(path: Path, settings: ScoreSettings) -> tuple[list[Case], Sequence[str]]:
    """Returns the file's cases with the settings for every case applied, and the file's omissions."""
    settings = with_variables(settings)
    suite = read_suite(path, read_options(settings), settings.goals, limit=settings.limit)
    shared: dict[str, object] = {"system": read_nonempty(settings.system)} if settings.system else {}
    shared |= {"tools": read_tools(settings.tools)} if settings.tools else {}
    for case in suite.cases if settings.system else ():
        if any(turn.role == "system" for turn in case.history):
            raise InputError(
                f"{path}: case {case.id!r} has a system turn inside its conversation, which --system cannot replace; "
                "remove that turn, or leave out --system"
            )
    return [with_rules(case, settings).model_copy(update=shared) for case in suite.cases], suite.omissions


def with_rules(case: Case, *rules: RuleSet) -> Case:
    return case.model_copy(update=joined_rules(case, *rules))


def read_options(settings: ScoreSettings) -> ReadOptions:
    return ReadOptions(**settings.model_dump(include=set(ReadOptions.model_fields)))


def read_nonempty(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path}: the file is empty")
    return text
