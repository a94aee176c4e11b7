"""`normstack sweep`, and the hidden command that each task of its Slurm array runs."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normstack.configs.errors import ExitStatus, InputError
from normstack.configs.messages import say
from normstack.launch.arguments import Overrides
from normstack.launch.placement import external_placement

if TYPE_CHECKING:
    from normstack.configs.sweep import Sweep


def sweep(
    source: Annotated[
        str, typer.Argument(metavar="SWEEP", help="A YAML file, or a shipped sweep such as schemes.")
    ],
    overrides: Overrides = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Runs at once. Default: what the GPUs, or else the cores, have room for."),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Queue the runs as a Slurm array.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs and start nothing.")] = False,
) -> None:
    """Train every combination of some settings. The same command resumes."""
    from normstack.launch.sweep_folder import checked_sweep, record_sweep, tally, unfinished
    from normstack.launch.sweep_local import run_locally

    if external_placement():
        raise InputError("a sweep starts its own ranks. Run it without torchrun or srun, or with --slurm.")
    planned = checked_sweep(source, overrides or (), slurm)
    if dry_run:
        _show(planned, slurm, jobs)
        return
    record_sweep(planned)
    status = ExitStatus.FINISHED
    if runs := unfinished(planned):
        say(f"{planned.folder} has {tally(planned)}")
        if slurm:
            from normstack.launch.sweep_slurm import submit_array

            job, folder = submit_array(planned.folder, runs, jobs)
            say(f"Submitted array {job}. Task N's log will be {folder}/N/job.log")
            return
        status = run_locally(runs, jobs)
    say(tally(planned) + (" The same command resumes." if status else ""))
    say(f"To compare them: {shlex.join(['normstack', 'report', str(planned.folder), '--out', 'report'])}")
    raise typer.Exit(status)


def sweep_task(array: Path) -> None:
    """Run one attempt of one task of a sweep's array."""
    from normstack.launch.sweep_slurm import run_task

    raise typer.Exit(run_task(array))


def _show(planned: "Sweep", slurm: bool, jobs: int | None) -> None:
    from normstack.launch.slurm_submission import Submission
    from normstack.launch.sweep_folder import state_of, tally, unfinished
    from normstack.launch.sweep_slurm import array_script

    for config in planned.runs:
        model = config.model
        print(f"{config.run.dir.name}: width {model.width}, FFN {model.inner_width}, {state_of(config)}")
    print(tally(planned))
    if slurm and (runs := unfinished(planned)):
        print(f"\n{array_script(runs, Submission.upcoming(planned.folder), jobs)}", end="")
