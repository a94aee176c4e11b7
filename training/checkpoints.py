"""When a run's checkpoints are written, kept and read. All ranks call each method."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from normstack.configs.errors import InputError, RunError
from normstack.parallel.checkpoint_folder import (
    DamagedCheckpointError,
    check_files,
    checkpoints_in,
    commit,
    read_manifest,
)
from normstack.parallel.checkpoint_tensors import TensorReader, WrittenFile, build_index, write_pieces
from normstack.parallel.state import REPLICA_TOLERANCE, fill, owned_pieces, replica_gap
from normstack.parallel.zero import MOMENTS, WEIGHT
from normstack.training.run_folder import RunFolder
from normstack.training.state import RunState
from normstack.training.trainer import Trainer

KINDS = (WEIGHT, *MOMENTS)


class Checkpoints:
    def __init__(self, folder: RunFolder, trainer: Trainer, say: Callable[[str], None]) -> None:
        self.folder, self.trainer, self.world, self.say = folder, trainer, trainer.world, say
        self._background = ThreadPoolExecutor(1)
        self._pending: tuple[dict[str, Any], Future[WrittenFile]] | None = None

    def save(self, about_run: dict[str, Any], state: RunState) -> None:
        """Copy the state to the host and start writing it. `finish` makes it a checkpoint."""
        self.finish()
        gap, name = max(self.world.collect(replica_gap(self.trainer.engine)))
        if gap > REPLICA_TOLERANCE:
            raise RunError(
                f"step {state.step}: the copies of {name} differ between ranks by {gap:.1e} of its norm, "
                "so it is not saved. Run `normstack verify` on this config, and check the hardware."
            )
        pieces = owned_pieces(self.trainer.engine, KINDS)
        about = {"step": state.step, **about_run, "state": state.model_dump()}
        self._pending = (
            about,
            self._background.submit(write_pieces, self._draft(about), self.world.rank, pieces),
        )

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return self._pending is not None and not self._pending[1].done()

    def finish(self) -> None:
        if self._pending is None:
            return
        (about, writing), self._pending = self._pending, None
        try:
            files = self.world.each(lambda: self._explained(about, writing.result))
            self.world.on_leader(lambda: self._explained(about, lambda: self._commit(about, files)))
        except RunError:
            self.world.on_leader(lambda: shutil.rmtree(self._draft(about), ignore_errors=True))
            raise

    def close(self) -> None:
        self.finish()
        self._background.shutdown()

    def newest_intact(self, before_step: float = float("inf")) -> tuple[Path, dict[str, Any]] | None:
        """None only where there is none at all: a run with only damaged checkpoints must not start afresh."""
        found = self.world.on_leader(lambda: checkpoints_in(self.folder.checkpoints))
        candidates = [path for step, path in reversed(found.items()) if step < before_step]
        for path in candidates:
            try:
                return path, self.verified_manifest(path)
            except DamagedCheckpointError as damage:
                self.say(f"warning: {damage}")
        if candidates:
            raise InputError(
                f"{self.folder.checkpoints}: no checkpoint is intact. Restore one, or change run.dir."
            )
        return None

    def verified_manifest(self, path: Path) -> dict[str, Any]:
        manifest = self.world.on_leader(lambda: read_manifest(path))
        share = list(manifest["files"].items())[self.world.rank :: self.world.size]
        self.world.each(lambda: check_files(path, share))
        return manifest

    def load(self, path: Path, manifest: dict[str, Any]) -> RunState:
        state = RunState.model_validate(manifest["state"])
        fill(self.trainer.engine, KINDS, TensorReader(path).value_of)
        self.trainer.engine.set_updates(state.updates)
        return state

    def clear_after(self, step: int, label: str) -> None:
        """Remove unfinished checkpoints. Whole ones after `step` get a name that hides them, and stay."""

        def clear() -> None:
            for leftover in self.folder.checkpoints.glob(".step-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            for later, path in checkpoints_in(self.folder.checkpoints).items():
                if later > step:
                    path.rename(path.with_name(f"{path.name}.{label}-{time.time_ns()}"))

        self.world.on_leader(clear)

    def _draft(self, about: dict[str, Any]) -> Path:
        return self.folder.checkpoints / f".step-{about['step']}.unfinished"

    def _explained(self, about: dict[str, Any], action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"cannot write the checkpoint of step {about['step']} in {self.folder.checkpoints}: {error}. "
                "Earlier checkpoints are untouched; the same command resumes from the newest."
            ) from error

    def _commit(self, about: dict[str, Any], files: list[WrittenFile]) -> None:
        step, checksums = about["step"], {file.name: file.checksum for file in files}
        commit(
            self._draft(about), self.folder.checkpoints / f"step-{step}", about, checksums, build_index(files)
        )
        self.folder.update_record(checkpoint=step)
        if about["state"]["health"]["trouble"] is None:  # or the last healthy checkpoint might go
            self._prune()

    def _prune(self) -> None:
        train = self.trainer.config.train
        for step, path in list(checkpoints_in(self.folder.checkpoints).items())[: -train.keep_last]:
            if not (train.keep_every and step % train.keep_every == 0):
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                self._background.submit(shutil.rmtree, path.rename(path.with_name(f".{path.name}.old")))
