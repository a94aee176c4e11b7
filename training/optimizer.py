"""The optimizer and its learning rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normstack.configs.schema import OptimConfig
from normstack.training.muon import MuonSlice


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """The rate of update `step`, counted from 1."""
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    decay_start = optim.warmup_steps
    if optim.schedule == "wsd":
        decay_start = max(decay_start, steps - max(1, round(steps * optim.decay_fraction)))
    if optim.schedule == "constant" or step <= decay_start:
        return optim.lr
    progress = (step - decay_start) / (steps - decay_start)
    left = 1 - progress if optim.schedule == "wsd" else (1 + math.cos(math.pi * progress)) / 2
    return optim.lr * (optim.final_lr_ratio + (1 - optim.final_lr_ratio) * left)


class Optimizer(torch.optim.AdamW):
    """torch's fused AdamW on ZeRO's flat slices. It asks before each update whether to make it."""

    def __init__(self, groups: Any, optim: OptimConfig, may_update: Callable[[], bool]) -> None:
        super().__init__(groups, optim.lr, optim.betas, optim.eps, optim.weight_decay, fused=True)
        self.may_update = may_update
        self.muon_slices: dict[Tensor, MuonSlice] = {}
        """Where there are any, they make the updates."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not self.may_update():
            return
        if not self.muon_slices:
            super().step()
            return
        for group in self.param_groups:
            self.muon_slices[group["params"][0]].step(group)
