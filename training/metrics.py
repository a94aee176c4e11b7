"""Writes a run's figures to its JSON Lines files and to TensorBoard, each step once."""

import os
import time
from collections.abc import Mapping
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from normstack.configs.durable import sync_path
from normstack.training.lines import append_line, keep_lines_up_to, read_lines
from normstack.training.run_folder import RunFolder
from normstack.training.state import RunState

EVENT_FILES = "events.out.tfevents.*"
TAGS = {
    "loss": "loss/train",
    "val_loss": "loss/validation",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "skipped": "optimizer/skipped",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "memory_gib": "speed/memory_gib",
}
# Drawing may take this share of a run's time. Until it has been timed, it is taken to last a second.
DRAWING_SHARE, FIRST_DRAWING_SECONDS = 0.005, 1.0
# A shorter run would spend a large part of its time on loading matplotlib.
SHORTEST_DRAWN_RUN_SECONDS = 20.0


class Metrics:
    """Only the leader has one. Opening it drops what the run logged after `state` was saved."""

    def __init__(self, folder: RunFolder, state: RunState) -> None:
        self.folder = folder
        for path in (folder.metrics, folder.diagnostics):
            keep_lines_up_to(path, state.step)
        for path in folder.tensorboard.glob(EVENT_FILES):
            if path.name in state.event_file_sizes:
                os.truncate(path, min(path.stat().st_size, state.event_file_sizes[path.name]))
            else:
                path.unlink()
        # `purge_step` tells a TensorBoard that is already running to forget those steps too.
        self._board = SummaryWriter(
            folder.tensorboard, purge_step=state.step + 1, flush_secs=10, max_queue=1000
        )
        # A step is drawn only after its checkpoint, so a resume from there has just dropped its pictures.
        self._undrawn_step = state.step if state.step else None
        self._trained_seconds = state.seconds
        self._may_draw_at = time.monotonic() + FIRST_DRAWING_SECONDS / DRAWING_SHARE

    def write(self, line: Mapping[str, Any]) -> None:
        append_line(self.folder.metrics, line)
        for key in TAGS.keys() & line.keys():
            self._board.add_scalar(TAGS[key], line[key], line["step"])
        self._trained_seconds = line["seconds"]
        if self._undrawn_step != line["step"]:
            self._draw_if_earned()

    def write_diagnostics(self, line: Mapping[str, Any]) -> None:
        self._draw_if_earned()
        append_line(self.folder.diagnostics, line)
        self._board.add_scalar("depth/model_update", line["model_update"], line["step"])
        self._undrawn_step = line["step"]

    def settle(self) -> dict[str, int]:
        """Force everything to the disk, for a checkpoint. Returns the sizes of the event files."""
        self._board.flush()
        events = list(self.folder.tensorboard.glob(EVENT_FILES))
        for path in (self.folder.metrics, self.folder.diagnostics, *events):
            sync_path(path)
        return {path.name: path.stat().st_size for path in events}

    def close(self) -> None:
        if self._trained_seconds >= SHORTEST_DRAWN_RUN_SECONDS:
            self._draw()
        self._board.close()

    def _draw_if_earned(self) -> None:
        if time.monotonic() >= self._may_draw_at:
            self._draw()

    def _draw(self) -> None:
        step, self._undrawn_step = self._undrawn_step, None
        began = time.monotonic()
        lines = list(read_lines(self.folder.diagnostics)) if step else []
        if not lines or lines[-1]["step"] != step:
            return
        from normstack.training.depth_figures import DepthPicture, histories

        found = histories(lines)
        picture = DepthPicture(blocks=max(history.values.shape[1] for history in found.values()))
        for measure, history in found.items():
            self._board.add_image(f"depth/{measure}", picture.draw(measure, history), step, dataformats="HWC")
        self._may_draw_at = began + (time.monotonic() - began) / DRAWING_SHARE
