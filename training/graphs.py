"""CUDA graphs: a stage's forward and backward are recorded once, and replayed without the host."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from normstack.parallel.reduction import Action

WARM_UP_PASSES = 2


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def warmed_up(work: Callable[[], object]) -> Iterator[None]:
    """Where recordings are made: on a stream of their own, after `work` has done all one-time set-up."""
    gc.collect()  # nodes of earlier passes belong to another stream, and no graph may be freed meanwhile
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    # Backward stays on this thread, since only the thread that began a graph may end it.
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
        for _ in range(WARM_UP_PASSES):
            work()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        yield
    torch.cuda.synchronize()


class Recording:
    """What `work` does on the device, as graphs with the host's actions between them."""

    _active: ClassVar["Recording | None"] = None

    def __init__(self, work: Callable[[], Any], after: "Recording | None" = None) -> None:
        """It shares memory with `after`, and so must always be replayed after it."""
        self._pool: Any = after._pool if after else torch.cuda.graph_pool_handle()
        self._parts: list[Action] = []
        self._begin()
        Recording._active = self
        try:
            self.result = work()
        finally:
            Recording._active = None
        self._end()

    def replay(self) -> None:
        for part in self._parts:
            part()

    @classmethod
    def on_host(cls, action: Action) -> None:
        """Run `action` now; or, during a recording, at this point of each replay."""
        if cls._active is None:
            return action()
        cls._active._end()
        cls._active._parts.append(action)
        return cls._active._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's own thread polls events meanwhile, which the default mode would take for an error.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # nothing came after an action
            self._graph.capture_end()
        self._parts.append(self._graph.replay)


class RecordedStage:
    """Stands in for a stage's `forward`. Each micro-batch in flight has graphs and memory of its own."""

    def __init__(
        self, forward: Callable[..., Any], examples: Sequence[Tensor], in_flight: int, discard: Action
    ) -> None:
        """`examples` are tokens, targets and any streams. `discard` clears the gradients of a trial pass."""

        def trial() -> None:
            outputs = _outputs(forward, [_like(example) for example in examples])
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
            discard()

        self._forward = forward
        with warmed_up(trial):
            self._slots = [_Slot(forward, examples) for _ in range(in_flight)]
        discard()
        # The first stage has no input with a gradient, and autograd would never call its backward.
        self._anchor = torch.empty(0, requires_grad=True, device=examples[0].device)

    def __call__(self, *streams: Tensor, tokens: Tensor, targets: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*streams, tokens=tokens, targets=targets)
        free = [slot for slot in self._slots if not slot.is_in_flight]
        if not free:
            raise RuntimeError(f"more than the {len(self._slots)} recorded micro-batches are in flight")
        outputs = _Replay.apply(free[0], self._anchor, tokens, targets, *streams)
        return outputs if outputs[0].dim() else outputs[0]  # streams, or the loss


class _Slot:
    def __init__(self, forward: Callable[..., Any], examples: Sequence[Tensor]) -> None:
        self.inputs, self.is_in_flight = [_like(example) for example in examples], False
        self.forward = Recording(lambda: _outputs(forward, self.inputs))
        outputs, self.forward.result = self.forward.result, None
        self.outputs = [output.detach() for output in outputs]
        self.output_grads = [torch.empty_like(output) for output in self.outputs]
        self.backward = Recording(lambda: torch.autograd.backward(outputs, self.output_grads), self.forward)


class _Replay(torch.autograd.Function):
    """Results are copied out, because they are still being sent or logged when the slot is used again."""

    @staticmethod
    def forward(ctx: Any, slot: _Slot, _anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.slot, slot.is_in_flight = slot, True
        for recorded, value in zip(slot.inputs, inputs, strict=True):
            recorded.copy_(value)
        slot.forward.replay()
        return tuple(output.clone() for output in slot.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        slot = ctx.slot
        for recorded, value in zip(slot.output_grads, grads, strict=True):
            recorded.copy_(value)
        slot.backward.replay()
        slot.is_in_flight = False
        return None, None, *(None if each.grad is None else each.grad.clone() for each in slot.inputs)


def _like(example: Tensor) -> Tensor:
    return torch.ones_like(example).requires_grad_(example.is_floating_point())


def _outputs(forward: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    tokens, targets, *streams = inputs
    result = forward(*streams, tokens=tokens, targets=targets)
    return result if isinstance(result, tuple) else (result,)
