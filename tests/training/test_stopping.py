import re
import signal
import time
from functools import partial

import pytest

from tests import commands
from tests.training import faults
from tests.training.runs import column, saved_steps

pytestmark = pytest.mark.skipif(commands.ON_GPU, reason="plants faults, which reach forked ranks only")


def plant(action, others_take):
    faults.at_step(3, action, rank=1)
    for rank in (0, 2):
        faults.at_step(3, partial(time.sleep, others_take), rank)


@pytest.fixture
def disturbed(tiny_config, tmp_path):
    """Runs three ranks, of which rank 1 does `action` as step 3 begins."""

    def run(action, status, *settings, others_take=0):
        settings = [f"run.dir={tmp_path}", "launch.procs=3", "train.steps=10000", *settings]
        job = commands.start("train", tiny_config, *settings, before=partial(plant, action, others_take))
        output = job.expect(status)
        assert job.processes() == []
        return output

    return run


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (faults.send_self, signal.SIGUSR1),
        (faults.send_self, signal.SIGTERM),
        (faults.send_launcher, signal.SIGTERM),
        (faults.send_launcher, signal.SIGUSR1),
        (faults.send_everyone_twice, signal.SIGINT),
    ],
)
def test_a_signal_to_anyone_saves_and_exits_75(disturbed, tmp_path, send, number):
    output = disturbed(partial(send, number), 75)
    assert output.count("Stopped on request") == 1
    assert saved_steps(tmp_path)[-1] == column(tmp_path, "step")[-1] >= 3


def test_a_dead_rank_ends_the_job_and_is_named(disturbed):
    assert "rank 1 was killed by SIGKILL" in disturbed(faults.die, 1)


def test_a_crash_is_shown_once(disturbed):
    output = disturbed(partial(int, "not a number"), 1)
    assert "rank 1 crashed" in output
    assert output.count("Traceback") == 1


@pytest.mark.parametrize(
    ("action", "verdict", "places"),
    [
        (
            partial(faults.send_self, signal.SIGSTOP),
            "no answer from rank 1: dead or frozen.",
            {0: "_step", 2: "_step"},
        ),
        (faults.hang, "the job was waiting for rank 1.", {0: "_step", 1: "hang", 2: "_step"}),
    ],
)
def test_a_frozen_rank_ends_the_job_with_its_name_and_the_stacks(disturbed, action, verdict, places):
    # The others come to their last meeting a slow step later, and so time out after rank 1.
    output = disturbed(action, 1, "launch.timeout=12", others_take=4.5)
    verdicts = re.findall(r"^rank \d: ((?:no answer|the job|all ranks) .*)$", output, re.MULTILINE)
    assert set(verdicts) == {verdict}, output
    calls = re.findall(r'^rank (\d):   File "[^"]+", line \d+ in (\S+)$', output, re.MULTILINE)
    assert {(str(rank), place) for rank, place in places.items()} <= set(calls), output
    assert len(calls) == output.count('File "'), output
