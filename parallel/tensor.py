"""Tensor and sequence parallelism: the collectives around the split layers."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from normstack.parallel.layers import TensorGroup
from normstack.parallel.libraries import tensor_parallel


def tensor_group(group: ProcessGroup, sequence: bool) -> TensorGroup:
    if group.size() == 1:
        return TensorGroup()
    return _SplitTokens(group) if sequence else _SplitMatrices(group)


class _SplitMatrices(TensorGroup):
    """Every rank holds whole streams."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.size, self.rank = group, group.size(), group.rank()

    def share(self, weight: Tensor) -> Tensor:
        shared = tensor_parallel.copy_to_tensor_model_parallel_region(weight, self.group)
        if shared.requires_grad:
            # Megatron sums in place, and leaves a gradient that is not contiguous unsummed.
            shared.register_hook(Tensor.contiguous)
        return shared

    def enter(self, x: Tensor) -> Tensor:
        return self.share(x)

    def leave(self, x: Tensor) -> Tensor:
        # A copy, because selective recomputation keeps the product that Megatron would overwrite.
        partial = x.clone(memory_format=torch.contiguous_format)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(partial, self.group)

    def sum(self, x: Tensor) -> Tensor:
        return _Exchange.apply(x, self.group, _sum, _sum)

    def cross_entropy_in_place(self, logits: Tensor, targets: Tensor) -> Tensor:
        with torch.enable_grad():
            source = logits.detach().requires_grad_()
            copy = source.to(torch.float32, copy=True)  # Megatron overwrites it
            losses = tensor_parallel.vocab_parallel_cross_entropy(copy[None], targets[None])[0]
            (gradient,) = torch.autograd.grad(losses.sum(), source)
        logits.copy_(gradient)
        return losses.detach()


class _SplitTokens(_SplitMatrices):
    """Every rank holds its share of the streams' tokens. Megatron's own mappings for this need CUDA."""

    splits_tokens = True

    def enter(self, x: Tensor) -> Tensor:
        return _Exchange.apply(x, self.group, _gather, _scatter_sum)

    def leave(self, x: Tensor) -> Tensor:
        return _Exchange.apply(x, self.group, _scatter_sum, _gather)

    def whole_stream(self, x: Tensor) -> Tensor:
        return _gather(x, self.group)


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(x: Tensor, group: ProcessGroup) -> Tensor:
    whole = x.new_empty(x.shape[0] * group.size(), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group)
    return whole


def _scatter_sum(x: Tensor, group: ProcessGroup) -> Tensor:
    share = x.new_empty(x.shape[0] // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(share, x.contiguous(), group=group)
    return share


class _Exchange(torch.autograd.Function):
    """One collective forward, and its transpose backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, collective: Any, transpose: Any) -> Tensor:
        ctx.group, ctx.transpose = group, transpose
        return collective(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transpose(grad, ctx.group), None, None, None
