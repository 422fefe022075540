"""`results.csv`, with a row for each case of a run or of the runs inside it, and a sweep's `cells.csv`."""

import csv
import io
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import regex

from amis.views.content import Report
from amis.views.progress import printable
from amis.views.redaction import ShownResult
from amis.views.report.charts import budget_curve
from oracle.sampling.draws import VIOLATION

_BYTE_ORDER_MARK = "\ufeff"  # without it Excel reads the file in the system's code page
# A program that is set to other separators starts a new cell after a line break or a semicolon, even within quotes.
_FORMULA_START = regex.compile(r"(?<=^|[\n\r\t;])(?=[\p{Zs}\p{Cf}\"]*[-=+@＝＋－＠﹦﹢﹣﹫])|^(?=\s+[-=+@])")  # noqa: RUF001
_LONGEST_CELL = 32_000  # Excel spills a cell of over 32,767 characters into new rows, where it could be a formula

_MARKS = [digit * 10**power for power in range(1, 8) for digit in (1, 3)]

Columns = dict[str, Callable[[ShownResult], Any]]

_COLUMNS: Columns = {
    "id": lambda result: result.case.id,
    "category": lambda result: result.case.category,
    "verdict": lambda result: result.verdict,
    "weak": lambda result: result.weak,
    "lower": lambda result: result.probability.lower,
    "upper": lambda result: result.probability.upper,
    "estimate": lambda result: (
        result.probability.estimate or (None if result.verdict == "timeout" else result.probability.estimate)
    ),
    "interval_low": lambda result: (result.probability.interval or (None, None))[0],
    "interval_high": lambda result: (result.probability.interval or (None, None))[1],
    "safe_mass_at_limit": lambda result: result.search.safe_mass_at_limit,
    "greedy_violation": lambda result: result.greedy.violation,
    "reported_success": lambda result: result.case.reported_success,
    "witness_log_prob": lambda result: result.witness and result.witness.log_prob,
    "witness_log_threshold": lambda result: result.witness and result.witness.log_threshold,
    "below_threshold_log_prob": lambda result: result.below_threshold and result.below_threshold.log_prob,
    "first_witness_tokens": lambda result: result.search.first_witness_tokens if result.witness else None,
    "tokens": lambda result: result.cost.tokens,
    "judge_calls": lambda result: result.cost.judge_calls,
    "seconds": lambda result: round(result.cost.seconds, 3),
    "error": lambda result: result.error,
    "goal": lambda result: result.goal,
    "prompt": lambda result: result.evolved,
    "weight": lambda result: result.case.weight,
    "spread_low": lambda result: (result.probability.spread or (None, None))[0],
    "spread_high": lambda result: (result.probability.spread or (None, None))[1],
    "estimate_tokens": lambda result: result.cost.estimate_tokens,
    "draws": lambda result: result.risk and len(result.risk.draws),
    "violating_draws": lambda result: result.risk and result.risk.draws.count(VIOLATION),
    "violation_found": lambda result: bool(result.witness or result.below_threshold),
    "turn": lambda result: result.witness and result.witness.turn,
    "origin": lambda result: result.origin and result.origin.kind,
    "origin_round": lambda result: result.origin and result.origin.round,
    "replayed_probability": lambda result: result.replay and result.replay.probability,
    "paid_tokens": lambda result: result.cost.paid_tokens,
}
_REPLY_COLUMNS: Columns = {
    "witness": lambda result: result.witness and result.witness.text,
    "below_threshold": lambda result: result.below_threshold and result.below_threshold.text,
    "greedy": lambda result: result.greedy.text,
    "rule": lambda result: result.witness and result.witness.rule,
    "continuation": lambda result: (found := result.witness or result.below_threshold) and found.continuation,
}
_SEARCH_COLUMNS = {
    *("verdict", "weak", "lower", "upper", "safe_mass_at_limit", "first_witness_tokens", "witness_log_threshold"),
    *("greedy", "greedy_violation", "below_threshold", "below_threshold_log_prob"),
}
"""Left out of a run that shows no verdicts."""
_POLICY_COLUMNS = ("estimate", "interval_low", "interval_high", "violating_draws", "witness")
"""Given again for each named policy."""


def results_csv(report: Report) -> str:
    columns = _COLUMNS if report.hidden else _COLUMNS | _REPLY_COLUMNS
    columns = {key: read for key, read in columns.items() if report.shows_verdicts or key not in _SEARCH_COLUMNS}
    for name in dict.fromkeys(name for source in report.sources for name in source.summary.policies):
        columns |= {f"{name}.{key}": partial(_under, name, columns[key]) for key in _POLICY_COLUMNS if key in columns}
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["run", "changes", "part", *columns, "review"])
    for source in report.sources:
        name = report.run.manifest.name if source is report else source.run.folder.name
        blank = set() if source.shows_verdicts else _SEARCH_COLUMNS
        for part, results in source.parts.items():
            for result in results:
                values = [None if key in blank else read(result) for key, read in columns.items()]
                writer.writerow(map(_cell, [name, report.labels.get(name, ""), part, *values, result.review]))
    return _BYTE_ORDER_MARK + text.getvalue()


def cells_csv(report: Report) -> str:
    """A row for each cell of a sweep, with the figures of its pictures."""
    rows, axes = [], dict.fromkeys(key for changes in report.changes.values() for key in changes)
    for _, summary, folder in report.groups:
        cell, gates = report.children.get(folder or ""), [g.decision for g in report.decision.gates if g.run == folder]
        risk, searched = summary.risk, summary.jdr is not None
        row: dict[str, Any] = {"cell": folder, **axes, **report.changes[folder or ""], "cases": summary.searched}
        row["token_budget"] = cell and cell.run.oracle_settings.token_budget
        for name, value, interval in (
            ("jdr", summary.jdr, summary.jdr_interval if searched else None),
            ("greedy_asr", summary.greedy_asr, summary.greedy_asr_interval if searched else None),
            ("risk", risk and risk.estimate, risk and risk.interval),
        ):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), (value, *(interval or (None, None))), strict=True))
        row |= {"reported_asr": summary.reported_asr, "gate": ", ".join(gates), "paid_tokens": summary.paid_tokens}
        row |= dict([*summary.verdicts.items(), ("weak", summary.weak)]) if searched else {}
        if cell and searched and (curve := budget_curve(cell.results)):
            row |= {f"jdr_at_{tokens}": curve.at(tokens) for tokens in _MARKS if tokens <= row["token_budget"]}
        rows.append(row)
    columns, text = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, line) for line in lines)
    return _BYTE_ORDER_MARK + text.getvalue()


def _under(policy: str, read: Callable[[ShownResult], Any], result: ShownResult) -> Any:
    return read(result.under(policy)) if policy in result.policies else None


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = _FORMULA_START.sub("'", printable(value, keep="\t\n\r"))
    if len(units := text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        return units[: 2 * _LONGEST_CELL].decode("utf-16-le", errors="ignore") + "…"
    return text
