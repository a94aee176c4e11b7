"""One rank's share of the model and the optimizer, and what a step does to them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from normstack.configs.layout import plan_layout, stage_blocks
from normstack.configs.schema import Config
from normstack.model.block import Block
from normstack.model.blueprint import Blueprint, norm_kernel
from normstack.model.decoder import Decoder
from normstack.model.initial_weights import initial_value
from normstack.model.schemes import create_scheme
from normstack.parallel.groups import create_groups
from normstack.parallel.layers import IGNORED_TARGET
from normstack.parallel.pipeline import Pipeline, stage_indices
from normstack.parallel.state import fill
from normstack.parallel.tensor import tensor_group
from normstack.parallel.world import World
from normstack.parallel.zero import LR_RATIO, WEIGHT, ZeroEngine
from normstack.training import fast_path, graphs
from normstack.training.muon import MuonSlice
from normstack.training.optimizer import Optimizer


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    return torch.float32 if config.train.precision_on(device.type == "cuda") == "fp32" else torch.bfloat16


class Trainer:
    """All ranks must call each method. A batch is [sequences, seq_len + 1] and holds only `rows`."""

    def __init__(self, config: Config, vocab_size: int, eos_id: int | None, world: World) -> None:
        self.config, self.world = config, world
        self.layout = plan_layout(config, world.size)
        self.groups = create_groups(self.layout, world)
        self.rows = self.layout.rows(self.groups.data.rank())
        self.dtype = compute_dtype(config, world.device)
        train = config.train
        # Under recomputation the lean norm's copy of each block's input would only add to what is kept.
        is_lean = train.fast_path and self.dtype == torch.bfloat16 and train.recompute == "none"
        self.blueprint = Blueprint(
            config.model,
            create_scheme(config.model),
            vocab_size,
            tensor_group(self.groups.tensor, config.parallel.sequence),
            norm_kernel(train.is_fused_on(world.device.type == "cuda"), is_lean),
            train.recompute,
            eos_id if config.data.mask_documents else None,
        )
        blocks = stage_blocks(config, vocab_size)
        with torch.device("meta"):
            indices = stage_indices(self.groups.pipeline, config.parallel.interleave)
            self.stages = [Decoder(self.blueprint, blocks[index]) for index in indices]
        self.blocks = [
            block for stage in self.stages for block in stage.modules() if isinstance(block, Block)
        ]
        self._largest_norm = math.inf
        self.engine = ZeroEngine(
            self.stages[0] if len(self.stages) == 1 else nn.ModuleList(self.stages),
            lambda groups: Optimizer(
                groups, config.optim, lambda: self.engine.gradient_norm <= self._largest_norm
            ),
            config,
            self.groups,
            world.device,
            self.dtype,
        )
        if config.optim.name == "muon":
            slices = {
                flat: MuonSlice(flat, self.engine, config.optim, self.dtype)
                for flat in self.engine.flat_masters
            }
            cast(Optimizer, self.engine.optimizer).muon_slices = slices
        # DeepSpeed averages the gradients over the data-parallel ranks; we want their sum.
        self._loss_scale = self.layout.data / (train.global_batch * config.data.seq_len)
        self._pipeline = self._create_pipeline() if self.layout.pipeline > 1 else None
        if train.precision == "fp8":
            fast_path.multiply_in_fp8(self.blocks, world.device)
        if train.fast_path:
            fast_path.fuse(self.blocks, world.device)
        self._may_record = False
        if train.fast_path and config.parallel.zero == 1:  # the other stages work through hooks
            self.engine.open_gradient_sinks()
            self.engine.overlap_reduction(self.layout.micro_steps, graphs.Recording.on_host)
            self._may_record = graphs.can_record(world.device)

    def _create_pipeline(self) -> Pipeline:
        streams = self._example_streams()
        return Pipeline(self.stages, self.groups.pipeline, streams, self.layout.micro_steps, self._loss_scale)

    def _example_streams(self) -> list[Tensor]:
        group = self.blueprint.group
        tokens = (
            self.layout.micro_batch * self.config.data.seq_len // (group.size if group.splits_tokens else 1)
        )
        stream = torch.empty(tokens, self.config.model.width, device=self.world.device, requires_grad=True)
        return [stream] * self.blueprint.scheme.streams

    def initialise(self) -> None:
        seed = self.config.run.seed
        fill(self.engine, [WEIGHT], lambda module, _: initial_value(module, self.blueprint, seed))

    def accumulate(self, batch: np.ndarray) -> float:
        """Forward and backward. Returns the mean loss over the global batch's tokens."""
        return self._global_mean(self._run(batch))

    def update(self, lr: float, largest_norm: float = math.inf) -> float:
        """Returns the gradient norm before clipping. Above `largest_norm`, or not finite, nothing changes."""
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr * group.get(LR_RATIO, 1)
        self._largest_norm = largest_norm
        return self.engine.step()

    @torch.no_grad()
    def evaluate(self, batch: np.ndarray) -> float:
        return self.accumulate(batch)

    def _run(self, batch: np.ndarray) -> list[Tensor]:
        tokens, targets = self._padded(batch)
        size = self.layout.micro_batch
        if self._may_record and torch.is_grad_enabled():
            self._record(tokens[:size])
        if self._pipeline:
            return self._pipeline.run(tokens, targets)
        return [self._micro_step(*each) for each in zip(tokens.split(size), targets.split(size), strict=True)]

    def _record(self, tokens: Tensor) -> None:
        for number, stage in enumerate(self.stages):
            if "forward" not in vars(stage):
                examples = [tokens, tokens, *(() if stage.is_first else self._example_streams())]
                in_flight = self._pipeline.most_in_flight(number) if self._pipeline else 1
                vars(stage)["forward"] = graphs.RecordedStage(
                    stage.forward, examples, in_flight, self.engine.discard_gradients
                )

    def _micro_step(self, tokens: Tensor, targets: Tensor) -> Tensor:
        loss = self.engine.forward(tokens=tokens, targets=targets) * self._loss_scale
        if loss.requires_grad:
            self.engine.backward(loss)
        return loss.detach()

    @contextmanager
    def without_graph(self) -> Iterator[None]:
        """Hooks do not run in a replay. The graph's memory is freed, and it is recorded again afterwards."""
        may_record, self._may_record = self._may_record, False
        self._forget_graphs()
        yield
        self._may_record = may_record

    def _forget_graphs(self) -> None:
        for stage in self.stages:
            vars(stage).pop("forward", None)

    def close(self) -> None:
        self._forget_graphs()  # NCCL cannot shut down while a graph holds one of its collectives
        self.engine.close()

    def _padded(self, batch: np.ndarray) -> tuple[Tensor, Tensor]:
        """Tokens and targets, filled up with sequences of weight zero so that all ranks keep time."""
        rows = self.layout.micro_batch * self.layout.micro_steps
        padded = np.pad(batch, ((0, rows - len(batch)), (0, 0)), constant_values=IGNORED_TARGET)
        sequences = torch.from_numpy(padded).to(self.world.device, non_blocking=True)
        return sequences[:, :-1].clamp(min=0), sequences[:, 1:].contiguous()

    def _global_mean(self, losses: list[Tensor]) -> float:
        local = torch.stack(losses).detach().double().sum().item() if losses else 0.0
        return self.world.sum([local])[0] / (self.layout.data * self.layout.tensor)
