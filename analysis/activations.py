"""Counts a model's activation memory by running its own code on tensors that have shapes but no data."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from normstack.model.blueprint import Blueprint
from normstack.model.decoder import Decoder
from normstack.model.kernels.plain import NormResult, NormSpec
from normstack.model.positions import Positions
from normstack.parallel.layers import TensorGroup


class Activations(NamedTuple):
    """Bytes for one sequence."""

    block: int
    """What a block keeps from forward to backward."""
    block_scratch: int
    """What one block's backward needs on top."""
    head: int
    head_scratch: int


def count_activations(blueprint: Blueprint, seq_len: int, dtype: torch.dtype) -> Activations:
    # Blocks 1 and 2 of four are neither first nor last.
    blueprint = replace(blueprint, model=blueprint.model.model_copy(update={"layers": 4}))
    (one, one_peak), (two, _), (last, last_peak) = (
        _run_stage(blueprint, blocks, seq_len, dtype) for blocks in (range(2, 3), range(1, 3), range(3, 4))
    )
    return Activations(two - one, one_peak - one, last - (two - one), last_peak - last)


def _run_stage(blueprint: Blueprint, blocks: range, seq_len: int, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes held after forward, and the most held at any time. Weights' gradients do not count."""
    with torch.device("meta"):
        stage = Decoder(blueprint, blocks)
    group = blueprint.group
    stream_shape = (seq_len // (group.size if group.splits_tokens else 1), blueprint.model.width)
    tokens = torch.zeros(1, seq_len, dtype=torch.long)
    Positions.of(tokens, blueprint, dtype)  # so that the tables it caches are real
    with FakeTensorMode(allow_non_fake_inputs=True):
        weights = {name: torch.empty(weight.shape, dtype=dtype) for name, weight in stage.named_parameters()}
        stage.load_state_dict(weights, assign=True)
        with _Census(
            {shape for weight in weights.values() for shape in (weight.shape, weight.shape[::-1])}
        ) as census:
            streams = [
                torch.empty(stream_shape, requires_grad=True) * 1 for _ in range(blueprint.scheme.streams)
            ]
            outputs = tree_leaves(stage(*streams, tokens=tokens, targets=tokens))
            del streams
            held = census.live
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    return held, census.peak


class _Census(TorchDispatchMode):
    def __init__(self, ignored_shapes: set[Any]) -> None:
        super().__init__()
        self.live, self.peak = 0, 0
        self._ignored_shapes, self._known = ignored_shapes, weakref.WeakSet[Any]()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._known.update(
            value.untyped_storage() for value in tree_leaves(args) if isinstance(value, Tensor)
        )
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, Tensor) and (storage := value.untyped_storage()) not in self._known:
                self._known.add(storage)
                if value.shape not in self._ignored_shapes:
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


class ShapesOnlyGroup(TensorGroup):
    """One of `size` tensor-parallel ranks, for counting: the shapes are right and the values are not."""

    def __init__(self, size: int, sequence: bool) -> None:
        self.size, self.splits_tokens = size, sequence and size > 1

    def enter(self, x: Tensor) -> Tensor:
        return x.repeat(self.size, 1) if self.splits_tokens else x

    def leave(self, x: Tensor) -> Tensor:
        return x[: len(x) // self.size].clone() if self.splits_tokens else x


def shapes_only_fused_norm(
    x: Tensor, y: Tensor | None, second: Tensor | None, gain_offset: Tensor, spec: NormSpec
) -> NormResult:
    """Keeps for backward what the fused kernel keeps: the sum that went into the norm."""
    total = x if y is None and spec.alpha == 1 else x.float() + (0 if y is None else y)
    return _KeepInput.apply(total, spec.out_dtype), total, None if second is None or y is None else second + y


class _KeepInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(total)
        return torch.empty_like(total, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None
