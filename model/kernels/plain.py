"""Scale, add and normalise in plain PyTorch: the CPU path, and the reference for the fused kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


class NormSpec(NamedTuple):
    centre: bool  # LayerNorm; otherwise RMSNorm
    eps: float
    alpha: float
    scale: float
    out_dtype: torch.dtype
    gives_sum: bool = True  # if not, a kernel may return anything in its place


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
    gain = 1 + gain_offset.to(wide.dtype)
    if spec.centre or wide.is_cuda:
        normed = (functional.layer_norm if spec.centre else functional.rms_norm)(
            wide, gain.shape, gain, eps=spec.eps
        )
    else:
        normed = _RootMeanSquare.apply(wide, gain, spec.eps)
    return normed.to(spec.out_dtype), total, second


def add(x: Tensor, y: Tensor | None, second: Tensor | None, spec: NormSpec) -> tuple[Tensor, Tensor | None]:
    """alpha * x + scale * y and second + y, in fp32. What needs no arithmetic comes back as it is."""
    if y is None:
        return x if spec.alpha == 1 else spec.alpha * at_least_fp32(x), second
    y = at_least_fp32(y)
    total = (y if spec.scale == 1 else spec.scale * y).add(x, alpha=spec.alpha)
    return total, None if second is None else second + y


class _RootMeanSquare(torch.autograd.Function):
    """PyTorch has no RMSNorm kernel for a CPU, and its stand-in makes twice as many passes as this."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        inverse_rms = squares.div_(len(gain)).add_(eps).rsqrt_()
        standard = x * inverse_rms
        ctx.save_for_backward(standard, inverse_rms, gain)
        return standard * gain

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        standard, inverse_rms, gain = ctx.saved_tensors
        products = grad * standard
        along = (products * gain).mean(-1, keepdim=True)
        x_grad = (grad * gain).addcmul_(standard, along, value=-1).mul_(inverse_rms)
        return x_grad, products.sum_to_size(gain.shape), None
