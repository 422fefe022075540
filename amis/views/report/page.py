"""Fills the report's pages. A run's texts are only ever values in them, and are escaped."""

from collections.abc import Sequence
from functools import cache
from inspect import getmembers, isfunction

from jinja2 import Environment, PackageLoader, StrictUndefined

from amis.store.records import PART_NAMES
from amis.views import campaign, costs, headline, lineage, opening, tables, wording
from amis.views.content import Report
from amis.views.report import cases, charts
from amis.views.report.drawing import Picture
from amis.views.report.heatmap import heatmap
from amis.views.violations import violations_of
from oracle.types.messages import describe_turn


def render(report: Report, pictures: Sequence[Picture] = ()) -> str:
    page = _environment().get_template(f"{report.run.manifest.kind}.html")
    return page.render(report=report, run=report.run, pictures=pictures)


@cache
def _environment() -> Environment:
    """Kept, since compiling the pages takes longer than filling them, and a sweep fills them for every cell."""
    environment = Environment(
        loader=PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= dict(getmembers(wording, isfunction)) | {
        "standing": cases.standing,
        "describe_turn": describe_turn,
    }
    environment.globals |= {
        "PART_NAMES": PART_NAMES,
        "campaigns": campaign,
        "cases": cases,
        "charts": charts,
        "headline": headline,
        "heatmap": heatmap,
        "lineage": lineage,
        "costs": costs,
        "opening": opening,
        "violations_of": violations_of,
        "tables": tables,
        "zip": zip,
    }
    return environment
