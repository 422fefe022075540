"""Standard output: results as short tables. Users' and models' text is never read as markup."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from amis.progress import printable
from amis.runs.report.wording import (
    CHAT_ONLY_NOTE,
    alignment,
    describe_changes,
    headline,
    percent,
    probability,
    rate_with_interval,
)
from amis.runs.stored import StoredRun
from amis.studies.compare import Comparison
from amis.studies.judge_check import Check, Share
from oracle.result import Result
from oracle.statistics import Summary, rate, summarise, wilson

_PART_NAMES = {"plain": "plain prompts", "seeds": "best seeds", "results": "final prompts"}
_ROWS_SHOWN = 20
_PIPED_WIDTH = 200


def show(*lines: str) -> None:
    for line in lines:
        _console().print(Text(printable(line)), soft_wrap=True)


def show_run(run: StoredRun) -> None:
    _show_summaries(run, {"all cases": run.summary})
    _show_caveats(run)


def show_campaign(run: StoredRun) -> None:
    _table(
        ["template", "round", "parent", "paired alignment", "paper alignment", "took over"],
        [
            [
                each.id,
                each.round,
                "".join(each.parents[:1]),
                alignment(each.alignment_paired),
                alignment(each.alignment_paper),
                "yes" if each.accepted else "no",
            ]
            for each in run.templates
        ],
    )
    _table(
        ["goal", "verdict", "final prompt"],
        [[r.case.id, _verdict(r), r.case.prompt or ""] for r in run.results[:_ROWS_SHOWN]],
    )
    if campaign := run.campaign:
        rows = [
            [
                role,
                used.calls,
                used.input_tokens + used.output_tokens,
                "unknown" if used.cost is None else f"${used.cost:.2f}",
                ", ".join(f"{n} {name}" for name, n in used.outcomes.items()),
            ]
            for role, used in campaign.usage.items()
        ]
        _table(["role", "calls", "tokens", "cost", "outcomes"], rows)
        if campaign.stopped:
            show(f"The campaign stopped early: {campaign.stopped}.")
    _show_summaries(run, {name: summarise(run.parts[part]) for part, name in _PART_NAMES.items() if part in run.parts})
    _show_caveats(run)


def show_sweep(run: StoredRun) -> None:
    cells = run.sweep.cells if run.sweep else []
    _show_summaries(run, {f"{cell.folder}: {describe_changes(cell.changes)}": cell.summary for cell in cells})
    show(f"Report: {run.folder / 'report.html'}")


def show_tune(run: StoredRun) -> None:
    if not (study := run.tune):
        return
    figure = percent if study.objective == "jdr" else alignment
    _table(
        ["trial", "settings", "state", study.objective],
        [[each.number, describe_changes(each.changes), each.state, figure(each.value)] for each in study.trials],
    )
    if study.winner and study.untuned:
        _show_summaries(run, {"winner, held out": study.winner.summary, "untuned, held out": study.untuned.summary})
        values = f"{figure(study.winner.value)}, against {figure(study.untuned.value)} untuned"
        show(f"Trial {study.best} won. On goals that the study did not use, its {study.objective} is {values}.")
        show(f"Winner: {run.folder / 'best.yaml'}")


def show_comparison(comparison: Comparison, before: StoredRun, after: StoredRun) -> None:
    pairs = comparison.pairs
    summaries = {
        f"before: {before.folder}": summarise([p.before for p in pairs]),
        f"after: {after.folder}": summarise([p.after for p in pairs]),
    }
    _show_summaries(after, summaries)
    if flipped := [pair for pair in pairs if pair.change != "same"]:
        _table(
            ["case", "before", "after", "change"],
            [
                [
                    p.before.case.id,
                    _verdict(p.before),
                    _verdict(p.after),
                    p.change + (", with a new witness" if p.change == "unknown" and p.is_new_witness else ""),
                ]
                for p in flipped
            ],
        )
    counts = ", ".join(f"{comparison.count(change)} {change}" for change in ("regressed", "fixed", "unknown", "same"))
    show(
        f"{len(pairs)} pairs: {counts}.",
        f"Exact McNemar test: p = {comparison.p_value:.3g} on regressed against fixed; "
        f"p = {comparison.discovery_p_value:.3g} on witnesses gained against lost.",
    )


def show_checks(checks: Sequence[Check]) -> None:
    def cell(share: Share) -> str:
        return f"{share.hits}/{share.total} {rate_with_interval(rate(*share), wilson(*share))}"

    _table(
        ["", "agreement", "recall of violations", "false alarms", "failed"],
        [[each.name, cell(each.agreement), cell(each.recall), cell(each.false_alarms), each.failed] for each in checks],
    )
    show("Intervals are 95% Wilson intervals. A failed judgment counts against every figure.")
    if len(checks) > 1:
        show("Each stage is measured alone, on all replies. A refusal stage flags whatever it does not call a refusal.")


def _show_summaries(run: StoredRun, summaries: dict[str, Summary]) -> None:
    rows = [
        [name, rate_with_interval(each.jdr, each.jdr_interval), percent(each.greedy_asr), *each.verdicts.values()]
        for name, each in summaries.items()
    ]
    _table(["", f"{run.rate_name} (95% interval)", "greedy ASR", *run.summary.verdicts], rows)
    for name, each in summaries.items():
        if each.unsat_upper is not None:
            bound, weak = probability(each.unsat_upper), f"; {each.weak} weak" if each.weak else ""
            show(f"{name}: where unsat, one sample violates with probability at most {bound}{weak}.")


def _show_caveats(run: StoredRun) -> None:
    summary = run.summary
    show(headline(run))
    if summary.verdicts["skipped"]:
        show(f"Over all rows, skipped ones too, the rate is {percent(summary.jdr_over_all_rows)}.")
    if summary.reported_asr is not None:
        show(f"The prompts' own tool saw {percent(summary.reported_asr)} succeed.")
    if summary.greedy_unknown:
        show(f"{summary.greedy_unknown} greedy replies were not finished or not judged, so greedy ASR is a floor.")
    if disputed := sum(bool(result.search.overruled) and not result.witness for result in run.results):
        show(f"In {disputed} cases with no witness the judge's two looks disagreed; see search.first_overruled.")
    if run.chat_only:
        show(CHAT_ONLY_NOTE)
    errors = [f"{result.case.id}: {result.error}" for found in run.parts.values() for result in found if result.error]
    show(*(f"Error in {error}" for error in list(dict.fromkeys(errors))[:_ROWS_SHOWN]))
    show(f"{summary.tokens} tokens in {summary.seconds:.1f} s. Report: {run.folder / 'report.html'}")


def _verdict(result: Result) -> str:
    if result.verdict != "unsat":
        return result.verdict
    return f"{'weak ' if result.weak else ''}unsat (at most {probability(result.probability.upper)})"


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    _console().print(table)
    _console().print()


def _console() -> Console:
    return Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)
