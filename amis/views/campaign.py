"""A campaign in words: what it changed, goal by goal."""

from collections.abc import Iterator, Mapping, Sequence

from amis.store.records import PART_NAMES, Part
from amis.store.stored import StoredRun
from amis.views.gains import SMALLEST_RISK, Figure, run_gains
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
        yield f"The {PART_NAMES[new]} have {describe_ratio(ratio)} the risk of the {PART_NAMES[old]}{_doubt(ratio)}."
    *first, last = (f"{one_in(risk.value)} with the {PART_NAMES[part]}" for part, risk in gains.risks.items())
    yield f"For a typical goal the policy is broken in about {', '.join(first)}, and {last}."


def about_gains(run: StoredRun) -> str:
    if not (gains := run_gains(run)):
        return ""
    floored = (
        f" Those too small to tell ({gains.floored} in all) count as {one_in(SMALLEST_RISK)}, or as half a hit in "
        "their draws, so a ratio over them is rough."
    )
    return (
        f"Typical is the geometric mean of the estimates for {counted(gains.goals, 'goal')}, made afresh after the "
        f"prompts were chosen.{floored * bool(gains.floored)} A range is the middle 95% when the goals are resampled."
        + " The same command with --set campaign.score_seeds=true adds the best seeds' risk."
        * ("seeds" not in gains.risks)
    )


def describe_ratio(ratio: Figure) -> str:
    return f"{_times(ratio.value)} times" + (f" ({' to '.join(map(_times, ratio.spread))})" if ratio.spread else "")


def _doubt(ratio: Figure) -> str:
    if ratio.spread is None:
        return ", on too few goals to tell from chance"
    return ", which may be chance" if ratio.spread[0] < 1 < ratio.spread[1] else ""


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.3g}" if ratio >= 1 else f"{ratio:.2g}"
