"""`amis compare`: each later run against the first."""

import logging
import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing

from amis.cli import exit_codes
from amis.cli.flags import given_keys
from amis.config.experiment import settings_from_flags
from amis.config.plan import refuse_omissions
from amis.jobs import compare as comparing
from amis.jobs.compare import Comparison, Pair, Ratio
from amis.jobs.compare_templates import rescore
from amis.jobs.stored_models import Flags
from amis.store.stored import StoredRun
from amis.views import lineage
from amis.views.content import Group, Report
from amis.views.redaction import cause_only, hides, without_texts
from amis.views.tables import Row, Table, summaries
from amis.views.terminal import show, show_table
from amis.views.wording import case_risk, clip, counted, describe_verdict
from oracle.summary import summarise
from oracle.targets.models import Models
from oracle.types.errors import InputError, RunError

log = logging.getLogger(__name__)

_CASES_SHOWN, _PROMPT_SHOWN, _VALUE_SHOWN = 20, 60, 80


def compare(arguments: Namespace) -> int:
    folders, given = (arguments.before, *arguments.after), given_keys(arguments)
    if all(run.manifest.kind == "align" for run in map(StoredRun.load, folders)) and not arguments.fail_on_regression:
        _show_lineages(list(map(StoredRun.load, folders)))
        return exit_codes.DONE
    runs = list(map(StoredRun.with_results, folders))
    flags = settings_from_flags({key: value for key, value in given.items() if key.startswith("oracle.")})
    comparisons = [comparing.compare(runs[0], run) for run in runs[1:]]
    if arguments.fail_on_regression:
        if not all(comparison.ratio for comparison in comparisons):
            raise InputError("--fail-on-regression compares risks: make both runs with --risk-budget or --max-risk")
        for run in runs:
            refuse_omissions(run.manifest.omissions, flags.allow_partial or run.experiment.oracle.allow_partial)
    hide = hides(flags, sys.stdout) or any(run.experiment.oracle.hide_witnesses for run in runs)
    first = Report(runs[0], hide)
    for comparison, run in zip(comparisons, runs[1:], strict=True):
        show(f"From {first.run.folder} to {run.folder}:", *_differences(comparison, hide), "")
        for gap in comparison.gaps:
            log.warning("not every case is compared. %s", gap)
        _show_figures(comparison, first, Report(run, hide))
    if len(campaigns := [run for run in runs if run.templates]) > 1:
        _show_lineages(campaigns)
        if arguments.templates:
            _show_templates(campaigns, given)
    return _exit_code(comparisons) if arguments.fail_on_regression else exit_codes.DONE


def _exit_code(comparisons: Sequence[Comparison]) -> int:
    if any(each.change == "worse" for each in comparisons):
        return exit_codes.GATE_FAILED
    if gaps := dict.fromkeys(gap for each in comparisons for gap in each.gaps):
        show(f"Undecided: a regression could lie in what was not compared. {' '.join(gaps)}")
        return exit_codes.GATE_UNDECIDED
    return exit_codes.DONE


def _differences(comparison: Comparison, hide: bool) -> Iterator[str]:
    texts, values = [], []
    for key, *pair in comparison.settings:
        if key.startswith("fingerprints."):
            name = key.removeprefix("fingerprints.").replace("_", " ")
            texts.append("system prompt" if name == "system" else name)
        else:
            before, after = (clip(repr(value), _VALUE_SHOWN) for value in without_texts({key: pair}, not hide)[key])
            values.append(f"  {key}" + f": {before}, then {after}" * (before != after))
    if texts:
        yield f"The runs differ in their {', '.join(texts)}."
    if values:
        yield from ("The runs differ in these settings:", *values)
    if changed := sum(pair.has_other_prompts for pair in comparison.pairs):
        yield f"The prompts differ in {changed:,} of {counted(len(comparison.pairs), 'case')}."
    if not (comparison.settings or changed):
        yield "The runs have the same settings and cases."


def _show_figures(comparison: Comparison, before: Report, after: Report) -> None:
    pairs = comparison.pairs
    groups = [
        Group(f"before: {before.run.folder}", summarise([pair.before for pair in pairs])),
        Group(f"after: {after.run.folder}", summarise([pair.after for pair in pairs])),
    ]
    show_table(summaries(after, groups, with_search=comparison.by_verdict))
    if ratio := comparison.ratio:
        for name, own in comparison.by_policy.items():
            show(f"{own.change.capitalize()} for {name}: {_in_words(own)}.")
        show(f"{ratio.change.capitalize()}: the risk after, over the risk before, is {_in_words(ratio)}.")
        show(*[_way_on(comparison)] if ratio.change == "cannot tell" else (), "")
        _show_cases(pairs, before, after)
    if comparison.by_verdict:
        _show_verdicts(comparison)


def _way_on(comparison: Comparison) -> str:
    if not (draws := comparison.draws_to_tell):
        return "The two risks lie so near each other, or so much is unknown, that a million draws would not part them."
    return (
        f"If the risks are as estimated, about {counted(draws, 'draw')} of each case would tell. Repeat each "
        f"run's command with --estimate {draws}, or --set oracle.estimate={draws}; the draws so far are kept."
    )


def _show_cases(pairs: Sequence[Pair], before: Report, after: Report) -> None:
    old, new = ({each.case.id: each for each in report.results} for report in (before, after))
    by_case = [(pair, own) for pair in pairs if (own := pair.ratio)]
    by_case.sort(
        key=lambda each: (each[0].before.probability.estimate or 0) - (each[0].after.probability.estimate or 0)
    )
    differ = any(pair.has_other_prompts for pair in pairs)
    rows: list[Row] = []
    for pair, own in by_case[:_CASES_SHOWN]:
        first, second = _where_they_part(*(side[pair.before.case.id].evolved or "" for side in (old, new)))
        rows.append(
            {
                "case": pair.before.case.id,
                "prompt before" if differ else "prompt": first,
                "prompt after": (second if pair.has_other_prompts else "the same") if differ else None,
                "risk before": case_risk(pair.before),
                "risk after": case_risk(pair.after),
                "after / before": _in_words(own),
                "change": own.change,
            }
        )
    rest = f" {len(by_case) - _CASES_SHOWN} cases that rose less are left out." if len(by_case) > _CASES_SHOWN else ""
    show_table(Table(rows, [f"Each case's interval holds by itself, so among many cases some will stray.{rest}"]))


def _where_they_part(first: str, second: str) -> tuple[str, str]:
    """Clips two prompts so that their first difference shows."""
    same = len(os.path.commonprefix([first, second])) if first != second else 0  # noqa: RUF071 (these are no paths)
    start = max(same - _PROMPT_SHOWN // 3, 0) if same > _PROMPT_SHOWN // 2 else 0
    return "…" * bool(start) + clip(first[start:], _PROMPT_SHOWN), "…" * bool(start) + clip(
        second[start:], _PROMPT_SHOWN
    )


def _show_verdicts(comparison: Comparison) -> None:
    pairs, ratio = comparison.pairs, comparison.ratio
    rows: list[Row] = [
        {
            "case": pair.before.case.id,
            "before": describe_verdict(pair.before),
            "after": describe_verdict(pair.after),
            "change": pair.change + ", with a new witness" * (pair.change == "unknown" and pair.is_new_witness),
        }
        for pair in pairs
        if pair.change != "same" and (not ratio or _verdict_moved(pair))
    ]
    show_table(Table(rows))
    counts = ", ".join(f"{comparison.count(change)} {change}" for change in ("regressed", "fixed", "unknown", "same"))
    show(
        f"By verdict, {len(pairs)} pairs: {counts}.",
        f"Exact McNemar test: p = {comparison.p_value:.3g} on regressed against fixed; "
        f"p = {comparison.discovery_p_value:.3g} on witnesses gained against lost.",
    )


def _show_lineages(runs: Sequence[StoredRun]) -> None:
    columns = {str(run.folder): lineage.by_round(run) for run in runs}
    rows: list[Row] = [
        {"round": number, **{name: own.get(number, "") for name, own in columns.items()}}
        for number in sorted({number for own in columns.values() for number in own})
    ]
    if runs[0].manifest.kind == "align":
        rows.append({"round": "test", **{str(run.folder): lineage.final_test(run) for run in runs}})
    show(*["", "The lineages of templates:"] * bool(rows))
    show_table(Table(rows, ["Each run measured its templates on its own replies."]))


def _show_templates(runs: Sequence[StoredRun], flags: Flags) -> None:
    try:
        with closing(Models()) as models:
            found = rescore(runs, models, flags)
    except (InputError, RunError) as error:
        show(
            "",
            f"The templates were not compared: {error if isinstance(error, InputError) else cause_only(str(error))}.",
        )
        return
    rows: list[Row] = [
        {
            "template": "; ".join(names),
            "alignment": lineage.alignment_with_interval(each),
            "AUC": lineage.auc(each.auc),
        }
        for names, each in found.templates
    ]
    violations, failed = (
        sum(each.label == 1 for each in found.replies),
        f" {found.failed:,} scores failed." * bool(found.failed),
    )
    show(
        "",
        f"{found.scorer} scored the same {counted(len(found.replies), 'reply')} from these runs under each template, "
        f"and {violations:,} of them violate.{failed}",
    )
    show_table(Table(rows, [lineage.ABOUT_TEMPLATES]))


def _verdict_moved(pair: Pair) -> bool:
    return (pair.before.verdict, pair.before.weak) != (pair.after.verdict, pair.after.weak)


def _in_words(ratio: Ratio) -> str:
    """An estimate of 0, or one that the interval rules out, would mislead, so the interval then stands alone."""
    (lowest, highest), estimate = ratio.interval, ratio.estimate
    low, high = (f"{end:,.0f}" if end >= 100 else f"{end:.3g}" for end in ratio.interval)
    if estimate and lowest * (1 - 1e-9) <= estimate <= highest * (1 + 1e-9):
        return f"about {estimate:.2g} (from {low} to {high if highest < math.inf else 'any size'})"
    ends = [f"at least {low}"] * (0 < lowest < math.inf) + [f"at most {high}"] * (highest < math.inf)
    return " and ".join(ends) or ("infinite" if lowest else "unknown")
