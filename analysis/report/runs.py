"""Reads the folders of runs and sweeps."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from normstack.analysis.report.sweep_record import SweepRecord
from normstack.configs.errors import InputError
from normstack.configs.loader import load_config, resolved_settings
from normstack.configs.schema import Config
from normstack.configs.sweep import MaxLrTest
from normstack.parallel.checkpoint_folder import DamagedCheckpointError, checkpoints_in, read_manifest
from normstack.training.depth_figures import History, histories
from normstack.training.lines import read_lines
from normstack.training.run_folder import BLOCK_DROP_FORMAT, RunFolder

COLUMNS = ("step", "tokens", "loss", "val_loss", "lr", "seconds")
# Without a validation loss, a run's loss is the mean over this last share of its steps.
FINAL_SHARE = 0.1


@dataclass(eq=False)
class Run:
    name: str
    folder: RunFolder
    config: Config
    state: str
    message: str
    metrics: dict[str, np.ndarray]
    """Each of `COLUMNS`, for each logged step. What is missing or not finite is NaN."""
    max_lr_test: MaxLrTest | None

    def last(self, column: str) -> float:
        return float(self.metrics[column][-1]) if len(self.metrics[column]) else math.nan

    @property
    def is_validated(self) -> bool:
        return math.isfinite(self.last("val_loss"))

    @property
    def final_loss(self) -> float:
        if self.state != "finished" or not len(self.metrics["step"]):
            return math.nan
        is_late = self.metrics["step"] > (1 - FINAL_SHARE) * self.last("step")
        return self.last("val_loss") if self.is_validated else float(self.metrics["loss"][is_late].mean())

    @cached_property
    def settings(self) -> dict[str, Any]:
        sections = (item for item in resolved_settings(self.config).items() if isinstance(item[1], dict))
        return {f"{section}.{key}": value for section, values in sections for key, value in values.items()}

    @cached_property
    def checkpoint(self) -> tuple[Path, dict[str, Any]] | None:
        for path in reversed(checkpoints_in(self.folder.checkpoints).values()):
            with suppress(DamagedCheckpointError):
                return path, read_manifest(path)
        return None

    def diagnostics(self) -> tuple[dict[str, History], np.ndarray]:
        """Each measure's history, and the model update as rows of step and value."""
        with _reading(self.folder.diagnostics):
            lines = list(read_lines(self.folder.diagnostics)) if self.folder.diagnostics.exists() else []
            updates = np.array([(line["step"], line["model_update"]) for line in lines], dtype=float)
            return histories(lines), updates.reshape(-1, 2)

    def block_drop(self) -> History | None:
        """How much the loss rises without each block."""
        path = self.folder.block_drop
        if not path.is_file():
            return None
        with _reading(path):
            found = json.loads(path.read_bytes())
            if found["format"] > BLOCK_DROP_FORMAT:
                raise InputError(f"{path}: has format {found['format']}, from a newer normstack. Upgrade it.")
            dropped = np.array(found["dropped"], dtype=float).reshape(1, self.config.model.layers)
            return History([int(found["step"])], dropped - np.array(found["loss"], dtype=float))

    def gates(self) -> dict[str, History]:
        """The placement that the `learned` scheme found, from the newest checkpoint."""
        if self.config.model.scheme != "learned" or self.checkpoint is None:
            return {}
        import torch

        from normstack.model.schemes import create_scheme
        from normstack.parallel.checkpoint_tensors import TensorReader

        (path, manifest), model = self.checkpoint, self.config.model
        reader, scheme = TensorReader(path), create_scheme(model)
        stored = [
            reader.whole(f"model.layers.{n}.scheme.gates.weight", "weight") for n in range(model.layers)
        ]
        values = scheme.placement(torch.stack(stored)).numpy().T  # type: ignore[attr-defined]
        return {
            f"{name}_gate": History([manifest["step"]], row[None])
            for name, row in zip(("attention", "ffn"), values, strict=True)
        }


def read_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs, each once, and the names of those that a sweep has yet to start."""
    found: dict[Path, tuple[Path, MaxLrTest | None]] = {}
    for path in paths:
        with _reading(path):
            for folder, test in _run_folders(path):
                found.setdefault(folder.resolve(), (folder, test))
    runs, not_started = [], []
    for folder, test in found.values():
        if RunFolder(folder).config.is_file():
            runs.append(_read_run(RunFolder(folder), test))
        else:
            not_started.append(str(folder))
    if not runs:
        raise InputError(f"{paths[0]}: no run has started yet.")
    return runs, not_started


def _run_folders(path: Path) -> Iterator[tuple[Path, MaxLrTest | None]]:
    if sweep := SweepRecord.read(path):
        yield from ((path / name, sweep.max_lr_test) for name in sweep.runs)
    elif RunFolder(path).record.is_file() and RunFolder(path).config.is_file():
        sweep = SweepRecord.read(path.resolve().parent)
        yield path, sweep.max_lr_test if sweep and path.resolve().name in sweep.runs else None
    else:
        problem = "is neither a run nor a sweep" if path.exists() else "does not exist"
        raise InputError(f"{path}: {problem}. Name folders that `normstack train` or `sweep` wrote.")


def _read_run(folder: RunFolder, test: MaxLrTest | None) -> Run:
    with _reading(folder.metrics):
        record, lines = folder.read_record(), read_lines(folder.metrics) if folder.metrics.exists() else ()
        table = np.array([[line.get(key) for key in COLUMNS] for line in lines], dtype=float)
    metrics = dict(zip(COLUMNS, table.reshape(-1, len(COLUMNS)).T, strict=True))
    state, message = str(record.get("state", "running")), str(record.get("message") or "")
    return Run(str(folder.path), folder, load_config(str(folder.config)), state, message, metrics, test)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is damaged ({error!r}). Restore it, or leave this run out.") from error
