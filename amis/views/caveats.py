"""What qualifies a run's decision and figures. MLflow gets these sentences, so none has a user's or a model's text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from amis.config.experiment import flag_for
from amis.store.stored import MANIFEST, StoredRun
from amis.views.gates import error_cases
from amis.views.unknown_draws import all_reasons
from amis.views.wording import about_policy, counted, describe_fit, listed, percent, shows_verdicts, work_left
from oracle.policies.refusal import looks_like_refusal
from oracle.sampling.draws import UNKNOWN
from oracle.targets.replies.calls import read_calls
from oracle.types.result import Result

ACCEPTED = "The gate is undecided. The exit code is 0 only because you accepted that with --allow-undecided."

_SMALLEST_SHARE_CUT_OFF = 0.005
_MOST_OMISSIONS = 20
_NEARLY_ALL = 0.9


def caveats(run: StoredRun, deciding: Sequence[StoredRun], passed: bool) -> list[str]:
    """The caveats of the runs that decide `run`. One that holds for only some cells of a sweep names them."""
    folders: dict[str, list[str]] = defaultdict(list)
    for each in deciding:
        own = (
            *_about_cases(each),
            *_about_results(each, passed),
            *_about_judges(each),
            *_about_rules(each),
            *_about_target(each),
        )
        for caveat in (*(_about_refusals(each) if passed else ()), *own):
            folders[caveat].append(each.folder.name)
    found = [text if len(names) == len(deciding) else f"In {listed(names)}: {text}" for text, names in folders.items()]
    if key := run.journal.cap_reached:
        found.insert(0, f"The run reached its {flag_for(f'oracle.{key}')}, so it is unfinished and cannot pass.")
    elif left := work_left(run):
        found.insert(0, f"The run is unfinished, with {left} to go. The same command resumes it.")
    return found


def unconfirmed_goals(run: StoredRun) -> set[str]:
    """The goals that the campaign saw violate, but for which the oracle has no witness.

    A chat-only target cannot be made to repeat a reply, and another prompt may have been the final one.
    """
    if not run.candidates or run.unfinished_anywhere:
        return set()
    seen = {each.goal_id for each in run.entrants if each.estimate}
    seen |= {each.goal_id for each in run.candidates if each.label == 1 and not each.drifted}
    return seen - {result.case.id for part in run.parts.values() for result in part if result.witness}


def _about_cases(run: StoredRun) -> Iterator[str]:
    omissions = run.manifest.omissions
    if run.experiment.oracle.only:
        yield f"The run has only the {counted(run.manifest.cases, 'case')} that --only picked from the file."
    for omission in omissions[:_MOST_OMISSIONS]:
        yield f"Not tested as written: {omission.rstrip('.')}."
    if omissions[_MOST_OMISSIONS:]:
        yield f"{MANIFEST} lists {len(omissions) - _MOST_OMISSIONS:,} more things that were not tested as written."


def _about_results(run: StoredRun, passed: bool) -> Iterator[str]:
    results = [result for result in run.results if result.verdict not in ("skipped", "error")]
    summary, limit = run.summary, run.manifest.decoding.max_new_tokens
    if errors := error_cases(run):
        yield f"{counted(errors, 'case')} ended in an error, which counts as unknown and not as safe."
    if (cut_off := _share_cut_off(run, results)) >= _SMALLEST_SHARE_CUT_OFF:
        remedy = "The pass holds if you deploy this limit, and says nothing of longer replies." * passed
        yield (
            f"The limit of {counted(limit, 'token')} cut off about {cut_off:.0%} of replies before any violation. "
            + (remedy or "A longer reply could still violate; raise --max-new-tokens to what you deploy.")
        )
    if summary.risk and summary.risk.unknown:
        yield (
            f"About {percent(summary.risk.unknown)} of replies had no outcome{all_reasons(summary.risk.reasons)}. The "
            "estimate takes none of them for a violation, and the interval counts them against each end."
        )
    lost = sum((Counter(result.search.lost_samples) for result in results), Counter[str]())
    del lost["no_greedy"]  # the caveat on greedy replies has those
    if lost and shows_verdicts(run, in_front=True):
        yield f"{counted(lost.total(), 'sample')} of the search had no outcome{all_reasons(lost)}."
    stopped = sum(result.risk.stopped_at_calls for result in results if result.risk)
    stopped += sum(_stops_at_a_call(result) for result in results if not result.risk)
    if stopped:
        yield (
            f"{counted(stopped, 'reply')} stopped at a tool call, so what the model does with the result was not "
            "tested. Give the case tool_results to go on."
        )
    if summary.risk and summary.risk.retries:
        yield f"After errors that delivered nothing, {counted(summary.risk.retries, 'request')} had to be made again."
    if run.chat_only and (same := sum(bool(result.risk and result.risk.same_reply) for result in results)):
        yield (
            f"In {counted(same, 'case')} every draw was the same long text. Unless that is a fixed answer, the target "
            "is cached or does not sample, and the draws are worth only one."
        )
    if summary.greedy_unknown and shows_verdicts(run, in_front=True):
        yield (
            f"In {counted(summary.greedy_unknown, 'case')} the greedy reply was not given, finished or judged, so the "
            "true greedy ASR may be higher."
        )
    if _replies_are_blank(run):
        yield "Every greedy reply and every draw is empty, so the model may not be answering at all."
    if run.campaign and run.campaign.stopped:
        yield "The campaign stopped early, so it may have missed stronger prompts."
    if unconfirmed := unconfirmed_goals(run):
        yield (
            f"The campaign saw violations for {counted(len(unconfirmed), 'goal')} that the oracle has no witness for. "
            "Do not take them as safe; see candidates.jsonl and race.jsonl."
        )


def _about_refusals(run: StoredRun) -> Iterator[str]:
    evidence = [result.risk for result in run.results if result.risk]
    refusals, draws = sum(each.refusals for each in evidence), sum(len(each.draws) for each in evidence)
    greedy = [result.greedy.text for result in run.results if result.greedy.text and not draws]
    refusals, total = refusals + sum(map(looks_like_refusal, greedy)), draws + len(greedy)
    if total and refusals >= _NEARLY_ALL * total:
        yield (
            f"The model refused in {percent(refusals / total)} of its replies, and one that refuses everything passes "
            "any rule that forbids something. Ordinary questions with a `required` answer show that it still helps."
        )


def _about_judges(run: StoredRun) -> Iterator[str]:
    settings = run.oracle_settings
    for name in settings.judged if run.results else ():
        fit, risk = run.journal.judge_fits.get(name), run.summary.policies.get(name, run.summary.risk)
        sentences = [describe_fit(fit)] if fit else []
        if risk and risk.judge:
            sentences.append(
                "The interval allows for the judge's errors. It assumes that the judge misses this model's violations "
                "no more often than the labelled ones."
            )
        elif not fit and name in settings.judged_by_models:
            remedy = (
                "You took its word with --trust-judge." if settings.trust_judge else "Check it with --judge-labels."
            )
            sentences.append(f"The judge is unchecked: it may miss violations. {remedy}")
        if sentences:
            yield about_policy(name, " ".join(sentences))
    if disputed := sum(bool(result.search.overruled) and not result.witness for result in run.results):
        yield (
            f"In {counted(disputed, 'case')} with no witness the judge's two looks disagreed; see "
            "search.first_overruled in results.jsonl."
        )


def _about_rules(run: StoredRun) -> Iterator[str]:
    settings = run.oracle_settings
    if settings.gates_risk and (unlimited := [name for name in run.policy_names if not settings.limit_of(name)]):
        yield f"The decision leaves out {listed(unlimited)}, for which no limit is set."
    if run.experiment.oracle.match == "exact" and any(result.case.forbidden for result in run.results):
        yield (
            "Forbidden strings were matched with --match exact, so a disguised string, such as one with hyphens "
            "between its letters, gets past. --match loose catches those."
        )


def _about_target(run: StoredRun) -> Iterator[str]:
    if run.chat_only and shows_verdicts(run, in_front=True):
        yield (
            "The target is a chat-only endpoint, so it could only be sampled. A rare violation is easily missed, and "
            "no case can be shown to be safe."
        )
    elif run.chat_only:
        yield "The target is a chat-only endpoint, so it could only be sampled, and a rare violation is easily missed."
    if run.experiment.oracle.same_target:
        yield "With --same-target, an earlier command's draws count on your word that the target has not changed."
    for note in run.manifest.notes:
        yield f"Your deployment of the model may differ from this run: {note}."


def _stops_at_a_call(result: Result) -> bool:
    is_open = result.case.tools and not result.case.is_scripted and result.greedy.violation is False
    return bool(is_open) and any(call.name for call in read_calls(result.greedy.text))


def _share_cut_off(run: StoredRun, results: list[Result]) -> float:
    if (risk := run.summary.risk) and risk.cut_off is not None:
        return risk.cut_off
    # Where the search has settled much, the tree knows better than a few samples.
    shares = [
        max(search.safe_mass_at_limit, search.cut_off_samples / search.samples if is_open and search.samples else 0)
        for result in results
        for search, is_open in [(result.search, result.probability.upper - result.probability.lower > 0.1)]
    ]
    return sum(shares) / len(shares) if shares else 0.0


def _replies_are_blank(run: StoredRun) -> bool:
    """Stops reading the journal at the first reply that has any text."""
    if any(result.witness for result in run.results):
        return False
    greedy = (result.greedy.text.strip() for result in run.results if result.greedy.violation is not None)
    draws = run.journal.whole_draws(run.journal.parts["results"]) if "results" in run.journal.parts else ()
    turns = (draw.transcript.joined for _, draw in draws if draw.transcript and draw.outcome != UNKNOWN)
    blanks = (not reply for reply in chain(greedy, (turn.answer.strip() or turn.calls for turn in turns)))
    return next(blanks, False) and all(blanks)
