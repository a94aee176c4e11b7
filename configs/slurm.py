"""The settings from which `normstack submit` writes a batch script."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from normstack.configs.errors import SettingError
from normstack.configs.values import AnyCase, Count, OneOrMany, Section, Whole

LONGEST_DEFAULT_WARNING = 300
CPUS_PER_GPU = 4
# Options that would contradict the script, and the setting to use where there is one.
RESERVED_FLAGS = {
    "nodes": "slurm.nodes",
    "gpus": "slurm.gpus_per_node",
    "gpus-per-node": "slurm.gpus_per_node",
    "gpus-per-task": "slurm.gpus_per_node",
    "ntasks": "slurm.tasks_per_node",
    "ntasks-per-node": "slurm.tasks_per_node",
    "ntasks-per-gpu": "slurm.gpus_per_node",
    "cpus-per-task": "slurm.cpus_per_rank",
    "cpus-per-gpu": "slurm.cpus_per_rank",
    "time": "slurm.time",
    "partition": "slurm.partition",
    "account": "slurm.account",
    "signal": "slurm.warning_seconds",
    "no-requeue": "slurm.max_restarts",
    "array": None,
    "chdir": None,
    "open-mode": None,
    "output": None,
    "wrap": None,
}


def limit_seconds(time: str) -> int:
    """A time limit, read as Slurm reads it."""
    if not re.fullmatch(r"([0-9]{1,3}-)?[0-9]{1,6}(:[0-9]{1,2}){0,2}", time):
        raise ValueError(f"{time!r} is not a time limit. Write 12:00:00, or 2-00:00:00 for two days.")
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _check_time(time: str) -> str:
    if not 60 <= limit_seconds(time) <= 365 * 86_400:
        raise ValueError(f"{time} is not between a minute and a year. Write it as hours:minutes:seconds.")
    return time


def _check_word(word: str) -> str:
    if not word.strip() or not word.isprintable():
        raise ValueError(f"{word!r} must be one line of text, and not empty.")
    return word


def _check_flag(flag: str) -> str:
    if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", flag)):
        raise ValueError(f"{flag!r} is not one long option. Write --name or --name=value, as in --qos=high.")
    if match[1] in RESERVED_FLAGS:
        setting = RESERVED_FLAGS[match[1]]
        remedy = f"Use {setting}." if setting else "Leave it out."
        raise ValueError(f"--{match[1]} would contradict the batch script. {remedy}")
    return flag


def _check_shell(lines: str) -> str:
    if re.search(r"[\0\r]", lines):
        raise ValueError(f"{lines!r} holds a NUL or a carriage return, which sbatch refuses.")
    return lines


Word = Annotated[str, Field(max_length=1000), AfterValidator(_check_word)]
Flag = Annotated[Word, AfterValidator(_check_flag)]
Shell = Annotated[str, AfterValidator(_check_shell)]


class SlurmConfig(Section):
    nodes: Count = Field(default=1, le=16_384)
    """Nodes in the job."""
    gpus_per_node: Whole = Field(default=1, le=256)
    """GPUs on each node, with one rank for each. 0 trains on CPUs."""
    tasks_per_node: Count | None = Field(default=None, le=256)
    """Ranks on each node when `gpus_per_node` is 0. Default: 1."""
    cpus_per_rank: Count | None = Field(default=None, le=1024)
    """CPUs for each rank. Default: 4 with GPUs, otherwise 1."""
    time: Annotated[str, AfterValidator(_check_time)] = "12:00:00"
    """Time limit of each turn in the queue, in Slurm's notation, such as `12:00:00` or `2-00:00:00`."""
    partition: Word | None = None
    """Default: the cluster's."""
    account: Word | None = None
    """The account to charge. Default: the user's."""
    setup: Annotated[list[Shell], OneOrMany] = Field(default=[], max_length=1000)
    """Lines of bash that run before the ranks start, such as `module load cuda`."""
    flags: Annotated[list[Flag], OneOrMany] = Field(default=[], max_length=100)
    """More options for sbatch, each as `--name` or `--name=value`."""
    launcher: Annotated[Literal["srun", "torchrun"], AnyCase] = "srun"
    """`srun` starts one task for each rank; `torchrun` one for each node, which starts that node's ranks."""
    warning_seconds: Count | None = Field(default=None, le=65_535)
    """How long before the limit the job saves and requeues. Default: 300, at most a quarter of `time`."""
    max_restarts: Whole = Field(default=3, le=1000)
    """How often in a row a job that wrote no new checkpoint is started again."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.gpus_per_node and self.tasks_per_node not in (None, self.gpus_per_node):
            raise SettingError(
                "slurm.tasks_per_node",
                f"a node runs one rank for each of its slurm.gpus_per_node={self.gpus_per_node}. "
                "Leave this out, or set slurm.gpus_per_node=0 to train on CPUs.",
            )
        if self.warning >= limit_seconds(self.time):
            raise SettingError("slurm.warning_seconds", f"must be shorter than slurm.time={self.time}.")
        return self

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or self.tasks_per_node or 1

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def rank_cpus(self) -> int:
        return self.cpus_per_rank or (CPUS_PER_GPU if self.gpus_per_node else 1)

    @property
    def ranks_per_task(self) -> int:
        return self.ranks_per_node if self.launcher == "torchrun" else 1

    @property
    def task_cpus(self) -> int:
        return self.rank_cpus * self.ranks_per_task

    @property
    def warning(self) -> int:
        return self.warning_seconds or min(LONGEST_DEFAULT_WARNING, limit_seconds(self.time) // 4)
