"""The feed-forward sublayer: SwiGLU or GELU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from normstack.model.blueprint import Blueprint
from normstack.model.norms import inner_norm
from normstack.parallel.layers import ColumnLinear, RowLinear
from normstack.parallel.projection import Activation


def _swiglu(inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, dim=-1)
    return functional.silu(gate) * up


def _swiglu_backward(inner: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = inner.chunk(2, dim=-1)
    opened = functional.silu(gate)
    return opened * up, torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * opened], -1)


def _gelu(inner: Tensor) -> Tensor:
    return functional.gelu(inner)


def _gelu_backward(inner: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return functional.gelu(inner), torch.ops.aten.gelu_backward(grad, inner)


ACTIVATIONS = {"swiglu": Activation(_swiglu, _swiglu_backward), "gelu": Activation(_gelu, _gelu_backward)}


class FeedForward(nn.Module):
    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__()
        model, group = blueprint.model, blueprint.group
        self.activation = ACTIVATIONS[model.activation]
        parts = ("gate", "up") if model.activation == "swiglu" else ("up",)
        self.up = ColumnLinear(
            model.width, {f"{name}.{p}_proj.weight": model.inner_width for p in parts}, group
        )
        self.inner_norm = inner_norm(name, blueprint, model.inner_width)
        self.down = RowLinear(model.inner_width, f"{name}.down_proj.weight", model.width, group)

    def forward(self, x: Tensor) -> Tensor:
        if self.inner_norm:
            return self.down(self.inner_norm.for_sublayer(self.activation.forward(self.up(x))))
        return self.down(self.up(x), self.activation)
