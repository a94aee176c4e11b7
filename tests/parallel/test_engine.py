"""Accumulation, weight decay, dropped updates and saved state, at every ZeRO stage."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from normstack.configs.loader import load_config
from tests.commands import on_ranks

VOCAB = 50
ZEROS = ["zero=1", "zero=2", "zero=3", "zero=2 parallel.offload=true", "zero=3 parallel.offload=true"]
ENGINES = [f"parallel.{zero} train.precision={precision}" for zero in ZEROS for precision in ("fp32", "bf16")]
PIPELINES = [f"parallel.pipeline=2 train.precision={precision}" for precision in ("fp32", "bf16")]
RATE_CASES = [
    "parallel.zero=1",
    "parallel.pipeline=2 model.tie_embeddings=true",
    "parallel.zero=2",
    "parallel.zero=3",
]


def create(world, settings):
    from normstack.training.trainer import Trainer

    small = "model.layers=2 model.width=16 data.seq_len=8 train.global_batch=4"
    trainer = Trainer(load_config("demo", f"{small} {settings}".split()), VOCAB, 1, world)
    trainer.initialise()
    return trainer


def batch(trainer):
    size = (trainer.layout.global_batch, 9)
    return np.random.default_rng(0).integers(VOCAB, size=size)[trainer.rows]


def state(trainer):
    kinds = ("weight", "exp_avg", "exp_avg_sq")
    return torch.cat(
        [trainer.engine.read(m, kind).flatten() for m in trainer.engine.modules for kind in kinds]
    )


def norm_of_repeats(world, settings, repeats):
    trainer = create(world, f"{settings} train.micro_batch=1 train.global_batch={repeats}")
    trainer.accumulate(np.arange(9)[None].repeat(len(trainer.rows), 0))
    return trainer.update(1e-3)


def split_step(world, settings, micro_batch):
    trainer = create(world, f"{settings} train.global_batch=16 train.micro_batch={micro_batch}")
    return trainer.accumulate(batch(trainer)), trainer.update(1e-3)


def dropped_updates(world, settings):
    trainer, unbroken = create(world, settings), create(world, settings)
    before = state(trainer)
    factor = math.nan if world.rank == 1 else 1
    with trainer.blocks[-1].ffn.register_forward_hook(lambda _module, _inputs, output: output * factor):
        trainer.accumulate(batch(trainer))
    norm = trainer.update(1e-3)
    trainer.accumulate(batch(trainer))
    trainer.update(1e-3, largest_norm=1e-9)
    untouched = torch.equal(before, state(trainer))
    for each in (trainer, unbroken):
        each.accumulate(batch(each))
        each.update(1e-3)
    recovered = torch.equal(state(trainer), state(unbroken)) and not torch.equal(before, state(trainer))
    return world.collect((norm, untouched, recovered))


def decay_and_small_steps(world):
    trainer = create(world, "train.precision=bf16 optim.weight_decay=0.5")
    engine = trainer.engine
    for module in engine.modules:
        engine.write(module, torch.ones(module.shape, device=world.device))
    trainer.accumulate(batch(trainer)[:0])  # only padding, so no gradient
    trainer.update(1e-4)
    return {
        (len(module.shape), value)
        for module in engine.modules
        for value in engine.read(module).unique().tolist()
    }


def first_moves(world, settings):
    """Adam's first step moves a weight by the rate. The largest move of each kind of weight."""
    from normstack.parallel.layers import Vocabulary

    ratios = "optim.gain_lr_ratio=0.25 optim.embedding_lr_ratio=3"
    trainer = create(world, f"{ratios} optim.weight_decay=0 optim.eps=1e-12 {settings}")
    engine = trainer.engine
    before = {module: engine.read(module) for module in engine.modules}
    trainer.accumulate(batch(trainer))
    trainer.update(1e-2)
    moves = {}
    for module, value in before.items():
        kind = (
            "gain" if len(module.shape) == 1 else "vocabulary" if isinstance(module, Vocabulary) else "matrix"
        )
        moves.setdefault(kind, set()).add(round((engine.read(module) - value).abs().max().item(), 5))
    return world.collect(moves)


def replaced_gradient(world):
    trainer = create(world, "")
    trainer.stages[0].zero_grad()
    trainer.accumulate(batch(trainer))
    with pytest.raises(RuntimeError) as refusal:
        trainer.update(1e-3)
    return str(refusal.value)


def gathered_after_forward(world):
    from normstack.parallel import zero

    with mock.patch.object(zero, "BUCKET_ELEMENTS", 5000):
        trainer = create(world, "parallel.zero=3 model.layers=12 model.width=32")
    # Listed now: during forward, merely naming `module.weight` gathers it.
    gathered, weights = [], [module.weight for module in trainer.engine.modules]
    trainer.stages[0].merge.register_forward_hook(
        lambda *_: gathered.append(sum(weight.numel() for weight in weights))
    )
    for _ in range(3):  # prefetching begins at the second step
        trainer.accumulate(batch(trainer))
        trainer.update(1e-3)
    return max(gathered) / sum(math.prod(module.shape) for module in trainer.engine.modules)


def measure(world):
    found = {"decay": decay_and_small_steps(world), "gathered": gathered_after_forward(world)}
    found |= {("moves", settings): first_moves(world, settings) for settings in RATE_CASES}
    found["replaced"] = replaced_gradient(world)
    for settings in ENGINES + PIPELINES:
        found["dropped", settings] = dropped_updates(world, settings)
        if "bf16" in settings:
            found["repeats", settings] = [norm_of_repeats(world, settings, count) for count in (2, 64)]
        else:
            found["split", settings] = [split_step(world, settings, size) for size in (1, 4, 16)]
    return found


@pytest.fixture(scope="module")
def found():
    return on_ranks(2, measure)


@pytest.mark.parametrize("settings", [settings for settings in ENGINES + PIPELINES if "bf16" in settings])
def test_bf16_gradients_accumulate_in_fp32(found, settings):
    few, many = found["repeats", settings]
    assert many == pytest.approx(few, rel=1e-6)


@pytest.mark.parametrize("settings", [settings for settings in ENGINES + PIPELINES if "fp32" in settings])
def test_micro_batch_size_does_not_change_the_step(found, settings):
    first, *others = found["split", settings]
    assert others == [pytest.approx(first, rel=1e-6)] * 2


@pytest.mark.parametrize("settings", ENGINES + PIPELINES)
def test_a_dropped_update_leaves_no_trace(found, settings):
    assert found["dropped", settings] == [(math.inf, True, True)] * 2


def test_decay_moves_the_masters_of_matrices_only(found):
    assert sorted(found["decay"]) == [(1, 1.0), (2, pytest.approx(1 - 0.5e-4, abs=1e-7))]


@pytest.mark.parametrize("settings", RATE_CASES)
def test_each_kind_of_weight_moves_at_its_own_rate(found, settings):
    assert found["moves", settings] == [{"gain": {0.0025}, "vocabulary": {0.03}, "matrix": {0.01}}] * 2


def test_a_gradient_that_left_the_flat_buffer_is_not_silently_lost(found):
    assert "gradient was replaced" in found["replaced"]


def test_zero_3_does_not_prefetch_the_whole_model(found):
    assert found["gathered"] < 0.25
