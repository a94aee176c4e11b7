import math

import pytest

from normstack.configs.loader import load_config
from normstack.configs.schema import OptimConfig
from normstack.configs.sizes import flops_per_token
from normstack.training.lines import keep_lines_up_to, read_lines
from normstack.training.optimizer import learning_rate
from tests.commands import lines
from tests.training.runs import board_steps, column, record


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.1, 10: 1, 60: 0.55, 110: 0.1}),
        ("wsd", {5: 0.5, 88: 1, 99: 0.55, 110: 0.1}),
        ("constant", {1: 0.1, 11: 1, 110: 1}),
    ],
)
def test_schedules(schedule, rates):
    optim = OptimConfig(lr=1, warmup_steps=10, schedule=schedule)
    assert {step: learning_rate(optim, step, 110) for step in rates} == pytest.approx(rates)


def test_flops_count_only_the_attention_that_the_mask_keeps():
    # Per block 4 x 2048^2 + 3 x 2048 x 5632 weights; QK and PV each see 1,024 keys of 2,048 numbers.
    per_block = 6 * 51_380_224 + 6 * 2 * 1024 * 2048
    assert flops_per_token(load_config("wide").model, 2048, 32000) == 24 * per_block + 6 * 32000 * 2048


def test_a_run_logs_every_figure(unbroken):
    logged = lines(unbroken / "metrics.jsonl")
    assert [line["tokens"] for line in logged] == [step * 6 * 16 for step in range(1, 13)]
    assert [line["step"] for line in logged if "val_loss" in line] == [6, 12]
    assert logged[0]["loss"] == pytest.approx(math.log(340), abs=0.05)
    assert logged[-1]["val_loss"] < logged[0]["loss"] - 0.1
    assert all(line["tokens_per_s"] > 0 and line["mfu"] > 0 and line["memory_gib"] > 0 for line in logged)
    steps = board_steps(unbroken)
    for tag in [
        "loss/train",
        "optimizer/grad_norm",
        "optimizer/lr",
        "speed/tokens_per_s",
        "speed/mfu",
        "speed/memory_gib",
    ]:
        assert steps[tag] == list(range(1, 13))
    assert {"normstack", "python", "torch", "deepspeed"} <= record(unbroken)["history"][0]["versions"].keys()


def test_the_saved_config_repeats_the_run(unbroken, tmp_path):
    from tests.commands import run

    output = run(
        "train", unbroken / "config.yaml", f"run.dir={tmp_path}", "train.log_every=5", "train.peak_tflops=1"
    )
    assert "deepnorm: std = 0.02, alpha = 1.68179, beta = 0.420448" in output
    assert "Warning" not in output
    assert column(tmp_path, "loss") == [column(unbroken, "loss")[step - 1] for step in (1, 5, 6, 10, 12)]
    line = lines(tmp_path / "metrics.jsonl")[-1]
    flops = 6 * (4 * (4 * 16 * 16 + 3 * 16 * 64 + 16 * 16) + 340 * 16)
    assert line["mfu"] == pytest.approx(line["tokens_per_s"] * flops / 1e12)


def test_a_torn_last_line_is_dropped(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\n{"step": 2}\n{"step": 3}\n{"step": 4, "lo')
    assert [line["step"] for line in read_lines(path)] == [1, 2, 3]
    keep_lines_up_to(path, 2)
    assert path.read_bytes().endswith(b'{"step": 2}\n')
