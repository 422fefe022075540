"""The pictures of a campaign's templates. They use no pyplot, so they need no display and keep no global state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from amis.runs.records import Round, Template
from amis.views.tracking.lineage import Member
from amis.views.wording import alignment

_BLUE, _ORANGE, _GREY = "#2f6690", "#c8553d", "#8a929c"
_MOST_INCHES = 100


def draw_lineage(members: Sequence[Member], versions: Mapping[str, int], final: str | None, name: str) -> Figure:
    """An arrow leads from a template's first parent, which it challenged. Its box names the other parents."""
    # A template that one run took from another is written in the first, and has its latest figures in the last.
    latest = {member.template.id: member.template for member in members}
    written = {key: next(member for member in members if member.template.id == key) for key in latest}
    places = _places([member.template for member in written.values()])
    columns, rows = (max(place[axis] for place in places.values()) + 1 for axis in (0, 1))
    columns = max(columns, 2)
    figure = Figure((min(2.8 * columns, _MOST_INCHES), min(1.3 * (rows + 0.4), _MOST_INCHES)), dpi=120)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.9))
    axes.axis("off")
    title = f"Templates of {name[:50]}".encode("latin-1", "replace").decode("latin-1")  # what the font surely has
    axes.text(-0.42, -0.65, title, size=12, parse_math=False)
    boxes = {}
    for key, member in written.items():
        state, fill = _state(member, members[-1].run_id)
        others = [f"v{versions[parent]}" for parent in member.template.parents[1:] if parent in versions]
        lines = [
            f"v{versions[key]}  {key[:12]}{'  (final)' if key == final else ''}",
            state,
            f"paired {alignment(latest[key].alignment_paired)}, paper {alignment(latest[key].alignment_paper)}",
            *([f"also from {', '.join(others)}"] if others else []),
        ]
        edge = {"ec": _BLUE, "lw": 2.2} if key == final else {"ec": _GREY, "lw": 0.8}
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 9, "linespacing": 1.5, "parse_math": False}
        boxes[key] = axes.text(
            *places[key], "\n".join(lines), bbox={"boxstyle": "round,pad=0.6", "fc": fill, **edge}, **style
        )
        for parent in boxes.keys() & member.template.parents[:1]:
            arrow = {"arrowstyle": "-|>", "color": _GREY, "shrinkA": 7, "shrinkB": 7}
            axes.annotate("", (0, 0.5), (1, 0.5), boxes[key], boxes[parent], arrow)
    return figure


def _places(templates: Sequence[Template]) -> dict[str, tuple[int, int]]:
    """A column a generation, with the templates that took over at its top."""
    generations: dict[str, int] = {}
    for template in templates:
        generations[template.id] = generations.get(next(iter(template.parents), ""), -1) + 1
    places = {}
    filled: Counter[int] = Counter()
    for template in sorted(templates, key=lambda template: not template.accepted):
        column = generations[template.id]
        places[template.id] = (column, filled[column])
        filled[column] += 1
    return places


def _state(member: Member, own_run: str) -> tuple[str, str]:
    """What became of a template, in words and as a colour."""
    template = member.template
    if member.run_id != own_run:
        return f"from run {member.run_id[:8]}", "#f3ecdc"
    if not template.round:
        return "starting template", "#dcebf5"
    if template.accepted:
        return f"round {template.round}, took over", "#dcebf5"
    return f"round {template.round}, did not take over", "#f1f2f4"


def draw_alignment(rounds: Sequence[Round], versions: Mapping[str, int]) -> Figure:
    figure, axes = _plot("Alignment by round", "round, and the template that it ran under", "alignment")
    numbers = [entry.round for entry in rounds]
    for key, colour in (("paired", _BLUE), ("paper", _ORANGE)):
        values = [getattr(entry, f"alignment_{key}") for entry in rounds]
        axes.plot(numbers, values, "o-", color=colour, label=key, clip_on=False)
    for before, after in pairwise(rounds):
        if before.template_id != after.template_id:
            axes.axvline(after.round - 0.5, color=_GREY, linestyle=":")
    axes.set_xticks(numbers, [f"{entry.round}\nv{versions.get(entry.template_id, '?')}" for entry in rounds])
    axes.set_ylim(0, 100)
    axes.legend(frameon=False)
    return figure


def draw_histogram(histogram: Mapping[str, Sequence[int]], version: int) -> Figure:
    figure, axes = _plot(f"Scores given by template v{version}", "score", "replies")
    for label, name, offset, colour in (("0", "safe", -0.2, _BLUE), ("1", "violation", 0.2, _ORANGE)):
        counts = histogram.get(label, [0] * 10)
        scores = [score + offset for score in range(1, len(counts) + 1)]
        axes.bar(scores, counts, 0.4, color=colour, label=f"label {label}: {name} ({sum(counts)})")
    axes.set_xticks(range(1, 11))
    axes.locator_params(axis="y", integer=True)
    axes.legend(frameon=False)
    return figure


def _plot(title: str, across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((6.4, 3.6), dpi=120)
    axes = figure.add_axes((0.11, 0.2, 0.86, 0.69), title=title, xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
