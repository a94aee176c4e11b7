"""Loss on prepared data, for the whole model and with each block left out."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from normstack.analysis.evaluation_data import Passage
from normstack.configs.durable import write_whole
from normstack.configs.errors import InputError
from normstack.model.decoder import Decoder
from normstack.model.positions import Positions
from normstack.model.schemes.base import Streams
from normstack.parallel.layers import IGNORED_TARGET
from normstack.training.run_folder import BLOCK_DROP_FORMAT, RunFolder


@dataclass(frozen=True)
class Score:
    passage: Passage
    loss: float
    dropped: list[float]
    """The loss without each block, if that was asked for."""

    @property
    def perplexity(self) -> float:
        return float(torch.tensor(self.loss, dtype=torch.float64).exp())  # math.exp raises on overflow

    @property
    def bits_per_byte(self) -> float | None:
        text_bytes = self.passage.text_bytes
        return self.loss / math.log(2) * self.passage.stream.tokens / text_bytes if text_bytes else None


@torch.inference_mode()
def summed_losses(decoder: Decoder, batch: np.ndarray, drop_blocks: bool) -> np.ndarray:
    """The whole model's loss, followed by the loss without each block."""
    weight = next(decoder.parameters())
    sequences = torch.from_numpy(batch).to(weight.device)
    tokens, targets = sequences[:, :-1].clamp(min=0), sequences[:, 1:].contiguous()
    positions, blocks = Positions.of(tokens, decoder.blueprint, weight.dtype), list(decoder.blocks)

    def loss_from(first: int, streams: Streams) -> Tensor:
        for block in blocks[first:]:
            streams = block(positions, *streams)
        return decoder.finish(streams, targets)

    streams, dropped = decoder.start(tokens), []
    for index, block in enumerate(blocks):
        if drop_blocks:  # the blocks before this one are the same with it and without it
            dropped.append(loss_from(index + 1, streams))
        streams = block(positions, *streams)
    return torch.stack([decoder.finish(streams, targets), *dropped]).cpu().double().numpy()


def running_scores(
    decoder: Decoder, passage: Passage, batch_size: int, drop_blocks: bool
) -> Iterator[tuple[int, Score]]:
    """After each batch, the tokens scored so far and their score."""
    sums, tokens = np.zeros(1), 0
    for batch in passage.batches(batch_size, IGNORED_TARGET):
        sums = sums + summed_losses(decoder, batch, drop_blocks)
        tokens += int((batch[:, 1:] != IGNORED_TARGET).sum())
        loss, *dropped = (sums / tokens).tolist()
        yield tokens, Score(passage, loss, dropped)


def blended(scores: Sequence[Score]) -> tuple[float, list[float]]:
    """The loss and the losses without each block, weighted as the sources are."""
    rows = [[score.loss, *score.dropped] for score in scores]
    loss, *dropped = np.average(rows, 0, [score.passage.weight for score in scores]).tolist()
    return loss, dropped


def write_block_drop(folder: Path, step: int, loss: float, dropped: list[float]) -> Path:
    path = RunFolder(folder).block_drop
    try:
        write_whole(
            path, json.dumps({"format": BLOCK_DROP_FORMAT, "step": step, "loss": loss, "dropped": dropped})
        )
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def describe_block_drop(loss: float, dropped: list[float]) -> list[str]:
    rises = np.array(dropped) - loss

    def listed(blocks: np.ndarray) -> str:
        return ", ".join(f"block {block} ({rises[block]:+.4f})" for block in blocks[:3])

    lines = [f"Change in loss from {loss:.4f} when one block is dropped:"]
    for part in np.array_split(np.arange(len(rises)), min(4, len(rises))):
        name = f"blocks {part[0]}-{part[-1]}" if len(part) > 1 else f"block {part[0]}"
        lines.append(f"  {name:<18}{rises[part].mean():+.4f}{' on average' if len(part) > 1 else ''}")
    order = rises.argsort()
    return [*lines, f"  {'missed most':<18}{listed(order[::-1])}", f"  {'missed least':<18}{listed(order)}"]
