"""The figures in docs/long-runs.md: `pytest -s tests/training/measure_long_runs.py`."""

import statistics
import subprocess
import sys
import time

from tests.commands import lines
from tests.training.runs import assert_same_run, logged_steps
from tests.training.test_resume import kill_at_random


def test_a_hundred_kills(train, tiny_config, tmp_path):
    settings = ["launch.procs=2", "train.steps=600", "train.checkpoint_every=2", "train.keep_last=1"]
    train(*settings, name="unbroken")
    kill_at_random(tiny_config, tmp_path / "run", settings, kills=100, seed=1)
    train(*settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_pause_and_restart(tmp_path):
    command = [sys.executable, "-m", "normstack", "train", "125m", f"run.dir={tmp_path}", "data.seq_len=64"]
    command += ["data.sources=builtin:stdlib", "train.global_batch=4", "train.checkpoint_every=8"]
    command += ["train.diagnose_every=0", "train.eval_every=0", "train.keep_last=1"]
    command += ["model.scheme=deepnorm", "optim.name=adamw"]
    subprocess.run([*command, "train.steps=26"], check=True)
    seconds = {line["step"]: 4 * 64 / line["tokens_per_s"] for line in lines(tmp_path / "metrics.jsonl")}
    usual = statistics.median(seconds.values())
    print(
        f"a step takes {usual:.2f} s; after a save", [f"+{seconds[step] - usual:.2f}" for step in (9, 17, 25)]
    )
    began = time.monotonic()
    with subprocess.Popen([*command, "train.steps=27"]) as job:
        while logged_steps(tmp_path) < 27 and job.poll() is None:
            time.sleep(0.05)
        print(f"from the command to the end of its first step: {time.monotonic() - began:.1f} s")
    assert job.returncode == 0
