"""Looks inside the model while a batch passes through it."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save
from torch import Tensor, nn

from normstack.configs.durable import write_whole
from normstack.training import stream_measures
from normstack.training.trainer import Trainer


class DepthProbe:
    """Measures every block on one fixed sequence, without gradients. All ranks call each method."""

    def __init__(self, trainer: Trainer, sequence: np.ndarray, first_output: Path) -> None:
        self.trainer, self.first_output = trainer, first_output
        self._holds_sequence = 0 in trainer.rows
        self._batch = sequence[: int(self._holds_sequence)]
        self._reports = self._holds_sequence and trainer.groups.tensor.rank() == 0

    def remember_output(self) -> None:
        """Store what the head reads now. The model update is the distance from there."""
        if (output := self._pass(None)) is not None:
            write_whole(self.first_output, save({"output": output.contiguous()}))

    def measure(self) -> dict[str, Any]:
        found: dict[str, dict[int, float]] = {}
        output = self._pass(found)
        update = None
        if output is not None:
            update = stream_measures.rms(output - load_file(self.first_output)["output"]).item()
        blocks: dict[str, list[float]] = {}
        ranks = self.trainer.world.collect((found, update))
        for name, values in (item for profiles, _ in ranks for item in profiles.items()):
            for index, value in values.items():
                blocks.setdefault(name, [math.nan] * self.trainer.config.model.layers)[index] = value
        return {"model_update": next(update for _, update in ranks if update is not None), "blocks": blocks}

    def _pass(self, found: dict[str, dict[int, float]] | None) -> Tensor | None:
        outputs: list[Tensor] = []

        def note(name: str, index: int, measure: Callable[..., Tensor], *values: Tensor) -> None:
            if self._reports and found is not None:
                found.setdefault(name, {})[index] = measure(*values).item()

        def on_block(index: int, inputs: Any, streams: Any) -> None:
            for number, pair in enumerate(zip(inputs[1:], streams, strict=True), start=1):
                before, after = map(self._sequence, pair)
                suffix = f"_{number}" if number > 1 else ""
                note(f"stream_rms{suffix}", index, stream_measures.rms, after)
                note(f"angular_distance{suffix}", index, stream_measures.angular_distance, before, after)
                note(f"token_similarity{suffix}", index, stream_measures.token_similarity, after)
                note(f"effective_rank{suffix}", index, stream_measures.effective_rank, after)

        def on_branch(name: str, index: int, _inputs: Any, branch: Tensor) -> None:
            note(name, index, stream_measures.rms, self._sequence(branch))

        with ExitStack() as hooks:
            for block in self.trainer.blocks if self._holds_sequence and found is not None else ():
                _on_first_call(block, partial(on_block, block.index), hooks)
                _on_first_call(block.attention, partial(on_branch, "attention_rms", block.index), hooks)
                _on_first_call(block.ffn, partial(on_branch, "ffn_rms", block.index), hooks)
            if self._holds_sequence and (last := self.trainer.stages[-1]).is_last:
                _on_first_call(last.merge, lambda _, output: outputs.append(self._sequence(output)), hooks)
            self.trainer.evaluate(self._batch)
        return outputs[0].float().cpu() if outputs and self._reports else None

    def _sequence(self, stream: Tensor) -> Tensor:
        return self.trainer.blueprint.group.whole_stream(stream)[: self.trainer.config.data.seq_len]


def _on_first_call(module: nn.Module, action: Callable[[Any, Any], None], hooks: ExitStack) -> None:
    def hook(_module: nn.Module, inputs: Any, output: Any) -> None:
        handle.remove()
        action(inputs, output)

    handle = hooks.enter_context(module.register_forward_hook(hook))


def first_non_finite(trainer: Trainer, batch: np.ndarray) -> str:
    """Repeats a step whose update was dropped, and says where its values stopped being finite."""
    layers = trainer.config.model.layers
    # Places in the order in which a step reaches them: blocks forward, then blocks backward.
    places = [
        "the embedding",
        *(f"block {index}, whose output was the first that was not finite" for index in range(layers)),
        "the output head",
        *(
            f"block {index}, whose gradient was the first that was not finite"
            for index in reversed(range(layers))
        ),
    ]
    reached = [len(places)]

    def check(place: int, value: Tensor | None) -> None:
        if value is not None and not value.isfinite().all():
            reached.append(place)

    def as_new_streams(_block: Any, inputs: Any) -> tuple[Any, ...]:
        """Or part of their gradient would go round the hooks, by a lean norm's rounded copy."""
        return inputs[0], *(stream.view_as(stream) for stream in inputs[1:])

    def watch(block: Any, inputs: Any, streams: Any) -> None:
        for before, after in zip(inputs[1:], streams, strict=True):
            check(block.index, before)
            check(block.index + 1, after)
            before.register_hook(partial(check, 2 * layers + 1 - block.index))
            after.register_hook(partial(check, 2 * layers - block.index))

    with ExitStack() as hooks:
        for block in trainer.blocks:
            hooks.enter_context(block.register_forward_pre_hook(as_new_streams))
            hooks.enter_context(block.register_forward_hook(watch))
        trainer.accumulate(batch)
    trainer.update(0.0, largest_norm=-math.inf)
    place = min(trainer.world.collect(min(reached)))
    return places[place] if place < len(places) else "the gradients of the weights; all streams were finite"
