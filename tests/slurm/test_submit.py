"""The settings, the script and the frozen config. None of this needs Slurm."""

import subprocess
import sys
from pathlib import Path

import pytest

from normstack.configs.errors import InputError
from normstack.configs.loader import load_config, resolved_settings
from normstack.configs.slurm import SlurmConfig, limit_seconds
from normstack.launch.slurm import batch_script
from normstack.launch.slurm_submission import Submission
from normstack.launch.submit_command import submit

AWKWARD = """a  b'c"d $(touch hit) `touch hit` $HOME %j \\ #;é\nnext """ + "long words " * 10 + "end"


@pytest.fixture
def dry_run(tiny_config, tmp_path, capsys):
    def print_script(*overrides):
        submit(str(tiny_config), [f"run.dir={tmp_path / 'run'}", *overrides], dry_run=True)
        return capsys.readouterr().out

    return print_script


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH ")}


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("90", 5400), ("5:30", 330), ("12:00:00", 43_200), ("2-3", 183_600), ("1-0:30", 88_200)],
)
def test_time_is_read_as_slurm_reads_it(time, seconds):
    assert limit_seconds(time) == seconds


def test_default_warning_fits_a_short_limit():
    assert (SlurmConfig(time="12:00:00").warning, SlurmConfig(time="4").warning) == (300, 60)


@pytest.mark.parametrize(
    ("launcher", "tasks"),
    [
        ("srun", {"--ntasks-per-node=8", "--cpus-per-task=4"}),
        ("torchrun", {"--ntasks-per-node=1", "--cpus-per-task=32"}),
    ],
)
def test_dry_run_prints_the_settings_and_writes_nothing(dry_run, tmp_path, launcher, tasks):
    settings = "{nodes: 2, gpus_per_node: 8, time: 12:00:00, partition: gpu, account: lab, flags: --mem=0}"
    assert directives(dry_run(f"slurm={settings}", f"slurm.launcher={launcher}")) == tasks | {
        "--job-name=run",
        "--nodes=2",
        "--gpus-per-node=8",
        "--time=12:00:00",
        "--partition=gpu",
        "--account=lab",
        "--mem=0",
        "--signal=B:USR1@300",
        "--open-mode=append",
        "--requeue",
    }
    assert not list(tmp_path.iterdir())


def test_cpu_job_asks_for_no_gpu(dry_run):
    found = directives(dry_run("slurm.gpus_per_node=0", "slurm.tasks_per_node=3"))
    assert {"--ntasks-per-node=3", "--cpus-per-task=1"} <= found
    assert not any("gpu" in flag for flag in found)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["slurm.nodes=0"], "slurm.nodes"),
        (["slurm.time=12h"], "slurm.time.*not a time limit"),
        (["slurm.time=0"], "slurm.time.*between a minute"),
        (["slurm.time=5", "slurm.warning_seconds=300"], "slurm.warning_seconds.*shorter"),
        (["slurm.tasks_per_node=2"], "slurm.tasks_per_node.*gpus_per_node=0"),
        (["slurm.partition=a\ntouch hit"], "slurm.partition.*one line"),
        (["slurm.flags=--comment=a\ntouch hit"], "slurm.flags.*one line"),
        (["slurm.flags=--qos high"], "slurm.flags.*--name=value"),
        (["slurm.flags=--nodes=3"], "slurm.flags.*Use slurm.nodes"),
        (["slurm.setup=true\r\n"], "slurm.setup.*carriage return"),
        (["slurm.nodes=3", "parallel.tensor=2"], "not 3.*slurm.nodes=3 x slurm.gpus_per_node=1"),
        (["slurm.gpus_per_node=0", "train.kernels=fused"], "train.kernels.*needs a GPU"),
        (["data.sources=/no/such/corpus"], "/no/such/corpus"),
        (["run.start_from=/no/such/run"], "run.start_from.*not a checkpoint"),
    ],
)
def test_bad_input_is_refused_before_queueing(dry_run, overrides, message):
    with pytest.raises(InputError, match=message):
        dry_run(*overrides)


def test_submit_without_slurm_says_so_and_leaves_no_submission(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="sbatch is not on the PATH"):
        submit(str(tiny_config), [f"run.dir={tmp_path}"])
    assert not list(tmp_path.glob("slurm/*"))


def test_only_setup_lines_are_shell(tmp_path, monkeypatch):
    (folder := tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(folder)
    program = "import os, sys; print(ascii([os.getcwd(), os.environ['SUM'], sys.argv[1]]))"
    slurm = SlurmConfig(setup=["export SUM=$((1 + 2))"], account="$(touch hit)")
    script = batch_script(slurm, AWKWARD, [sys.executable, "-c", program, AWKWARD])
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (ascii([str(folder), "3", AWKWARD]) + "\n", "")
    assert not list(tmp_path.rglob("hit"))


def test_failing_setup_line_ends_the_script():
    script = batch_script(SlurmConfig(setup=["(exit 7)"]), "run", ["echo", "started"])
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "")


def test_each_submission_keeps_its_own_config_and_plugins(tmp_path):
    plugins = [tmp_path / name / "scheme.py" for name in "ab"]
    submitted = []
    for steps in (10, 20):
        for plugin in plugins:
            plugin.parent.mkdir(exist_ok=True)
            plugin.write_text(f"# {plugin.parent.name} {steps}")
        settings = [f"run.dir={tmp_path / AWKWARD}", f"slurm.setup={AWKWARD}", "slurm.nodes=2"]
        named = f"plugins=[{plugins[0]}, json, {plugins[1]}, {plugins[0]}]"
        config = load_config("demo", [*settings, named, f"train.steps={steps}"])
        submission = Submission.create(config.run.dir)
        submission.freeze(config)
        submitted.append((steps, config, submission))
    for steps, config, submission in submitted:
        frozen = load_config(str(submission.config))
        first, module, second = frozen.plugins
        assert [Path(first).read_text(), module, Path(second).read_text()] == [
            f"# a {steps}",
            "json",
            f"# b {steps}",
        ]
        assert resolved_settings(frozen) == resolved_settings(config) | {"plugins": frozen.plugins}


def test_job_of_one_rank_starts_no_local_ranks(tmp_path):
    submission = Submission.create(tmp_path)
    submission.freeze(load_config("demo", ["launch.procs=4"]))
    assert load_config(str(submission.config)).launch.procs == 1
