import math
from functools import partial

import numpy as np
import pytest

from normstack.training import metrics
from normstack.training.depth_figures import DepthPicture, History, histories
from normstack.training.run_folder import RunFolder
from normstack.training.state import RunState
from tests.commands import run
from tests.training.runs import board_steps

RED = (214, 39, 40)


def test_each_of_1000_blocks_shows_and_a_picture_leaves_no_trace():
    picture, values = DepthPicture(1000), np.ones((3, 1000))
    plain = picture.draw("grad_norm", History([1, 2, 3], values))
    values[:, 1::2] = math.nan
    is_red = (picture.draw("grad_norm", History([1, 2, 3], values)) == RED).all(axis=2)
    row = is_red[is_red.sum(axis=1).argmax()]
    assert np.count_nonzero(row[1:] & ~row[:-1]) == 500
    assert np.array_equal(picture.draw("grad_norm", History([1, 2, 3], np.ones((3, 1000)))), plain)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[None], [0.0], [0.0, 1e-40, 1e30], [-1.0, None, 2.0]])
def test_any_values_can_be_drawn(values):
    found = histories([{"step": 1, "blocks": {}}, {"step": 2, "blocks": {"stream_rms_2": values}}])
    assert found["stream_rms_2"].steps == [2]
    assert DepthPicture(len(values)).draw("stream_rms_2", found["stream_rms_2"]).shape == (308, 644, 3)


def test_drawing_waits_until_its_cost_is_earned(tmp_path, monkeypatch):
    now = [0.0]

    def slow_draw(*_):
        now[0] += 2
        return np.zeros((1, 1, 3), np.uint8)

    monkeypatch.setattr(metrics, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(DepthPicture, "draw", slow_draw)
    writer = metrics.Metrics(RunFolder(tmp_path), RunState())
    for step in range(1, 101):
        now[0] += 10
        writer.write_diagnostics({"step": step, "model_update": 0, "blocks": {"grad_norm": [1]}})
        writer.write({"step": step, "seconds": now[0]})
    writer.close()
    assert board_steps(tmp_path)["depth/grad_norm"] == [19, 59, 99, 100]


def draw_always(share):
    metrics.SHORTEST_DRAWN_RUN_SECONDS, metrics.DRAWING_SHARE = 0, share
    DepthPicture.draw = lambda *_: np.zeros((1, 1, 3), np.uint8)


def test_a_resumed_run_has_each_picture_once(tiny_config, tmp_path):
    arguments = ["train", tiny_config, f"run.dir={tmp_path}", "train.diagnose_every=2", "train.peak_tflops=1"]
    for steps, drawn in ((4, [1, 2, 4]), (4, [1, 2, 4]), (6, [1, 2, 4, 6])):
        run(*arguments, f"train.steps={steps}", before=partial(draw_always, math.inf))
        assert board_steps(tmp_path)["depth/effective_rank"] == drawn
