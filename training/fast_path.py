"""`train.fast_path` and FP8: other kernels for the same model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from normstack.configs.errors import SettingError
from normstack.model.block import Block
from normstack.parallel import fp8
from normstack.parallel.projection import Activation, Products

ATTENTION_ORDER = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
FP8_CAPABILITY = (8, 9)
_PROCESS_WIDE = ExitStack()


def fuse(blocks: Sequence[Block], device: torch.device) -> None:
    if device.type == "cuda":
        _PROCESS_WIDE.enter_context(sdpa_kernel(ATTENTION_ORDER, set_priority=True))
    for block in blocks:
        block.fuse = lambda function: _compiled(function, device)
        block.attention.rotate = _compiled(block.attention.rotate, device)
        block.attention.split_and_rotate = _compiled(block.attention.split_and_rotate, device)
        block.ffn.activation = Activation(*(_compiled(function, device) for function in block.ffn.activation))


def multiply_in_fp8(blocks: Sequence[Block], device: torch.device) -> None:
    """Uncompiled, the rounding would cost a GPU more than the products save."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise SettingError("train.precision", "fp8 needs an L40, an H100 or a later GPU. Use bf16.")
    products = Products(*(_compiled(function, device) for function in fp8.PRODUCTS))
    for block in blocks:
        fp8.use_in(block, products)


@lru_cache  # bounded, since a scheme may make a new lambda for each call
def _compiled(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """All blocks share each compiled function, so depth adds no compiling. A CPU gains nothing from it."""
    return torch.compile(function, dynamic=False) if device.type == "cuda" else function
