"""The whole model trained with plain kernels, autograd and torch's AdamW: no ranks and no DeepSpeed."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normstack.configs.schema import OptimConfig
from normstack.model.initial_weights import initialised_decoder
from normstack.model.kernels import plain
from normstack.parallel import fp8
from normstack.parallel.layers import TensorGroup, Vocabulary, Weighted, weighted_modules
from normstack.parallel.zero import MOMENTS, WEIGHT
from normstack.training.muon import is_orthogonalised, orthogonalise
from normstack.training.trainer import Trainer


class Reference:
    def __init__(self, trainer: Trainer, exact: bool = False) -> None:
        """Takes the trainer's settings and none of its state. `exact` computes in fp64."""
        self.optim, self.device, self.dtype = trainer.config.optim, trainer.world.device, trainer.dtype
        blueprint = replace(trainer.blueprint, group=TensorGroup(), add_norm=plain.add_norm, recompute="none")
        self.masters = initialised_decoder(blueprint, trainer.config.run.seed).to(self.device)
        self.working = copy.deepcopy(self.masters).to(torch.float64 if exact else self.dtype)
        if trainer.config.train.precision == "fp8" and not exact:
            fp8.use_in(self.working)
        optim, modules = self.optim, weighted_modules(self.masters)
        self.muon_momenta = {
            module: torch.zeros_like(module.weight)
            for module in modules
            if optim.name == "muon" and is_orthogonalised(module.pieces[0])
        }
        groups = [_own_group(module, optim) for module in modules if module not in self.muon_momenta]
        self.adamw = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, optim.weight_decay)

    def step(self, batch: np.ndarray) -> tuple[float, float]:
        """The loss and the gradient norm."""
        sequences = torch.from_numpy(batch).to(self.device)
        self.working.load_state_dict(
            {name: w.to(self.dtype) for name, w in self.masters.state_dict().items()}
        )
        loss = self.working(tokens=sequences[:, :-1], targets=sequences[:, 1:]) / sequences[:, 1:].numel()
        gradients = torch.autograd.grad(loss, list(self.working.parameters()))
        for master, gradient in zip(self.masters.parameters(), gradients, strict=True):
            master.grad = gradient.float()
        norm = nn.utils.clip_grad_norm_(self.masters.parameters(), self.optim.clip or math.inf)
        self.adamw.step()
        self._muon_step()
        return loss.item(), norm.item()

    @torch.no_grad()
    def _muon_step(self) -> None:
        optim, beta = self.optim, self.optim.muon_momentum
        for module, momentum in self.muon_momenta.items():
            assert module.weight.grad is not None
            direction = module.weight.grad.lerp(momentum.lerp_(module.weight.grad, 1 - beta), beta)
            module.weight.mul_(1 - optim.lr * optim.weight_decay)
            for piece in module.pieces:
                update = orthogonalise(piece.of_local(direction)[None], self.dtype)[0]
                piece.of_local(module.weight).sub_(update, alpha=optim.lr)

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """The weights or first moments, by name."""
        found: dict[str, Tensor] = {}
        for module in weighted_modules(self.masters):
            if kind == WEIGHT:
                value = module.weight.detach()
            elif module in self.muon_momenta:
                value = self.muon_momenta[module]
            else:
                value = self.adamw.state[module.weight][MOMENTS[0]]
            found |= {piece.name: piece.of_local(value) for piece in module.pieces}
        return found


def _own_group(module: Weighted, optim: OptimConfig) -> dict[str, Any]:
    if len(module.shape) < 2:
        return {"params": [module.weight], "lr": optim.lr * optim.gain_lr_ratio, "weight_decay": 0.0}
    ratio = optim.embedding_lr_ratio if isinstance(module, Vocabulary) else 1
    return {"params": [module.weight], "lr": optim.lr * ratio}
