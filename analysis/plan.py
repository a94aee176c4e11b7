"""Ranks the layouts that a config can take on a number of GPUs."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from normstack.analysis.estimates import RECOMPUTE_TIME, Cluster, Cost, Estimator
from normstack.configs.errors import SettingError
from normstack.configs.layout import Layout, plan_layout
from normstack.configs.schema import Config

GIB = 2**30
# CUDA's context, NCCL's buffers and the allocator's gaps take the rest.
USABLE_MEMORY = 0.85
CHECKPOINT_BYTES_PER_PARAMETER = 12


class Option(NamedTuple):
    config: Config
    layout: Layout
    cost: Cost

    @property
    def overrides(self) -> str:
        parallel = self.config.parallel.model_dump()
        settings = [f"parallel.{name}={str(value).lower()}" for name, value in parallel.items()]
        train = f"train.micro_batch={self.layout.micro_batch} train.recompute={self.config.train.recompute}"
        return " ".join([*settings, train])


def describe_plan(config: Config, vocab_size: int, gpus: int, cluster: Cluster, shown: int) -> Iterator[str]:
    dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
    estimator = Estimator(config, vocab_size, dtype, fused=config.train.is_fused_on(gpu=True))
    parameters, step_tokens = estimator.parameters(), config.train.global_batch * config.data.seq_len
    tokens, room = config.train.steps * step_tokens, USABLE_MEMORY * cluster.device.memory_gib * GIB
    yield f"parameters  {parameters:,}"
    yield f"tokens      {tokens:,} ({tokens / parameters:.1f} per parameter; {step_tokens:,} a step)"
    yield f"checkpoint  {CHECKPOINT_BYTES_PER_PARAMETER * parameters / GIB:,.2f} GiB each"
    yield f"\nEstimates for {gpus} GPUs, fastest first. Up to {room / GIB:.0f} GiB of tensors fit on each."
    best = rank_layouts(config, estimator, gpus, cluster, room)[:shown]
    rows = [(str(number), option) for number, option in enumerate(best, start=1)]
    try:
        layout = plan_layout(config, gpus)
        rows.append(("yours", Option(config, layout, estimator.cost(config, layout, cluster))))
    except SettingError as problem:
        yield f"Your own layout cannot run there. {problem}"
    yield "       tensor pipeline  data ZeRO micro  recompute    memory bubble   traffic      step"
    for label, (chosen, layout, cost) in rows:
        interleave = f"x{chosen.parallel.interleave}" if chosen.parallel.interleave > 1 else ""
        pipeline, recompute = f"{layout.pipeline}{interleave}", chosen.train.recompute
        yield (
            f"{label:>6} {layout.tensor:6} {pipeline:>8} {layout.data:5} "
            f"{chosen.parallel.zero:4} {layout.micro_batch:5}  {recompute:9} {cost.memory / GIB:5.1f} GiB "
            f"{cost.bubble:6.0%} {cost.traffic / GIB:5.1f} GiB {cost.seconds:7.2f} s"
            + ("  does not fit" if cost.memory > room else "")
        )
    yield "\nOverrides:"
    yield from (f"{number:6} {option.overrides}" for number, option in enumerate(best, start=1))


def rank_layouts(
    config: Config, estimator: Estimator, gpus: int, cluster: Cluster, room: float
) -> list[Option]:
    """The best settings for each split of the ranks: those that fit by time, then the rest by memory."""

    def merit(option: Option) -> tuple[bool, bool, float, float]:
        cost = option.cost
        if cost.memory > room:
            return True, False, cost.memory, 0
        return False, option.config.parallel.offload, cost.seconds, cost.memory  # the host's speed is unknown

    best: dict[tuple[int, int, int], Option] = {}
    for variant in _variants(config, gpus, cluster.gpus_per_node):
        try:
            layout = plan_layout(variant, gpus)
        except SettingError:
            continue
        option = Option(variant, layout, estimator.cost(variant, layout, cluster))
        split = (layout.tensor, layout.pipeline, variant.parallel.zero)
        best[split] = min(best.get(split, option), option, key=merit)
    return sorted(best.values(), key=merit)


def _variants(config: Config, gpus: int, gpus_per_node: int) -> Iterator[Config]:
    divisors = [count for count in range(1, min(gpus, 256) + 1) if gpus % count == 0]
    for tensor, pipeline in itertools.product(divisors, repeat=2):
        if tensor > gpus_per_node or gpus % (tensor * pipeline):
            continue
        share = -(-config.train.global_batch * tensor * pipeline // gpus)
        sizes = [2**power for power in range(min(share, 64).bit_length())]
        ways = [{"zero": 1, "offload": False, "interleave": count} for count in (1, 2, 4)]
        if pipeline == 1:
            ways = [{"zero": zero, "offload": False, "interleave": 1} for zero in (1, 2, 3)]
            ways.append({"zero": 3, "offload": True, "interleave": 1})
        sequence = tensor > 1 and config.data.seq_len % tensor == 0
        for way, size, recompute in itertools.product(ways, sizes, RECOMPUTE_TIME):
            parallel = {"tensor": tensor, "pipeline": pipeline, "sequence": sequence, **way}
            train = config.train.model_copy(update={"micro_batch": size, "recompute": recompute})
            yield config.model_copy(
                update={"parallel": config.parallel.model_copy(update=parallel), "train": train}
            )
