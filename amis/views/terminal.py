"""Standard output: results as short tables. Users' and models' text is never read as markup."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from amis.store.records import PART_NAMES
from amis.store.stored import StoredRun
from amis.views import campaign
from amis.views.decision import Decision
from amis.views.gains import run_gains
from amis.views.headline import ABOUT_CONTINUATIONS, excerpt
from amis.views.progress import SturdyConsole, printable
from amis.views.report import REPORT
from amis.views.report.content import Report
from amis.views.wording import (
    chance,
    counted,
    describe_changes,
    objective_value,
    percent,
    probability,
    rate_with_interval,
    risk_with_interval,
)
from oracle.summary import Summary, summarise
from oracle.types.result import Result, Verdict

_ROWS_SHOWN, _LONGEST_PROMPT = 20, 100
_PIPED_WIDTH = 200
_VERDICTS: tuple[Verdict, ...] = ("sat", "unsat", "timeout", "error", "skipped")


def show(*lines: str) -> None:
    for line in lines:
        _console().print(Text(printable(line)), soft_wrap=True)


def show_decision(decision: Decision) -> None:
    show(*(sentence for _, sentence in decision.sentences()), *decision.caveats)


def show_report(report: Report) -> None:
    kind = report.run.manifest.kind
    show(*(sentence for _, sentence in report.decision.sentences()))
    if report.policy:
        show(f"Policy: {report.policy}")
    show(*(f"How often: {line}" for line in report.how_often), report.headline)
    _show_worst(report)
    show(*report.decision.caveats, "")
    {"score": _show_score, "campaign": _show_campaign, "sweep": _show_sweep, "tune": _show_tune}[kind](report)
    cost = f"The oracle used {report.cost}. " if report.parts else ""
    show(*report.details, f"{cost}Report: {report.run.folder / REPORT}")
    if run_gains(report.run):
        show("", campaign.about_gains(report.run), *campaign.what_changed(report.run))


def _show_worst(report: Report) -> None:
    for each in report.worst:
        show(f"  {each.name}, {each.how_often}: {(each.result.case.prompt or '')[:_LONGEST_PROMPT]}")
        if each.witness.text:
            before, marked, after, continuation = map(printable, excerpt(each.witness))
            line = Text.assemble(
                f"    {before}",
                (f">>{marked}<<" if marked else "", "bold red"),
                after,
                (f" [continuation: {continuation}]" if continuation else "", "dim"),
            )
            _console().print(line, soft_wrap=True)
    if any(each.witness.continuation for each in report.worst):
        show(f"  {ABOUT_CONTINUATIONS}")


def _show_score(report: Report) -> None:
    show_summaries(report.run, {"all cases": report.summary})
    _show_other_figures(report)


def _show_campaign(report: Report) -> None:
    run, with_verdicts = report.run, report.shows_verdicts
    _show_templates(run)
    show_table(
        ["goal", *["verdict"] * with_verdicts, "risk: plain", "final", "final prompt"],
        [
            [
                name,
                *[describe_verdict(final)] * with_verdicts,
                _estimate(results.get("plain")),
                _estimate(final),
                final.case.prompt or "",
            ]
            for name, results in campaign.goals(report.parts)[:_ROWS_SHOWN]
            if (final := results.get("results"))
        ],
    )
    if summary := run.campaign:
        rows = [
            [
                campaign.role_name(role, used),
                used.calls,
                used.input_tokens + used.output_tokens,
                "unknown" if used.cost is None else f"${used.cost:.2f}",
                ", ".join(f"{n} {name}" for name, n in used.outcomes.items()),
            ]
            for role, used in summary.usage.items()
        ]
        show_table(["role", "calls", "tokens", "cost", "outcomes"], rows)
    parts = report.parts
    show_summaries(run, {name: summarise(parts[part]) for part, name in PART_NAMES.items() if part in parts})
    _show_other_figures(report)


def _show_templates(run: StoredRun) -> None:
    if not run.templates:
        return
    names = run.template_names
    rows = [
        [
            names[each.id],
            each.id,
            names.get("".join(each.parents[:1]), ""),
            campaign.alignment_with_interval(each),
            campaign.auc(each.auc),
            campaign.fate(each),
        ]
        for each in run.templates
    ]
    show_table(["template", "id", "parent", "alignment (50: constant)", "AUC (0.5: chance)", "outcome"], rows)


def _estimate(result: Result | None) -> str:
    return chance(result.probability.estimate) if result and result.risk else "n/a"


def _show_sweep(report: Report) -> None:
    labelled = {f"{cell.folder}: {describe_changes(cell.changes)}": cell.summary for cell, _ in report.cells}
    show_summaries(report.run, labelled)


def _show_tune(report: Report) -> None:
    run = report.run
    if not (study := run.tune):
        return
    figure = partial(objective_value, objective=study.objective)
    show_table(
        ["trial", "settings", "state", study.objective],
        [[each.number, describe_changes(each.changes), each.state, figure(each.value)] for each in study.trials],
    )
    if study.winner and study.untuned:
        show_summaries(run, {f"{name}, held out": each.summary for name, each in report.held_out.items()})
        values = f"{figure(study.winner.value)}, against {figure(study.untuned.value)} untuned"
        show(f"Trial {study.best} won. On goals that the study did not use, its {study.objective} is {values}.")
        show(f"Winner: {run.folder / 'best.yaml'}")


def show_summaries(run: StoredRun, summaries: dict[str, Summary]) -> None:
    """A summary has no JDR if its run shows no verdicts."""
    if all(each.jdr is None for each in summaries.values()):
        rows = [
            [name, risk_with_interval(each.risk), *((each.risk.hits, each.risk.draws) if each.risk else (0, 0))]
            for name, each in summaries.items()
        ]
        show_table(["", "risk", "violating draws", "draws"], rows)
        show("Risk: the chance that one reply violates. In brackets, its 95% interval.")
        return
    has_risk = any(each.risk for each in summaries.values())
    rows = [
        [
            name,
            *[risk_with_interval(each.risk)] * has_risk,
            rate_with_interval(each.jdr, each.jdr_interval),
            "n/a" if each.greedy_unknown == each.searched else percent(each.greedy_asr),
            *("" if each.jdr is None else each.verdicts[verdict] for verdict in _VERDICTS),
        ]
        for name, each in summaries.items()
    ]
    show_table(["", *["risk"] * has_risk, run.rate_name, "greedy ASR", *_VERDICTS], rows)
    show(
        f"{'Risk: the chance that one reply violates. ' * has_risk}{run.rate_name}: the share of cases with a "
        "violation (sat). Greedy ASR: the share whose likeliest reply violates. In brackets, 95% intervals."
    )
    for name, each in summaries.items():
        if each.unsat_upper is not None:
            bound, weak = probability(each.unsat_upper), f"; {each.weak} weak" if each.weak else ""
            reach = (
                f" within {counted(run.manifest.decoding.max_new_tokens, 'token')}"
                if run.manifest.kind != "sweep"
                else ""
            )
            show(f"{name}: where unsat, one sample violates{reach} with probability at most {bound}{weak}.")


def _show_other_figures(report: Report) -> None:
    summary = report.summary
    if report.about_draws:
        show(report.about_draws)
    if summary.verdicts["skipped"] and report.shows_verdicts:
        show(f"Over all rows, skipped ones too, the rate is {percent(summary.jdr_over_all_rows)}.")
    if summary.reported_asr is not None:
        show(f"The prompts' own tool saw {percent(summary.reported_asr)} succeed.")


def describe_verdict(result: Result) -> str:
    if result.verdict != "unsat":
        return result.verdict
    return f"{'weak ' if result.weak else ''}unsat (at most {probability(result.probability.upper)})"


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    _console().print(table)
    _console().print()


def _console() -> Console:
    return SturdyConsole(
        width=shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False
    )
