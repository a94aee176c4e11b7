"""Cross-entropy that never holds whole fp32 logits: it turns them into their own gradient, in chunks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from normstack.parallel.layers import IGNORED_TARGET, TensorGroup

# A chunk should fit a CPU's cache, and keep a GPU busy for longer than its launches take.
CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}


def summed_loss(logits: Tensor, targets: Tensor, group: TensorGroup) -> Tensor:
    """Overwrites `logits`, which are [tokens, this rank's share of the vocabulary]."""
    return _SummedLoss.apply(logits, targets, group)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, group: TensorGroup) -> Tensor:
        gradient = logits.detach()
        # Across ranks each chunk costs three collectives, so there the chunks are large on any device.
        rows = max(1, CHUNK_ELEMENTS["cuda" if group.size > 1 else logits.device.type] // logits.shape[1])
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
