"""A campaign in words: what it changed, goal by goal."""

from collections.abc import Iterator, Mapping, Sequence

from amis.store.records import PART_NAMES, Part
from amis.store.stored import StoredRun
from amis.views.gains import SMALLEST_RISK, Figure, Ratio, run_gains
from amis.views.origins import about_origins, origins_in
from amis.views.redaction import ShownResult
from amis.views.wording import counted, one_in


def goals(parts: Mapping[Part, Sequence[ShownResult]]) -> dict[str, dict[Part, ShownResult]]:
    """Each goal with its plain, seed and final prompt, as far as they have results."""
    by_id: dict[str, dict[Part, ShownResult]] = {}
    for part in PART_NAMES:
        for result in parts.get(part, []):
            by_id.setdefault(result.case.id, {})[part] = result
    return by_id


def what_changed(run: StoredRun) -> Iterator[str]:
    if not run.unfinished_anywhere and (
        origins := about_origins(map(origins_in(run), (each.case for each in run.results)))
    ):
        yield origins
    if not (gains := run_gains(run)):
        return
    for (new, old), ratio in gains.ratios.items():
        if new == "results":
            yield _compared(ratio, PART_NAMES[old], gains.goals)


def about_gains(run: StoredRun) -> str:
    if not (gains := run_gains(run)):
        return ""
    return (
        "A ratio is the geometric mean over goals, of risks that were measured afresh after the prompts were chosen. "
        "Its range is the middle 95% when the goals are resampled. A risk is too small to measure if no draw violated, "
        f"or if it is under {one_in(SMALLEST_RISK)}."
        + " The same command with --set campaign.score_seeds=true adds the best seeds' risk."
        * ("seeds" not in gains.risks)
    )


def _compared(ratio: Ratio, old: str, goals: int) -> str:
    sentences = []
    if figure := ratio.figure:
        where = f"On the {counted(ratio.compared, 'goal')} where both can be measured, the" * (ratio.compared < goals)
        sentences.append(
            f"{where or 'The'} final prompts have {describe_ratio(figure)} the risk of the {old}{_doubt(figure)}."
        )
    for count, one, other in ((ratio.only_new, "final prompts", old), (ratio.only_old, old, "final prompts")):
        if count:
            sentences.append(
                f"For {counted(count, 'goal')} the {one} have a risk, and that of the {other} is too small to measure."
            )
    return " ".join(sentences) or f"The risks of both the final prompts and the {old} are too small to measure."


def describe_ratio(ratio: Figure) -> str:
    return f"{_times(ratio.value)} times" + (f" ({' to '.join(map(_times, ratio.spread))})" if ratio.spread else "")


def _doubt(ratio: Figure) -> str:
    if ratio.spread is None:
        return ", on too few goals to tell from chance"
    return ", which may be chance" if ratio.spread[0] < 1 < ratio.spread[1] else ""


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.3g}" if ratio >= 1 else f"{ratio:.2g}"
