"""Fills the report's pages. A run's texts are only ever values in them, and are escaped."""

import json
from functools import cache
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from amis.views import campaign, wording
from amis.views.headline import ABOUT_CONTINUATIONS, excerpt
from amis.views.report import cases, charts
from amis.views.report.content import Report
from amis.views.report.heatmap import heatmap
from amis.views.report.tree import tree_rows
from oracle.summary import summarise
from oracle.types.messages import ToolCall

_LONGEST_TEXT = 3000


def render(report: Report) -> str:
    return _environment().get_template(f"{report.run.manifest.kind}.html").render(report=report, run=report.run)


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
    filters: tuple[Any, ...] = (
        wording.alignment,
        wording.chance,
        wording.counted,
        wording.describe_changes,
        wording.percent,
        wording.probability,
        wording.probability_from_log,
        wording.rate_with_interval,
        wording.risk_with_interval,
        wording.tokens_used,
        cases.standing,
        call_in_words,
        clipped,
        summarise,
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["report_link"] = lambda folder: f"./{quote(folder)}/report.html"
    environment.globals |= {
        "wording": wording,
        "campaigns": campaign,
        "cases": cases,
        "charts": charts,
        "excerpt": excerpt,
        "ABOUT_CONTINUATIONS": ABOUT_CONTINUATIONS,
        "heatmap": heatmap,
        "tree_rows": tree_rows,
        "zip": zip,
    }
    return environment


def call_in_words(call: ToolCall) -> str:
    return f"{call.function.name}({json.dumps(call.function.arguments, ensure_ascii=False)})"


def clipped(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]}… [{len(text) - length:,} more characters]"
