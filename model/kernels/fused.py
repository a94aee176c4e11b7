"""Scale, add and normalise as one Triton launch each way, behind the same call as `plain.add_norm`."""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from normstack.model.kernels.plain import NormResult, NormSpec
from normstack.model.kernels.triton_norm import backward_kernel, forward_kernel
from normstack.parallel.layers import offer_rounded

TILE_ELEMENTS = 2048
ELEMENTS_PER_WARP = 512
MOST_WARPS = 16
PROGRAMS_PER_MULTIPROCESSOR = 4


def add_norm(
    x: Tensor,
    y: Tensor | None,
    second: Tensor | None,
    gain_offset: Tensor,
    spec: NormSpec,
    lean: bool = False,
) -> NormResult:
    """If `lean`, backward works from the output in bf16, which the next sublayer reads and keeps anyway."""
    normed, total, updated, rounded = _AddNorm.apply(
        x, y, None if y is None else second, gain_offset, spec, lean and torch.is_grad_enabled()
    )
    if rounded is not None:
        offer_rounded(normed, rounded)
    return normed, x if total is None else total, second if updated is None else updated


@cache
def tiling(width: int) -> dict[str, int]:
    """Narrow rows share a tile, so that every program has enough loads in flight."""
    columns = triton.next_power_of_2(width)
    rows = max(1, TILE_ELEMENTS // columns)
    return {
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": min(MOST_WARPS, rows * columns // ELEMENTS_PER_WARP),
    }


@cache
def _resident_programs(device: torch.device) -> int:
    units = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    return PROGRAMS_PER_MULTIPROCESSOR * units


def _as_heads(x: Tensor) -> Tensor:
    """[tokens, heads, width] with unit stride along a row. A slice of a fused projection is not copied."""
    x = x if x.dim() == 3 else x.reshape(-1, 1, x.shape[-1])
    return x if x.stride(-1) == 1 else x.contiguous()


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _launch_arguments(x: Tensor, spec: NormSpec) -> tuple[int, dict[str, Any]]:
    tokens, heads, width = x.shape
    arguments = {
        "rows": tokens * heads,
        "width": width,
        "heads": heads,
        "token_stride": x.stride(0),
        "head_stride": x.stride(1),
        "alpha": float(spec.alpha),
        "scale": float(spec.scale),
        "eps": float(spec.eps),
        "CENTRE": spec.centre,
    }
    return -(-tokens * heads // tiling(width)["ROWS"]), arguments | tiling(width)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor | None,
        second: Tensor | None,
        gain_offset: Tensor,
        spec: NormSpec,
        lean: bool,
    ) -> tuple[Tensor | None, ...]:
        if any(other is not None and other.shape != x.shape for other in (y, second)):
            raise ValueError("the operands of a norm must have one shape")
        if gain_offset.shape != x.shape[-1:]:
            raise ValueError("a norm's gain must be as long as a row")

        def blank(is_needed: bool, dtype: torch.dtype, shape: torch.Size = x.shape) -> Tensor | None:
            return x.new_empty(shape, dtype=dtype) if is_needed else None

        normed = blank(True, spec.out_dtype)
        total = blank((y is not None or spec.alpha != 1) and (spec.gives_sum or not lean), torch.float32)
        updated = blank(second is not None, torch.float32)
        rounded = blank(lean and spec.out_dtype != torch.bfloat16, torch.bfloat16)
        inverse_std = blank(lean, torch.float32, x.shape[:-1])
        rows, gain_offset = _as_heads(x), gain_offset.contiguous()
        tiles, arguments = _launch_arguments(rows, spec)
        outputs = normed, total, updated, rounded
        forward_kernel[(tiles,)](
            rows, _dense(y), _dense(second), gain_offset, *outputs, inverse_std, **arguments
        )
        ctx.set_materialize_grads(False)
        kept = (normed if rounded is None else rounded) if lean else (x if total is None else total)
        ctx.save_for_backward(kept, inverse_std, gain_offset)
        ctx.spec, ctx.x_dtype, ctx.y_dtype = spec, x.dtype, None if y is None else y.dtype
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, inverse_std, gain_offset = ctx.saved_tensors
        x_grad = kept.new_empty(kept.shape, dtype=ctx.x_dtype)
        y_grad = None if ctx.y_dtype is None else kept.new_empty(kept.shape, dtype=ctx.y_dtype)
        normed_grad, total_grad, second_grad, rounded_grad = map(_dense, grads)
        incoming = torch.zeros_like(x_grad) if normed_grad is None else normed_grad, total_grad, second_grad
        rows = _as_heads(kept)
        tiles, arguments = _launch_arguments(rows, ctx.spec)
        programs = min(tiles, _resident_programs(kept.device))
        parts = kept.new_empty((programs, kept.shape[-1]), dtype=torch.float32)
        if inverse_std is not None:  # it has more operands, and would spill registers
            arguments["num_warps"] = min(MOST_WARPS, 2 * arguments["num_warps"])
        backward_kernel[(programs,)](
            rows, inverse_std, gain_offset, *incoming, rounded_grad, x_grad, y_grad, parts, **arguments
        )
        return x_grad, y_grad, second_grad, parts.sum(0), None, None
