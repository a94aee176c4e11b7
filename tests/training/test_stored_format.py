"""A run folder in format 1, stopped at step 3 on two tensor-parallel ranks, must open in every release."""

import shutil
from pathlib import Path

import pytest

from normstack.configs.loader import load_config
from normstack.parallel.checkpoint_folder import read_manifest
from normstack.training.continuation import changes
from tests import commands
from tests.training.runs import board_steps, column


def test_a_format_1_run_continues_as_it_would_have(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_v1", tmp_path / "sample")
    run = folder / "run"
    settings = [f"run.dir={run}", f"data.sources={folder}/tokens", "launch.procs=1", "train.steps=6"]
    assert "Resuming from" in commands.run("train", run / "config.yaml", *settings, "parallel.tensor=1")
    assert column(run, "loss")[3:] == pytest.approx([3.1603318, 3.4443104, 3.0369215], rel=1e-5)
    assert column(run, "grad_norm")[3:] == pytest.approx([1.1135077, 1.4037951, 1.0834800], rel=1e-5)
    assert board_steps(run)["loss/train"] == [1, 2, 3, 4, 5, 6]


def test_a_setting_newer_than_the_checkpoint_is_reported_when_it_leaves_its_default():
    run = Path(__file__).parent / "format_v1/run"
    config = load_config(str(run / "config.yaml"), ["optim.gain_lr_ratio=0.5"])
    found = changes(config, read_manifest(run / "checkpoints/step-3"), ("optim.",))
    assert list(found.values()) == ["optim.gain_lr_ratio 1.0 -> 0.5"]
