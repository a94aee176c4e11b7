"""Figures of losses and rates. Each takes the variants of one depth, best first."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from normstack.analysis.report.comparison import STALL_MARGIN, Comparison, Variant
from normstack.analysis.report.max_lr import ramp, smoothed
from normstack.analysis.report.runs import Run
from normstack.analysis.report.style import (
    FAILURE,
    Exhibit,
    legend,
    line_style,
    panels,
    rate_axis,
    token_axis,
    wrapped,
)

MOST_POINTS, CURVE_WINDOW = 1000, 0.08
OUTCOMES: dict[str, dict[str, Any]] = {
    "trained": {"marker": "o", "color": "#1f77b4"},
    "finished": {"marker": "s", "color": "#7f7f7f"},
    "stalled": {"marker": "o", "color": "#e08214", "markerfacecolor": "white"},
    "diverged": {"marker": "x", "color": FAILURE},
}
UNIGRAM: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1}


def ranking(variants: Sequence[Variant], comparison: Comparison) -> Exhibit:
    height = sum(0.14 + 0.16 * (1 + wrapped(variant.label, 45).count("\n")) for variant in variants)
    figure, (best, frontier) = panels(2, 2, height + 0.6)
    outcomes = {}
    for row, variant in enumerate(variants):
        best.plot(variant.best_losses, [row] * len(variant.best_losses), "|-", color="#9ecae1", markersize=10)
        if variant.best_rate is not None:
            best.plot(variant.loss, row, "o", color="#08519c")
        text = (
            "no finished run" if variant.best_rate is None else f"{variant.loss:.3f} at {variant.best_rate:g}"
        )
        best.text(1.01, row, text, transform=best.get_yaxis_transform(), va="center", size=9)
        for rate, runs in variant.by_rate.items():
            for place, run in enumerate(runs):
                outcome, shift = comparison.outcome(run), 1.08 ** (place - (len(runs) - 1) / 2)
                (outcomes[outcome],) = frontier.plot(rate * shift, row, linestyle="", **OUTCOMES[outcome])
    best.set_yticks(range(len(variants)), [wrapped(variant.label, 45) for variant in variants])
    frontier.set_yticks(range(len(variants)), [""] * len(variants))
    for axes in (best, frontier):
        axes.set_ylim(len(variants) - 0.5, -0.5)
    best.set(title="Each at its best rate", xlabel="final loss")
    frontier.set_title("Stability frontier")
    rate_axis(frontier, _rates(variants))
    if outcomes:
        legend(figure, [(handle, outcome) for outcome, handle in outcomes.items()])
    caption = (
        "Left: the mean over seeds, with a tick for each seed. Right: a mark for each run. "
        f"A run has stalled unless it ends {STALL_MARGIN} below the unigram loss."
    )
    return Exhibit("ranking", "Ranking and stability", caption, figure)


def best_curves(variants: Sequence[Variant], comparison: Comparison) -> Exhibit:
    figure, (curves, rates) = panels(2, 2, 3.9)
    entries: list[tuple[Any, str]] = []
    for number, variant in enumerate(variants):
        style = line_style(number)
        entries.append((_curve(curves, variant.shown_run, style), variant.label))
        rates.plot(list(variant.mean_losses), list(variant.mean_losses.values()), marker="o", ms=4, **style)
        for rate in (rate for rate, loss in variant.mean_losses.items() if math.isnan(loss)):
            top = rates.get_xaxis_transform()
            rates.plot(rate, 1 - 0.012 * number, "x", color=style["color"], transform=top, clip_on=False)
    for loss in _unigram_losses(variants, comparison):
        entries.append((rates.axhline(loss, **UNIGRAM), "unigram loss"))
    _limit_losses(curves, [variant.shown_run for variant in variants])
    curves.set(title="Training loss at the best rate", xlabel="tokens", ylabel="loss")
    rates.set(title="Final loss against the rate")
    rate_axis(rates, _rates(variants))
    legend(figure, entries)
    caption = "Curves are smoothed. A cross is a divergence. Rates are compared on the seeds that they share."
    return Exhibit("losses", "Loss curves, and loss against the learning rate", caption, figure)


def all_curves(variants: Sequence[Variant], comparison: Comparison) -> Exhibit:
    figure, found = panels(len(variants), 4, 2.1, sharex=True, sharey=True)
    rates = sorted(set(_rates(variants)))
    colours = dict(zip(rates, colormaps["viridis"](np.linspace(0, 0.85, len(rates))), strict=True))
    for axes, variant in zip(found, variants, strict=True):
        axes.set_title(wrapped(variant.label))
        for run in variant.runs:
            _curve(axes, run, {"color": colours[run.config.optim.lr], "linewidth": 1})
    _limit_losses(found[0], [run for variant in variants for run in variant.runs])
    figure.supxlabel("tokens", size=10)
    figure.supylabel("training loss", size=10)
    legend(figure, [(Line2D([], [], color=colour), f"rate {rate:g}") for rate, colour in colours.items()])
    return Exhibit("runs", "Every run", "A red cross is where a run diverged.", figure)


def against_depth(variants: Sequence[Sequence[Variant]], comparison: Comparison) -> Exhibit:
    """Each item holds one label's variants, by rising depth."""
    figure, (losses, rates) = panels(2, 2, 3.4)
    entries = []
    for number, series in enumerate(variants):
        depths, style = [variant.layers for variant in series], line_style(number)
        (line,) = losses.plot(depths, [variant.loss for variant in series], marker="o", **style)
        rates.plot(
            depths, [comparison.highest_stable_rate(one) or math.nan for one in series], marker="o", **style
        )
        entries.append((line, series[0].label))
    every = [variant for series in variants for variant in series]
    for loss in _unigram_losses(every, comparison):
        entries.append((losses.axhline(loss, **UNIGRAM), "unigram loss"))
    depths, tried = sorted({variant.layers for variant in every}), sorted(set(_rates(every)))
    for axes, title in ((losses, "Final loss at the best rate"), (rates, "Highest rate that trained")):
        axes.set_xlim(depths[0] / 1.2, depths[-1] * 1.2)
        axes.set(title=title, xscale="log", xlabel="blocks")
        axes.set_xticks(depths, [f"{depth:,}" for depth in depths])
    rates.set_ylim(tried[0] / 1.4, tried[-1] * 1.4)
    rates.set_yscale("log")
    rates.set_yticks(tried, [f"{rate:g}" for rate in tried])
    losses.minorticks_off()
    rates.minorticks_off()
    legend(figure, entries)
    return Exhibit(
        "depth", "Against depth", "A point is missing where no rate that was tried worked.", figure
    )


def ramps(runs: Sequence[Run], comparison: Comparison) -> Exhibit:
    figure, (axes,) = panels(1, 1, 3.9)
    entries = []
    for number, run in enumerate(runs):
        (rates, losses), style = ramp(run), line_style(number)
        (line,) = axes.plot(rates, losses, **style)
        entries.append((line, f"{comparison.label[run]}, {run.config.model.layers} blocks"))
        if (limit := comparison.limits.get(run)) and limit.ending != "none" and len(rates):
            axes.plot(limit.lr, np.interp(limit.lr, rates, losses), "v", color=style["color"], markersize=8)
    _limit_losses(axes, runs)
    axes.set(xlabel="learning rate, rising through the run", ylabel="loss")
    legend(figure, entries)
    return Exhibit("max-lr", "Maximum learning rate", "A triangle marks the last rate that worked.", figure)


def _rates(variants: Sequence[Variant]) -> list[float]:
    return [run.config.optim.lr for variant in variants for run in variant.runs]


def _unigram_losses(variants: Sequence[Variant], comparison: Comparison) -> set[float]:
    found = (comparison.unigram[run] for variant in variants for run in variant.runs)
    return set(filter(math.isfinite, found))


def _curve(axes: Axes, run: Run, style: dict[str, Any]) -> Line2D:
    tokens, losses = run.metrics["tokens"], smoothed(run.metrics["loss"], CURVE_WINDOW)
    stride = 1 + len(tokens) // MOST_POINTS
    (line,) = axes.plot(tokens[::stride], losses[::stride], **style)
    if run.state == "diverged":
        axes.plot(run.last("tokens"), 0.97, "x", color=FAILURE, transform=axes.get_xaxis_transform())
    token_axis(axes)
    return line


def _limit_losses(axes: Axes, runs: Sequence[Run]) -> None:
    """A diverged run's losses must not squeeze the others into one line."""
    curves = [smoothed(run.metrics["loss"], CURVE_WINDOW) for run in runs]
    curves += [run.metrics["val_loss"] for run in runs if run.max_lr_test]
    finite = [found for curve in curves if len(found := curve[np.isfinite(curve)])]
    if finite:
        low, high = min(curve.min() for curve in finite), max(curve[0] for curve in finite)
        axes.set_ylim(low - 0.04 * (high - low) - 0.01, high + 0.04 * (high - low) + 0.01)
