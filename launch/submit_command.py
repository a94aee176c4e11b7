"""`normstack submit`, and the two hidden commands that a submitted job runs."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normstack.configs.errors import InputError, SettingError
from normstack.launch.arguments import ConfigArgument, Overrides, checked_config

if TYPE_CHECKING:
    from normstack.configs.schema import Config
    from normstack.launch.slurm_submission import Submission


def submit(
    source: ConfigArgument,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script and queue nothing.")] = False,
) -> None:
    """Queue a run on Slurm. The job requeues itself until the run is over."""
    from normstack.launch.slurm import LOG_NAME
    from normstack.launch.slurm_submission import Submission

    with checked_config(source, overrides) as config:
        check_job(config)
        if dry_run:
            print(_script(config, Submission.upcoming(config.run.dir)), end="")
            return
        try:
            job, submission = _queue(config)
        except OSError as error:
            raise SettingError("run.dir", f"cannot write {config.run.dir}: {error.strerror}.") from error
    print(f"Submitted job {job}. Its log will be {submission.path / LOG_NAME}")


def slurm_job(submission: Path) -> None:
    """Run one attempt of a submitted job, from its batch script."""
    from normstack.launch.slurm_job import run_attempt
    from normstack.launch.slurm_submission import Submission

    raise typer.Exit(run_attempt(Submission(submission)))


def slurm_node(ranks: int, config: Path) -> None:
    """Run torchrun on one node of a submitted job."""
    from normstack.launch.slurm_node import run_torchrun

    raise typer.Exit(run_torchrun(config, ranks))


def check_job(config: "Config") -> None:
    """Refuse now what the ranks would refuse after the wait in the queue."""
    from normstack.configs.layout import plan_layout
    from normstack.data_pipeline.corpus import open_corpus
    from normstack.training.continuation import check_continuation

    slurm = config.slurm
    try:
        plan_layout(config, slurm.ranks)
    except SettingError as error:
        per_node = "slurm.gpus_per_node" if slurm.gpus_per_node else "slurm.tasks_per_node"
        ranks = f"slurm.nodes={slurm.nodes} x {per_node}={slurm.ranks_per_node}"
        raise SettingError(error.key, f"{error.problem} In a job, {ranks} replaces launch.procs.") from error
    if config.train.kernels == "fused" and not slurm.gpus_per_node:
        raise SettingError("train.kernels", "fused needs a GPU, and slurm.gpus_per_node is 0. Use auto.")
    check_continuation(config, None)
    check_continuation(config, open_corpus(config.data))


def _queue(config: "Config") -> tuple[str, "Submission"]:
    from normstack.launch.slurm import submit_script
    from normstack.launch.slurm_submission import Submission

    submission = Submission.create(config.run.dir)
    try:
        submission.freeze(config)
        return submit_script(_script(config, submission), submission.path), submission
    except (InputError, OSError):
        shutil.rmtree(submission.path)
        raise


def _script(config: "Config", submission: "Submission") -> str:
    from normstack.launch.slurm import NORMSTACK, batch_script

    return batch_script(config.slurm, config.run.dir.name, [*NORMSTACK, "slurm-job", str(submission.path)])
