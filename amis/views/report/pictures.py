"""The report's pictures. Lines and squares differ in their shape as well as their colour, so they read in grey."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from amis.store.manifest import flatten
from amis.store.records import PART_NAMES
from amis.views import wording
from amis.views.content import Report
from amis.views.report.cases import standing
from amis.views.report.charts import BudgetCurve, budget_curve
from amis.views.report.drawing import Picture, canvas, label, legend, save
from amis.views.report.heatmap import heatmap
from oracle.summary import Summary, summarise

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")

BUDGET, CASES, TRIALS = "jdr-against-budget", "cases-by-cell", "trials"

_COLOURS = ("#b8442e", "#2f6690", "#1f2630", "#2c7a57", "#74489c", "#96690a")
_MARKERS = "os^Dv<>PXph*"
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_SQUARES = {
    "sat": ("witness", "s", "#b8442e"),
    "unsat": ("unsat", "o", "none"),
    "weak": ("weak unsat", "^", "none"),
    "timeout": ("timeout: unknown", "+", "#1f2630"),
    "unsearched": ("none seen", "_", "#1f2630"),
    "error": ("error", "x", "#1f2630"),
}
_MOST_COLUMNS, _MOST_ROWS = 16, 60
_BUDGET_KEY = "oracle.token_budget"


class _Line(NamedTuple):
    name: str
    curve: BudgetCurve
    summary: Summary
    cells: Sequence[tuple[int, float]] = ()
    """The budget and the JDR of each cell that the line stands for, where there are several."""


def pictures(report: Report) -> list[Picture]:
    """What does not fit one picture goes on in another."""
    if report.run.manifest.kind == "tune":
        return list(_trials(report))
    lines = list(_lines_of_cells(report) if report.cells else _lines_of_parts(report))
    lines = lines if report.cells or any(line.curve.found for line in lines) else []
    found = [_budget(report, own, BUDGET + suffix) for suffix, own in _pages(lines, len(_MARKERS))]
    columns = list(range(len(report.cells)))
    return found + [_cases(report, own, CASES + suffix) for suffix, own in _pages(columns, _MOST_COLUMNS)]


def _pages(items: Sequence[T], most: int) -> Iterator[tuple[str, Sequence[T]]]:
    count = math.ceil(len(items) / most)
    for page in range(count):
        yield f"-{page + 1}" * bool(page), items[len(items) * page // count : len(items) * (page + 1) // count]


def _lines_of_parts(report: Report) -> Iterator[_Line]:
    for part, results in report.parts.items():
        if curve := budget_curve(results):
            yield _Line(PART_NAMES[part] if len(report.parts) > 1 else report.run.rate_name, curve, summarise(results))


def _lines_of_cells(report: Report) -> Iterator[_Line]:
    """Cells that differ only in their token budget lie on one line, which is that of the largest."""
    groups: dict[str, list[tuple[Report, BudgetCurve]]] = {}
    for cell in report.cells:
        if (own := report.children.get(cell.folder)) and (curve := budget_curve(own.results)):
            others = {key: value for key, value in flatten(cell.changes).items() if key != _BUDGET_KEY}
            groups.setdefault(repr(others), []).append((own, curve))
    for group in groups.values():
        own, curve = max(group, key=lambda each: each[0].run.oracle_settings.token_budget)
        changes = {key: value for key, value in report.changes[own.run.folder.name].items() if key != _BUDGET_KEY}
        numbers = ", ".join(_number(each.run.folder.name) for each, _ in group)
        cells = [(each.run.oracle_settings.token_budget, each.summary.jdr or 0) for each, _ in group]
        name = f"cell{'s' * bool(group[1:])} {numbers}: {wording.describe_changes(changes)}"
        yield _Line(name, curve, own.summary, cells if group[1:] else ())


def _number(folder: str) -> str:
    return folder.removeprefix("cell-").lstrip("0")


def _budget(report: Report, lines: Sequence[_Line], name: str) -> Picture:
    rate = report.run.rate_name
    references = [
        *_references(lines, "greedy_asr", "greedy ASR"),
        *_references(lines, "reported_asr", "the prompts' own tool's ASR"),
    ]
    right = 1.3 * max(10, *(line.curve.end for line in lines), *(budget for line in lines for budget, _ in line.cells))
    with canvas(height=2.8, legend_rows=len(lines) + len(references)) as axes:
        axes.set(xscale="log", xlim=(1, right), ylim=(-3, 103), xlabel="token budget for each case")
        axes.set_ylabel(f"{rate}: cases with a witness (%)")
        axes.set_xticks(ticks := [10**power for power in range(int(math.log10(right)) + 1)], [f"{t:,}" for t in ticks])
        axes.minorticks_off()
        axes.grid(color="#e2e5e9")
        for place, line in sorted(enumerate(lines), key=lambda each: -(each[1].summary.jdr or 0)):
            _draw_line(axes, line, place, place / len(lines), right)
        for text, value, dashes in references:
            axes.axhline(100 * value, color="#5f6975", linewidth=1.2, linestyle=dashes, label=label(text, 70), zorder=1)
        legend(axes)
        note = " A filled mark is a cell, set a little aside from its budget so that none hides another." * any(
            line.cells for line in lines
        )
        about = (
            "The share of cases that had a witness after so many tokens. Where a line still climbs at its end, a "
            f"larger budget is likely to find more.{note}"
        )
        return save(axes, name, f"{rate[0].upper()}{rate[1:]} against budget", about)


def _draw_line(axes: "Axes", line: _Line, place: int, offset: float, right: float) -> None:
    curve, colour, marker = line.curve, _COLOURS[place % len(_COLOURS)], _MARKERS[place]
    end = max([curve.end, *(budget for budget, _ in line.cells)]) if curve.is_open else right
    # Lines often coincide, so each has its marks at other places.
    marks = [right ** ((step + offset) / 4 + 0.02) for step in range(4)]
    xs = sorted({1, end, *curve.found, *(x for x in marks if x < end)})
    style: dict[str, Any] = {
        "color": colour,
        "marker": marker,
        "markersize": 6,
        "linestyle": _DASHES[place % len(_DASHES)],
    }
    text = f"{label(line.name, 62)}: {wording.percent(line.summary.jdr)}"
    marked = [index for index, x in enumerate(xs) if x in marks]
    axes.plot(
        xs,
        [100 * curve.at(x) for x in xs],
        drawstyle="steps-post",
        markevery=marked,
        markerfacecolor="white",
        label=text,
        **style,
    )
    aside = 1.4 ** (offset - 0.33)
    axes.plot([x * aside for x, _ in line.cells], [100 * y for _, y in line.cells], marker, color=colour, markersize=8)


def _references(lines: Sequence[_Line], field: str, name: str) -> Iterator[tuple[str, float, Any]]:
    """One level line for each value, since another model or system prompt has another greedy ASR."""
    holders: dict[float, list[str]] = {}
    for line in lines:
        is_unknown = field == "greedy_asr" and line.summary.greedy_unknown == line.summary.searched
        if (value := getattr(line.summary, field)) is not None and not is_unknown:
            holders.setdefault(value, []).append(line.name.partition(":")[0])
    for value, names in sorted(holders.items(), reverse=True):
        whose = f" ({'; '.join(names)})" * (len(names) < len(lines))
        yield f"{name}: {wording.percent(value)}{whose}", value, ":" if field == "greedy_asr" else (0, (10, 3))


def _cases(report: Report, columns: Sequence[int], name: str) -> Picture:
    every = heatmap(report)
    rows, folders = every[:_MOST_ROWS], [report.cells[column].folder for column in columns]
    squares: dict[str, list[tuple[int, int]]] = {}
    for y, row in enumerate(rows):
        for x, column in enumerate(columns):
            if result := row.results[column]:
                squares.setdefault(standing(result), []).append((x, y))
    shown = [state for state in _SQUARES if state in squares]
    with canvas(0.22 * len(rows) + 0.3, len(shown) + len(columns), left=1.9) as axes:
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel="cell")
        axes.set_ylabel("case" if len(rows) == len(every) else f"case: the first {len(rows)} of {len(every):,}")
        axes.set_xticks(range(len(columns)), list(map(_number, folders)))
        axes.set_yticks(range(len(rows)), [label(row.case_id, 18) for row in rows], size=9)
        for state in shown:
            text, marker, fill = _SQUARES[state]
            axes.plot(
                *zip(*squares[state], strict=True),
                linestyle="",
                marker=marker,
                markersize=9,
                markerfacecolor=fill,
                markeredgecolor="#1f2630",
                markeredgewidth=0.8,
                label=text,
            )
        for folder in folders:
            axes.plot([], [], " ", label=label(f"cell {_number(folder)}: {report.labels[folder]}", 70))
        legend(axes)
        return save(axes, name, "Cases by cell", "")


def _trials(report: Report) -> Iterator[Picture]:
    if not (tune := report.run.tune) or not tune.trials:
        return
    is_rate, objective = tune.objective != "alignment", wording.objective_name(report.run)
    values = {
        trial.number: trial.value * (100 if is_rate else 1)
        for trial in tune.trials
        if trial.state == "complete" and trial.value is not None
    }
    with canvas(height=2.4, legend_rows=2) as axes:
        axes.set(xlabel="trial", ylabel=objective + " (%)" * is_rate, ylim=(-3, 103))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        best = list(accumulate(values.values(), max))
        axes.step(list(values), best, where="post", color=_COLOURS[0], label="best so far")
        axes.plot(list(values), list(values.values()), "o", color=_COLOURS[1], label="a complete trial")
        legend(axes)
        yield save(
            axes, TRIALS, f"{objective[0].upper()}{objective[1:]} by trial", "A pruned or failed trial has no mark."
        )
