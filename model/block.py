"""A block: the scheme's equations, bound to sublayers and to the norms that those equations name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normstack.model.attention import Attention
from normstack.model.blueprint import Blueprint
from normstack.model.ffn import FeedForward
from normstack.model.kernels.plain import NormResult
from normstack.model.norms import Gain, Norm
from normstack.model.positions import Positions
from normstack.model.schemes.base import NormCall, Operations, Streams


class Block(nn.Module):
    def __init__(self, index: int, blueprint: Blueprint) -> None:
        super().__init__()
        name = f"model.layers.{index}"
        self.index, self.scheme = index, blueprint.scheme
        self.attention = Attention(f"{name}.self_attn", blueprint)
        self.ffn = FeedForward(f"{name}.mlp", blueprint)
        self.norms = _norms_used(name, blueprint, lambda ops, streams: self.scheme.block(ops, index, streams))

    def forward(self, positions: Positions, *streams: Tensor) -> Streams:
        return self.scheme.block(_Bound(self, positions), self.index, streams)


class Merge(nn.Module):
    """From the last block's streams to the head's input."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.scheme = blueprint.scheme
        self.norms = _norms_used("model", blueprint, self.scheme.merge)

    def forward(self, *streams: Tensor) -> Tensor:
        return self.scheme.merge(_Bound(self, None), streams)


@dataclass
class _Bound(Operations):
    owner: Any
    positions: Positions | None

    def attention(self, x: Tensor) -> Tensor:
        return self.owner.attention(x, self.positions)

    def ffn(self, x: Tensor) -> Tensor:
        return self.owner.ffn(x)

    def gain(self, name: str, x: Tensor) -> Tensor:
        return self.owner.norms[name](x)

    def normalise(self, name: str, call: NormCall) -> NormResult:
        return self.owner.norms[name](call)


class _Rehearsal(Operations):
    """Computes nothing, and notes each norm and gain that is asked for."""

    def __init__(self) -> None:
        self.used: dict[str, type[Norm | Gain]] = {}

    def attention(self, x: Tensor) -> Tensor:
        return x

    ffn = attention

    def gain(self, name: str, x: Tensor) -> Tensor:
        self.used[name] = Gain
        return x

    def normalise(self, name: str, call: NormCall) -> NormResult:
        self.used[name] = Norm
        return call.x, call.x, call.second


def _norms_used(
    prefix: str, blueprint: Blueprint, equations: Callable[[Operations, Streams], object]
) -> nn.Module:
    rehearsal = _Rehearsal()
    equations(rehearsal, (torch.ones(1, blueprint.model.width, device="cpu"),) * blueprint.scheme.streams)
    return nn.ModuleDict(
        {name: kind(f"{prefix}.norms.{name}", blueprint) for name, kind in rehearsal.used.items()}
    )
