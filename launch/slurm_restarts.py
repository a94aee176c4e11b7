"""The rule that says whether a job goes back into the queue."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from normstack.configs.errors import ExitStatus

_RECORDED_ENDINGS = {
    "finished": ExitStatus.FINISHED,
    "diverged": ExitStatus.DIVERGED,
    "stopped": ExitStatus.STOPPED,
}
_FINAL_ENDINGS = {
    ExitStatus.FINISHED: "The run has finished.",
    ExitStatus.DIVERGED: "The run diverged, so the job ends.",
    ExitStatus.BAD_INPUT: "The run was refused for the reason above, so the job ends.",
}


@dataclass(frozen=True)
class Attempt:
    """One turn of a job: srun's status, and the run's record as it stood before and after."""

    status: int
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def ending(self) -> ExitStatus:
        """The record outranks the status, which a rank that is killed on its way out can spoil."""
        if self.status == ExitStatus.BAD_INPUT:
            return ExitStatus.BAD_INPUT  # any change to the record is then another job's
        is_fresh = self.after.get("history") != self.before.get("history")
        if is_fresh and self.after.get("state") in _RECORDED_ENDINGS:
            return _RECORDED_ENDINGS[self.after["state"]]
        return ExitStatus(self.status) if self.status in _RECORDED_ENDINGS.values() else ExitStatus.CRASHED

    @property
    def has_progressed(self) -> bool:
        return (self.after.get("checkpoint") or 0) > (self.before.get("checkpoint") or 0)


class Decision(NamedTuple):
    requeue: bool
    attempts_without_progress: int
    reason: str


def decide(attempt: Attempt, is_taken_away: bool, idle_attempts: int, max_restarts: int) -> Decision:
    """`idle_attempts` came before this one, in a row. A cancel or an outside requeue takes a job away."""
    if attempt.has_progressed:
        idle_attempts = 0
    if attempt.ending in _FINAL_ENDINGS:
        return Decision(False, idle_attempts, _FINAL_ENDINGS[attempt.ending])
    if is_taken_away:
        return Decision(False, idle_attempts, "The job was cancelled, or Slurm has requeued it already.")
    # Stops count too, or a time limit that start-up uses up would requeue for ever.
    idle_attempts += not attempt.has_progressed
    happened = "stopped" if attempt.ending == ExitStatus.STOPPED else f"crashed (status {attempt.status})"
    if idle_attempts > max_restarts:
        return Decision(
            False,
            idle_attempts,
            f"The run {happened} with no new checkpoint. Giving up: slurm.max_restarts={max_restarts}.",
        )
    tally = f" with no new checkpoint (restart {idle_attempts} of {max_restarts})" if idle_attempts else ""
    return Decision(True, idle_attempts, f"The run {happened}{tally}. Requeueing the job.")
