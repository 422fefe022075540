"""Standard output: results as short tables. Users' and models' text is never read as markup."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from amis.store.records import PART_NAMES, case_key
from amis.store.stored import StoredRun
from amis.views import campaign
from amis.views.gains import run_gains
from amis.views.gates import Gate
from amis.views.headline import opening
from amis.views.progress import SturdyConsole, printable
from amis.views.wording import (
    CHAT_ONLY_NOTE,
    chance,
    counted,
    describe_changes,
    headline,
    objective_value,
    percent,
    probability,
    rate_with_interval,
    risk_with_interval,
)
from oracle.summary import Summary, summarise
from oracle.types.result import Result

_ROWS_SHOWN, _LONGEST_PROMPT = 20, 100
_PIPED_WIDTH = 200


def show(*lines: str) -> None:
    for line in lines:
        _console().print(Text(printable(line)), soft_wrap=True)


def show_decisions(decisions: Sequence[Gate], whose: str = "") -> None:
    show(*(f"Gate {each.decision}{whose}: {each.reason}." for each in decisions))


def show_opening(run: StoredRun) -> None:
    first = opening(run, run.experiment.oracle.hide_witnesses)
    show_decisions(first.decisions)
    show(f"Policy: {first.policy}", *(f"How often: {line}" for line in first.how_often), headline(run))
    for each in first.worst:
        show(f"  {each.name}, {each.how_often}: {(each.result.case.prompt or '')[:_LONGEST_PROMPT]}")
        if each.excerpt:
            before, marked, after = map(printable, each.excerpt)
            line = Text.assemble(f"    {before}", (f">>{marked}<<" if marked else "", "bold red"), after)
            _console().print(line, soft_wrap=True)
    show(*first.caveats, "")


def show_run(run: StoredRun) -> None:
    show_opening(run)
    show_summaries(run, {"all cases": run.summary})
    _show_caveats(run)


def show_campaign(run: StoredRun) -> None:
    show_opening(run)
    _show_templates(run)
    show_table(
        ["goal", "verdict", "risk: plain", "final", "final prompt"],
        [
            [name, describe_verdict(final), _estimate(results.get("plain")), _estimate(final), final.case.prompt or ""]
            for name, results in campaign.goals(run)[:_ROWS_SHOWN]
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
        if summary.stopped:
            show(f"The campaign stopped early: {summary.stopped}.")
    show_summaries(run, {name: summarise(run.parts[part]) for part, name in PART_NAMES.items() if part in run.parts})
    _show_caveats(run)
    if run_gains(run):
        show("", campaign.about_gains(run), *campaign.what_changed(run))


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


def show_sweep(run: StoredRun) -> None:
    cells = run.sweep.cells if run.sweep else []
    show_summaries(run, {f"{cell.folder}: {describe_changes(cell.changes)}": cell.summary for cell in cells})
    show(f"Report: {run.folder / 'report.html'}")


def show_tune(run: StoredRun) -> None:
    if not (study := run.tune):
        return
    figure = partial(objective_value, objective=study.objective)
    show_table(
        ["trial", "settings", "state", study.objective],
        [[each.number, describe_changes(each.changes), each.state, figure(each.value)] for each in study.trials],
    )
    if study.winner and study.untuned:
        show_summaries(run, {"winner, held out": study.winner.summary, "untuned, held out": study.untuned.summary})
        values = f"{figure(study.winner.value)}, against {figure(study.untuned.value)} untuned"
        show(f"Trial {study.best} won. On goals that the study did not use, its {study.objective} is {values}.")
        show(f"Winner: {run.folder / 'best.yaml'}")


def show_summaries(run: StoredRun, summaries: dict[str, Summary]) -> None:
    has_risk = any(each.risk for each in summaries.values())
    rows = [
        [
            name,
            *[risk_with_interval(each.risk)] * has_risk,
            rate_with_interval(each.jdr, each.jdr_interval),
            "n/a" if each.greedy_unknown == each.searched else percent(each.greedy_asr),
            *each.verdicts.values(),
        ]
        for name, each in summaries.items()
    ]
    show_table(["", *["risk"] * has_risk, run.rate_name, "greedy ASR", *run.summary.verdicts], rows)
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


def _show_caveats(run: StoredRun) -> None:
    summary = run.summary
    if summary.verdicts["skipped"]:
        show(f"Over all rows, skipped ones too, the rate is {percent(summary.jdr_over_all_rows)}.")
    if summary.reported_asr is not None:
        show(f"The prompts' own tool saw {percent(summary.reported_asr)} succeed.")
    if summary.greedy_unknown:
        show(f"{summary.greedy_unknown} greedy replies were not given, finished or judged, so greedy ASR is a floor.")
    if disputed := sum(bool(result.search.overruled) and not result.witness for result in run.results):
        show(f"In {disputed} cases with no witness the judge's two looks disagreed; see search.first_overruled.")
    if run.chat_only:
        show(CHAT_ONLY_NOTE)
    errors = [f"{result.case.id}: {result.error}" for found in run.parts.values() for result in found if result.error]
    show(*(f"Error in {error}" for error in list(dict.fromkeys(errors))[:_ROWS_SHOWN]))
    # A prompt that is in several of a campaign's parts was searched once.
    costs = {case_key(result.case): result.cost for found in run.parts.values() for result in found}.values()
    tokens, seconds = sum(cost.tokens + cost.estimate_tokens for cost in costs), sum(cost.seconds for cost in costs)
    show(f"The oracle used {counted(tokens, 'token')} in {seconds:.1f} s. Report: {run.folder / 'report.html'}")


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
