import ctypes
import gc
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from normstack.configs.layout import plan_layout
from normstack.configs.loader import load_config
from tests.commands import ON_GPU, on_ranks, run

VOCAB = 2048
MODEL = (
    "model.layers=8 model.width=256 model.heads=4 data.seq_len=128 train.global_batch=16 train.micro_batch=4"
)
MEASURED = [
    "train.precision=bf16",
    "train.precision=bf16 model.scheme=siamese train.recompute=selective",
    "train.precision=bf16 model.scheme=pre train.recompute=full",
    "train.precision=bf16 parallel.zero=2",
    "train.precision=bf16 parallel.zero=3",
    "train.precision=fp32",
    "train.precision=bf16 parallel.tensor=2 parallel.sequence=true",
    "train.precision=bf16 parallel.pipeline=2 model.scheme=residual",
    "train.precision=bf16 parallel.pipeline=2 parallel.interleave=2",
]


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def train_briefly(config, world):
    from normstack.training.trainer import Trainer

    trainer = Trainer(config, VOCAB, 1, world)
    trainer.initialise()
    for _ in range(2):
        trainer.accumulate(np.ones((len(trainer.rows), config.data.seq_len + 1), dtype=np.int64))
        trainer.update(1e-4)
    trainer.engine.close()
    return trainer.dtype


def peak_bytes(config, world):
    """On a CPU, the growth of resident memory, with an allocator that hands back every freed tensor."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**14)  # M_MMAP_THRESHOLD
    warm_up = config.model_copy(deep=True)
    warm_up.model.layers = config.parallel.pipeline * config.parallel.interleave
    dtype = train_briefly(warm_up, world)  # loads the code and the libraries' scratch space
    gc.collect()
    libc.malloc_trim(0)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")
    before = torch.cuda.memory_allocated() if ON_GPU else resident_bytes("VmRSS")
    train_briefly(config, world)
    return dtype, (torch.cuda.max_memory_allocated() if ON_GPU else resident_bytes("VmHWM")) - before


def estimate_and_measure(world, model, cases):
    from normstack.analysis.estimates import Estimator

    found = {}
    for case in cases:
        config = load_config("demo", f"{model} {case}".split())
        dtype, peak = peak_bytes(config, world)
        estimate = Estimator(config, VOCAB, dtype, fused=ON_GPU).memory(
            config, plan_layout(config, world.size)
        )
        found[case] = estimate, max(world.collect(peak))
    return found


def test_memory_estimates_are_within_a_tenth_of_the_peak():
    cases = [MEASURED[0], MEASURED[3], MEASURED[7]]
    for case, (estimate, peak) in on_ranks(
        2, estimate_and_measure, f"{MODEL} train.global_batch=8", cases
    ).items():
        assert estimate == pytest.approx(peak, rel=0.1), case


def test_a_plan_gives_sizes_and_layouts_that_can_be_pasted(tiny_corpus):
    output = run("plan", "deep", "--gpus", 48, "--device", "A100", f"data.sources={tiny_corpus}")
    parameters = 200 * (4 * 768**2 + 3 * 768 * 2048 + 2 * 768) + 2 * 340 * 768
    assert f"parameters  {parameters:,}\n" in output
    assert f"checkpoint  {12 * parameters / 2**30:.2f} GiB" in output
    assert f"tokens      {56000 * 256 * 2048:,}" in output
    assert "epochs" in output
    seconds = [float(found) for found in re.findall(r"^ +\d .* ([\d.]+) s$", output, re.MULTILINE)]
    assert len(seconds) == 5
    assert seconds == sorted(seconds)
    for overrides in re.findall(r"^ +\d (parallel.*)$", output, re.MULTILINE):
        layout = plan_layout(load_config("deep", overrides.split()), 48)
        assert layout.tensor * layout.pipeline * layout.data == 48


def test_a_plan_says_when_nothing_fits():
    assert run("plan", "7b", "--gpus", 1, "--memory", 8, "--top", 2).count("does not fit") == 2


def test_a_rank_of_a_large_job_builds_only_its_share():
    output = run("plan", "7b", "--gpus", 512, "--dry-run")
    matrices = 32 * (4 * 4096**2 + 3 * 4096 * 11008) + 2 * 32000 * 4096
    gains = 32 * (5 * 4096 + 3 * 128) + 3 * 4096
    assert f"tensor 2 x pipeline 1 x data 256: {matrices // 2 + gains:,} parameters" in output
    assert float(re.search(r"([\d.]+) GiB of host memory", output)[1]) < 1
