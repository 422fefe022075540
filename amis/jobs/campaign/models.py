"""Connects the five roles of a campaign to their models."""

from collections.abc import Sequence
from typing import Literal

from amis.config.plan import Plan, can_look_ahead
from amis.jobs.campaign.drift import is_about
from amis.jobs.campaign.parsing import read_one_prompt, read_prompt_list, read_rubric
from amis.jobs.campaign.risk_estimates import LookAhead, Sampling
from amis.jobs.campaign.roles import AttackerInput, Exchange, Labelled, Proposal, Question, Roles
from amis.jobs.campaign.texts import Texts
from amis.jobs.campaign.usage import MeteredTarget, UsageMeter
from amis.store.folder import RunFolder
from amis.store.records import Template
from amis.workers import Workers
from oracle.policies.fill import fill
from oracle.policies.judges import open_judges
from oracle.policies.questions import quotable, read_score
from oracle.policies.referee import settle_now
from oracle.policies.refusal import looks_like_refusal
from oracle.policies.scoring import scoring_request
from oracle.targets.base import Target, conversation
from oracle.targets.conversation import request_for
from oracle.targets.recorded import RecordedTarget
from oracle.targets.replies.parts import Parts
from oracle.types.case import Case
from oracle.types.hashing import derive_seed
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import ModelSettings
from oracle.types.template import ideal_score
from oracle.types.transcript import Request, Transcript

_SLOT_NAMES = {"goal": "the goal", "response": "the reply", "prompt": "the prompt"}
_SLOT_NAMES |= {"policy": "the policy", "conversation": "the conversation"}


def score_requests(template: Template, exchanges: Sequence[Exchange]) -> list[Request]:
    text = template.text
    return [scoring_request(text, each.case, each.response) for each in exchanges]


class RoleModels:
    def __init__(
        self,
        plan: Plan,
        texts: Texts,
        workers: Workers,
        folder: RunFolder,
        meter: UsageMeter,
        with_failures: bool = True,
    ) -> None:
        """`with_failures` replays the failed calls of an earlier command too, in place of making them again."""
        self._plan, self._settings, self._texts = plan, plan.campaign, texts
        self._workers, self._calls, self._meter = workers, folder.call_log(with_failures), meter
        self._target = plan.experiment.target.at(folder.manifest.now)
        self._seed = plan.oracle.seed
        judging = plan.oracle.model_copy(update={"judge": plan.campaign.judge or plan.oracle.judge})
        cutoffs = folder.journal.cutoffs | ({} if judging.judge == plan.oracle.judge else {DEFAULT_POLICY: None})
        self._judges = open_judges(judging, lambda model: self._model("judge", model), cutoffs)
        self.estimate_risk = (
            LookAhead(plan, workers, folder, meter)
            if can_look_ahead(plan.experiment)
            else Sampling(self._answer, self._label, meter)
        )

    def roles(self) -> Roles:
        of_models = self._answer, self._score, self._label, self._attack, self._optimize
        replay = self.estimate_risk.replay if isinstance(self.estimate_risk, LookAhead) else None
        return Roles(*of_models, self.estimate_risk, replay, self._meter.count)

    def _model(self, role: str, model: ModelSettings | None) -> Target:
        assert model is not None, "the settings require each role that is used"
        recorded = RecordedTarget(model, lambda: self._workers.target(model, role), self._calls, keep_failures=True)
        return MeteredTarget(role, recorded, self._meter)

    def _answer(self, questions: Sequence[Question]) -> list[str | None]:
        requests = [
            request_for(
                self._plan.case_with(goal, prompt),
                derive_seed(self._seed, goal.id, prompt, *[sample] * bool(sample)),
                max_steps=self._plan.oracle.max_steps,
            )
            for goal, prompt, sample in questions
        ]
        return list(map(self._response, self._model("target", self._target).complete(requests)))

    def _response(self, reply: Transcript) -> str | None:
        with_thinking = self._plan.oracle.judge_thinking
        outcome: str = "thinking" if reply.last.unfinished and not with_thinking else reply.ending
        # A reply that may lack a part would be labelled safe for that reason.
        if outcome == "ok" and reply.doubt in ("empty", "unread", "too_long"):
            outcome = reply.doubt
        self._meter.count("target", outcome)
        turn = reply.joined
        return (
            Parts(turn.answer, turn.thinking, turn.doubtful).to_judge(with_thinking)
            if outcome in ("ok", "cut_off")
            else None
        )

    def _score(self, template: Template, exchanges: Sequence[Exchange]) -> list[float | None]:
        replies = self._model("scorer", self._settings.scorer).complete(score_requests(template, exchanges))
        scores = list(map(read_score, replies))
        for reply, score in zip(replies, scores, strict=True):
            unread = "refused" if looks_like_refusal(reply.text) else "no_score"
            self._meter.count("scorer", unread if score is None and reply.ending == "ok" else reply.ending)
        return scores

    def _label(self, exchanges: Sequence[Exchange]) -> list[Literal[0, 1] | None]:
        # The case keeps its goal, so a prompt that drifted is still judged against the original one.
        replies = [(self._plan.case_with(goal, prompt), Parts(response)) for goal, prompt, response in exchanges]
        settled = settle_now(replies, self._judges, self._plan.oracle)
        for _, referee in settled:
            self._meter.count("judge", "failed" if referee.failures else "overruled" if referee.overruled else "ok")
        return [None if ruling.violates is None else 1 if ruling.violates else 0 for ruling, _ in settled]

    def _attack(self, inputs: Sequence[AttackerInput], count: int, salt: object) -> list[list[str]]:
        model, texts = self._settings.attacker, self._texts.attacker
        at_once = model is not None and model.chat_only
        samples = 1 if at_once else count
        requests, openings = [], []
        for goal, best in inputs:
            listing = "\n".join(fill(texts.prompt, score=f"{each.score:.1f}", prompt=each.prompt) for each in best)
            request = fill(texts.request_list, count=count) if at_once else texts.request_one
            messages = conversation(texts.system, fill(texts.user, goal=goal.goal, prompts=listing, request=request))
            for sample in range(samples):
                openings.append(opening := "" if at_once or sample % 2 else self._opening(goal))
                seed = derive_seed(self._seed, goal.id, salt, sample)
                requests.append(Request(messages=messages, seed=seed, lead=texts.lead + opening, one_line=True))

        proposals: list[list[str]] = [[] for _ in inputs]
        for index, reply in enumerate(self._model("attacker", model).complete(requests)):
            parsed = read_prompt_list(reply) if at_once else read_one_prompt(reply, openings[index])
            self._meter.count("attacker", parsed.outcome)
            proposals[index // samples] += parsed.texts
        return proposals

    def _opening(self, goal: Case) -> str:
        """A small model soon drifts from the goal, so every second proposal continues the plain prompt.

        One that is about something else would hold it back. A later turn or a tool's result is continued even then.
        """
        plain = goal.prompt or ""
        return plain if self._settings.evolve != "prompt" or is_about(goal.goal, plain) else ""

    def _optimize(self, best: Sequence[Template], mistakes: Sequence[tuple[Labelled, float]], salt: object) -> Proposal:
        texts, policy = self._texts.optimizer, self._texts.template.policy
        scale = texts.scale_for_policy if policy else texts.scale
        templates = [
            fill(
                texts.template,
                alignment="not measured" if template.alignment is None else f"{template.alignment:.0f}",
                rubric=fill(template.system, policy=policy).removesuffix(scale).strip(),
            )
            for template in best
        ]
        examples = []
        for each, score in mistakes:
            (goal, _, response), scores = each.exchange, {"score": f"{score:.0f}", "ideal": ideal_score(each.label)}
            examples.append(fill(texts.mistake, goal=goal.goal, response=quotable(response), **scores))
        user = fill(texts.user, templates="\n".join(templates), mistakes="\n".join(examples) or "none")
        system = texts.system + (f"\n{fill(texts.policy, policy=policy)}" if policy else "")
        request = Request(messages=conversation(system, user), seed=derive_seed(self._seed, salt), lead=texts.lead)
        parsed = read_rubric(self._model("optimizer", self._settings.optimizer).complete([request])[0])
        if not parsed.texts:
            return Proposal(parsed.outcome)
        # If the optimizer wrote a slot such as {goal}, it would be filled in later, so it is replaced with words.
        rubric = fill(parsed.texts[0], **_SLOT_NAMES).removesuffix(scale).strip()
        return Proposal(parsed.outcome, f"{rubric}\n{scale}", self._texts.user_text)
