"""How a config's blocks and batch fall on a number of ranks, and why some layouts cannot work."""

import heapq
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil, gcd

from normstack.configs.errors import SettingError
from normstack.configs.schema import Config
from normstack.configs.sizes import block_flops, head_flops

# The embedding multiplies nothing, but its dense gradient costs memory traffic like a part of the head.
EMBEDDING_SHARE_OF_HEAD = 0.1
# Gradients are reduced over the data-parallel ranks in buckets of this size.
BUCKET_ELEMENTS = 2**26
# cuBLAS multiplies in FP8 only where every side of both matrices is a multiple of this.
FP8_MULTIPLE = 16


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    data: int
    global_batch: int
    micro_batch: int
    micro_steps: int

    def __str__(self) -> str:
        return f"tensor {self.tensor} x pipeline {self.pipeline} x data {self.data}"

    def rows(self, data_rank: int) -> range:
        """The sequences of a global batch that this data-parallel rank reads."""
        return range(
            self.global_batch * data_rank // self.data, self.global_batch * (data_rank + 1) // self.data
        )

    @property
    def padding(self) -> int:
        """Sequences of weight zero that a step computes to keep all ranks in time."""
        return self.data * self.micro_steps * self.micro_batch - self.global_batch


def plan_layout(config: Config, ranks: int) -> Layout:
    check_parallel(config)
    parallel, train = config.parallel, config.train
    per_copy = parallel.tensor * parallel.pipeline
    if ranks % per_copy:
        tensor = gcd(parallel.tensor, ranks)
        raise SettingError(
            "parallel.pipeline" if tensor == parallel.tensor else "parallel.tensor",
            f"tensor {parallel.tensor} x pipeline {parallel.pipeline} needs a multiple of {per_copy} ranks, "
            f"not {ranks}. Start {per_copy} (launch.procs={per_copy}), or use parallel.tensor={tensor} "
            f"parallel.pipeline={gcd(parallel.pipeline, ranks // tensor)}.",
        )
    data = ranks // per_copy
    share = ceil(train.global_batch / data)
    micro_steps = max(ceil(share / train.micro_batch), parallel.pipeline)
    if parallel.interleave > 1:
        micro_steps = ceil(micro_steps / parallel.pipeline) * parallel.pipeline
    micro_batch = ceil(share / micro_steps)
    return Layout(parallel.tensor, parallel.pipeline, data, train.global_batch, micro_batch, micro_steps)


def check_parallel(config: Config) -> None:
    """Refuse settings that no number of ranks can run, and name ones that can."""
    model, parallel = config.model, config.parallel
    split = {"model.kv_heads": model.key_heads, "model.ffn_width": model.inner_width}
    if parallel.sequence:
        split["data.seq_len"] = config.data.seq_len
    for key, size in split.items():
        if size % parallel.tensor:
            fits = gcd(parallel.tensor, *split.values())
            raise SettingError(
                "parallel.tensor",
                f"{parallel.tensor} does not divide {key}={size}. Use parallel.tensor={fits}.",
            )
    if config.train.precision == "fp8":
        _check_fp8_sizes(config)
    if parallel.pipeline * parallel.interleave > model.layers:
        pipeline = min(parallel.pipeline, model.layers)
        raise SettingError(
            "parallel.pipeline",
            f"{parallel.pipeline * parallel.interleave} stages need as many blocks, not {model.layers}. "
            f"Use parallel.pipeline={pipeline} parallel.interleave={model.layers // pipeline}.",
        )
    if parallel.interleave > 1 and parallel.pipeline == 1:
        raise SettingError("parallel.interleave", "needs a pipeline. Use parallel.interleave=1.")
    if parallel.zero > 1 and parallel.pipeline > 1:
        raise SettingError(
            "parallel.zero",
            f"stage {parallel.zero} cannot run in a pipeline. Use parallel.zero=1, or parallel.pipeline=1.",
        )
    if config.optim.name == "muon" and (parallel.zero == 3 or parallel.offload):
        raise SettingError(
            "optim.name",
            "muon needs parallel.zero=1 or 2, with parallel.offload=false. Or use optim.name=adamw.",
        )
    if parallel.offload and parallel.zero == 1:
        raise SettingError(
            "parallel.offload",
            "needs parallel.zero=2 or 3, with parallel.pipeline=1; or use parallel.offload=false.",
        )


def _check_fp8_sizes(config: Config) -> None:
    model, tensor = config.model, config.parallel.tensor
    sizes = {
        "data.seq_len": config.data.seq_len,
        "model.width / parallel.tensor": model.width // tensor,
        "model.ffn_width / parallel.tensor": model.inner_width // tensor,
        "the width of a rank's keys and values": 2 * model.key_heads * model.head_size // tensor,
    }
    for name, size in sizes.items():
        if size % FP8_MULTIPLE:
            raise SettingError(
                "train.precision",
                f"fp8 needs {name} to be a multiple of {FP8_MULTIPLE}, not {size}. "
                "Change that, or use train.precision=bf16.",
            )


def stage_overheads(config: Config, vocab_size: int) -> list[float]:
    """Each stage's work besides its blocks, in blocks' worth."""
    head = head_flops(config.model, vocab_size) / block_flops(config.model, config.data.seq_len)
    overheads = [0.0] * (config.parallel.pipeline * config.parallel.interleave)
    overheads[0] += EMBEDDING_SHARE_OF_HEAD * head
    overheads[-1] += head
    return overheads


def stage_blocks(config: Config, vocab_size: int) -> list[range]:
    """The global block indices of each stage, so that the busiest stage has the least to do."""
    overheads = stage_overheads(config, vocab_size)
    counts = [1] * len(overheads)
    # Ties go to the later stage, which holds fewer micro-batches in flight.
    loads = sorted((overhead + 1, -stage) for stage, overhead in enumerate(overheads))
    for _ in range(config.model.layers - len(counts)):
        load, negated = loads[0]
        counts[-negated] += 1
        heapq.heapreplace(loads, (load + 1, negated))
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
