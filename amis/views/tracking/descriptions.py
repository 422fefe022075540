"""What MLflow shows above its tables: a run's decision and main figures, with no text of a prompt, reply or rule."""

from collections.abc import Iterator, Sequence

from amis.store.records import PART_NAMES, Cell, Trial
from amis.store.stored import StoredRun
from amis.views import wording
from amis.views.campaign import describe_ratio
from amis.views.decision import Decision
from amis.views.gains import run_gains
from amis.views.tracking import markdown
from amis.views.tracking.privacy import shareable
from amis.views.wording import counted, rate_with_interval, risk_with_interval
from oracle.summary import Summary, summarise


def describe_run(run: StoredRun, decision: Decision) -> list[str]:
    """Return blocks of Markdown. The decision and its caveats come first, since a long description loses its end."""
    gates, with_rates = [sentence for _, sentence in decision.sentences()], wording.shows_verdicts(run)
    caveats = [f"Caveat: {caveat}" for caveat in decision.caveats]
    head = ["", "risk", run.rate_name, "greedy ASR"][: 4 if with_rates else 2]
    rows = [list(map(markdown.text, (name, *_figures(summary))))[: len(head)] for name, summary in _summaries(run)]
    return [
        *map(markdown.text, (*gates[:1], _headline(run), *caveats, *gates[1:], _gains(run))),
        markdown.table(head, rows) if rows else "",
    ]


def describe_experiment(latest: StoredRun, address: str, description: Sequence[str]) -> list[str]:
    """MLflow shows only the first line until the description is unfolded."""
    first, *rest = description
    return [f"Last logged: {markdown.link(latest.manifest.name, address)}. {first}", *rest]


def _headline(run: StoredRun) -> str:
    """The report's headline for a sweep or a study names the values that were tried, which can be private."""
    if run.manifest.kind not in ("sweep", "tune"):
        return wording.headline(run)
    sentences = [f"It is unfinished, with {left} to go."] if (left := wording.work_left(run)) else []
    if run.sweep:
        sentences.append(f"The sweep has {counted(len(run.sweep.cells), 'cell')}.")
    if run.tune and (best := next((each for each in run.tune.trials if each.number == run.tune.best), None)):
        sentences.append(f"Of {counted(len(run.tune.trials), 'trial')}, the best has {_changes(run, best)}.")
    return " ".join(sentences)


def _gains(run: StoredRun) -> str:
    if not (gains := run_gains(run)):
        return ""
    ratios = [
        f"{describe_ratio(ratio)} that of the {PART_NAMES[old]}"
        for (new, old), ratio in gains.ratios.items()
        if new == "results"
    ]
    return f"For a typical goal, the final prompt's risk is {', and '.join(ratios)}."


def _summaries(run: StoredRun) -> Iterator[tuple[str, Summary]]:
    for part, name in reversed(PART_NAMES.items()):  # the final prompts first, above the fold
        if part in run.parts:
            yield name if run.manifest.kind == "campaign" else "all cases", summarise(run.parts[part])
    for cell in run.sweep.cells if run.sweep else ():
        yield f"{cell.folder}: {_changes(run, cell)}", cell.summary
    for name, held_out in (("winner", run.tune.winner), ("untuned", run.tune.untuned)) if run.tune else ():
        if held_out:
            yield f"{name}, on held-out goals", held_out.summary


def _figures(summary: Summary) -> list[str]:
    return [
        risk_with_interval(summary.risk) if summary.risk else "not measured",
        rate_with_interval(summary.jdr, summary.jdr_interval),
        rate_with_interval(summary.greedy_asr, summary.greedy_asr_interval),
    ]


def _changes(run: StoredRun, tried: Cell | Trial) -> str:
    return wording.describe_changes(shareable(tried.changes, run.experiment.oracle.log_texts))
