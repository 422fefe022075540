"""Fills the report's pages. A run's texts are only ever values in them, and are escaped."""

from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from amis.runs.gate import gate
from amis.runs.manifest import flatten
from amis.runs.stored import StoredRun
from amis.views import wording
from amis.views.report import cases, charts
from amis.views.report.heatmap import heatmap
from amis.views.report.reviews import Reviews
from amis.views.report.tree import tree_rows
from oracle.summary import summarise

_LONGEST_TEXT = 3000


def render(run: StoredRun, hide_witnesses: bool) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: tuple[Any, ...] = (
        wording.alignment,
        wording.counted,
        wording.describe_changes,
        wording.percent,
        wording.probability,
        wording.probability_from_log,
        wording.rate_with_interval,
        cases.standing,
        clipped,
        summarise,
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["report_link"] = lambda folder: f"./{quote(folder)}/report.html"
    environment.globals |= {
        "run": run,
        "hide_witnesses": hide_witnesses,
        "reviews": Reviews(run),
        "children": {child.folder.name: child for child in run.children()},
        "settings": flatten(run.manifest.settings),
        "wording": wording,
        "cases": cases,
        "charts": charts,
        "gate": gate,
        "heatmap": heatmap,
        "tree_rows": tree_rows,
        "zip": zip,
    }
    return environment.get_template(f"{run.manifest.kind}.html").render()


def clipped(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]}… [{len(text) - length:,} more characters]"
