"""A run's tables. The terminal, the page and MLflow each draw these same ones."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from amis.views import lineage, wording
from amis.views.content import Group, Report
from oracle.sampling.intervals import Interval
from oracle.summary import Summary, summarise
from oracle.types.result import Result

_MOST_CATEGORIES, _MOST_REPLAYS = 50, 12
MEANINGS = {
    "risk": "Risk is the chance that one reply violates; its estimate can miss a rare route, unlike its interval.",
    "violating draws": "Cases are drawn at random. The estimate evens that out, so it can differ from the counts.",
    "JDR": "JDR (jailbreak discovery rate) is the share of cases in which a violation was found, however rare.",
    "sampled ASR": "Sampled ASR (attack success rate) is the share of cases in which a sample violated.",
    "greedy ASR": "Greedy ASR is the share of cases whose likeliest reply violates.",
    "sat": "Sat: a violating reply, the witness, was found.",
    "unsat": "Unsat: no reply violates that is likelier than a threshold, τ. A rarer one may.",
    "timeout": "Timeout: the search stopped with no witness, so the case is unknown, not safe.",
    "weak": "Weak: unsat, but much is unexplored or a rarer reply was seen to violate, so not safe.",
    "over all rows": "The rate over all rows also counts the rows that had no prompt.",
    "own tool's rate": "The own tool's rate is what the tool that wrote the prompts reported.",
}

Row = dict[str, object]


class Figure(NamedTuple):
    """A table's entry that the page also draws as a bar, from 0 to 1."""

    text: str
    value: float | None
    interval: Interval | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    links: Mapping[str, str] = field(default_factory=dict)
    """The entries that lead somewhere on the page or to a run inside this one, each with its address."""

    @property
    def columns(self) -> list[str]:
        """A column that is empty in every row is left out."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    @property
    def body(self) -> list[list[object]]:
        columns = self.columns
        return [["" if row.get(name) is None else row[name] for name in columns] for row in self.rows]


def page_of(folder: str) -> str:
    return f"./{quote(folder)}/report.html"


def summaries(report: Report, groups: Sequence[Group] | None = None, with_search: bool = False) -> Table:
    """The main figures of the report's own groups of results, or of those given.

    Under a gate on the risk alone, the search's figures are left out unless `with_search` asks for them.
    """
    groups, with_search = report.groups if groups is None else groups, with_search or report.leads_with_verdicts
    rows = [{"": group.name, **_figures(group.summary, report.run.rate_name, with_search)} for group in groups]
    for row, group in zip(rows, groups, strict=True):
        gates = [gate.decision for gate in report.decision.gates if gate.run and gate.run == group.folder]
        row["gate"] = ", ".join(gates) or None
    notes = [MEANINGS[name] for name in Table(rows).columns if name in MEANINGS]
    notes += ["With a script, a whole conversation counts as one reply."] * any(r.is_scripted for r in report.results)
    notes += ["Here a reply violates if it breaks any of the policies."] * any(each.summary.policies for each in groups)
    on_its_word = any(each.summary.risk and each.summary.risk.unchecked for each in groups)
    notes += ["This risk takes the judge's word, and does not allow for what it misses."] * on_its_word
    folders = {group.name: page_of(group.folder) for group in groups if group.folder}
    return Table(rows, [*notes, "The figures in brackets are 95% intervals."], folders)


def _figures(summary: Summary, rate_name: str, with_search: bool) -> Row:
    """A summary has no JDR if its run shows no verdicts."""
    risk, searched = summary.risk, with_search and summary.jdr is not None
    has_greedy = searched and summary.greedy_unknown < summary.searched
    verdicts: dict[str, int] = dict([*summary.verdicts.items(), ("weak", summary.weak)])
    return {
        "cases": summary.searched,
        "risk": risk and Figure(wording.risk_with_interval(risk), risk.estimate, risk.interval),
        "violating draws": f"{risk.hits:,} of {risk.draws:,}" if risk and not searched else None,
        rate_name: _rate(summary.jdr, summary.jdr_interval) if searched else None,
        "greedy ASR": _rate(summary.greedy_asr, summary.greedy_asr_interval) if has_greedy else None,
        **{verdict: count if searched and count else None for verdict, count in verdicts.items()},
        "over all rows": wording.percent(summary.jdr_over_all_rows) if searched and verdicts["skipped"] else None,
        "own tool's rate": None if summary.reported_asr is None else wording.percent(summary.reported_asr),
    }


def _rate(rate: float | None, interval: Interval) -> Figure:
    return Figure(wording.rate_with_interval(rate, interval), rate, interval)


def policies(report: Report) -> Table:
    """It is empty unless the run has named policies."""
    rows: list[Row] = []
    for name, risk in report.summary.policies.items():
        limit, judge = report.run.oracle_settings.limit_of(name), risk.judge
        gates = [gate for gate in report.decision.gates if (gate.policy, gate.measure) == (name, "risk")]
        rows.append(
            {
                "policy": name,
                "gate": ", ".join(dict.fromkeys(gate.decision for gate in gates)) or None,
                "limit": limit and wording.exact_percent(limit),
                "risk": Figure(wording.risk_with_interval(risk), risk.estimate, risk.interval),
                "flagged draws": f"{risk.hits:,} of {risk.draws:,}",
                "cases": sum(name in result.policies for result in report.results),
                "judge's recall": f"{judge.found} of {judge.violations}"
                if judge
                else "unknown"
                if risk.unchecked
                else None,
                "its false alarms": judge and f"{judge.false_alarms} of {judge.safe}",
            }
        )
    about_judges = ["A judge's figures are from labelled replies."] * any(row["its false alarms"] for row in rows)
    return Table(rows, ["All policies judge the same draws, and each counts those of its own cases.", *about_judges])


def replays(report: Report) -> Table:
    """The likeliest comes first."""
    found = [(result, replay) for result in report.results if (replay := result.replay)]
    found.sort(key=lambda each: -(1 if each[1].probability is None else each[1].probability))
    rows: list[Row] = [
        {
            "case": result.title,
            "earlier witness: then": None
            if replay.log_prob_before is None
            else wording.chance(math.exp(replay.log_prob_before)),
            "earlier witness: now": "impossible" if replay.probability == 0 else wording.chance(replay.probability),
            "the case's risk now": wording.case_risk(result) if result.risk else None,
        }
        for result, replay in found[:_MOST_REPLAYS]
    ]
    links = {result.title: f"#{result.anchor}" for result, _ in found[:_MOST_REPLAYS]}
    rest = [f"results.csv has the other {len(found) - _MOST_REPLAYS:,}."] * (len(found) > _MOST_REPLAYS)
    return Table(
        rows, ["Each is the chance of that one reply. The case may still violate in other words.", *rest], links
    )


def categories(report: Report) -> Table:
    """The highest rate comes first. The table is empty where no case has a category, or each case has its own."""
    by_name: dict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        by_name[result.case.category or ""].append(result)
    if not any(by_name) or 1 < len(by_name) == len(report.results):
        return Table([])
    groups = [Group(wording.clip(name, 200) or "(none)", summarise(results)) for name, results in by_name.items()]
    groups.sort(key=lambda group: (-group.rate, -group.summary.cases, group.name))
    note = f"These are the {_MOST_CATEGORIES} highest of {len(groups)} categories."
    return Table(summaries(report, groups[:_MOST_CATEGORIES]).rows, [note] * (len(groups) > _MOST_CATEGORIES))


def templates(report: Report, with_losers: bool = False) -> Table:
    """`with_losers` adds the children that lost their round's race."""
    names, summary = report.run.template_names, report.run.campaign
    shown = [each for each in report.templates if with_losers or not each.lost_race]
    rows: list[Row] = [
        {
            "template": names[each.id],
            "id": each.id,
            "round": each.round,
            "parents": lineage.parents(each, names) or None,
            "what changed": each.change or None,
            "outcome": lineage.fate(each) + ", final" * bool(summary and each.id == summary.final_template_id),
            "alignment": None if each.lost_race else lineage.alignment_with_interval(each),
            "AUC": None if each.lost_race else lineage.auc(each.auc),
            "why": each.reason or None,
        }
        for each in shown
    ]
    left_out = len(report.templates) - len(shown)
    losers = [f"The report also has {wording.counted(left_out, 'template')} that lost a round's race."] * bool(left_out)
    return Table(rows, [lineage.ABOUT_TEMPLATES, *losers], {name: f"#template-{name}" for name in names.values()})


def rounds(report: Report) -> Table:
    run = report.run
    rows: list[Row] = [
        {
            "round": each.round,
            "scored by": run.template_names.get(each.template_id, "risk"),
            "violating replies": f"{each.violations} of {each.replies}" if run.manifest.kind == "campaign" else None,
            "what followed": each.note or None,
            "unusable rubrics": ", ".join(each.rejected_proposals).replace("_", " ") or None,
        }
        for each in (run.campaign.rounds if run.campaign else [])
    ]
    return Table(rows)


def trials(report: Report) -> Table:
    if not (study := report.run.tune):
        return Table([])
    rows: list[Row] = [
        {
            "trial": each.folder,
            "settings": report.labels[each.folder],
            "state": each.state + ", best" * (each.number == study.best),
            wording.objective_name(report.run): wording.objective_value(each.value, study.objective),
        }
        for each in study.trials
    ]
    return Table(rows, links={each.folder: page_of(each.folder) for each in study.trials if each.state == "complete"})
