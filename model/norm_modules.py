"""The fused norms as ordinary modules, for use in other models."""

import torch
from torch import Tensor, nn

from normstack.model.blueprint import norm_kernel
from normstack.model.kernels.plain import NormSpec


class _AddNorm(nn.Module):
    centre: bool

    def __init__(self, width: int, eps: float = 1e-5, alpha: float = 1.0, fused: bool | None = None) -> None:
        """`fused` chooses Triton or plain PyTorch. By default the input's device does."""
        super().__init__()
        self.gain_offset = nn.Parameter(torch.zeros(width))
        self.eps, self.alpha, self.fused = eps, alpha, fused

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Norm(alpha * x + y), in the type of x."""
        return self.with_sum(x, y)[0]

    def with_sum(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm, and the sum that went into it."""
        add_norm = norm_kernel(x.is_cuda if self.fused is None else self.fused)
        spec = NormSpec(self.centre, self.eps, self.alpha, 1.0, x.dtype)
        return add_norm(x, y, None, self.gain_offset, spec)[:2]

    def extra_repr(self) -> str:
        return f"{len(self.gain_offset)}, eps={self.eps}, alpha={self.alpha}"


class RMSNorm(_AddNorm):
    centre = False


class LayerNorm(_AddNorm):
    centre = True
