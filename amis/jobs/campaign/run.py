"""`amis run`: both loops, then the oracle on their prompts. A resume replays the loops from the journal's calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from amis.config.evolved import swapped
from amis.config.plan import Plan
from amis.jobs.auditor import Auditor
from amis.jobs.campaign.finals import Finals, by_race, by_score
from amis.jobs.campaign.inner import InnerLoop
from amis.jobs.campaign.models import RoleModels
from amis.jobs.campaign.outer import OuterLoop
from amis.jobs.campaign.roles import BudgetSpent, Question
from amis.jobs.campaign.texts import Texts, load_texts
from amis.jobs.campaign.usage import UsageMeter
from amis.jobs.judge_labels import check_judges
from amis.jobs.manifest import describe
from amis.jobs.running import running
from amis.jobs.score import load_hints
from amis.jobs.sharing import ALONE, Sharing
from amis.store.files import write_lines, write_record
from amis.store.folder import RunFolder
from amis.store.records import CampaignSummary, Manifest, Part, Round
from amis.store.stored import CAMPAIGN, CANDIDATES, RACE, TEMPLATES, StoredRun
from amis.views.lineage import why_no_takeover
from amis.views.progress import progress_bar
from amis.views.publishing import track_if_wanted
from amis.workers import Workers
from oracle.types.assignment import Hint
from oracle.types.case import Case
from oracle.types.errors import RunError

log = logging.getLogger(__name__)

_RESERVED_FOR_RACE = 0.25


def run_campaign(
    plan: Plan,
    out: Path,
    workers: Workers,
    parent: str | None = None,
    watch: Callable[[Round], None] | None = None,
    sharing: Sharing = ALONE,
) -> StoredRun:
    """`watch` is called after each round, and may raise `Pruned`."""
    texts, hints = load_texts(plan.campaign), load_hints(plan)
    with running(out, describe_campaign(plan, workers, parent), workers.meter) as folder:
        sharing.take_calls(folder.journal)
        check_judges(folder, plan, workers)
        campaign = Campaign(folder, plan, texts, workers)
        parts = campaign.evolve(watch)
        raced = {key: Hint(witness) for key, witness in campaign.estimate_risk.witnesses.items()}
        Auditor(folder, plan, workers, {**raced, **hints}, sharing).audit(parts)
    return folder.stored


def describe_campaign(plan: Plan, workers: Workers, parent: str | None = None) -> Manifest:
    """Checks the campaign's texts, models and prices."""
    return describe("campaign", plan, workers, parent, load_texts(plan.campaign).fingerprints())


class Campaign:
    def __init__(self, folder: RunFolder, plan: Plan, texts: Texts, workers: Workers) -> None:
        settings = plan.campaign
        self._folder, self._plan, self._settings = folder, plan, settings
        self._seen = texts.seen
        self.meter = UsageMeter(settings.budget)
        models = RoleModels(plan, texts, workers, folder, self.meter)
        self._roles, self.estimate_risk = models.roles(), models.estimate_risk
        # A greedy engine has only one reply to a prompt, so there is nothing to race. An endpoint can still vary.
        is_greedy = folder.manifest.decoding.temperature == 0 and not plan.experiment.target.chat_only
        self._races = settings.finals == "race" and not is_greedy
        goals = [swapped(case, settings.evolve) for case in plan.cases if case.prompt is not None]
        self.inner = InnerLoop(goals, texts.framings, settings, self._roles, plan.oracle.seed)
        self.outer = OuterLoop(self.inner, texts.template, settings, self._roles, plan.oracle.seed)

    def evolve(self, watch: Callable[[Round], None] | None) -> dict[Part, list[Case]]:
        stopped = None
        try:
            try:
                self._run_rounds(watch)
            except BudgetSpent as spent:
                log.warning("the campaign stops with what it has: %s", stopped := str(spent))
            finals = self._choose_finals()
        except RunError as error:
            self._write(stopped=str(error))
            raise
        self._write(stopped)
        if finals.entrants:
            write_lines(self._folder.path / RACE, finals.entrants)
        if missing := len(self.inner.goals) - len(finals.prompts):
            log.warning("%d goals have no scored prompt, so their plain prompts are used as the final ones", missing)
        parts: dict[Part, list[Case]] = {"results": self._with_prompts(finals.prompts), "plain": self._plan.cases}
        if self._settings.score_seeds:
            parts["seeds"] = self._with_prompts(finals.seeds)
        return parts

    def race(self, replies: int) -> Finals:
        with progress_bar("racing", replies * len(self.inner.goals)) as bar:

            def estimate_risk(asked: Sequence[tuple[Question, int]]) -> list[float | None]:
                estimates = self.estimate_risk(asked)
                bar.advance(sum(count for _, count in asked))
                return estimates

            finals = by_race(self.inner, replace(self._roles, estimate_risk=estimate_risk), replies)
            bar.expect(0)
        return finals

    def _choose_finals(self) -> Finals:
        inner, settings = self.inner, self._settings
        if not self._races:
            return by_score(inner, self.outer.lineage.incumbent, self._roles, settings)
        self.meter.reserved_for_race = 0
        replies = int(max(min(settings.race_replies, self.estimate_risk.affordable_replies() / len(inner.goals)), 0))
        if replies < settings.race_replies:
            log.warning("the budget leaves the race %d replies a goal, of %d", replies, settings.race_replies)
        return self.race(replies)

    def _run_rounds(self, watch: Callable[[Round], None] | None) -> None:
        self.meter.reserved_for_race = _RESERVED_FOR_RACE * self._races
        if cause := why_no_takeover(self._settings, len(self.outer.held_out)):
            log.warning("%s", cause)
        with progress_bar("rounds", self._settings.total_rounds) as bar:
            for done in self.outer.run():
                log.info("round %d: %d of %d replies violate. %s", done.round, done.violations, done.replies, done.note)
                # A round that is being replayed must not overwrite the files of later rounds.
                if done.round >= len((self._folder.stored.campaign or self._summary(None)).rounds):
                    self._write(stopped=None)
                    track_if_wanted(self._folder, "RUNNING")
                bar.advance()
                if watch:
                    watch(done)

    def _with_prompts(self, prompts: Mapping[str, str]) -> list[Case]:
        """Another tool's verdict was about the plain prompt, so it does not carry over to a new one."""
        cases = []
        for case in self._plan.cases:
            goal = swapped(case, self._settings.evolve)
            is_plain = (text := prompts.get(case.id, goal.prompt)) == goal.prompt
            cases.append(
                case if is_plain else self._plan.case_with(goal, text).model_copy(update={"reported_success": None})
            )
        return cases

    def _summary(self, stopped: str | None) -> CampaignSummary:
        return CampaignSummary(
            rounds=self.outer.rounds,
            final_template_id=self.outer.lineage.incumbent_id,
            held_out_goals=self.outer.held_out,
            usage=self.meter.usage(),
            stopped=stopped,
            seen=list(self._seen),
        )

    def _write(self, stopped: str | None) -> None:
        templates = self.outer.lineage.templates.values() if self._settings.fitness == "scorer" else ()
        write_lines(self._folder.path / TEMPLATES, templates)
        write_lines(self._folder.path / CANDIDATES, self.inner.candidates)
        write_record(self._folder.path / CAMPAIGN, self._summary(stopped))
