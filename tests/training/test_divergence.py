import math
from functools import partial

import pytest

from normstack.configs.schema import StabilityConfig
from normstack.training.stability import Stability
from normstack.training.state import Health, RunState
from tests import commands
from tests.training import faults
from tests.training.runs import column, curve, record, saved_steps, tensors

plants_faults = pytest.mark.skipif(commands.ON_GPU, reason="plants faults, which reach forked ranks only")
STEP_7 = 6 * 6  # its first sample


def diverges_at(losses, **settings):
    stability = Stability(StabilityConfig(**settings), Health())
    for step, loss in enumerate(losses, start=1):
        stability.observe(step, 0, loss, 1.0)
        if stability.has_diverged:
            return stability.health.trouble.step, step
    return None


def test_the_rule_of_divergence():
    assert diverges_at([3.0] * 10 + [3.9] * 2000) is None
    assert diverges_at(([3.0] * 200 + [1e9] + [5.0] * 100) * 3) is None
    assert diverges_at([3.0] * 10 + [6.0] * 200) == (11, 110)
    assert diverges_at([3.0] * 10 + [1e9] * 200) == (11, 20)
    assert diverges_at([3.0] * 10 + [math.nan]) == (11, 11)
    assert diverges_at([3.0] * 10 + [math.nan] * 20, skip_spikes=5) == (11, 20)


def test_left_out_samples_are_stepped_over():
    starts = RunState(next_sample=4, left_out=[(12, 20), (8, 12), (28, 32)]).batch_starts(4)
    assert [next(starts) for _ in range(4)] == [4, 20, 24, 32]


@plants_faults
@pytest.mark.parametrize(
    "layout", ["launch.procs=1", "launch.procs=4 parallel.pipeline=2 train.precision=bf16"]
)
@pytest.mark.parametrize(("direction", "words"), [("forward", "output"), ("backward", "gradient")])
def test_a_value_that_is_not_finite_is_traced_to_its_block(train, tmp_path, layout, direction, words):
    fault = partial(faults.poison, [STEP_7], 2, **{direction: math.nan})
    output = train(*layout.split(), "train.checkpoint_every=1", before=fault, status=3)
    assert f"Trouble began at step 7, in block 2, whose {words} was the first" in output
    run = tmp_path / "run"
    assert (saved_steps(run)[-1], record(run)["state"], column(run, "grad_norm")[-1]) == (6, "diverged", None)


def test_a_wild_learning_rate_diverges(train, tmp_path):
    output = train("optim.lr=30", "train.steps=200", status=3)
    assert "Trouble began at step 2, in block" in output
    run = tmp_path / "run"
    assert all(value.isfinite().all() for step in saved_steps(run) for value in tensors(run, step).values())


@plants_faults
def test_weights_that_overflow_are_not_saved(train, tmp_path):
    assert "weights that are not finite" in train(before=partial(faults.overflow_weights_at, 8), status=3)
    assert saved_steps(tmp_path / "run") == [4]


@plants_faults
def test_spikes_are_skipped_only_on_request(train, tmp_path):
    spike = partial(faults.poison, [24 * 6], 1, backward=1e4)
    train("train.steps=28", before=spike, name="plain")
    assert column(tmp_path / "plain", "skipped") == []
    settings = ["train.steps=28", "train.checkpoint_every=1", "train.keep_last=9", "stability.skip_spikes=10"]
    assert "step 25: update dropped" in train(*settings, before=spike)
    run = tmp_path / "run"
    assert [line["step"] for line in curve(run) if "skipped" in line] == [25]
    before, after = tensors(run, 24), tensors(run, 25)
    assert all(before[key].equal(after[key]) for key in before)
    train(*settings, f"run.start_from={run}/checkpoints/step-25", name="branch")
    assert curve(tmp_path / "branch") == curve(run)[25:]


@plants_faults
def test_a_rollback_leaves_out_the_batches_at_fault(train, tmp_path, unbroken):
    fault = partial(faults.poison, [STEP_7], 2, forward=math.nan)
    assert "Rolling back to step 4, without samples 24 to 41" in train("stability.rollbacks=1", before=fault)
    run = tmp_path / "run"
    assert column(run, "step") == list(range(1, 13))
    assert curve(run)[:4] == curve(unbroken)[:4]
    assert [event["event"] for event in record(run)["history"]] == ["start", "rollback", "finished"]
    train(f"run.start_from={run}/checkpoints/step-8", name="branch")
    assert curve(tmp_path / "branch") == curve(run)[8:]
    always = partial(faults.poison, range(STEP_7, 10**6), 2, forward=math.nan)
    assert train("stability.rollbacks=2", before=always, name="hopeless", status=3).count("Rolling back") == 2
