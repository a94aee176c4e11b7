"""The Triton kernels of scale, add and normalise. An absent operand is passed as None.

Each program holds whole rows, and all arithmetic is fp32. Backward computes the row statistics again:
it reads the row anyway, and the kernels are bound by memory. Given `inverse_std`, it reads the norm's output
in place of its input.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(
    tile: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # 64-bit rows, or offsets wrap at 2**31 elements.
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def _strided(
    row: tl.tensor, column: tl.tensor, heads: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor
) -> tl.tensor:
    return (row // heads) * token_stride + (row % heads) * head_stride + column


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _row_mean(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(values, axis=1)[:, None] / width


@triton.jit
def _gain(gain_offset_ptr: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    gain = 1.0 + _load(gain_offset_ptr + column, column < width)
    # Backward may divide the output by the gain, which bf16 can hit exactly 0 on its way to a negative value.
    return tl.where(gain == 0.0, 1e-12, gain)


@triton.jit
def _standardise(
    total: tl.tensor, inside: tl.tensor, width: tl.tensor, eps: tl.tensor, CENTRE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if CENTRE:
        # Centring before squaring keeps the variance accurate under a large mean.
        total = tl.where(inside, total - _row_mean(total, width), 0.0)
    inverse_std = 1.0 / tl.sqrt(_row_mean(total * total, width) + eps)
    return total * inverse_std, inverse_std


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    second_ptr: tl.tensor,
    gain_offset_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    total_ptr: tl.tensor,
    updated_second_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    inverse_std_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    alpha: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(tl.program_id(0), rows, width, ROWS, COLUMNS)
    offsets = row * width + column
    total = alpha * _load(x_ptr + _strided(row, column, heads, token_stride, head_stride), inside)
    if y_ptr is not None:
        y = _load(y_ptr + offsets, inside)
        total += scale * y
        if second_ptr is not None:
            tl.store(updated_second_ptr + offsets, _load(second_ptr + offsets, inside) + y, mask=inside)
    if total_ptr is not None:
        tl.store(total_ptr + offsets, total, mask=inside)
    standard, inverse_std = _standardise(total, inside, width, eps, CENTRE)
    normed = standard * _gain(gain_offset_ptr, column, width)
    tl.store(normed_ptr + offsets, normed, mask=inside)
    if rounded_ptr is not None:
        tl.store(rounded_ptr + offsets, normed, mask=inside)
    if inverse_std_ptr is not None:
        tl.store(inverse_std_ptr + row, inverse_std, mask=row < rows)


@triton.jit
def backward_kernel(
    kept_ptr: tl.tensor,
    inverse_std_ptr: tl.tensor,
    gain_offset_ptr: tl.tensor,
    normed_grad_ptr: tl.tensor,
    total_grad_ptr: tl.tensor,
    second_grad_ptr: tl.tensor,
    rounded_grad_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    y_grad_ptr: tl.tensor,
    gain_grad_parts_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    alpha: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program walks many tiles and writes one row of the gain's gradient: no atomics, so it repeats."""
    columns = tl.arange(0, COLUMNS)
    gain = _gain(gain_offset_ptr, columns, width)[None, :]
    inverse_gain = 1.0 / gain
    gain_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(rows, ROWS):
        row, column, inside = _tile(tile, rows, width, ROWS, COLUMNS)
        offsets = row * width + column
        kept = _load(kept_ptr + _strided(row, column, heads, token_stride, head_stride), inside)
        if inverse_std_ptr is None:
            standard, inverse_std = _standardise(kept, inside, width, eps, CENTRE)
        else:
            standard, inverse_std = kept * inverse_gain, _load(inverse_std_ptr + row, row < rows)
        normed_grad = _load(normed_grad_ptr + offsets, inside)
        if rounded_grad_ptr is not None:
            normed_grad += _load(rounded_grad_ptr + offsets, inside)
        gain_grad += normed_grad * standard

        standard_grad = normed_grad * gain
        total_grad = standard_grad - standard * _row_mean(standard_grad * standard, width)
        if CENTRE:
            total_grad -= _row_mean(standard_grad, width)
        total_grad *= inverse_std
        if total_grad_ptr is not None:
            total_grad += _load(total_grad_ptr + offsets, inside)

        tl.store(x_grad_ptr + offsets, alpha * total_grad, mask=inside)
        if y_grad_ptr is not None:
            y_grad = scale * total_grad
            if second_grad_ptr is not None:
                y_grad += _load(second_grad_ptr + offsets, inside)
            tl.store(y_grad_ptr + offsets, y_grad, mask=inside)
        tile += tl.num_programs(0)
    part = gain_grad_parts_ptr + tl.program_id(0).to(tl.int64) * width
    tl.store(part + columns, tl.sum(gain_grad, axis=0), mask=columns < width)
