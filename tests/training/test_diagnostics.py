import math

import pytest
import torch

from normstack.training import stream_measures
from tests.commands import lines
from tests.training.runs import curve, tensors


def test_measures_on_known_shapes():
    axes = torch.eye(4)
    assert stream_measures.rms(torch.tensor([[3.0, 4.0]])) == pytest.approx(math.sqrt(12.5))
    assert stream_measures.angular_distance(axes, axes.roll(1, 0)) == pytest.approx(0.5)
    assert stream_measures.angular_distance(axes, axes + 1e-6 * axes.roll(1, 0)) == pytest.approx(
        1e-6 / math.pi
    )
    assert stream_measures.token_similarity(axes) == pytest.approx(0)
    assert stream_measures.token_similarity(torch.ones(5, 3)) == pytest.approx(1)
    assert stream_measures.effective_rank(7 * axes) == pytest.approx(4)
    assert stream_measures.effective_rank(torch.ones(5, 3)) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        "launch.procs=4 parallel.tensor=2 parallel.sequence=true parallel.pipeline=2 parallel.interleave=2",
        "launch.procs=4 parallel.tensor=2 parallel.zero=3",
    ],
)
def test_diagnostics_are_the_same_in_any_layout(train, tmp_path, layout):
    settings = ["model.scheme=siamese", "train.steps=2"]
    train(*settings, name="alone")
    train(*settings, *layout.split())
    found, expected = (lines(tmp_path / name / "diagnostics.jsonl")[-1] for name in ("run", "alone"))
    assert {"stream_rms_2", "attention_rms", "effective_rank", "update_ratio"} < expected["blocks"].keys()
    assert found["model_update"] == pytest.approx(expected["model_update"], rel=1e-4)
    assert found["blocks"] == {name: pytest.approx(row, rel=1e-4) for name, row in expected["blocks"].items()}


def test_gradient_and_update_figures_follow_from_the_checkpoints(train, tmp_path):
    train("train.steps=2", "train.checkpoint_every=1", "optim.clip=0.01")
    run = tmp_path / "run"
    first, second = tensors(run, 1), tensors(run, 2)
    blocks = lines(run / "diagnostics.jsonl")[-1]["blocks"]
    unclip = curve(run)[1]["grad_norm"] / 0.01
    for index in range(4):
        names = [
            name for name, kind in first if kind == "weight" and name.startswith(f"model.layers.{index}.")
        ]
        gradient = [(second[name, "exp_avg"] - 0.9 * first[name, "exp_avg"]) * 10 * unclip for name in names]
        old = [first[name, "weight"] for name in names if "proj" in name]
        moved = [second[name, "weight"] - first[name, "weight"] for name in names if "proj" in name]
        norm = torch.nn.utils.get_total_norm
        assert blocks["grad_norm"][index] == pytest.approx(norm(gradient).item(), rel=1e-4)
        assert blocks["update_ratio"][index] == pytest.approx((norm(moved) / norm(old)).item(), rel=1e-4)


def test_diagnostics_do_not_change_the_run(train, tmp_path, unbroken):
    train("train.diagnose_every=0")
    assert curve(tmp_path / "run") == curve(unbroken)
    assert lines(tmp_path / "run/diagnostics.jsonl") == []
