import pytest

from normstack.configs.errors import ExitStatus
from normstack.launch.slurm_restarts import Attempt, decide


def record(state, events, checkpoint=None):
    return {"state": state, "history": [{"step": n} for n in range(events)], "checkpoint": checkpoint}


STOPPED_AT_10 = record("stopped", 2, 10)


@pytest.mark.parametrize(
    ("status", "before", "after", "ending"),
    [
        (0, {}, record("finished", 2, 8), ExitStatus.FINISHED),
        (137, {}, record("finished", 2, 8), ExitStatus.FINISHED),
        (1, STOPPED_AT_10, record("diverged", 4, 10), ExitStatus.DIVERGED),
        (3, STOPPED_AT_10, STOPPED_AT_10, ExitStatus.DIVERGED),
        (1, STOPPED_AT_10, record("stopped", 4, 20), ExitStatus.STOPPED),
        (75, {}, {}, ExitStatus.STOPPED),
        (1, STOPPED_AT_10, STOPPED_AT_10, ExitStatus.CRASHED),
        (1, record("finished", 2, 8), record("finished", 2, 8), ExitStatus.CRASHED),
        (139, STOPPED_AT_10, record("running", 3, 20), ExitStatus.CRASHED),
        (2, record("running", 1), STOPPED_AT_10, ExitStatus.BAD_INPUT),
    ],
)
def test_ending_trusts_only_this_attempts_record(status, before, after, ending):
    assert Attempt(status, before, after).ending == ending


@pytest.mark.parametrize(("status", "requeue"), [(0, False), (2, False), (3, False), (75, True), (1, True)])
def test_only_stops_and_crashes_requeue_and_never_after_a_cancel(status, requeue):
    attempt = Attempt(status, {}, {})
    assert decide(attempt, False, 0, 3).requeue == requeue
    assert not decide(attempt, True, 0, 3).requeue


def requeues(status, checkpoints, max_restarts):
    """The decisions after attempts that end with these newest checkpoints."""
    decisions, idle, before = [], 0, {}
    for checkpoint in checkpoints:
        after = record("running", len(decisions) + 1, checkpoint)
        decision = decide(Attempt(status, before, after), False, idle, max_restarts)
        decisions.append(decision.requeue)
        idle, before = decision.attempts_without_progress, after
    return decisions


@pytest.mark.parametrize("status", [1, 75])
def test_restarts_without_progress_are_capped_and_progress_renews_them(status):
    assert requeues(status, [None, None, None], 2) == [True, True, False]
    assert requeues(status, [None, None, 10, 10, 10, 10], 2) == [True] * 5 + [False]
    assert requeues(status, [10, 20, 30, 30], 0) == [True, True, True, False]


def test_slurms_own_requeue_uses_up_no_restart():
    assert decide(Attempt(75, {}, {}), True, 2, 3).attempts_without_progress == 2
