"""The feed-forward sublayer: SwiGLU or GELU."""

from torch import Tensor, nn
from torch.nn import functional

from normstack.model.blueprint import Blueprint
from normstack.model.norms import inner_norm
from normstack.parallel.layers import ColumnLinear, RowLinear
from normstack.parallel.projection import Activation


def swiglu(inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, dim=-1)
    return functional.silu(gate) * up


def gelu(inner: Tensor) -> Tensor:
    return functional.gelu(inner)


class FeedForward(nn.Module):
    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__()
        model, group = blueprint.model, blueprint.group
        self.activation: Activation = swiglu if model.activation == "swiglu" else gelu
        parts = ("gate", "up") if model.activation == "swiglu" else ("up",)
        self.up = ColumnLinear(
            model.width, {f"{name}.{p}_proj.weight": model.inner_width for p in parts}, group
        )
        self.inner_norm = inner_norm(name, blueprint, model.inner_width)
        self.down = RowLinear(model.inner_width, f"{name}.down_proj.weight", model.width, group)

    def forward(self, x: Tensor) -> Tensor:
        if self.inner_norm:
            return self.down(self.inner_norm.for_sublayer(self.activation(self.up(x))))
        return self.down(self.up(x), self.activation)
