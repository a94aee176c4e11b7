"""Keel's test: the rate rises through the run, and the limit is the last rate at which it still learned."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from normstack.analysis.report.runs import Run
from normstack.configs.sweep import MaxLrTest

SMOOTHED_SHARE = 0.02


class Limit(NamedTuple):
    lr: float
    ending: str
    """`plateau`, `spike`, `slow`, or `none` for a run that learned up to its last rate."""


def smoothed(values: np.ndarray, share: float = SMOOTHED_SHARE) -> np.ndarray:
    """The mean over a trailing window, as a share of the length."""
    window = np.ones(max(1, round(share * len(values))))
    if not len(values):
        return values
    return (
        np.convolve(values, window)[: len(values)] / np.convolve(np.ones(len(values)), window)[: len(values)]
    )


def ramp(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Rates, and the loss at each: the validation loss, or else the smoothed training loss."""
    is_validated = np.isfinite(run.metrics["val_loss"])
    if is_validated.any():
        return run.metrics["lr"][is_validated], run.metrics["val_loss"][is_validated]
    return run.metrics["lr"], smoothed(run.metrics["loss"])


def limit_of(run: Run, peers: Sequence[Run]) -> Limit:
    """`peers` ran the same ramp on the same data, and show how fast a healthy run learns."""
    assert run.max_lr_test
    rates, losses = ramp(run)
    healthy = losses
    for other_rates, other_losses in map(ramp, peers):
        if len(other_rates):
            healthy = np.fmin(healthy, np.interp(rates, other_rates, other_losses, right=np.nan))
    return find_limit(rates, losses, healthy, run.max_lr_test, run.state == "diverged")


def find_limit(
    rates: np.ndarray, losses: np.ndarray, healthy: np.ndarray, test: MaxLrTest, has_diverged: bool
) -> Limit:
    record, learned_at, kept_up_at = np.inf, 0.0, 0.0
    for rate, loss, lowest in zip(rates, losses, healthy, strict=True):
        if loss <= record - test.progress:
            record, learned_at = loss, float(rate)
        if loss <= lowest + test.lag:
            kept_up_at = float(rate)
    if kept_up_at < learned_at:
        return Limit(kept_up_at, "slow")
    if has_diverged or not len(losses) or not losses[-1] <= record + test.lag:
        return Limit(learned_at, "spike")
    if learned_at < (1 - test.patience) * rates[-1]:
        return Limit(learned_at, "plateau")
    return Limit(float(rates[-1]), "none")
