"""The report's numbers, as rows for the page and for CSV files."""

import csv
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from normstack.analysis.report.comparison import Comparison, Variant
from normstack.analysis.report.runs import COLUMNS, Run
from normstack.configs.sweep import matrix_parameters
from normstack.training.depth_figures import History

Row = dict[str, Any]
FORMULA_STARTS = ("=", "+", "-", "@")


def best_rows(comparison: Comparison) -> Iterator[Row]:
    for variant in comparison.variants:
        rates, losses = list(variant.by_rate), variant.best_losses
        yield {
            "variant": variant.label,
            "blocks": variant.layers,
            "best_lr": variant.best_rate,
            "loss": variant.loss,
            "lowest": min(losses, default=None),
            "highest": max(losses, default=None),
            "seeds": len(losses),
            "rates_tried": len(rates),
            "highest_stable_lr": comparison.highest_stable_rate(variant),
            "note": _note(variant, comparison),
        }


def _note(variant: Variant, comparison: Comparison) -> str:
    rates = list(variant.by_rate)
    if variant.best_rate is None:
        return "diverged at every rate" if rates else "no run has ended"
    if comparison.outcome(variant.shown_run) == "stalled":
        return "stalled"
    edges = {rates[0]: "best at the lowest rate tried", rates[-1]: "best at the highest rate tried"}
    return edges.get(variant.best_rate, "") if len(rates) > 1 else "one rate tried"


def _identity(run: Run, comparison: Comparison) -> Row:
    config = run.config
    return {"variant": comparison.label[run], "blocks": config.model.layers, "seed": config.run.seed}


def run_rows(comparison: Comparison) -> Iterator[Row]:
    for run in comparison.runs:
        model, vocab_size = run.config.model, run.checkpoint and run.checkpoint[1]["vocab_size"]
        yield _identity(run, comparison) | {
            "lr": run.config.optim.lr,
            "outcome": comparison.outcome(run),
            "loss": run.final_loss,
            "unigram_loss": comparison.unigram[run],
            "width": model.width,
            "parameters": matrix_parameters(model, vocab_size) if vocab_size else None,
            "steps": _whole(run.last("step")),
            "tokens": _whole(run.last("tokens")),
            "run": run.name,
            "note": run.message if run.state == "diverged" else "",
        }


def limit_rows(comparison: Comparison) -> Iterator[Row]:
    for run, limit in sorted(comparison.limits.items(), key=lambda item: -item[1].lr):
        yield _identity(run, comparison) | {"max_lr": limit.lr, "ending": limit.ending, "run": run.name}


def curve_rows(comparison: Comparison) -> Iterator[Row]:
    for run in comparison.runs:
        for step, tokens, *others in zip(*run.metrics.values(), strict=True):
            yield {"run": run.name} | dict(zip(COLUMNS, (_whole(step), _whole(tokens), *others), strict=True))


def depth_rows(run: Run, measures: Mapping[str, History]) -> Iterator[Row]:
    for name, history in measures.items():
        for block, value in enumerate(history.values[-1].tolist()):
            yield {
                "run": run.name,
                "measure": name,
                "step": history.steps[-1],
                "block": block,
                "value": value,
            }


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """No rows, no file."""
    remaining = iter(rows)
    if (first := next(remaining, None)) is None:
        return
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([first, map(_cell, first.values())])
        writer.writerows(map(_cell, row.values()) for row in remaining)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS) else value


def _whole(value: float) -> int:
    return 0 if math.isnan(value) else int(value)
