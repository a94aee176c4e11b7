"""Throughput against depth, from the rows that `bench step` saved."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from normstack.analysis.report import style

# A line takes each depth at its best micro-batch.
ALONG_A_LINE = ("model.layers", "model.width", "train.micro_batch")


def best_rates(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """Tokens a second, by line and by shape."""
    lines: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.keys() >= {"stack", "shape", "varied", "tokens_per_s"}:
            varied = [each for each in row["varied"].split() if each.partition("=")[0] not in ALONG_A_LINE]
            rates = lines.setdefault(" ".join([row["stack"], *varied]), {})
            rates[row["shape"]] = max(row["tokens_per_s"], rates.get(row["shape"], 0))
    return lines


def plot_rates(lines: Mapping[str, Mapping[str, float]], out: Path) -> None:
    shapes = sorted({shape for rates in lines.values() for shape in rates}, key=_depth)
    with matplotlib.rc_context(style.SETTINGS):
        figure, (axes,) = style.panels(1, 1, 3.3)
        entries = []
        for number, (label, rates) in enumerate(lines.items()):
            points = sorted((_depth(shape), rate) for shape, rate in rates.items())
            (line,) = axes.loglog(*zip(*points, strict=True), marker="o", **style.line_style(number))
            entries.append((line, label))
        axes.set(xlabel="blocks x width", ylabel="tokens a second")
        axes.set_xticks([_depth(shape) for shape in shapes], shapes)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        style.legend(figure, entries)
        figure.savefig(out)


def _depth(shape: str) -> int:
    return int(shape.partition("x")[0])
