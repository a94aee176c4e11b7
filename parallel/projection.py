"""A linear layer's product, with the two savings that matter at depth. Imports only torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """From the input and the output's gradient to the output again, and the input's gradient."""


class Products(NamedTuple):
    """A layer's three products in another precision than its operands'."""

    forward: Callable[[Tensor, Tensor, Activation | None], Tensor]
    backward: Callable[[Tensor, Tensor, Activation | None, Tensor], tuple[Tensor, Tensor]]
    """Takes the output's gradient last, and gives those of the input and the weight."""


def project(
    x: Tensor,
    weight: Tensor,
    activation: Activation | None = None,
    sink: Tensor | None = None,
    products: Products | None = None,
) -> Tensor:
    """`activation(x) @ weight.T`, for rows `x`.

    Backward computes the activation again, so only `x` is kept. Given a `sink`, it may add the weight's
    gradient there in fp32, and autograd then sees none.
    """
    if products or (torch.is_grad_enabled() and (activation or sink is not None)):
        return _Projection.apply(x, weight, activation, sink, products)
    return _output(x, weight, activation)


def _output(x: Tensor, weight: Tensor, activation: Activation | None) -> Tensor:
    return functional.linear(activation.forward(x) if activation else x, weight)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        activation: Activation | None,
        sink: Tensor | None,
        products: Products | None,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight  # not saved, because ZeRO-3 swaps its storage
        ctx.activation, ctx.sink, ctx.products = activation, sink, products
        return (products.forward if products else _output)(x.detach(), weight.detach(), activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, weight_grad = ctx.saved_tensors[0].detach(), ctx.weight.detach(), None
        if ctx.products:
            return *ctx.products.backward(x, weight, ctx.activation, grad), None, None, None
        rows, x_grad = ctx.activation.backward(x, grad @ weight) if ctx.activation else (x, grad @ weight)
        if ctx.sink is None:
            weight_grad = grad.T @ rows
        elif grad.is_cuda and grad.dtype != ctx.sink.dtype:
            torch.addmm(ctx.sink, grad.T, rows, out_dtype=torch.float32, out=ctx.sink)
        else:
            ctx.sink.addmm_(grad.T.float(), rows.float())
        return x_grad, weight_grad, None, None, None
