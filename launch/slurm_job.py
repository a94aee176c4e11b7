"""What a submitted batch script runs: starts the ranks, passes on signals, and requeues the job."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from normstack.configs.errors import ExitStatus
from normstack.configs.loader import load_config
from normstack.configs.messages import say_aside
from normstack.configs.slurm import SlurmConfig
from normstack.launch.slurm import NORMSTACK, call_slurm
from normstack.launch.slurm_restarts import Attempt, decide
from normstack.launch.slurm_submission import Submission
from normstack.training.run_folder import RunFolder
from normstack.training.stopping import SIGNALS

# Once one task has left, the others get this long to say why before srun kills them.
GRACE_SECONDS = 15


def run_attempt(submission: Submission) -> ExitStatus:
    signals: SimpleQueue[int] = SimpleQueue()
    for number in SIGNALS:
        signal.signal(number, lambda received, _: signals.put(received))
    config, job = load_config(str(submission.config)), _job_id()
    folder = RunFolder(config.run.dir)
    before = folder.read_record()
    _say(f"Job {job}, attempt {int(os.environ.get('SLURM_RESTART_COUNT', 0)) + 1}, runs {submission.config}.")
    environment = {"OMP_NUM_THREADS": str(config.slurm.rank_cpus), **os.environ, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(srun_command(config.slurm, submission.config), env=environment) as srun:
        attempt = Attempt(_wait(srun, signals, job), before, folder.read_record())
        state = _job_state(job)
        is_taken_away = state not in ("RUNNING", "TIMEOUT")
        decision = decide(
            attempt, is_taken_away, submission.attempts_without_progress(), config.slurm.max_restarts
        )
        submission.record_attempts_without_progress(decision.attempts_without_progress)
        _say(decision.reason)
        if decision.requeue:
            call_slurm("scontrol", "requeue", job)
    return attempt.ending


def srun_command(slurm: SlurmConfig, config: Path) -> list[str]:
    task = ["train"] if slurm.launcher == "srun" else ["slurm-node", str(slurm.ranks_per_node)]
    return [
        "srun",
        f"--wait={GRACE_SECONDS}",
        "--kill-on-bad-exit=0",
        # Not every version and setting of Slurm hands these two from the job to its step.
        f"--cpus-per-task={slurm.task_cpus}",
        "--export=ALL",
        *NORMSTACK,
        *task,
        str(config),
    ]


def _job_id() -> str:
    """One task's plain id is also its array's, and requeueing that would restart every task."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]


def _wait(srun: "subprocess.Popen[bytes]", signals: SimpleQueue[int], job: str) -> int:
    while srun.poll() is None:
        with suppress(Empty):
            number = signals.get(timeout=0.2)
            srun.send_signal(signal.SIGUSR1)  # the one request that srun passes on to its tasks
            if number == signal.SIGTERM and _job_state(job) == "TIMEOUT":
                # Slurm will soon kill this process too, so the decision cannot wait for the ranks.
                return ExitStatus.STOPPED
    return srun.returncode


def _job_state(job: str) -> str:
    """While a job's processes live, Slurm shows any ending as COMPLETING, and only the reason tells."""
    answer = call_slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r")
    state, _, reason = answer.partition(" ")
    return "TIMEOUT" if (state, reason) == ("COMPLETING", "TimeLimit") else state


def _say(message: str) -> None:
    say_aside(f"normstack: {message}")
