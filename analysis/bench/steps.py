"""Times training steps on one device: normstack's own loop, or a peer's model in a bare loop."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from normstack.analysis.bench.peers import PEERS
from normstack.configs.schema import Config, SourceConfig
from normstack.configs.sizes import flops_per_token
from normstack.data_pipeline.token_files import LENGTH_TYPE, token_type, write_index
from normstack.parallel.world import World
from normstack.training import hardware, loop
from normstack.training.graphs import Recording, warmed_up
from normstack.training.lines import read_lines
from normstack.training.trainer import compute_dtype


def measure(stack: str, config: Config, world: World, trace: Path | None) -> dict[str, float]:
    """The first step warms up; the rate is the median of the rest. `config.run.dir` is scratch space."""
    began, dtype = time.perf_counter(), compute_dtype(config, world.device)
    with ExitStack() as context:
        profile = context.enter_context(torch.profiler.profile()) if trace else None
        seconds = _own_steps(config, world) if stack == "normstack" else _peer_steps(stack, config, world)
    first_step = time.perf_counter() - began - sum(seconds[1:])
    if profile:
        profile.export_chrome_trace(str(trace))
    rate = config.train.global_batch * config.data.seq_len / statistics.median(seconds[1:])
    flops = flops_per_token(config.model, config.data.seq_len, config.data.vocab_size or 0)
    return {
        "tokens_per_s": rate,
        "mfu": rate * flops / hardware.peak_flops(world.device, dtype),
        "memory_gib": hardware.peak_memory_gib(world.device),
        "first_step_s": first_step,
    }


def _own_steps(config: Config, world: World) -> list[float]:
    """All of `normstack train`, with data loading and logging, but for the last step's checkpoint."""
    config.data.sources = [SourceConfig(path=str(_random_corpus(config)))]
    config.train.log_every, config.train.diagnose_every, config.optim.lr = 1, 0, 1e-5
    with mock.patch.object(loop.Run, "_save", return_value=True), redirect_stdout(StringIO()):
        loop.train(config, world)
    tokens = config.train.global_batch * config.data.seq_len
    return [tokens / line["tokens_per_s"] for line in read_lines(config.run.dir / "metrics.jsonl")]


def _random_corpus(config: Config) -> Path:
    prefix, vocab_size = config.run.dir / "random", config.data.vocab_size or 0
    count = min(2**24, (config.train.global_batch + 1) * config.data.seq_len * config.train.steps)
    tokens = np.random.default_rng(0).integers(vocab_size, size=count).astype(token_type(vocab_size))
    tokens.tofile(prefix.with_suffix(".bin"))
    np.array([count], LENGTH_TYPE).tofile(prefix)
    with prefix.with_suffix(".idx").open("wb") as index:
        write_index(index, prefix, tokens.dtype)
    return prefix


def _peer_steps(stack: str, config: Config, world: World) -> Sequence[float]:
    """fp32 weights, gradients and AdamW state, with clipping, as in our own step."""
    (name, *options), device, train = stack.split("+"), world.device, config.train
    with device:
        model, forward = PEERS[name](config, options)
    weights = list(model.to(device).parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)
    micro_batch = min(train.micro_batch, train.global_batch)
    micro_steps, in_bf16 = train.global_batch / micro_batch, compute_dtype(config, device) == torch.bfloat16

    def draw() -> Tensor:
        return torch.randint(
            config.data.vocab_size or 0, (2, micro_batch, config.data.seq_len), device=device
        )

    def eager(tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16, cache_enabled=False):
            loss = forward(tokens, targets)
        (loss / micro_steps).backward()
        return loss.detach()

    def clear() -> None:
        optimizer.zero_grad(set_to_none="graph" not in options)

    micro_step = _recorded(eager, draw(), clear) if "graph" in options else eager
    seconds = []
    for _ in range(train.steps):
        began = time.perf_counter()
        losses = [micro_step(*draw()) for _ in range(round(micro_steps))]
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        clear()
        losses[-1].item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return seconds


def _recorded(
    micro_step: Callable[..., Tensor], batch: Tensor, clear: Callable[[], None]
) -> Callable[..., Tensor]:
    with warmed_up(lambda: micro_step(*batch)):
        recording = Recording(lambda: micro_step(*batch))
    clear()

    def replay(tokens: Tensor, targets: Tensor) -> Tensor:
        torch.stack([tokens, targets], out=batch)
        recording.replay()
        return recording.result

    return replay
