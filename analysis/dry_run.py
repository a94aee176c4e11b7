"""Starts one rank of a large job here, with process groups and tensors that are only pretended."""

import os
import time
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from normstack.configs.schema import Config
from normstack.parallel.world import World
from normstack.training.hardware import peak_memory_gib
from normstack.training.trainer import Trainer


class StartUp(NamedTuple):
    cpu_seconds: float
    host_gib: float
    """Growth of the peak, beyond the imported libraries."""
    parameters: int


def dry_run(config: Config, vocab_size: int, ranks: int) -> StartUp:
    """Rank 0 builds its groups, its stage and DeepSpeed's engine, and draws its share of the weights."""
    config = config.model_copy(deep=True)
    config.train.kernels, config.train.precision = (
        "plain",
        "fp32" if config.train.precision == "fp32" else "bf16",
    )
    host, store = torch.device("cpu"), FakeStore()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    began, memory = time.process_time(), peak_memory_gib(host)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=store)
    # DeepSpeed moves the model to the device it is already on, which fake parameters do not allow.
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch("torch.nn.Module.to", lambda module, *_: module),
    ):
        trainer = Trainer(config, vocab_size, None, World(0, ranks, host, store, timedelta(minutes=1)))
        trainer.initialise()
    parameters = sum(torch.Size(module.shape).numel() for module in trainer.engine.modules)
    return StartUp(time.process_time() - began, peak_memory_gib(host) - memory, parameters)
