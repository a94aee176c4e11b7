"""The installed command, in real interpreters."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.commands import lines

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    environment = (
        os.environ | {"NORMSTACK_SHARE_GPU": "1", "GLOO_SOCKET_IFNAME": "lo"} | options.pop("env", {})
    )
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment, **options)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--help", 0, "train"),
        ("train --help", 0, "CONFIG"),
        ("train demo model.layer=3", 2, "command line: model.layer: no such setting. Did you mean 'layers'?"),
        ("train demo model.scheme=depnorm", 2, "Did you mean 'deepnorm'?"),
        ("train demo parallel.tensor=2 launch.procs=3", 2, "needs a multiple of 2 ranks"),
        ("train demo data.sources=nowhere", 2, "nowhere"),
        ("train wide", 2, "data.sources"),
        ("plan demo --gpus 8 --device h10", 2, "Did you mean 'h100'?"),
    ],
)
def test_help_and_refusals_need_no_slow_import(tmp_path, arguments, status, words):
    result = python("-X", "importtime", "-m", "normstack", *arguments.split(), cwd=tmp_path)
    assert result.returncode == status
    assert words in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert not [line for line in result.stderr.splitlines() if line.endswith(" torch")]
    assert list(tmp_path.iterdir()) == []


def test_the_demo_learns_from_a_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "build", "runs", "data", "*.egg-info"),
    )
    built = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    environment = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert (
        str(tmp_path)
        in python("-c", "import normstack; print(normstack.__file__)", cwd=tmp_path, env=environment).stdout
    )

    result = python("-m", "normstack", "train", "demo", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("Preparing")] == []
    assert f"tensorboard --logdir {tmp_path}/runs/demo/tensorboard" in result.stdout
    logged = lines(tmp_path / "runs/demo/metrics.jsonl")
    assert logged[0]["loss"] - logged[-1]["val_loss"] >= 3


def test_torchrun_gives_the_losses_of_own_ranks(tiny_config, tmp_path):
    settings = ["train", tiny_config, "train.steps=3", "parallel.tensor=2"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    external = python(*torchrun, "-m", "normstack", *settings, f"run.dir={tmp_path}/a")
    own = python("-m", "normstack", *settings, f"run.dir={tmp_path}/b", "launch.procs=2")
    assert external.returncode == 0, external.stderr
    assert (own.returncode, own.stderr) == (0, "")
    found, expected = ([line["loss"] for line in lines(tmp_path / name / "metrics.jsonl")] for name in "ab")
    assert found == pytest.approx(expected, rel=1e-6)
