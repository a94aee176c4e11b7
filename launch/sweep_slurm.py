"""Runs a sweep as a Slurm array. Each task is a job as `normstack submit` would queue it."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from normstack.configs.errors import ExitStatus, InputError
from normstack.configs.schema import Config
from normstack.launch.slurm import NORMSTACK, batch_script, submit_script
from normstack.launch.slurm_job import run_attempt
from normstack.launch.slurm_submission import Submission


def array_script(runs: Sequence[Config], array: Submission, jobs: int | None) -> str:
    tasks = f"--array=0-{len(runs) - 1}" + (f"%{jobs}" if jobs else "")
    command = [*NORMSTACK, "sweep-task", str(array.path)]
    return batch_script(runs[0].slurm, runs[0].run.dir.parent.name, command, [tasks])


def submit_array(folder: Path, runs: Sequence[Config], jobs: int | None) -> tuple[str, Path]:
    """The job's id, and the folder with its script, its logs and each task's frozen config."""
    array = Submission.create(folder)
    try:
        for number, config in enumerate(runs):
            task = Submission(array.path / str(number))
            task.path.mkdir()
            task.freeze(config)
        return submit_script(array_script(runs, array, jobs), array.path, "%a/job.log"), array.path
    except (InputError, OSError):
        shutil.rmtree(array.path)
        raise


def run_task(array: Path) -> ExitStatus:
    return run_attempt(Submission(array / os.environ["SLURM_ARRAY_TASK_ID"]))
