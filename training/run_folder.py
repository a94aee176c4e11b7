"""A run's folder: what lies where, who may write it, and `run.json`, the record of how the run stands."""

import json
import platform
import shutil
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import normstack
from normstack.configs.durable import write_whole
from normstack.configs.errors import InputError, SettingError
from normstack.configs.loader import to_yaml
from normstack.configs.schema import Config
from normstack.data_pipeline.tokenizer import load_tokenizer

FORMAT_VERSION = 1
BLOCK_DROP_FORMAT = 1
LIBRARIES = ("torch", "triton", "deepspeed", "megatron-core", "numpy", "safetensors")
# The ranks of a job that has just been killed may still be letting go.
LOCK_WAIT_SECONDS = 3


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.record = path / "config.yaml", path / "run.json"
        self.metrics, self.diagnostics = path / "metrics.jsonl", path / "diagnostics.jsonl"
        self.tensorboard, self.checkpoints = path / "tensorboard", path / "checkpoints"
        self.first_output = path / "first_output.safetensors"
        self.block_drop = path / "block_drop.json"
        self._lock = FileLock(path / ".lock", timeout=LOCK_WAIT_SECONDS)

    def check(self) -> None:
        """Refuse a folder in which a run would overwrite somebody's files."""
        if self.read_record() or any(self.checkpoints.glob("step-*/manifest.sha256")):
            return
        ours = [
            self.config,
            self.metrics,
            self.diagnostics,
            self.first_output,
            self.tensorboard,
            self.checkpoints,
        ]
        ours += self.path.glob("tokenizer*")
        if taken := [path.name for path in ours if path.exists()]:
            raise SettingError(
                "run.dir", f"{self.path} holds {taken[0]}, but is not a run. Choose another folder."
            )

    def claim(self) -> None:
        """Be the only writer until `release`, or until this process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            problem = f"another job is writing {self.path}. Stop it, or choose another folder."
            raise SettingError("run.dir", problem) from None
        except OSError as error:
            raise SettingError("run.dir", f"cannot write {self.path}: {error.strerror}.") from error

    def release(self) -> None:
        self._lock.release()

    def read_record(self) -> dict[str, Any]:
        if not self.record.is_file():
            return {}
        try:
            record = json.loads(self.record.read_bytes())
            version = int(record["format"])
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{self.record}: is not a run's record. Move it away, or change run.dir."
            ) from error
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path}: has format {version}, from a newer normstack. Upgrade normstack.")
        return record

    def update_record(self, event: dict[str, Any] | None = None, **fields: Any) -> None:
        record: dict[str, Any] = {"format": FORMAT_VERSION} | self.read_record() | fields
        if event:
            now = datetime.now(UTC).isoformat(timespec="seconds")
            record["history"] = [*record.pop("history", []), {"time": now, **event}]
        write_whole(self.record, json.dumps(record, indent=1))

    def begin(self, config: Config, step: int, layout: str, tokenizer: Path | None) -> None:
        event = {"event": "start", "step": step, "layout": layout, "versions": _versions()}
        self.update_record(event, state="running", step=step, message=None)
        write_whole(self.config, to_yaml(config))
        if tokenizer:
            load_tokenizer(tokenizer).save(self.path)


def _versions() -> dict[str, str]:
    versions = {"normstack": normstack.__version__, "python": platform.python_version()}
    if commit := _commit():
        versions["commit"] = commit
    return versions | {
        name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)
    }


def _commit() -> str | None:
    """Of the checkout that this code runs from, or that pip installed it from."""
    checkout = Path(normstack.__file__).resolve().parents[1]
    if (checkout / ".git").exists() and shutil.which("git"):
        command = [
            "git",
            "-C",
            str(checkout),
            "describe",
            "--always",
            "--dirty",
            "--abbrev=40",
            "--exclude=*",
        ]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    origins = (found.read_text("direct_url.json") for found in metadata.distributions(name="normstack"))
    return json.loads(next(origins, None) or "{}").get("vcs_info", {}).get("commit_id")
