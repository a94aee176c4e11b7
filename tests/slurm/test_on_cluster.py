"""Whole jobs on a real Slurm. They mostly wait, so they run side by side, and thereby share both nodes."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest

from tests.slurm.jobs import STEPS, TinyJob

EXAMPLES = files("normstack.launch") / "examples"
AWKWARD = """a b'c"d $(touch hit) `touch hit` $$ ${local_rank} %j #;é\nnext"""
EVERY_STEP = list(range(1, STEPS + 1))
ONE_CPU_RANK = {"gpus_per_node": 0}
# A save in the background might still be under way two tiny steps later.
SAVE_AT_ONCE = """
from normstack.training.checkpoints import Checkpoints
start_saving = Checkpoints.save
Checkpoints.save = lambda self, *arguments: (start_saving(self, *arguments), self.finish())
"""


def srun_job_outlives_the_time_limit_and_a_killed_rank(job):
    job.run = job.folder / AWKWARD
    comment = r"""two "words" it's \ # $HOME"""
    slurm = {"nodes": 2, "time": "10:00:00", "warning_seconds": 5 * 3600, "flags": f"--comment={comment}"}
    slurm |= {"setup": 'echo "set up in $PWD"', "partition": "main"}
    job.configure(holds={0: 3, 1: 7}, on_load=SAVE_AT_ONCE, slurm=slurm)
    job.submit()
    assert job.cluster.output("squeue", "-h", "-j", job.id, "-o", "%k") == comment
    job.config.write_text("train: {steps: 1}")
    job.plugin.write_text("raise SystemExit('this is not the frozen plug-in')")

    job.held_ranks(0, 2)
    job.set_time_limit(4 * 60)  # brings the limit nearer than the warning
    job.wait_for(lambda: job.fields["Restarts"] == "1")
    job.set_time_limit(10 * 60)

    frozen, killed = job.held_ranks(1, 2)
    job.kill("STOP", frozen)
    job.kill("KILL", killed)
    job.expect_end("COMPLETED", restarts=2, status=0)
    assert not job.is_alive(frozen)
    assert job.history == [("start", 0), ("stopped", 3), ("start", 3), ("start", 5), ("finished", STEPS)]
    assert job.logged_steps == EVERY_STEP
    assert job.log.count(f"set up in {job.folder}\n") == 3
    assert "The run crashed" in job.log
    assert not list(job.folder.rglob("hit"))


def torchrun_job_finishes_a_slow_save_and_continues(job):
    job.run = job.folder / f"back\\slash {AWKWARD}"
    slurm = {"nodes": 2, "gpus_per_node": 2, "launcher": "torchrun"}
    job.configure(holds={0: 3}, seconds_to_stop=35, slurm=slurm, parallel={"tensor": 2})  # torchrun allows 30
    job.submit()
    job.held_ranks(0, 4)
    job.cluster.output("scancel", "--signal=USR1", job.id)
    job.expect_end("COMPLETED", restarts=1, status=0)
    assert job.history == [("start", 0), ("stopped", 3), ("start", 3), ("finished", STEPS)]
    assert job.logged_steps == EVERY_STEP
    assert "tensor 2 x pipeline 1 x data 2" in job.log


def cancelled_job_saves_and_stays_cancelled(job):
    job.configure(holds={0: 3}, seconds_to_stop=3, slurm={"gpus_per_node": 0, "tasks_per_node": 2})
    job.submit()
    ranks = job.held_ranks(0, 2)
    sockets = job.cluster.output("ss", "--listening", "--tcp", "--numeric", "--processes").splitlines()
    addresses = [line.split()[3] for line in sockets if any(f"pid={pid}," in line for pid in ranks)]
    assert addresses and all(address.startswith("127.0.0.1:") for address in addresses), sockets
    job.cluster.output("scancel", job.id)
    job.expect_end("CANCELLED", restarts=0)
    assert (job.record["state"], job.record["checkpoint"]) == ("stopped", 3)
    assert "The job was cancelled" in job.log
    assert not any(map(job.is_alive, ranks))


def diverged_job_ends(job):
    job.configure(optim={"lr": 1e30, "warmup_steps": 0}, slurm=ONE_CPU_RANK | {"launcher": "torchrun"})
    job.submit()
    job.expect_end("FAILED", restarts=0, status=3)
    assert "Diverged at step" in job.log


def refused_job_ends_though_torchrun_hides_the_status(job):
    job.configure(on_load="raise ValueError('not here')", slurm=ONE_CPU_RANK | {"launcher": "torchrun"})
    job.submit()
    job.expect_end("FAILED", restarts=0, status=2)
    assert "not here" in job.log


def crashing_job_gives_up_whatever_an_old_record_says(job):
    job.run.mkdir()
    old = {"format": 1, "state": "finished", "history": [{"event": "finished", "step": 4}]}
    (job.run / "run.json").write_text(json.dumps(old))
    job.configure(on_load="os._exit(9)", slurm=ONE_CPU_RANK | {"max_restarts": 2})
    job.submit()
    job.expect_end("FAILED", restarts=2, status=1)
    assert job.log.count("The run crashed (status 9)") == 3
    assert "Giving up" in job.log


def job_that_overruns_its_limit_is_requeued(job):
    deaf_then_refused = """
assert attempt == 0
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
(marks / "held-0-0-0").touch()
while "Requeueing" not in (run / "slurm/1/job.log").read_text():
    time.sleep(0.2)
os._exit(1)
"""
    job.configure(on_load=deaf_then_refused, slurm=ONE_CPU_RANK)
    job.submit()
    job.held_ranks(0, 1)
    job.set_time_limit(1)
    job.wait_for(lambda: job.fields["Restarts"] == "1")
    job.set_time_limit(600)
    job.expect_end("FAILED", restarts=1, status=2)
    assert "DUE TO TIME LIMIT" in job.log


def job_that_slurm_refuses_leaves_no_submission(job):
    job.configure(plugins=[], model={"layers": 2}, slurm={"partition": "absent"})
    done = job.cluster.run("normstack", "submit", job.config)
    assert done.returncode == 2
    assert "invalid partition" in done.stderr and "Traceback" not in done.stderr
    assert not list(job.run.glob("slurm/*"))


def srun_example_requeues(job):
    job.configure(holds={0: 3})
    job.sbatch("--ntasks-per-node=1", "--gpus-per-node=1", EXAMPLES / "train_srun.sbatch", job.config)
    _stop_and_continue(job)


def torchrun_example_requeues(job):
    job.run = job.folder / AWKWARD
    job.configure(holds={0: 3})
    job.sbatch("--gpus-per-node=1", "-c2", EXAMPLES / "train_torchrun.sbatch", job.run, job.config)
    _stop_and_continue(job)


def _stop_and_continue(job):
    job.held_ranks(0, 2)
    job.cluster.output("scancel", "--signal=USR1", job.id)
    job.expect_end("COMPLETED", restarts=1, status=0)
    assert job.history == [("start", 0), ("stopped", 3), ("start", 3), ("finished", STEPS)]
    assert job.logged_steps == EVERY_STEP


SCENARIOS = [
    job_that_slurm_refuses_leaves_no_submission,
    refused_job_ends_though_torchrun_hides_the_status,
    diverged_job_ends,
    cancelled_job_saves_and_stays_cancelled,
    crashing_job_gives_up_whatever_an_old_record_says,
    job_that_overruns_its_limit_is_requeued,
    srun_example_requeues,
    torchrun_example_requeues,
    torchrun_job_finishes_a_slow_save_and_continues,
    srun_job_outlives_the_time_limit_and_a_killed_rank,
]


@pytest.fixture(scope="module")
def outcomes(request, cluster, tiny_corpus, tmp_path_factory):
    """Starts every selected scenario at once."""
    selected = [
        item.callspec.params["scenario"] for item in request.session.items if "outcomes" in item.fixturenames
    ]
    threads = ThreadPoolExecutor(len(selected))
    yield {
        scenario: threads.submit(scenario, TinyJob(cluster, tmp_path_factory.mktemp("job"), tiny_corpus))
        for scenario in selected
    }
    threads.shutdown(wait=False)  # after an interrupt, the rest fail as soon as the cluster is gone


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_job(scenario, outcomes):
    outcomes[scenario].result()
