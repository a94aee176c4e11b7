"""A submission's folder, `RUN/slurm/N`: the config and plug-in files as they were, for one job to run."""

import shutil
from pathlib import Path

from normstack.configs.durable import write_whole
from normstack.configs.loader import to_yaml
from normstack.configs.schema import Config


class Submission:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self._idle_attempts = path / "attempts_without_progress"

    @classmethod
    def upcoming(cls, run: Path) -> "Submission":
        """The one that `create` would make now."""
        taken = [int(path.name) for path in (run / "slurm").glob("*") if path.name.isdecimal()]
        return cls(run / "slurm" / str(max(taken, default=0) + 1))

    @classmethod
    def create(cls, run: Path) -> "Submission":
        (run / "slurm").mkdir(parents=True, exist_ok=True)
        while True:
            submission = cls.upcoming(run)
            try:
                submission.path.mkdir()
            except FileExistsError:  # another submit took that number just now
                continue
            return submission

    def freeze(self, config: Config) -> None:
        frozen = config.model_copy(deep=True)
        # A file that is named twice must still load once.
        frozen.plugins = [
            self._copy_plugin(plugin, number) if plugin.endswith(".py") else plugin
            for number, plugin in enumerate(dict.fromkeys(config.plugins), start=1)
        ]
        if config.slurm.ranks == 1:
            frozen.launch.procs = 1  # a lone task would otherwise start ranks of its own
        write_whole(self.config, to_yaml(frozen))

    def _copy_plugin(self, plugin: str, number: int) -> str:
        folder = self.path / "plugins" / str(number)
        folder.mkdir(parents=True)
        return str(shutil.copyfile(plugin, folder / Path(plugin).name))

    def attempts_without_progress(self) -> int:
        return int(self._idle_attempts.read_text()) if self._idle_attempts.exists() else 0

    def record_attempts_without_progress(self, attempts: int) -> None:
        write_whole(self._idle_attempts, f"{attempts}\n")
