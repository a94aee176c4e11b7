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
    total, second = add(x, y, second, spec)
    wide = at_least_fp32(total)
    norm = functional.layer_norm if spec.centre else functional.rms_norm
    normed = norm(wide, [x.shape[-1]], 1 + gain_offset.to(wide.dtype), eps=spec.eps)
    return normed.to(spec.out_dtype), total, second


def add(x: Tensor, y: Tensor | None, second: Tensor | None, spec: NormSpec) -> tuple[Tensor, Tensor | None]:
    """alpha * x + scale * y and second + y, in fp32. What needs no arithmetic comes back as it is."""
    total = x if spec.alpha == 1 else spec.alpha * at_least_fp32(x)
    if y is None:
        return total, second
    y = at_least_fp32(y)
    return total.add(y, alpha=spec.scale), None if second is None else second + y
