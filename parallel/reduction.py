"""Averages stage 1's gradients over the data-parallel ranks, if asked while backward still runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch.distributed as dist
from torch import Tensor

from normstack.configs.layout import BUCKET_ELEMENTS

Action = Callable[[], None]


@dataclass
class _Bucket:
    gradients: Tensor
    weights: Sequence[Tensor]
    done_in_this_pass: set[Tensor] = field(default_factory=set)
    passes: int = 0
    work: dist.Work | None = None


class Reduction:
    def __init__(self, buffers: Iterable[tuple[Tensor, Sequence[Tensor]]], group: dist.ProcessGroup) -> None:
        """Each buffer comes with the weights whose gradients lie in it, in their order."""
        self._group = group
        self._buckets = [bucket for buffer in buffers for bucket in _split(*buffer) if group.size() > 1]

    def overlap(self, passes: int, on_host: Callable[[Action], None], held_back: set[Tensor]) -> None:
        """Start on each bucket when the last of a step's backward passes has left it.

        `on_host` runs an action, and has any recording of the pass run it again. The gradients of `held_back`
        change after backward, so they wait.
        """

        def on_gradient(bucket: _Bucket, weight: Tensor) -> None:
            bucket.done_in_this_pass.add(weight)
            if len(bucket.done_in_this_pass) == len(bucket.weights):
                bucket.done_in_this_pass.clear()
                on_host(partial(on_pass, bucket))

        def on_pass(bucket: _Bucket) -> None:
            if bucket.work:
                raise RuntimeError("a backward pass added to gradients that were already being reduced")
            bucket.passes += 1
            if bucket.passes == passes:
                self._start(bucket)

        for bucket in self._buckets:
            for weight in bucket.weights if held_back.isdisjoint(bucket.weights) else ():
                weight.register_post_accumulate_grad_hook(partial(on_gradient, bucket))

    def finish(self) -> None:
        for work in [bucket.work or self._start(bucket) for bucket in self._buckets]:
            work.wait()
        for bucket in self._buckets:
            bucket.done_in_this_pass, bucket.passes, bucket.work = set(), 0, None

    def _start(self, bucket: _Bucket) -> dist.Work:
        bucket.work = dist.all_reduce(
            bucket.gradients.div_(self._group.size()), group=self._group, async_op=True
        )
        return bucket.work


def _split(buffer: Tensor, weights: Sequence[Tensor]) -> Iterable[_Bucket]:
    first, start, end = 0, 0, 0
    for count, weight in enumerate(weights, start=1):
        end += weight.numel()
        if end - start >= BUCKET_ELEMENTS or count == len(weights):
            yield _Bucket(buffer[start:end], weights[first:count])
            first, start = count, end
