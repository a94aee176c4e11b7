"""A linear layer's products in FP8: e4m3 for inputs and weights, e5m2 for gradients, one scale a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from normstack.parallel.layers import ColumnLinear, RowLinear
from normstack.parallel.projection import Activation, Products

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# For tensors of zeros. The usual floor of 1e-12 would erase the gradients of a deep model's first blocks.
SMALLEST_SCALE = 2.0**-100


class _Scaled(NamedTuple):
    values: Tensor
    scale: Tensor

    def transposed(self) -> "_Scaled":
        return _Scaled(self.values.T, self.scale)


def forward(x: Tensor, weight: Tensor, activation: Activation | None) -> Tensor:
    rows = activation.forward(x) if activation else x
    return _product(_rounded(rows, VALUES), _rounded(weight, VALUES).transposed(), x.dtype)


def backward(x: Tensor, weight: Tensor, activation: Activation | None, grad: Tensor) -> tuple[Tensor, Tensor]:
    rounded_grad = _rounded(grad, GRADIENTS)
    rows_grad = _product(rounded_grad, _rounded(weight, VALUES), x.dtype)
    rows, x_grad = activation.backward(x, rows_grad) if activation else (x, rows_grad)
    return x_grad, _product(rounded_grad.transposed(), _rounded(rows, VALUES), weight.dtype)


PRODUCTS = Products(forward, backward)


def use_in(model: nn.Module, products: Products = PRODUCTS) -> None:
    """The embedding and the output head keep their precision."""
    for module in model.modules():
        if isinstance(module, ColumnLinear | RowLinear):
            module.products = products


def _rounded(x: Tensor, dtype: torch.dtype) -> _Scaled:
    """The scale comes from this tensor alone: there is no state to save, and no stale scale to overflow."""
    largest = torch.finfo(dtype).max
    scale = (x.abs().amax().float() / largest).clamp(min=SMALLEST_SCALE)
    return _Scaled((x.float() / scale).clamp(-largest, largest).to(dtype), scale)


def _product(left: _Scaled, right: _Scaled, dtype: torch.dtype) -> Tensor:
    # cuBLAS takes the left side by rows and the right side by columns.
    by_rows, by_columns = left.values.contiguous(), right.values.T.contiguous().T
    return torch._scaled_mm(by_rows, by_columns, left.scale, right.scale, out_dtype=dtype)
