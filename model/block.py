"""A block: the scheme's equations, bound to sublayers and to the norms and weights that they name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normstack.model.attention import Attention
from normstack.model.blueprint import Blueprint
from normstack.model.ffn import FeedForward
from normstack.model.kernels.plain import NormResult
from normstack.model.learned import Learned
from normstack.model.norms import Gain, Norm
from normstack.model.positions import Positions
from normstack.model.schemes.base import NormCall, Operations, Result, Streams


def _as_written(function: Callable[..., Result]) -> Callable[..., Result]:
    return function


class Block(nn.Module):
    def __init__(self, index: int, blueprint: Blueprint) -> None:
        super().__init__()
        name = f"model.layers.{index}"
        self.index, self.scheme, self.eps = index, blueprint.scheme, blueprint.model.norm_eps
        self.attention = Attention(f"{name}.self_attn", blueprint)
        self.ffn = FeedForward(f"{name}.mlp", blueprint)
        self.fuse: Callable[..., Any] = _as_written  # the fast path puts a compiler here
        self.norms = _rehearse(name, blueprint, lambda ops, streams: self.scheme.block(ops, index, streams))

    def forward(self, positions: Positions, *streams: Tensor) -> Streams:
        return self.scheme.block(_Bound(self, positions), self.index, streams)


class Merge(nn.Module):
    """From the last block's streams to the head's input."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.scheme, self.eps = blueprint.scheme, blueprint.model.norm_eps
        self.fuse = _as_written
        self.norms = _rehearse("model", blueprint, self.scheme.merge)

    def forward(self, *streams: Tensor) -> Tensor:
        return self.scheme.merge(_Bound(self, None), streams)


class _Bound(Operations):
    def __init__(self, owner: Any, positions: Positions | None) -> None:
        self.owner, self.positions, self.eps = owner, positions, owner.eps

    def attention(self, x: Tensor) -> Tensor:
        return self.owner.attention(x, self.positions)

    def ffn(self, x: Tensor) -> Tensor:
        return self.owner.ffn(x)

    def gain(self, name: str, x: Tensor) -> Tensor:
        return self.owner.norms[name](x)

    def weight(self, name: str, *shape: int) -> Tensor:
        return self.owner.norms[name]()

    def normalise(self, name: str, call: NormCall) -> NormResult:
        return self.owner.norms[name](call)

    def fused(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.owner.fuse(function)(*arguments)


class _Rehearsal(Operations):
    """Computes nothing, and notes each norm, gain and weight that is asked for."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.eps = blueprint.model.norm_eps
        self.used: dict[str, tuple[type, tuple[int, ...]]] = {}

    def attention(self, x: Tensor) -> Tensor:
        return x

    ffn = attention

    def gain(self, name: str, x: Tensor) -> Tensor:
        self._note(name, Gain, x.shape[-1])
        return x

    def weight(self, name: str, *shape: int) -> Tensor:
        if len(shape) not in (1, 2):
            raise ValueError(f"the weight '{name}' must be a vector or a matrix")
        self._note(name, Learned, *shape)
        return torch.zeros(shape)

    def normalise(self, name: str, call: NormCall) -> NormResult:
        self._note(name, Norm, call.x.shape[-1])
        return call.x, call.x, call.second

    def _note(self, name: str, kind: type, *shape: int) -> None:
        if self.used.setdefault(name, (kind, shape)) != (kind, shape):
            raise ValueError(f"the scheme uses the name '{name}' for two different things")


def _rehearse(
    prefix: str, blueprint: Blueprint, equations: Callable[[Operations, Streams], object]
) -> nn.ModuleDict:
    rehearsal, modules = _Rehearsal(blueprint), nn.ModuleDict()
    with torch.device("cpu"):
        equations(rehearsal, (torch.ones(1, blueprint.model.width),) * blueprint.scheme.streams)
    for name, (kind, shape) in rehearsal.used.items():
        modules[name] = (
            Learned(f"{prefix}.scheme.{name}.weight", shape, blueprint)
            if kind is Learned
            else kind(f"{prefix}.norms.{name}", blueprint, *shape)
        )
    return modules
