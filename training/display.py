"""What the user sees of a run: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from normstack.configs.messages import say

SECONDS_BETWEEN_LINES = 10.0


class Display:
    def __init__(self, is_leader: bool, steps: int) -> None:
        self._is_leader, self._steps = is_leader, steps
        self._first: tuple[int, float] | None = None
        self._printed_at = 0.0
        self._bar: Progress | None = None

    def say(self, message: str) -> None:
        if self._is_leader:
            say(message)

    def show(self, line: Mapping[str, Any]) -> None:
        step, now = line["step"], time.monotonic()
        text = f"step {step}/{self._steps}  loss {line['loss']:.4f}  grad norm {line['grad_norm']:.3g}"
        text += f"  {line['tokens_per_s']:,.0f} tokens/s"
        first_step, first_time = self._first = self._first or (step, now)
        if first_step < step < self._steps:
            left = (now - first_time) / (step - first_step) * (self._steps - step)
            text += f"  {timedelta(seconds=round(left))} left"
        if "val_loss" in line:
            self.say(f"{text}  validation loss {line['val_loss']:.4f}")
        elif sys.stdout.isatty():
            self._draw(step, text)
        elif step in (first_step, self._steps) or now - self._printed_at >= SECONDS_BETWEEN_LINES:
            self._printed_at = now
            self.say(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, step: int, text: str) -> None:
        if not self._is_leader:
            return
        if self._bar is None:
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, transient=True, expand=True, refresh_per_second=2)
            self._bar.add_task(text, total=self._steps)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=step, description=text)
