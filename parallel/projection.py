"""A linear layer's product, with the two savings that matter at depth. Imports only torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]


def project(
    x: Tensor, weight: Tensor, activation: Activation | None = None, sink: Tensor | None = None
) -> Tensor:
    """`activation(x) @ weight.T`, for rows `x`.

    Backward computes the activation again, so only `x` is kept. Given a `sink`, it adds the weight's
    gradient there in fp32, and autograd sees none.
    """
    if torch.is_grad_enabled() and (activation or sink is not None):
        return _Projection.apply(x, weight, activation, sink)
    return functional.linear(activation(x) if activation else x, weight)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, activation: Activation | None, sink: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.activation, ctx.sink = weight, activation, sink  # ZeRO-3 swaps the weight's storage
        return functional.linear(activation(x) if activation else x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        x_grad, rows = grad @ ctx.weight, x
        if ctx.activation:
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                rows = ctx.activation(x)
            (x_grad,) = torch.autograd.grad(rows, x, x_grad)
        if ctx.sink is None:
            return x_grad, grad.T @ rows, None, None
        if grad.is_cuda:
            torch.addmm(ctx.sink, grad.T, rows, out_dtype=torch.float32, out=ctx.sink)
        else:
            ctx.sink.addmm_(grad.T.float(), rows.float())
        return x_grad, None, None, None
