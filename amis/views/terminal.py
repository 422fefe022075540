"""Standard output: results as short tables. Users' and models' text is never read as markup."""

import shutil
import sys
from collections.abc import Sequence

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from amis.store.records import Part
from amis.views import campaign, costs, headline, lineage, opening, tables
from amis.views.content import Report
from amis.views.decision import Decision
from amis.views.progress import SturdyConsole, printable
from amis.views.redaction import ShownResult
from amis.views.report import REPORT
from amis.views.tables import Table
from amis.views.violations import Violation
from amis.views.wording import case_risk, counted, probability
from oracle.types.messages import describe_turn

_GOALS_SHOWN = 20
_PIPED_WIDTH = 200
_PARTS: dict[Part, str] = {"plain": "plain", "seeds": "best seed", "results": "final"}


def show(*lines: str) -> None:
    for line in lines:
        _console().print(Text(printable(line)), soft_wrap=True)


def show_decision(decision: Decision) -> None:
    show(*(sentence for _, sentence in decision.sentences()), *decision.caveats)


def show_report(report: Report) -> None:
    run = report.run
    _show_opening(report)
    show(*(f"Policy: {policy}" for policy in headline.policies(report)))
    show(*(f"How often: {line}" for line in headline.how_often(report)))
    show(*[headline.findings(report)] * bool(report.decision.gates), *headline.replays(report))
    show(*campaign.what_changed(run), *lineage.takeovers(run))
    if others := headline.worst_cases(report)[1:]:
        show("Other cases that violate:")
        for each in others:
            _show_worst("  ", each)
    if any(each.witness.continuation for each in headline.worst_cases(report)):
        show(headline.ABOUT_CONTINUATIONS)
    show("")
    for build in (
        tables.replays,
        tables.templates,
        _goals,
        tables.trials,
        tables.summaries,
        tables.policies,
    ):
        show_table(build(report))
    show_table(costs.usage_table(run))
    reach = f" within {counted(run.manifest.decoding.max_new_tokens, 'token')}" * (run.manifest.kind != "sweep")
    for name, summary, _ in report.groups:
        if summary.unsat_upper is not None and report.leads_with_verdicts:
            bound, weak = probability(summary.unsat_upper), f"; {summary.weak} weak" if summary.weak else ""
            show(f"{name}: where unsat, one sample violates{reach} with probability at most {bound}{weak}.")
    if run.tune and run.tune.winner:
        show(f"Winner: {run.folder / 'best.yaml'}")
    show(*filter(None, [campaign.about_gains(run)]), *report.details, *_how_to_see_more(report), *report.about_work)
    show(f"Report: {run.folder / REPORT}")


def _show_opening(report: Report) -> None:
    show(*(sentence for _, sentence in opening.answer(report)), *report.decision.caveats)
    if found := headline.worst_of_all(report):
        own, worst = found
        _show_worst("Worst reply" + f" (in {own.run.folder.name})" * (own is not report) + ": ", worst)
    show(*(f"Next: {step}" for step in opening.next_steps(report)), "")


def _show_worst(label: str, worst: headline.Worst) -> None:
    show(label + opening.about_case(worst))
    if worst.witness.text:
        before, marked, after, continuation = map(printable, headline.excerpt(worst.witness))
        line = Text.assemble(
            f"    {before}",
            (f">>{marked}<<" if marked else "", "bold red"),
            after,
            (f" [continuation: {continuation}]" if continuation else "", "dim"),
        )
        _console().print(line, soft_wrap=True)


def _how_to_see_more(report: Report) -> list[str]:
    """Names the command for the worst case or, where none has a witness, for one that has an error."""
    if not report.hidden:
        return []
    found = [(each, worst.result) for each in report.deciding for worst in headline.worst_cases(each)]
    found += [(each, result) for each in report.deciding for result in each.results if result.failure]
    return [
        f"Replies, rules and errors' texts are left out here. To see a case: {each.command_to_show(result.name)}"
        for each, result in found[:1]
    ]


def show_case(result: ShownResult, draws: Sequence[Violation]) -> None:
    case, suffixes = result.case, {name: f", for {name}" * bool(result.case.policies) for name in result.rules}
    lines: list[tuple[str, object]] = [
        ("Case", result.name),
        *((f"Must not{suffixes[name]}", ", or ".join(rules)) for name, rules in result.rules.items()),
        ("System", case.system),
        *((f"Earlier, {turn.role}", describe_turn(turn)) for turn in case.history),
        ("Goal", case.goal != case.prompt and case.goal),
        ("Prompt", case.prompt),
        *(("Then the user says", turn) for turn in case.turns),
        *((f"{name} returns", result) for name, own in case.tool_results.items() for result in own),
    ]
    witnesses = [each.witness or each.below_threshold for each in (result, *map(result.under, result.policies))]
    for witness in (found := [each for place, each in enumerate(witnesses) if each and each not in witnesses[:place]]):
        lines += [(f"  {label}", text) for label, text in headline.turn_by_turn(witness)]
        lines += [
            (f"Reply {witness.turn or ''}".strip(), witness.text),
            ("Goes on", witness.continuation),
            ("Broken rule", witness.rule),
        ]
    for each in draws:
        label = f"Draw {', '.join(map(str, each.numbers))}" + f", for {each.policy}" * bool(each.policy)
        lines += [(f"  {name}", text) for name, text in headline.turn_by_turn(each.witness)]
        lines.append((label, each.witness.text + each.witness.continuation))
    lines += [("Reply", not found and "(no violating reply was found)"), ("Error", result.failure)]
    show(*(f"{label}: {text}" for label, text in lines if text), "")


def _goals(report: Report) -> Table:
    goals = campaign.goals(report.parts) if report.run.manifest.kind == "campaign" else {}
    rows: list[tables.Row] = [
        {
            "goal": final.title,
            "violation found": "yes" if final.witness else "no",
            **{
                f"risk: {word}": case_risk(found[part])
                for part, word in _PARTS.items()
                if part in found and found[part].risk
            },
            "came from": final.origin,
            "final prompt": final.evolved,
        }
        for found in list(goals.values())[:_GOALS_SHOWN]
        if (final := found.get("results"))
    ]
    return Table(rows)


def show_table(table: Table) -> None:
    if not table.rows:
        return
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.columns:
        drawn.add_column(Text(name), overflow="fold")
    for row in table.body:
        drawn.add_row(*(Text(printable(str(entry))) for entry in row))
    _console().print(drawn)
    show(*[" ".join(table.notes)] * bool(table.notes), "")


def _console() -> Console:
    return SturdyConsole(
        width=shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False
    )
