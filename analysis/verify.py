"""Trains a small model in a config's layout and in one plain process, and compares the two."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from normstack.configs.errors import ExitStatus
from normstack.configs.layout import plan_layout
from normstack.configs.schema import Config
from normstack.model.blueprint import Blueprint
from normstack.model.initial_weights import initialised_decoder
from normstack.model.kernels import plain
from normstack.parallel.layers import TensorGroup, weighted_modules
from normstack.parallel.state import replica_gap
from normstack.parallel.world import World
from normstack.parallel.zero import MOMENTS, WEIGHT
from normstack.training.trainer import Trainer

VOCAB_SIZE = 203  # a prime, so that every tensor-parallel size needs padding rows
EOS_ID = 1
STEPS = 3
LIMITS = {
    torch.float32: {"loss": 1e-5, "gradient norm": 1e-5, "gradient": 1e-5, "weights": 1e-5},
    torch.bfloat16: {"loss": 2e-3, "gradient norm": 2e-2, "gradient": 5e-2, "weights": 5e-2},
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
                f"{name:16}{relative:9.1e}{limit:9.0e}  {'ok' if relative <= limit else 'MISMATCH':9}{where}"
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
    reference = Reference(trainer)
    found = {"initial weights": [_worst_tensor(trainer, WEIGHT, reference.tensors(WEIGHT))]}
    for step in range(1, STEPS + 1):
        batch = random_batch(config, step)
        loss, norm = trainer.accumulate(batch[trainer.rows]), trainer.update(config.optim.lr)
        expected_loss, expected_norm = reference.step(batch)
        found.setdefault("loss", []).append((_relative(loss, expected_loss), f"step {step}"))
        found.setdefault("gradient norm", []).append((_relative(norm, expected_norm), f"step {step}"))
        if step == 1:
            # Adam's first moment is now the gradient times a constant, exactly as the optimizer got it.
            found["gradient"] = [_worst_tensor(trainer, MOMENTS[0], reference.tensors(MOMENTS[0]))]
    found["weights"] = [_worst_tensor(trainer, WEIGHT, reference.tensors(WEIGHT))]
    found["replicas"] = [replica_gap(trainer.engine)]
    trainer.engine.close()
    ranks, limits = world.collect(found), LIMITS[trainer.dtype]
    return {
        name: Difference(*max(max(rank[name]) for rank in ranks), limit=limits.get(name, 0.0))
        for name in found
    }


@dataclass
class _Whole:
    value: Tensor
    scale: float
    """What a difference is measured against."""


class Reference:
    """The whole model with plain kernels, autograd and torch's AdamW: no ranks and no DeepSpeed."""

    def __init__(self, trainer: Trainer) -> None:
        config, self.device = trainer.config, trainer.world.device
        blueprint: Blueprint = replace(
            trainer.blueprint, group=TensorGroup(), add_norm=plain.add_norm, recompute="none"
        )
        self.masters = initialised_decoder(blueprint, config.run.seed).to(self.device)
        self.working = copy.deepcopy(self.masters).to(trainer.dtype)
        optim, weights = config.optim, list(self.masters.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.dim() == 2]},
            {"params": [weight for weight in weights if weight.dim() < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, optim.weight_decay)
        self.clip = optim.clip or math.inf

    def step(self, batch: np.ndarray) -> tuple[float, float]:
        sequences = torch.from_numpy(batch).to(self.device)
        self.working.load_state_dict(self.masters.state_dict())
        loss = self.working(tokens=sequences[:, :-1], targets=sequences[:, 1:]) / sequences[:, 1:].numel()
        gradients = torch.autograd.grad(loss, list(self.working.parameters()))
        for master, gradient in zip(self.masters.parameters(), gradients, strict=True):
            master.grad = gradient.float()
        norm = nn.utils.clip_grad_norm_(self.masters.parameters(), self.clip)
        self.optimizer.step()
        return loss.item(), norm.item()

    def tensors(self, kind: str) -> dict[str, _Whole]:
        wholes = {}
        for module in weighted_modules(self.masters):
            value = module.weight.detach() if kind == WEIGHT else self.optimizer.state[module.weight][kind]
            is_gain = kind == WEIGHT and value.dim() == 1
            for piece in module.pieces:
                whole = piece.of_local(value)
                wholes[piece.name] = _Whole(whole, (whole + is_gain).norm().item())
        return wholes


def _worst_tensor(trainer: Trainer, kind: str, expected: dict[str, _Whole]) -> tuple[float, str]:
    worst = (0.0, "")
    for module in trainer.engine.modules:
        value = trainer.engine.read(module, kind)
        for piece in module.pieces:
            if piece.name not in expected:
                worst = (math.inf, piece.name)
                continue
            whole = expected[piece.name]
            miss = (piece.of_local(value) - piece.of_whole(whole.value)).norm().item()
            worst = max(worst, (_ratio(miss, whole.scale), piece.name) if miss else worst)
    return worst


def _relative(found: float, expected: float) -> float:
    return _ratio(abs(found - expected), abs(expected))


def _ratio(miss: float, scale: float) -> float:
    return miss / scale if scale and math.isfinite(miss) else math.inf
