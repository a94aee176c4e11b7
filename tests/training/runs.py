"""Reading what a run has left in its folder."""

import json
from collections import defaultdict

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from normstack.parallel.checkpoint_folder import checkpoints_in
from normstack.parallel.checkpoint_tensors import TensorReader
from tests.commands import lines

REPEATABLE = ("step", "loss", "grad_norm", "lr", "tokens", "val_loss", "skipped")


def curve(run):
    return [{key: line[key] for key in REPEATABLE if key in line} for line in lines(run / "metrics.jsonl")]


def column(run, key):
    return [line[key] for line in curve(run) if key in line]


def logged_steps(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def saved_steps(run):
    return list(checkpoints_in(run / "checkpoints"))


def record(run):
    return json.loads((run / "run.json").read_text())


def tensors(run, step):
    reader = TensorReader(run / "checkpoints" / f"step-{step}")
    kinds = ("weight", "exp_avg", "exp_avg_sq")
    return {(name, kind): reader.whole(name, kind) for name in reader.index for kind in kinds}


def board_steps(run):
    """Steps by tag, from the raw event files: TensorBoard's own readers would hide repeats."""
    steps = defaultdict(list)
    for path in (run / "tensorboard").iterdir():
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                steps[value.tag].append(event.step)
    return {tag: sorted(found) for tag, found in steps.items()}


def assert_same_run(run, unbroken):
    """Bit for bit, and each step logged once."""
    assert curve(run) == curve(unbroken)
    assert lines(run / "diagnostics.jsonl") == lines(unbroken / "diagnostics.jsonl")
    assert board_steps(run)["loss/train"] == column(unbroken, "step")
    last = saved_steps(unbroken)[-1]
    found, expected = tensors(run, last), tensors(unbroken, last)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in expected)
