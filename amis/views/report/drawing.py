"""Sets up matplotlib for a picture, and saves it. It is imported late, since most commands draw nothing."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from amis.views.progress import printable
from amis.views.wording import clip

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDTH, _ABOVE, _BELOW, _LEGEND_ROW = 6.4, 0.4, 0.65, 0.21
"""In inches."""
_STYLE: Any = {
    "font.size": 10.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "amis",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    about: str
    """Its caption. A picture with none is only a file, since the page has a table in its place."""
    svg: bytes
    png: bytes

    @property
    def url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


@contextmanager
def canvas(height: float, legend_rows: int, left: float = 0.75) -> Iterator["Axes"]:
    """The layout is fixed, since an automatic one draws everything twice."""
    from matplotlib import style
    from matplotlib.figure import Figure

    below = _BELOW + _LEGEND_ROW * legend_rows + 0.15
    total = below + height + _ABOVE
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Glyph|Matplotlib currently does not support)")  # the SVG has every script
        yield Figure((_WIDTH, total)).add_axes(
            (left / _WIDTH, below / total, 1 - (left + 0.2) / _WIDTH, height / total)
        )


def label(text: str, length: int) -> str:
    return clip(printable(" ".join(text.split())), length)


def legend(axes: "Axes") -> None:
    axes.figure.legend(loc="lower left", frameon=False, fontsize=9.5, handlelength=3.5, labelspacing=0.45)


def save(axes: "Axes", name: str, title: str, about: str) -> Picture:
    axes.set_title(title, loc="left")
    svg, png, figure = io.BytesIO(), io.BytesIO(), cast("Figure", axes.figure)
    figure.savefig(svg, format="svg", metadata={"Date": None})
    figure.savefig(png, format="png", dpi=150)
    return Picture(name, title, about, svg.getvalue(), png.getvalue())
