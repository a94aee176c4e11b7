"""Scale, add and normalise in plain PyTorch: the CPU path, and the reference for the fused kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class NormSpec(NamedTuple):
    centre: bool  # LayerNorm; otherwise RMSNorm
    eps: float
    alpha: float
    scale: float
    out_dtype: torch.dtype


NormResult = tuple[Tensor, Tensor, Tensor | None]
AddNorm = Callable[[Tensor, Tensor | None, Tensor | None, Tensor, NormSpec], NormResult]


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def add_norm(
    x: Tensor, y: Tensor | None, second: Tensor | None, gain_offset: Tensor, spec: NormSpec
) -> NormResult:
    """With total = alpha * x + scale * y: Norm(total) * (1 + gain_offset), total, and second + y."""
    total = at_least_fp32(x) if spec.alpha == 1 else spec.alpha * at_least_fp32(x)
    if y is not None:
        y = at_least_fp32(y)
        total = total.add(y, alpha=spec.scale)
        second = None if second is None else second + y
    norm = functional.layer_norm if spec.centre else functional.rms_norm
    normed = norm(total, [x.shape[-1]], 1 + gain_offset.to(total.dtype), eps=spec.eps)
    return normed.to(spec.out_dtype), total, second
