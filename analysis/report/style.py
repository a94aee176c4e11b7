"""What the report's figures share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from textwrap import fill, shorten
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

SETTINGS: Any = {
    "text.parse_math": False,  # a label may hold the user's dollar signs
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "pdf.fonttype": 42,
}
# As many lines as `line_style` tells apart.
MOST_IN_A_FIGURE = 20
WIDTH_INCHES = 11
FAILURE = "#d62728"
MOST_LABELLED_RATES = 8


@dataclass
class Exhibit:
    name: str
    title: str
    caption: str
    figure: Figure


def panels(count: int, columns: int, height: float, **sharing: bool) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH_INCHES, rows * height + 0.7), layout="constrained")
    found = [figure.add_subplot(rows, columns, 1)]
    shared = {name: found[0] for name, is_shared in sharing.items() if is_shared}
    found += [figure.add_subplot(rows, columns, number, **shared) for number in range(2, count + 1)]
    for axes in found:
        axes.grid()
        axes.set_axisbelow(True)
    return figure, found


def line_style(number: int) -> dict[str, Any]:
    return {"color": colormaps["tab10"](number % 10), "linestyle": "--" if number % 20 >= 10 else "-"}


def wrapped(label: str, width: int = 30) -> str:
    return fill(shorten(fill(label, width), 4 * width), width)


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    handles, labels = [entry[0] for entry in entries], [wrapped(entry[1]) for entry in entries]
    figure.legend(handles, labels, loc="outside right upper", fontsize=9 if len(entries) < 17 else 8)


def rate_axis(axes: Axes, rates: Iterable[float]) -> None:
    tried = sorted(set(rates))
    axes.set_xlim(tried[0] / 1.4, tried[-1] * 1.4)
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    if len(tried) <= MOST_LABELLED_RATES:
        axes.set_xticks(tried)
    else:
        axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("learning rate")


def token_axis(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(axis="x", nbins=4)
