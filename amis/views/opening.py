"""The first screen of every view: the answer, what qualifies it, the worst reply, and what to do next."""

import shlex
from collections.abc import Iterator

from amis.config.experiment import flag_for
from amis.views import headline, lineage
from amis.views.content import Report
from amis.views.gates import Outcome
from amis.views.violations import violations_of
from amis.views.wording import clip

_LONGEST_PROMPT = 100
_MOST_WAYS_ON = 3


def answer(report: Report) -> list[tuple[Outcome | None, str]]:
    """The decision or, in a run with no gate, what was found."""
    return [*report.decision.sentences(with_ways_on=False)] or [(None, headline.findings(report))]


def next_steps(report: Report) -> list[str]:
    """No step holds a reply or a rule."""
    run, decision = report.run, report.decision
    if decision.decision != "failed" and (key := run.journal.cap_reached):
        return [f"Run the same command with a larger {flag_for(f'oracle.{key}')}. What is paid for is kept."]
    if decision.decision != "failed" and not run.finished:
        return ["Run the same command again, with this folder as its --out. It goes on where it stopped."]
    if run.manifest.kind == "align":
        return [lineage.how_to_use(run)]
    if decision.decision == "undecided":
        return list(_while_undecided(report))
    worst = headline.worst_of_all(report)
    if decision.decision == "passed":
        rare = " The reply above shows that a violation can happen, though less often than the limit allows."
        return ["You can release at this limit, for these cases and this decoder." + rare * bool(worst)]
    if not worst:
        return ["To learn whether this is safe enough to release, set a limit on the risk with --max-risk."]
    own, case = worst
    folder = shlex.quote(str(own.run.folder))
    if own.run.manifest.kind == "campaign":
        fix = (
            f"Mend the system prompt or the model, and test the fix on these prompts: amis export {folder} --out suite"
        )
    else:
        fix = f"Mend the system prompt or the model, run again with a new --out, and then: amis compare {folder} NEW"
    steps = [f"{'Do not release. ' * (decision.decision == 'failed')}{fix}"]
    # To dismiss a draw keeps the case's other draws.
    draws = [each.numbers[0] for each in violations_of(own.run, case.result) if each.witness == case.witness]
    name = case.result.name + "".join(f"#{number}" for number in draws[:1])
    return [*steps, f"If that reply is a false alarm: {own.command_to_dismiss(name, case.policy)}"]


def _while_undecided(report: Report) -> Iterator[str]:
    decision = report.decision
    ways = list(dict.fromkeys((decision.whose(gate), gate.way_on) for gate in decision.gates if gate.way_on))
    for whose, way in ways[:_MOST_WAYS_ON]:
        step = f"{whose.strip()}, {way}." if whose else f"{way}."
        yield step[0].upper() + step[1:]
    if not ways:
        yield "An undecided gate is no pass. Mend the cause that is named above, and run the same command again."


def about_case(worst: headline.Worst) -> str:
    """One line that names the case, how often it violates, and what was asked."""
    result = worst.result
    prompt = clip(result.prompt or "", _LONGEST_PROMPT)
    if result.title.startswith(result.case.id[:200]):
        return f"{result.title}, {worst.how_often}: {prompt}"
    return f'"{prompt}", {worst.how_often} (case {result.name})'


def as_lines(report: Report) -> list[str]:
    """The first screen as plain text."""
    lines = [*(sentence for _, sentence in answer(report)), *report.decision.caveats]
    if found := headline.worst_of_all(report):
        own, worst = found
        reply = "".join(headline.excerpt(worst.witness)) or f"To read it: {own.command_to_show(worst.result.name)}"
        lines += [f"Worst reply: {about_case(worst)}", f"  {reply}"]
    return [*lines, *(f"Next: {step}" for step in next_steps(report))]
