"""Cross-entropy that never holds whole fp32 logits: it turns them into their own gradient, in chunks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from normstack.parallel.layers import IGNORED_TARGET, TensorGroup, chunk_elements


def summed_loss(logits: Tensor, targets: Tensor, group: TensorGroup) -> Tensor:
    """Overwrites `logits`, which are [tokens, this rank's share of the vocabulary]."""
    return _SummedLoss.apply(logits, targets, group)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, group: TensorGroup) -> Tensor:
        gradient = logits.detach()
        rows = max(1, chunk_elements(logits.device, group.size) // logits.shape[1])
        chunks = zip(gradient.split(rows), targets.clamp(min=0).split(rows), strict=True)
        losses = torch.cat([group.cross_entropy_in_place(*chunk) for chunk in chunks])
        is_ignored = targets == IGNORED_TARGET
        ctx.save_for_backward(gradient, is_ignored)
        return losses.masked_fill(is_ignored, 0).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gradient, is_ignored = ctx.saved_tensors
        return gradient.mul_(torch.where(is_ignored, 0, grad)[:, None]), None, None
