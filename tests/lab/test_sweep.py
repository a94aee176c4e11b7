import json
import os
import signal
import time

import pytest

from normstack.analysis.report.comparison import Comparison
from normstack.analysis.report.runs import read_runs
from normstack.launch.sweep_local import slots
from tests.commands import lines, run, start


def states(folder):
    return {path.parent.name: json.loads(path.read_text())["state"] for path in folder.glob("*/run.json")}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/**/*")}


def test_a_sweep_runs_plugins_and_records_a_divergence(swept):
    _, folder, output = swept
    assert "5 runs: 4 finished, 1 diverged." in output
    assert states(folder)["bursting-2-lr0.03-seed0"] == "diverged"
    assert len(lines(folder / "bursting-2-lr0.03-seed0" / "metrics.jsonl")) == 1
    first = {
        name: lines(folder / f"learned-2-{name}" / "metrics.jsonl")[0]["loss"]
        for name in ("lr0.03-seed0", "lr1e-06-seed0", "lr0.03-seed1")
    }
    assert first["lr0.03-seed0"] == first["lr1e-06-seed0"] != first["lr0.03-seed1"]


def test_ended_runs_are_never_touched_again(swept):
    arguments, folder, _ = swept
    before = snapshot(folder)
    assert "4 finished, 1 diverged" in run(*arguments)
    assert "optim.warmup_steps 4 -> 2" in run(*arguments, "optim.warmup_steps=2", status=2)
    assert snapshot(folder) == before


def hold_in_the_third_step():
    from normstack.training.metrics import Metrics
    from normstack.training.stopping import stop_requested

    write = Metrics.write

    def write_and_wait(self, line):
        write(self, line)
        while line["step"] == 3 and not stop_requested():
            time.sleep(0.01)

    Metrics.write = write_and_wait


@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_a_stopped_sweep_resumes_to_the_same_result(swept, tmp_path, send):
    arguments, unbroken, _ = swept
    grid = "sweep.vary={model.scheme: learned, optim.lr: 0.03, run.seed: [0, 1]}"
    arguments = [*arguments[:2], f"run.dir={tmp_path}", grid, "--jobs", 1]
    metrics = tmp_path / "learned-2-lr0.03-seed0" / "metrics.jsonl"
    job = start(*arguments, before=hold_in_the_third_step)
    job.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") == 3)
    send(job.pid, signal.SIGINT)
    assert "1 stopped, 1 not started" in job.expect(75)
    assert not job.processes()
    assert "2 finished" in run(*arguments)
    expected = lines(unbroken / metrics.parent.name / "metrics.jsonl")
    assert [line["loss"] for line in lines(metrics)] == [line["loss"] for line in expected]


def crash_with_seed_0():
    from normstack.training import loop

    train = loop.train
    loop.train = lambda config, world: train(config, world) if config.run.seed else 1 / 0


def test_a_crash_spares_the_other_runs_whatever_their_ranks(swept, tmp_path):
    grid = "sweep.vary={run.seed: [0, 1]}"
    settings = [f"run.dir={tmp_path}", grid, "launch.procs=null", "parallel.pipeline=2", "--jobs", 1]
    output = run(*swept[0][:2], *settings, status=1, before=crash_with_seed_0)
    log = tmp_path / "deepnorm-2-lr0.003-seed0" / "train.log"
    assert str(log) in output
    assert "ZeroDivisionError" in log.read_text()
    assert states(tmp_path) == {"deepnorm-2-lr0.003-seed1": "finished"}


def test_a_dry_run_shows_the_array_and_writes_nothing(swept, tmp_path):
    output = run(*swept[0][:2], f"run.dir={tmp_path / 'a b'}", "--slurm", "--dry-run", "--jobs", 3)
    assert "#SBATCH --array=0-4%3\n" in output
    assert f"sweep-task '{tmp_path}/a b/slurm/1'\n" in output
    assert not list(tmp_path.iterdir())


def test_runs_get_gpus_of_their_own(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    found = slots(["4", "5", "6", "7", "9"], 16, ranks=2, jobs=None, runs=9)
    assert found == [{"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": pair} for pair in ("4,5", "6,7")]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots(["0", "1"], 4, 1, 3, 9)] == ["0", "1", "0"]
    assert slots([], 8, 1, None, 2) == [{"OMP_NUM_THREADS": "4"}] * 2


def test_a_ramp_to_an_absurd_rate_finds_a_limit(swept, tmp_path):
    settings = ["sweep.vary={optim.lr: 6}", "sweep.max_lr_test=true", "train.steps=12"]
    run(*swept[0][:2], f"run.dir={tmp_path}", *settings)
    ((ramp, limit),) = Comparison(*read_runs([tmp_path])).limits.items()
    assert ramp.metrics["lr"][:3] == pytest.approx([0.5, 1.0, 1.5])
    assert limit.ending == "spike"
    assert 0 < limit.lr < 6
