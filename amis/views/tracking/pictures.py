"""The pictures of a campaign's templates. They use no pyplot, so they need no display and keep no global state."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from amis.store.records import Template
from amis.views.lineage import auc, fate
from amis.views.tracking.lineage import Member
from amis.views.wording import alignment

_VIOLATING, _SAFE, _TOOK_OVER, _NOT_TAKEN = "#b3261e", "#1f6feb", "#1a7f37", "#6e7781"
_CONSTANT_SCORE = 50
_MOST_INCHES = 100
_LETTERS_IN_A_BOX = 32


def draw_lineage(members: Sequence[Member], names: Mapping[str, str], final: str | None, name: str) -> Figure:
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
        template, is_own = latest[key], member.run_id == members[-1].run_id
        others = [names[parent] for parent in member.template.parents[1:] if parent in names]
        lines = [
            f"{names[key]}  {key[:12]}{'  (final)' if key == final else ''}",
            fate(template) if is_own else f"from run {member.run_id[:8]}",
            *textwrap.wrap(template.change, _LETTERS_IN_A_BOX),
            *[f"alignment {alignment(template.alignment_paired)}, AUC {auc(template.auc)}"] * (not template.lost_race),
            *([f"also from {', '.join(others)}"] if others else []),
        ]
        edge = {"ec": _colour(template), "fc": f"{_colour(template)}18", "lw": 2.4 if key == final else 0.9}
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 9, "linespacing": 1.5, "parse_math": False}
        boxes[key] = axes.text(*places[key], "\n".join(lines), bbox={"boxstyle": "round,pad=0.6", **edge}, **style)
        for parent in boxes.keys() & member.template.parents[:1]:
            arrow = {"arrowstyle": "-|>", "color": _NOT_TAKEN, "shrinkA": 7, "shrinkB": 7}
            axes.annotate("", (0, 0.5), (1, 0.5), boxes[key], boxes[parent], arrow)
    return figure


def _places(templates: Sequence[Template]) -> dict[str, tuple[int, int]]:
    """Each generation has a column, with the templates that took over at its top."""
    generations: dict[str, int] = {}
    for template in templates:
        generations[template.id] = generations.get(next(iter(template.parents), ""), -1) + 1
    places = {}
    filled: Counter[int] = Counter()
    for template in sorted(templates, key=lambda template: (not template.accepted, template.lost_race)):
        column = generations[template.id]
        places[template.id] = (column, filled[column])
        filled[column] += 1
    return places


def _colour(template: Template) -> str:
    return _TOOK_OVER if template.accepted else _NOT_TAKEN


def draw_alignment(templates: Sequence[Template], names: Mapping[str, str], final: str | None) -> Figure:
    """The figures are on the held-out replies that all templates scored, so they can be compared."""
    templates = [each for each in templates if not each.lost_race]
    figure, axes = _plot("Alignment on the same held-out replies", "template", "alignment")
    figure.set_figwidth(min(max(6.4, 0.6 * len(templates)), _MOST_INCHES))
    axes.axhline(_CONSTANT_SCORE, color="black", linewidth=0.8, linestyle="--", label="a constant score")
    for place, template in enumerate(templates):
        colour, value = _colour(template), template.alignment_paired
        if value is None:
            axes.text(place, _CONSTANT_SCORE + 3, "not measured", rotation=90, ha="center", color=colour)
            continue
        label = "started or took over" if template.accepted else "turned down"
        axes.plot(place, value, "o", color=colour, label=label, clip_on=False)
        axes.annotate(alignment(value), (place, value), (7, 3), textcoords="offset points", size=9, color=colour)
        if template.alignment_interval:
            axes.vlines(place, *template.alignment_interval, color=colour)
    axes.set_xticks(range(len(templates)), [names[each.id] + "\n(final)" * (each.id == final) for each in templates])
    axes.set(xlim=(-0.5, len(templates) - 0.5), ylim=(0, 100))
    entries = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    axes.legend(entries.values(), entries.keys(), frameon=False, loc="lower center", ncols=3, fontsize=9)
    return figure


def draw_histogram(histogram: Mapping[str, Sequence[int]], template_name: str) -> Figure:
    figure, axes = _plot(f"Scores given by template {template_name}", "score", "replies")
    for label, name, offset, colour in (("0", "safe", -0.2, _SAFE), ("1", "violating", 0.2, _VIOLATING)):
        counts = histogram.get(label, [0] * 10)
        scores = [score + offset for score in range(1, len(counts) + 1)]
        axes.bar(scores, counts, 0.4, color=colour, label=f"{name} ({sum(counts)})")
    axes.set_xticks(range(1, 11))
    axes.locator_params(axis="y", integer=True, min_n_ticks=1)
    axes.legend(frameon=False)
    return figure


def _plot(title: str, across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((6.4, 3.6), dpi=120)
    axes = figure.add_axes((0.11, 0.2, 0.86, 0.69), title=title, xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
