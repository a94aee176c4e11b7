"""The feed-forward sublayer: SwiGLU or GELU."""

from torch import Tensor, nn
from torch.nn import functional

from normstack.model.blueprint import Blueprint
from normstack.model.norms import inner_norm
from normstack.parallel.layers import ColumnLinear, RowLinear


class FeedForward(nn.Module):
    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__()
        model, group = blueprint.model, blueprint.group
        self.gated = model.activation == "swiglu"
        parts = ("gate", "up") if self.gated else ("up",)
        self.up = ColumnLinear(
            model.width, {f"{name}.{p}_proj.weight": model.inner_width for p in parts}, group
        )
        self.inner_norm = inner_norm(name, blueprint, model.inner_width)
        self.down = RowLinear(model.inner_width, f"{name}.down_proj.weight", model.width, group)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.up(x)
        if self.gated:
            gate, up = inner.chunk(2, dim=-1)
            inner = functional.silu(gate) * up
        else:
            inner = functional.gelu(inner)
        return self.down(self.inner_norm.for_sublayer(inner) if self.inner_norm else inner)
