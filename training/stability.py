"""The rules that say when a step is bad, when to drop an update and when a run has diverged."""

import math

from normstack.configs.schema import StabilityConfig
from normstack.training.state import Health, Trouble

MEAN_DECAY = 0.95
# One wild step cannot spend the whole budget.
LARGEST_EXCESS = 30.0
# Gradient norms swing while a run starts.
STEPS_BEFORE_SKIPPING = 20


class Stability:
    def __init__(self, settings: StabilityConfig, health: Health) -> None:
        self.settings, self.health = settings, health

    def begins_trouble(self, loss: float) -> bool:
        return self.health.trouble is None and self._excess(loss) > self.settings.margin

    def largest_norm(self, step: int, loss: float) -> float:
        """The gradient norm above which this step's update is dropped."""
        if not math.isfinite(loss):
            return -math.inf
        factor, mean = self.settings.skip_spikes, self.health.mean_grad_norm
        return factor * mean if factor and mean and step > STEPS_BEFORE_SKIPPING else math.inf

    def observe(self, step: int, sample: int, loss: float, grad_norm: float) -> None:
        health, is_finite = self.health, math.isfinite(loss) and math.isfinite(grad_norm)
        excess = self._excess(loss) if is_finite else math.inf
        if excess > self.settings.margin:
            health.trouble = health.trouble or Trouble(step=step, sample=sample)
            is_fatal = not is_finite and not self.settings.skip_spikes
            health.trouble.excess += self.settings.budget if is_fatal else min(excess, LARGEST_EXCESS)
        else:
            health.trouble = None
        if is_finite:
            # Capped, so that a spike barely moves the mean, yet a lasting rise is soon accepted.
            capped = min(grad_norm, self.largest_norm(step, loss))
            health.mean_grad_norm = _running(health.mean_grad_norm, capped)
            health.mean_loss = _running(health.mean_loss, loss)
            lowest = health.lowest_mean_loss
            health.lowest_mean_loss = health.mean_loss if lowest is None else min(lowest, health.mean_loss)

    @property
    def has_diverged(self) -> bool:
        return self.health.trouble is not None and self.health.trouble.excess >= self.settings.budget

    def most_grown_block(self, block_grad_norms: list[float]) -> str:
        before = self.health.block_grad_norms or [1.0] * len(block_grad_norms)
        growth = [now / then if then else 0.0 for now, then in zip(block_grad_norms, before, strict=True)]
        block = max(range(len(growth)), key=growth.__getitem__)
        return f"block {block}, whose gradient norm had grown most ({growth[block]:.3g} times)"

    def _excess(self, loss: float) -> float:
        lowest = self.health.lowest_mean_loss
        return math.inf if not math.isfinite(loss) else 0.0 if lowest is None else loss - lowest


def _running(mean: float | None, value: float) -> float:
    return value if mean is None else MEAN_DECAY * mean + (1 - MEAN_DECAY) * value
