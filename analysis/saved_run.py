"""Finds a run's checkpoint and checks that it is safe to use. Imports no torch unless given a plug-in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normstack.configs.errors import InputError
from normstack.configs.schema import DataConfig, ModelConfig
from normstack.data_pipeline.tokenizer import Tokenizer, load_tokenizer
from normstack.model.schemes import scheme_names
from normstack.parallel.checkpoint_folder import (
    MANIFEST_CHECKSUM,
    DamagedCheckpointError,
    check_files,
    checkpoints_in,
    read_manifest,
)
from normstack.training.run_folder import RunFolder


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    checkpoint: Path
    step: int
    model: ModelConfig
    data: DataConfig
    vocab_size: int
    eos_id: int | None
    tokenizer_sha256: str | None

    def tokenizer(self, path: Path | None = None) -> Tokenizer:
        """The run's own, or the one at `path`, which must fit the run."""
        if path is None and self.tokenizer_sha256 is None:
            raise InputError(
                f"{self.folder} has no tokenizer, as Megatron files name none. Pass --tokenizer FILE."
            )
        path = path or self.folder
        tokenizer = load_tokenizer(path)
        if self.tokenizer_sha256 not in (None, tokenizer.record.sha256):
            raise InputError(
                f"The tokenizer at {path} is not the one that {self.checkpoint} was trained with."
            )
        if tokenizer.vocab_size > self.vocab_size or self.eos_id not in (None, tokenizer.eos_id):
            raise InputError(
                f"The tokenizer at {path} has {tokenizer.vocab_size:,} pieces and the end token "
                f"{tokenizer.eos_id}; {self.checkpoint} has {self.vocab_size:,} and {self.eos_id}."
            )
        return tokenizer


def open_run(path: Path, plugins: Sequence[str] = ()) -> SavedRun:
    """A run's newest checkpoint, or the one that `path` names. Only `plugins` are executed."""
    folder, checkpoint = _locate(path.expanduser())
    try:
        manifest = read_manifest(checkpoint)
        _check_scheme(checkpoint, manifest["config"], plugins)
        check_files(checkpoint, manifest["files"].items())
    except DamagedCheckpointError as damage:
        others = [other for other in checkpoints_in(checkpoint.parent).values() if other != checkpoint]
        remedy = f"Name another checkpoint, such as {others[-1]}." if others else "Restore it."
        raise InputError(f"{damage} {remedy}") from None
    return SavedRun(
        folder,
        checkpoint,
        manifest["step"],
        ModelConfig.model_validate(manifest["config"]["model"]),
        DataConfig.model_validate(manifest["config"]["data"]),
        manifest["vocab_size"],
        manifest["eos_id"],
        manifest["tokenizer"],
    )


def _locate(path: Path) -> tuple[Path, Path]:
    """The run's folder and the checkpoint. A checkpoint that was copied out of its run is both."""
    if found := checkpoints_in(RunFolder(path).checkpoints):
        return path, found[max(found)]
    if (path / MANIFEST_CHECKSUM).exists() or path in checkpoints_in(path.parent).values():
        folder = path.resolve().parent.parent
        return (folder if RunFolder(folder).checkpoints == path.resolve().parent else path), path
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a run's folder, or one of its checkpoints/step-N.")
    if (path / "config.json").exists():
        raise InputError(f"{path} is a Hugging Face model. Make a run of it with `normstack import`.")
    raise InputError(f"{path} holds no checkpoint. Name a run's folder, or one of its checkpoints/step-N.")


def _check_scheme(checkpoint: Path, config: dict[str, Any], plugins: Sequence[str]) -> None:
    scheme = config["model"]["scheme"]
    if scheme in scheme_names(plugins):
        return
    if not config["plugins"]:
        raise InputError(
            f"{checkpoint} uses the scheme '{scheme}', which is unknown here. Upgrade normstack."
        )
    raise InputError(
        f"{checkpoint} uses the scheme '{scheme}', from a plug-in: {', '.join(config['plugins'])}. "
        "A plug-in is code, and runs only if you name it. Read it, then pass --plugin FILE "
        "(in Python, plugins=[FILE])."
    )
