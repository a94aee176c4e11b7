"""`train.fast_path`: fewer kernels, and fewer launches of them, in the same model and the same loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from normstack.model.block import Block

WARM_UP_PASSES = 2
ATTENTION_ORDER = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_PROCESS_WIDE = ExitStack()


def fuse(blocks: Sequence[Block], device: torch.device) -> None:
    """All blocks share each compiled function, so depth adds no compiling."""
    # On a CPU the point is only to check the path, which needs no C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = cache(lambda function: torch.compile(function, backend=backend, dynamic=False))
    if device.type == "cuda":
        _PROCESS_WIDE.enter_context(sdpa_kernel(ATTENTION_ORDER, set_priority=True))
    for block in blocks:
        block.attention.rotate = compiled(block.attention.rotate)
        block.ffn.activation = compiled(block.ffn.activation)


class MicroStepGraph:
    """A micro-batch's forward and backward, recorded once and replayed without the host."""

    def __init__(
        self, micro_step: Callable[..., Tensor], inputs: Sequence[Tensor], discard: Callable[[], Any]
    ) -> None:
        """`discard` clears the gradients that warming up leaves."""
        self._inputs = [value.clone() for value in inputs]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                micro_step(*self._inputs)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's own thread polls events meanwhile, which the default mode would take for an error.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._loss = micro_step(*self._inputs)
        discard()

    def __call__(self, *inputs: Tensor) -> Tensor:
        for recorded, value in zip(self._inputs, inputs, strict=True):
            recorded.copy_(value)
        self._graph.replay()
        return self._loss.clone()
