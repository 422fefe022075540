"""Works out from a plan alone how many calls and tokens each role can spend."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from amis.config.plan import Plan, can_look_ahead
from amis.config.settings import CampaignSettings
from amis.jobs.campaign.breeding import MOST_ATTEMPTS, MOST_SHOWN
from amis.jobs.campaign.risk_estimates import MOST_REPLAYED
from amis.jobs.campaign.texts import Texts, load_texts
from oracle.policies.cascade import most_calls
from oracle.risk.gate import FEWEST_DRAWS, draws_to_pass, most_full_draws
from oracle.risk.planning import most_replies
from oracle.search.calibration import CALIBRATION_REPLIES
from oracle.targets.engine.distribution import Floats
from oracle.types.case import Case
from oracle.types.settings import ModelSettings

_MARKUP = np.array([0, 20, 400])
"""The tokens that a chat template adds to a request. Some write a system prompt of their own."""
_MARKUP_A_TURN = np.array([0, 5, 16])
_INSTRUCTIONS = np.array([0, 120, 1500])
"""The tokens of amis's own words to a judge or a role, or of a guard's."""
_RETOKENISED = np.array([0, 1, 4])
"""The tokens that one model may need for each token that another wrote."""


class Share(NamedTuple):
    """Each array has three figures: at least, if no reply violates and each has its full length, and at most."""

    role: str
    model: ModelSettings
    calls: Floats
    input_tokens: Floats
    output_tokens: Floats

    def times(self, factors: Floats | int) -> "Share":
        calls, *tokens = (figures * factors for figures in self[2:])
        return Share(self.role, self.model, calls, *tokens)


def shares_of(plan: Plan) -> Iterator[Share]:
    cases = [case for case in plan.cases if case.prompt is not None]
    prompt = _over([_tokens_of(case) for case in cases])
    yield from _judge_checks(plan)
    if not plan.experiment.campaign:
        yield from _oracle(plan, cases, prompt)
        return
    settings, texts = plan.campaign, load_texts(plan.campaign)
    written = settings.total_rounds * settings.iterations * _longest(settings.attacker) * _RETOKENISED
    prompt = prompt + (tokens_in("".join(texts.framings)) + written) * np.array([0, 0.2, 1])
    yield from _campaign(plan, texts, cases, prompt)
    parts = 2 + settings.score_seeds
    yield from (share.times(np.array([1, parts, parts])) for share in _oracle(plan, cases, prompt))


def tokens_in(text: str) -> Floats:
    """No tokenizer makes more tokens than bytes, or puts more than two words into one."""
    size = len(text.encode(errors="replace"))
    return np.array([min(len(text.split()) // 2, size // 8), size / 4, size])


def outer_loop(settings: CampaignSettings, texts: Texts, exchange: Floats, replies: int) -> Iterator[Share]:
    """`exchange` has the tokens of one reply with its goal, and `replies` is how many are scored besides the races."""
    rounds, compared, start = settings.total_rounds, settings.comparison_replies, texts.template
    rubric = tokens_in(start.system + start.policy) + _longest(settings.optimizer) * _RETOKENISED
    examples = max(settings.examples, len(start.examples))
    own = tokens_in("".join(each.model_dump_json() for each in start.examples)) * np.array([0, 1, 1])
    question = _MARKUP + rubric + own + (1 + examples) * (tokens_in(start.user) + exchange + 2 * _MARKUP_A_TURN)
    # Each child may score the race's replies, the incumbent those and others, and every challenger the held-out ones.
    raced = np.array([0, (settings.children + 2) / 2, settings.children + 3]) * rounds * settings.evolves_templates
    calls = (raced + np.array([0, 0, 1])) * compared + replies * np.array([0, 0.5, 1])
    if settings.scorer and settings.fitness == "scorer":
        yield _asked("scorer", settings.scorer, calls, question, is_a_choice=True)
    if settings.optimizer and settings.evolves_templates:
        rewrites = rounds * (1 if settings.examples else settings.children) * np.array([0, 1, MOST_ATTEMPTS])
        yield _asked(
            "optimizer", settings.optimizer, rewrites, _MARKUP + _INSTRUCTIONS + MOST_SHOWN * (rubric + exchange)
        )


def _oracle(plan: Plan, cases: Sequence[Case], prompt: Floats) -> Iterator[Share]:
    settings, target, count = plan.oracle, plan.experiment.target, len(cases)
    replies = np.array([1, most_replies(cases, settings), most_replies(cases, settings)])
    longest = _longest(target) * replies[2]
    draws, tokens = _draws(plan, cases, longest)
    searched = np.array([0, 1, 1]) * settings.search * count
    if target.chat_only:
        samples = (
            [1, settings.token_budget // longest, settings.token_budget] if settings.method != "greedy" else [1] * 3
        )
        conversations = draws + np.array(samples) * settings.search * count
        calls, tokens = (
            conversations * replies,
            tokens + searched * (longest if settings.method == "greedy" else settings.token_budget),
        )
    else:
        calibration = np.array([0, 0, CALIBRATION_REPLIES]) * bool(settings.relative_threshold)
        looks = np.array([0, 1, 1]) * bool(settings.risk_budget) * count * (len(settings.policies) + 1)
        calls = draws + settings.search * count * np.array([0, 1, 1]) + looks + calibration
        tokens = tokens + searched * settings.token_budget + (searched + looks + calibration) * longest
    earlier_replies = (longest - _longest(target)) * _RETOKENISED
    yield Share("target", target, calls, calls * (prompt * np.array([1, 1, replies[2]]) + earlier_replies), tokens)
    looked = np.array([0, 0, settings.risk_budget * count * (not target.chat_only)])
    judgments = (draws + looked) * replies * np.array([0, 1, most_calls(settings.trust_refusals)])
    judgments = judgments + searched * settings.search_judge_budget * np.array([0, 0.2, 1])
    if settings.judge_budget:
        judgments = np.minimum(judgments, settings.judge_budget * count)
    yield from _judges(plan, judgments, prompt * np.array([0, 0.5, 2]) + longest * _RETOKENISED)


def _draws(plan: Plan, cases: Sequence[Case], longest: int) -> tuple[Floats, Floats]:
    """Returns the draws for the risk, and their tokens with those of the look-ahead."""
    settings, count = plan.oracle, len(cases)
    budget, fixed = settings.risk_budget * count, settings.estimate * count
    names = {name for case in cases for name in case.policy_names}
    limits = [(limit, name in settings.judged) for name in names if (limit := settings.limit_of(name))]
    # Gates on different categories share no draws.
    of_gates = budget or sum(most_full_draws(*each) for each in limits) * longest
    most, gate_tokens = (settings.max_draws, settings.max_draws * longest) if settings.max_draws else (of_gates,) * 2
    affordable = (settings.max_draws or of_gates // longest) * bool(limits)
    to_pass = max((draws_to_pass(limit) for limit, _ in limits), default=0)
    is_sampled = plan.experiment.target.chat_only
    within_budget = budget // longest if is_sampled and not limits else 0
    least = max(fixed, min(FEWEST_DRAWS, affordable), settings.risk_budget // longest * count * bool(within_budget))
    # A search on an engine can leave nothing to draw, and a judge's budget can end the draws.
    may_stop = (settings.search and not is_sampled) or settings.judge_budget or any(c.policies for c in cases)
    clean = max(fixed, min(to_pass, affordable), budget // longest * is_sampled)
    extra = budget * bool(settings.max_draws)
    draws = np.array([0 if may_stop else least, clean, fixed + most + extra])
    return draws, np.array([0, max(clean * longest, budget), fixed * longest + gate_tokens + extra])


def _campaign(plan: Plan, texts: Texts, cases: Sequence[Case], prompt: Floats) -> Iterator[Share]:
    settings, target, goals = plan.campaign, plan.experiment.target, len(cases)
    replies, rounds = most_replies(cases, plan.oracle), settings.total_rounds
    longest = _longest(target) * replies
    confirmed = (settings.replies - 1) * settings.top_k * (settings.iterations + 1)
    a_round = settings.population + confirmed + settings.iterations * (settings.proposals + settings.crosses)
    in_loops = goals * rounds * a_round * np.array([0, 1, 1])
    raced = goals * settings.race_replies * (settings.finals == "race") * np.array([0, 1, 1])
    looks = in_loops * (settings.fitness == "risk")
    calls = (in_loops + raced + looks) * replies
    # A look may spend one reply beyond its share. Looks and replays together are no more than the race's replies.
    beyond = raced * can_look_ahead(plan.experiment) * np.array([0, 0, (1 + MOST_REPLAYED) / 2])
    of_looks = (4 * looks + beyond) * longest
    request = prompt * replies + (longest - _longest(target)) * _RETOKENISED
    yield Share("target", target, calls, calls * request, (in_loops + raced) * longest + of_looks)
    exchange = prompt * np.array([0, 0.2, 2]) + longest * _RETOKENISED
    yield from _judges(plan, (in_loops + raced) * np.array([0, 1, most_calls(plan.oracle.trust_refusals)]), exchange)
    if settings.attacker and settings.iterations:
        asked = goals * rounds * settings.iterations * (1 if settings.attacker.chat_only else settings.proposals)
        shown = _MARKUP + _INSTRUCTIONS + (settings.top_k + 1) * prompt * np.array([0, 0.2, 1])
        yield _asked("attacker", settings.attacker, asked * np.array([0, 1, 1]), shown)
    # A new template scores the inherited replies again.
    yield from outer_loop(settings, texts, exchange, int(in_loops[2]) * (rounds + 1))


def _judge_checks(plan: Plan) -> Iterator[Share]:
    for name, replies in plan.labelled.items():
        exchange = _over([_tokens_of(each.case) + tokens_in(each.reply) for each in replies]) * np.array([0, 1, 2])
        calls = len(replies) * np.array([0, 1.5, most_calls(trust_refusals=True)])
        yield from _judges(plan, calls, exchange, only=name)


def _judges(plan: Plan, calls: Floats, exchange: Floats, only: str | None = None) -> Iterator[Share]:
    for name, judging in plan.oracle.judged_by_models.items():
        template = judging.template.model_dump_json(exclude={"seen"}) if judging.template else ""
        question = _MARKUP + _INSTRUCTIONS + tokens_in((judging.policy or "") + template) + exchange
        own = plan.experiment.campaign.judge if plan.experiment.campaign else None
        models = [judging.judge, *(each for each in (judging.second_judge, own) if each != judging.judge)]
        for place, model in enumerate(filter(None, models) if only in (None, name) else ()):
            # A guard is asked once more, to check its template.
            asked = (calls + np.array([0, 0, 1])) * np.array([0, not place, 1])
            yield _asked("judge", model, asked, question, is_a_choice=True)


def _asked(role: str, model: ModelSettings, calls: Floats, question: Floats, is_a_choice: bool = False) -> Share:
    answer = np.array([0, min(5, _longest(model)) if is_a_choice else _longest(model), _longest(model)])
    return Share(role, model, calls, calls * question, calls * answer)


def _tokens_of(case: Case) -> Floats:
    """The fewest are those of the first request, and the most those of the whole script."""
    turns = case.messages()
    first = tokens_in(" ".join(turn.content for turn in turns))
    rest = tokens_in(case.model_dump_json(include={"tools", "turns", "tool_results"}, exclude_defaults=True))
    calls = tokens_in("".join(str(turn.tool_calls) for turn in turns if turn.tool_calls))
    markup = _MARKUP + _MARKUP_A_TURN * (len(turns) + 2 * len(case.turns))
    tokens: Floats = first + markup + (rest + calls) * np.array([0, 1, 1])
    return tokens


def _over(each: Sequence[Floats]) -> Floats:
    return np.array([min(own[0] for own in each), fmean(own[1] for own in each), max(own[2] for own in each)])


def _longest(model: ModelSettings | None) -> int:
    return model.length_limit if model else 0
