"""Draws a run's diagnostics against depth, for TensorBoard and for the report. Imports no torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

MEASURES = {
    "stream_rms": "Stream RMS",
    "attention_rms": "Attention branch RMS",
    "ffn_rms": "FFN branch RMS",
    "angular_distance": "Angular distance across a block",
    "grad_norm": "Gradient norm",
    "update_ratio": "Update-to-weight ratio",
    "token_similarity": "Token similarity",
    "effective_rank": "Effective rank",
}
# Values that span this factor get a logarithmic scale, of so many decades at most.
LOG_SPAN, MOST_DECADES = 20, 8
DOTS_PER_INCH = 56, 200
PROFILE_COLOURS = ("#8c8c8c", "#3b9ad9", "#08306b")
HEAT_COLOURS = colormaps["viridis"].with_extremes(bad="#d62728")


@dataclass(frozen=True)
class History:
    """One measure, as [step, block]. What was not finite is NaN."""

    steps: list[int]
    values: np.ndarray


def histories(lines: Sequence[Mapping[str, Any]]) -> dict[str, History]:
    """From the lines of `diagnostics.jsonl`."""
    found = {}
    for name in dict.fromkeys(name for line in lines for name in line["blocks"]):
        having = [line for line in lines if name in line["blocks"]]
        values = np.array([line["blocks"][name] for line in having], dtype=float)
        found[name] = History([line["step"] for line in having], values)
    return found


def title_of(measure: str) -> str:
    name, stream = re.fullmatch(r"(.*?)(?:_(\d+))?", measure).groups()  # type: ignore[union-attr]
    return MEASURES.get(name, name) + (f", stream {stream}" if stream else "")


@dataclass(frozen=True)
class Scale:
    """Places values on a plain axis. matplotlib's logarithmic axes take several times as long to draw."""

    is_log: bool
    low: float
    high: float

    @classmethod
    def spanning(cls, values: np.ndarray) -> "Scale":
        finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        low, high = finite.min(), finite.max()
        if low >= 0 and high > 0 and high > LOG_SPAN * (least := finite[finite > 0].min()):
            return cls(True, max(np.log10(least), np.log10(high) - MOST_DECADES), np.log10(high))
        spare = (
            max(0.0, 0.02 * (abs(high) or 1) - (high - low)) / 2
        )  # rounding noise must not look like shape
        return cls(False, low - spare, high + spare)

    def place(self, values: np.ndarray) -> np.ndarray:
        return np.log10(np.maximum(values, 10**self.low)) if self.is_log else values

    def label(self, axes: Axes, margin: float = 0.05) -> None:
        room = margin * (self.high - self.low)
        ticks = np.asarray(MaxNLocator(4, integer=self.is_log).tick_values(self.low, self.high))
        if self.is_log and self.high - self.low < 2.5:
            ticks = np.add.outer(np.arange(np.floor(self.low), self.high), np.log10([1, 3])).ravel()
        ticks = ticks[(ticks >= self.low - room) & (ticks <= self.high + room)]
        axes.set_yticks(ticks, [f"{10**tick if self.is_log else tick:.4g}" for tick in ticks])
        axes.set_ylim(self.low - room, self.high + room)


def label_blocks(axes: Axes, blocks: int, margin: float = 0.015) -> None:
    axes.set_xlim(-0.5 - margin * blocks, blocks - 0.5 + margin * blocks)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def heat_map(axes: Axes, history: History, scale: Scale) -> AxesImage:
    """Blocks run to the right and steps downwards, one row for each measurement."""
    limits: dict[str, Any] = {"vmin": scale.low, "vmax": scale.high}
    values = scale.place(history.values)
    image = axes.imshow(values, HEAT_COLOURS, aspect="auto", interpolation="none", **limits)
    rows = np.unique(np.linspace(0, len(values) - 1, 5).round().astype(int))
    axes.set_yticks(rows, [f"{history.steps[row]:,}" for row in rows])
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.set_frame_on(False)  # it would cover the first and last of 1,000 blocks
    label_blocks(axes, values.shape[1], margin=0)
    return image


def colour_bar(axes: Axes, scale: Scale) -> AxesImage:
    shades = np.linspace(1, 0, 64)[:, None]
    return axes.imshow(shades, HEAT_COLOURS, aspect="auto", extent=(0, 1, scale.low, scale.high))


class DepthPicture:
    """A measure's profiles above its heat map. Axes and text are the slow parts, so one set serves all."""

    def __init__(self, blocks: int) -> None:
        # Ten inches hold the blocks. Each gets a pixel, and more pixels would only cost time.
        figure = Figure(figsize=(11.5, 5.5), dpi=int(np.clip(np.ceil(blocks / 10), *DOTS_PER_INCH)))
        self._canvas = FigureCanvasAgg(figure)
        self._profiles = figure.add_axes((0.1, 0.56, 0.872, 0.36))
        self._heat = figure.add_axes((0.1, 0.1, 0.872, 0.43))
        self._bar = figure.add_axes((0.977, 0.56, 0.015, 0.36))  # read against the profiles' axis
        self._bar.set_axis_off()
        self._profiles.xaxis.set_visible(False)
        self._profiles.grid(axis="y", alpha=0.3)
        for axes in figure.axes:
            axes.tick_params(labelsize=13)
            axes.set_title("", y=1)  # these three spare matplotlib a search for free space
            axes.xaxis.set_label_coords(0.5, -0.13)
            axes.yaxis.set_label_coords(-0.09, 0.5)
        self._heat.set_xlabel("block", size=13)
        self._heat.set_ylabel("step", size=13)
        self._title = figure.text(0.1, 0.94, "", size=16)
        self._keys = [
            figure.text(0.7 + 0.136 * number, 0.94, "", size=13, color=colour, ha="right")
            for number, colour in enumerate(PROFILE_COLOURS)
        ]

    def draw(self, measure: str, history: History) -> np.ndarray:
        """As [height, width, RGB]. The profiles are those of the first, middle and last measurement."""
        scale, count = Scale.spanning(history.values), len(history.steps)
        shown: list[Any] = [heat_map(self._heat, history, scale), colour_bar(self._bar, scale)]
        rows = (0, count // 2, count - 1)
        for row, after, colour, key in zip(rows, (*rows[1:], None), PROFILE_COLOURS, self._keys, strict=True):
            key.set_text("" if row == after else f"step {history.steps[row]:,}")
            marker = "." if history.values.shape[1] < 50 else ""
            shown += self._profiles.plot(scale.place(history.values[row]), color=colour, marker=marker)
        scale.label(self._profiles)
        self._profiles.set_xlim(self._heat.get_xlim())
        self._bar.set_ylim(self._profiles.get_ylim())
        self._title.set_text(title_of(measure))
        self._canvas.draw()
        for artist in shown:
            artist.remove()
        return np.asarray(self._canvas.buffer_rgba())[..., :3].copy()
