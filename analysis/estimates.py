"""What a layout costs, without running it: memory, pipeline bubble, traffic and step time."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from normstack.analysis.activations import (
    Activations,
    ShapesOnlyGroup,
    count_activations,
    shapes_only_fused_norm,
)
from normstack.configs.devices import Device
from normstack.configs.layout import BUCKET_ELEMENTS, Layout, stage_blocks, stage_overheads
from normstack.configs.schema import Config
from normstack.configs.sizes import block_flops
from normstack.model.block import Block
from normstack.model.blueprint import Blueprint
from normstack.model.decoder import Decoder
from normstack.model.kernels import plain
from normstack.model.schemes import create_scheme
from normstack.parallel.layers import weighted_modules

# Assumptions, not measurements.
SHARE_OF_PEAK = 0.5
NETWORK_BYTES_PER_SECOND = 50e9
RECOMPUTE_TIME = {"none": 1.0, "selective": 1.1, "full": 4 / 3}

# The host's milliseconds for a block's forward and backward, timed on tiny tensors. A GPU cannot be faster.
HOST_MS = {"none": 2.1, "selective": 8.4, "full": 4.4}
HOST_MS_FOR_ZERO = {1: 0.0, 2: 0.3, 3: 4.5}

# DeepSpeed's buffers, in elements.
STAGE_3_GROUP = 1_000_000_000


@dataclass(frozen=True)
class Cluster:
    device: Device
    gpus_per_node: int


class Cost(NamedTuple):
    memory: float
    """Bytes of tensors on the fullest rank."""
    bubble: float
    """The share of the time that the pipeline idles."""
    traffic: float
    """Bytes that a rank sends in a step."""
    seconds: float


class Estimator:
    """For layouts of one model. Its counts of activations and weights are shared among them."""

    def __init__(self, config: Config, vocab_size: int, dtype: torch.dtype, fused: bool) -> None:
        add_norm = shapes_only_fused_norm if fused else plain.add_norm
        self.blueprint = Blueprint(config.model, create_scheme(config.model), vocab_size, add_norm=add_norm)
        self.vocab_size, self.dtype = vocab_size, dtype
        self._activations: dict[tuple[int, bool, str], Activations] = {}
        self._block_weights: dict[int, int] = {}

    def parameters(self) -> int:
        with torch.device("meta"):
            modules = weighted_modules(Decoder(self.blueprint))
        return sum(math.prod(piece.shape) for module in modules for piece in module.pieces)

    def memory(self, config: Config, layout: Layout) -> float:
        blocks, ranks = stage_blocks(config, self.vocab_size), layout.pipeline
        # The first ranks hold the most micro-batches in flight, and the last holds the logits.
        suspects = {0, min(1, ranks - 1), ranks - 1}
        return max(self._rank_memory(config, layout, rank, blocks[rank::ranks]) for rank in suspects)

    def _rank_memory(self, config: Config, layout: Layout, rank: int, stages: list[range]) -> float:
        parallel, is_last = config.parallel, rank == layout.pipeline - 1
        weights, size = self._weights(config, stages), self.dtype.itemsize
        share, in_bucket = weights / layout.data, min(weights, BUCKET_ELEMENTS)
        block, vocabulary = self._weights(config, [range(1, 2)], ends=False), self._vocabulary(config)
        held = size * (share if parallel.zero == 3 else weights) + 4 * (
            weights if parallel.zero == 1 else share
        )
        held += 0 if parallel.offload else 12 * share
        during_backward = size * max(vocabulary * (rank == 0 or is_last), block / 2)
        if parallel.zero == 1:
            during_update = 0.0
        elif parallel.zero == 2:
            bucket, scratch = size * in_bucket, 4 * (in_bucket if size == 2 else share)
            # A model that fits one bucket is reduced after its activations are gone.
            during_backward += bucket + (scratch if weights > BUCKET_ELEMENTS else 0)
            during_update = bucket + scratch
        else:
            held += size * in_bucket
            during_backward += 4 * in_bucket + size * in_bucket
            during_update = 0 if parallel.offload else 4 * min(share, STAGE_3_GROUP)

        counted, blocks = self._counted(config), sum(map(len, stages))
        ahead = layout.pipeline - rank - 1
        in_flight = (
            1 + ahead
            if len(stages) == 1
            else (2 * ahead + (len(stages) - 1) * layout.pipeline + 1) / len(stages)
        )
        sequence = blocks * counted.block * min(in_flight, layout.micro_steps)
        sequence += counted.head + counted.head_scratch if is_last else counted.block_scratch
        if layout.pipeline > 1:
            # torch keeps a buffer for every micro-batch that it receives, in both directions.
            borders = 2 * len(stages) - (rank == 0) - is_last
            sequence += borders * layout.micro_steps * self._border_bytes(config)
        return held + max(during_update, during_backward + layout.micro_batch * sequence)

    def cost(self, config: Config, layout: Layout, cluster: Cluster) -> Cost:
        parallel, model, seq_len = config.parallel, config.model, config.data.seq_len
        blocks, overheads = stage_blocks(config, self.vocab_size), stage_overheads(config, self.vocab_size)
        loads = [len(stage) + overhead for stage, overhead in zip(blocks, overheads, strict=True)]
        busiest = max(range(layout.pipeline), key=lambda rank: sum(loads[rank :: layout.pipeline]))
        stages, tokens = blocks[busiest :: layout.pipeline], layout.micro_batch * seq_len

        def rate(span: int) -> float:
            within_node = cluster.gpus_per_node % span == 0
            return cluster.device.link_gb_per_s * 1e9 if within_node else NETWORK_BYTES_PER_SECOND

        size, flops = self.dtype.itemsize, block_flops(model, seq_len) * tokens / layout.tensor
        recompute = config.train.recompute
        device_seconds = RECOMPUTE_TIME[recompute] * flops / (cluster.device.tflops * 1e12 * SHARE_OF_PEAK)
        host_seconds = (HOST_MS[recompute] + HOST_MS_FOR_ZERO[parallel.zero]) / 1e3
        micro_seconds = sum(loads[busiest :: layout.pipeline]) * max(device_seconds, host_seconds)
        reductions = sum(map(len, stages)) * (4 if recompute == "none" else 6)
        tensor_bytes = reductions * 2 * _sent(layout.tensor) * tokens * model.width * size
        borders = 2 * len(stages) if layout.pipeline > 1 else 0
        pipeline_bytes = borders * layout.micro_batch * self._border_bytes(config)
        micro_seconds += tensor_bytes / rate(layout.tensor) + pipeline_bytes / NETWORK_BYTES_PER_SECOND

        per_weight = {1: 8 + size, 2: 8 * layout.micro_steps + size, 3: (4 + 2 * size) * layout.micro_steps}
        data_bytes = per_weight[parallel.zero] * _sent(layout.data) * self._weights(config, stages)
        idle = (layout.pipeline - 1) / len(stages)
        return Cost(
            self.memory(config, layout),
            idle / (layout.micro_steps + idle),
            layout.micro_steps * (tensor_bytes + pipeline_bytes) + data_bytes,
            (layout.micro_steps + idle) * micro_seconds + data_bytes / rate(layout.tensor * layout.data),
        )

    def _border_bytes(self, config: Config) -> int:
        tokens = config.data.seq_len // (config.parallel.tensor if config.parallel.sequence else 1)
        return 4 * self.blueprint.scheme.streams * tokens * config.model.width

    def _vocabulary(self, config: Config) -> float:
        return self.vocab_size * config.model.width / config.parallel.tensor

    def _weights(self, config: Config, stages: list[range], ends: bool = True) -> float:
        tensor = config.parallel.tensor
        if tensor not in self._block_weights:
            with torch.device("meta"):
                block = Block(1, replace(self.blueprint, group=ShapesOnlyGroup(tensor, sequence=False)))
            self._block_weights[tensor] = sum(weight.numel() for weight in block.parameters())
        matrices = (stages[0].start == 0) + (stages[-1].stop == config.model.layers) if ends else 0
        matrices = min(matrices, 1) if config.model.tie_embeddings else matrices
        return sum(map(len, stages)) * self._block_weights[tensor] + matrices * self._vocabulary(config)

    def _counted(self, config: Config) -> Activations:
        key = config.parallel.tensor, config.parallel.sequence, config.train.recompute
        if key not in self._activations:
            end = 0 if config.data.mask_documents else None
            blueprint = replace(
                self.blueprint, group=ShapesOnlyGroup(*key[:2]), recompute=key[2], document_end=end
            )
            self._activations[key] = count_activations(blueprint, config.data.seq_len, self.dtype)
        return self._activations[key]


def _sent(ranks: int) -> float:
    """The share of a tensor that each rank sends in an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks
