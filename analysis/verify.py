"""Trains a small model in a config's layout and in one plain process, and compares the two."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from normstack.analysis.reference import Reference
from normstack.configs.errors import ExitStatus
from normstack.configs.layout import FP8_MULTIPLE, plan_layout
from normstack.configs.schema import Config
from normstack.parallel.state import replica_gap
from normstack.parallel.world import World
from normstack.parallel.zero import MOMENTS, WEIGHT
from normstack.training.trainer import Trainer

VOCAB_SIZE = 203  # a prime, so that every tensor-parallel size needs padding rows
EOS_ID = 1
STEPS = 3
FEW_NUMBERS = 8
NOISE_MARGIN = 3
LIMITS = {
    "fp32": {"loss": 1e-5, "gradient norm": 1e-5, "gradient": 1e-5, "update": 1e-3, "weights": 1e-5},
    "bf16": {"loss": 2e-3, "gradient norm": 1e-2, "gradient": 5e-2, "update": 0.15},
    # A scale comes from one rank's part of a tensor, so every layout rounds differently.
    "fp8": {"loss": 5e-3, "gradient norm": 5e-2, "gradient": 5e-2, "update": 0.15},
}


class Difference(NamedTuple):
    relative: float
    where: str
    limit: float

    @property
    def matches(self) -> bool:
        return self.relative <= self.limit


def verify(config: Config, world: World) -> ExitStatus:
    small = shrink(config, world.size)
    differences = compare(small, world)
    matches = all(difference.matches for difference in differences.values())
    if world.is_leader:
        layout, model = plan_layout(small, world.size), small.model
        print(f"{model.scheme}, {model.layers} blocks x {model.width}, {layout}, against one process")
        print(f"{'':16}{'worst':>9}{'limit':>9}")
        for name, (relative, where, limit) in differences.items():
            print(
                f"{name:16}{relative:9.1e}{limit:9.2g}  {'ok' if relative <= limit else 'MISMATCH':9}{where}"
            )
        print("This layout matches one process." if matches else "This layout does NOT match one process.")
    return ExitStatus.FINISHED if matches else ExitStatus.CRASHED


def shrink(config: Config, ranks: int) -> Config:
    """The same scheme, options and layout at a small size, with a depth and a batch that divide unevenly."""
    small, parallel = config.model_copy(deep=True), config.parallel
    model = small.model
    model.layers = min(model.layers, max(5, parallel.pipeline * parallel.interleave + 1))
    queries_per_key = min(2, model.heads // model.key_heads)
    model.kv_heads = max(2, parallel.tensor)
    model.heads = model.kv_heads * queries_per_key
    model.width, model.ffn_width = 16 * model.heads, 24 * model.kv_heads
    if config.train.precision == "fp8":
        model.ffn_width = 2 * FP8_MULTIPLE * model.kv_heads
    small.data.seq_len = math.lcm(16, parallel.tensor)
    small.train.micro_batch, small.train.global_batch = 2, 4 * ranks // parallel.tensor - 1
    # A large epsilon keeps Adam from blowing up the rounding of gradients near zero.
    small.optim.lr, small.optim.eps = 1e-3, 1e-4
    small.optim.clip = min(config.optim.clip, 0.1)  # so that it acts
    return small


def random_batch(config: Config, step: int) -> np.ndarray:
    generator = np.random.default_rng([config.run.seed, step])
    tokens = generator.integers(VOCAB_SIZE, size=(config.train.global_batch, config.data.seq_len + 1))
    return np.where(generator.random(tokens.shape) < 0.1, EOS_ID, tokens)


def compare(config: Config, world: World) -> dict[str, Difference]:
    """The worst relative differences over all ranks."""
    trainer = Trainer(config, VOCAB_SIZE, EOS_ID, world)
    trainer.initialise()
    reference, exact = Reference(trainer), Reference(trainer, exact=True)
    limits = LIMITS[config.train.precision_on(world.device.type == "cuda")]
    initial = {name: value.clone() for name, value in reference.tensors(WEIGHT).items()}
    # Gains are stored as offsets from 1.
    weight_sizes = _norms({name: value + (value.dim() < 2) for name, value in initial.items()})
    found = {"initial weights": [_worst_tensor(trainer, WEIGHT, initial, weight_sizes)]}

    def worst_change(kind: str, start: dict[str, Tensor], limit: float) -> tuple[float, str]:
        expected, true = reference.tensors(kind), exact.tensors(kind)
        sizes = _norms({name: value - start.get(name, 0) for name, value in expected.items()})
        noise = _norms({name: value - true[name] for name, value in expected.items()})
        # Where terms cancel, one process is itself further from the truth than the limit allows.
        sizes = {name: max(size, NOISE_MARGIN * noise[name] / limit) for name, size in sizes.items()}
        return _worst_tensor(trainer, kind, expected, sizes)

    for step in range(1, STEPS + 1):
        batch = random_batch(config, step)
        loss, norm = trainer.accumulate(batch[trainer.rows]), trainer.update(config.optim.lr)
        expected_loss, expected_norm = reference.step(batch)
        exact.step(batch)
        found.setdefault("loss", []).append((_relative(loss, expected_loss), f"step {step}"))
        found.setdefault("gradient norm", []).append((_relative(norm, expected_norm), f"step {step}"))
        if step == 1:
            # The first moment is now the gradient times a constant, exactly as the optimizer got it.
            found["gradient"] = [worst_change(MOMENTS[0], {}, limits["gradient"])]
    found["update"] = [worst_change(WEIGHT, initial, limits["update"])]
    if "weights" in limits:
        found["weights"] = [_worst_tensor(trainer, WEIGHT, reference.tensors(WEIGHT), weight_sizes)]
    found["replicas"] = [replica_gap(trainer.engine)]
    trainer.close()
    ranks = world.collect(found)
    return {
        name: Difference(*max(max(rank[name]) for rank in ranks), limit=limits.get(name, 0.0))
        for name in found
    }


def _norms(tensors: dict[str, Tensor]) -> dict[str, float]:
    norms = {name: value.norm().item() for name, value in tensors.items()}
    # One or two numbers can cancel to almost nothing by chance, so such tensors share a yardstick.
    few = [name for name, value in tensors.items() if value.numel() < FEW_NUMBERS]
    return norms | dict.fromkeys(few, math.hypot(*(norms[name] for name in few)))


def _worst_tensor(
    trainer: Trainer, kind: str, expected: dict[str, Tensor], sizes: dict[str, float]
) -> tuple[float, str]:
    worst = (0.0, "")
    for module in trainer.engine.modules:
        value = trainer.engine.read(module, kind)
        for piece in module.pieces:
            if piece.name not in expected:
                worst = (math.inf, piece.name)
            elif miss := (piece.of_local(value) - piece.of_whole(expected[piece.name])).norm().item():
                worst = max(worst, (_ratio(miss, sizes[piece.name]), piece.name))
    return worst


def _relative(found: float, expected: float) -> float:
    return _ratio(abs(found - expected), abs(expected))


def _ratio(miss: float, scale: float) -> float:
    return miss / scale if scale and math.isfinite(miss) else math.inf
