"""Figures of what each block does. Each takes one run of each variant, by the variant's label."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from normstack.analysis.report.runs import Run
from normstack.analysis.report.style import Exhibit, legend, line_style, panels, wrapped
from normstack.training.depth_figures import (
    MEASURES,
    MOST_DECADES,
    History,
    Scale,
    colour_bar,
    heat_map,
    label_blocks,
    title_of,
)

HEAT_MAP_MEASURES = ("angular_distance", "grad_norm")


class Inside(NamedTuple):
    measures: dict[str, History]
    model_update: np.ndarray

    @classmethod
    def of(cls, run: Run) -> "Inside":
        measures, model_update = run.diagnostics()
        if drop := run.block_drop():
            measures["block_drop"] = drop
        return cls(measures | run.gates(), model_update)


def profiles(runs: Mapping[str, Inside]) -> Exhibit | None:
    names = [name for name in MEASURES if any(name in run.measures for run in runs.values())]
    if not names:
        return None
    figure, (*found, updates) = panels(len(names) + 1, 3, 2.4)
    for axes, name in zip(found, names, strict=True):
        last = {label: run.measures[name].values[-1] for label, run in runs.items() if name in run.measures}
        scale = Scale.spanning(np.concatenate(list(last.values())))
        for number, label in enumerate(runs):
            if label in last:
                axes.plot(scale.place(last[label]), linewidth=1, **line_style(number))
                label_blocks(axes, len(last[label]))
        scale.label(axes)
        axes.set(title=title_of(name), xlabel="block")
    scale = Scale.spanning(np.concatenate([run.model_update[:, 1] for run in runs.values()]))
    entries = []
    for number, (label, run) in enumerate(runs.items()):
        steps, values = run.model_update.T
        entries.append((updates.plot(steps, scale.place(values), marker=".", **line_style(number))[0], label))
    scale.label(updates)
    updates.set(title="Model update", xlabel="step")
    legend(figure, entries)
    caption = (
        "At the last measurement of each variant's best run. Of several streams, the first is drawn. "
        f"A logarithmic axis has {MOST_DECADES} decades at most, and lower values lie on its floor."
    )
    return Exhibit("profiles", "Depth profiles", caption, figure)


def heat_maps(runs: Mapping[str, Inside], name: str) -> Exhibit | None:
    having = _having(runs, name)
    if not having:
        return None
    figure, found = panels(len(having), 4 if len(having) > 4 else 2, 1.7 if len(having) > 4 else 2.2)
    scale = Scale.spanning(np.concatenate([history.values.ravel() for history in having.values()]))
    for axes, (label, history) in zip(found, having.items(), strict=True):
        heat_map(axes, history, scale)
        axes.grid(False)
        axes.set_title(wrapped(label))
    figure.supxlabel("block", size=10)
    figure.supylabel("step", size=10)
    figure.get_layout_engine().set(rect=(0, 0, 0.92, 1))  # type: ignore[union-attr, call-arg]
    bar = figure.add_axes((0.925, 0.25, 0.012, 0.6), xticks=[])
    bar.yaxis.tick_right()
    colour_bar(bar, scale)
    scale.label(bar, margin=0)
    caption = "One row for each measurement, on one colour scale. Red was not finite."
    return Exhibit(name.replace("_", "-"), f"{title_of(name)}, through the run", caption, figure)


def block_drop(runs: Mapping[str, Inside]) -> Exhibit | None:
    having = _having(runs, "block_drop")
    if not having:
        return None
    figure, found = panels(len(having), 3, 2.2)
    for axes, (label, history) in zip(found, having.items(), strict=True):
        rises = history.values[0]
        axes.stairs(np.nan_to_num(rises), np.arange(len(rises) + 1) - 0.5, fill=True, linewidth=0.8, ec="C0")
        axes.set(title=f"{wrapped(label)}, step {history.steps[0]:,}", xlabel="block", ylabel="rise in loss")
        label_blocks(axes, len(rises))
    caption = "From `normstack eval --drop-blocks`. A block near zero can go without a loss."
    return Exhibit("block-drop", "Loss without each block", caption, figure)


def gates(runs: Mapping[str, Inside]) -> Exhibit | None:
    having = _having(runs, "attention_gate")
    if not having:
        return None
    figure, found = panels(len(having), 2, 2.4)
    for axes, label in zip(found, having, strict=True):
        values = [runs[label].measures[name].values[0] for name in ("attention_gate", "ffn_gate")]
        lines = [axes.plot(gate, marker=".", markersize=4, linewidth=0.8)[0] for gate in values]
        axes.set(title=wrapped(label), xlabel="block", ylim=(-0.05, 1.05))
        axes.set_yticks([0, 0.5, 1], ["Pre-Norm, 0", "0.5", "Post-Norm, 1"])
        label_blocks(axes, len(values[0]))
    legend(figure, list(zip(lines, ("attention", "FFN"), strict=True)))
    return Exhibit(
        "gates", "The learned placement", "Each sublayer's gate, in the newest checkpoint.", figure
    )


def _having(runs: Mapping[str, Inside], name: str) -> dict[str, History]:
    return {label: run.measures[name] for label, run in runs.items() if name in run.measures}
