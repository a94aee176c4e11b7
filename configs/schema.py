"""Every setting, with its type, default and limits. docs/settings.md is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from normstack.configs.errors import SettingError
from normstack.configs.slurm import SlurmConfig
from normstack.configs.values import (
    AbsolutePath,
    AnyCase,
    Count,
    DataPath,
    Fraction,
    OneOrMany,
    Positive,
    Section,
    Whole,
    fold_name,
)

MAX_PARAMETERS = 10**13


class RunConfig(Section):
    dir: AbsolutePath
    """The run's folder. Default: `runs/NAME`, after the config's file or preset."""
    seed: Whole = Field(default=0, lt=2**63)
    """Decides the initial weights and the order of the samples."""
    start_from: AbsolutePath | None = None
    """The `checkpoints/step-N` folder of another run or an import, used until this run has its own."""


class ModelConfig(Section):
    scheme: Annotated[str, AnyCase] = "deepnorm"
    """Where the norms sit; see [Schemes](schemes.md)."""
    constants: dict[str, Annotated[float | bool, Field(union_mode="left_to_right")]] = {}
    """Replaces constants of the scheme, as in `{alpha: 2}`."""
    norm: Annotated[Literal["rmsnorm", "layernorm", "dyt"], AnyCase] = "rmsnorm"
    """The type of the norms across the width. Per-head norms are always RMSNorm."""
    norm_eps: float = Field(default=1e-5, ge=1e-20, le=1)
    """The epsilon of every norm."""
    layers: Count = Field(default=24, le=100_000)
    """Blocks, each with one attention and one FFN."""
    width: Count = Field(default=768, le=32_768)
    """Size of a residual stream."""
    heads: Count = 6
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads. Default: `heads`."""
    ffn_width: Count | None = Field(default=None, le=262_144)
    """Inner size of the FFN. Default: 8/3 of `width` for SwiGLU, 4 times for GELU, rounded up to 64."""
    activation: Annotated[Literal["swiglu", "gelu"], AnyCase] = "swiglu"
    """The FFN's activation."""
    qk_norm: bool = False
    """Normalise each query and key head before RoPE."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head."""
    rope_theta: Positive = 10_000
    """Base of RoPE's wavelengths."""

    @field_validator("norm", mode="before")
    @classmethod
    def _read_norm(cls, value: Any) -> Any:
        name = str(fold_name(value)).replace("_", "")
        if name.startswith("batchnorm") or name == "bn":
            raise ValueError(
                "BatchNorm is not offered, because its statistics run over the batch and the sequence: "
                "a token would see later tokens and padding, and the result would change with the "
                "micro-batch size. Use rmsnorm or layernorm."
            )
        return name

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise SettingError(
                "model.heads",
                f"{self.heads} heads do not split model.width={self.width} into heads of even size, "
                "which RoPE needs. Make the width a multiple of twice the heads.",
            )
        if self.heads % self.key_heads:
            raise SettingError("model.kv_heads", f"must divide model.heads={self.heads}.")
        if (weights := self.layers * self.block_weights) > MAX_PARAMETERS:
            raise SettingError(
                "model.layers",
                f"{self.layers:,} blocks of this width have {weights:.1e} parameters, above the limit of "
                f"{MAX_PARAMETERS:.0e}. Lower model.layers or model.width.",
            )
        return self

    @property
    def block_weights(self) -> int:
        """Elements in one block's matrices."""
        attention = 2 * self.width * (self.width + self.key_heads * self.head_size)
        return attention + (3 if self.activation == "swiglu" else 2) * self.width * self.inner_width

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def inner_width(self) -> int:
        thirds = self.width * (8 if self.activation == "swiglu" else 12)
        return self.ffn_width or -(-thirds // (3 * 64)) * 64


class SourceConfig(Section):
    path: DataPath
    """A prepared folder, the prefix of a Megatron `.bin`/`.idx` pair, or `builtin:stdlib`."""
    weight: Positive = 1
    """This source's share of the samples, relative to the others."""

    @model_validator(mode="before")
    @classmethod
    def _read_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DataConfig(Section):
    sources: Annotated[list[SourceConfig], OneOrMany] = Field(default=[], max_length=1000)
    """What to train on: a path, or a list of `{path, weight}`."""
    seq_len: Count = Field(default=2048, le=2**20)
    """Tokens in a sequence."""
    vocab_size: Count | None = Field(default=None, le=2**22)
    """Needed only where no source is a prepared folder."""
    eos_id: Whole | None = None
    """The token that ends a document. Needed only for `mask_documents` without a prepared folder."""
    mask_documents: bool = False
    """Keep attention within each document of a sequence."""


class TrainConfig(Section):
    steps: Count = Field(default=1000, le=10**9)
    """Optimizer steps in the whole run."""
    global_batch: Count = Field(default=32, le=2**20)
    """Sequences in a step, over all ranks."""
    micro_batch: Count = Field(default=1, le=2**20)
    """Most sequences in one forward pass on one rank."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp8"], AnyCase] = "auto"
    """Of matrix products and attention. `auto` is bf16 on a GPU, else fp32. See [FP8](performance.md#fp8)."""
    kernels: Annotated[Literal["auto", "fused", "plain"], AnyCase] = "auto"
    """Triton or PyTorch norms. `auto` is fused on a GPU and plain on a CPU."""
    fast_path: bool = False
    """CUDA graphs and [more](performance.md#the-fast-path). Not yet run on a GPU: `verify` it first."""
    recompute: Annotated[Literal["none", "selective", "full"], AnyCase] = "none"
    """What backward computes again: nothing, all but matrix products and attention, or whole blocks."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints. The last step is always saved."""
    keep_last: Count = 3
    """How many of the newest checkpoints stay."""
    keep_every: Count | None = None
    """Checkpoints at multiples of this step stay for good."""
    log_every: Count = 1
    """Steps between lines of metrics."""
    eval_every: Whole = 500
    """Steps between validation losses; the last step has one too. 0 turns them off."""
    eval_batches: Count = Field(default=4, le=10**6)
    """Global batches in a validation loss."""
    diagnose_every: Whole = 200
    """Steps between [depth diagnostics](diagnostics.md). 0 turns them off."""
    deterministic: bool = False
    """Use only GPU kernels that repeat bit for bit. The CPU always does."""
    peak_tflops: Positive | None = None
    """One device's peak, for MFU. Default: known for common GPUs, otherwise measured at start-up."""

    def precision_on(self, gpu: bool) -> Literal["fp32", "bf16", "fp8"]:
        return ("bf16" if gpu else "fp32") if self.precision == "auto" else self.precision

    def is_fused_on(self, gpu: bool) -> bool:
        return gpu if self.kernels == "auto" else self.kernels == "fused"


class OptimConfig(Section):
    name: Annotated[Literal["adamw", "muon"], AnyCase] = "adamw"
    """`muon` updates the blocks' matrices by Muon and all else by AdamW."""
    muon_momentum: Fraction = Field(default=0.95, lt=1)
    """Decay rate of Muon's momentum."""
    lr: Positive = 3e-4
    """Peak learning rate."""
    embedding_lr_ratio: float = Field(default=1.0, ge=0, le=1000)
    """The rate of the embedding and the output head, as a multiple of `lr`."""
    gain_lr_ratio: float = Field(default=1.0, ge=0, le=1000)
    """The rate of norm gains and other vectors, as a multiple of `lr`."""
    warmup_steps: Whole = 100
    """Steps of linear warm-up."""
    schedule: Annotated[Literal["cosine", "wsd", "constant"], AnyCase] = "cosine"
    """What follows warm-up. `wsd` holds the peak, then decays linearly."""
    final_lr_ratio: Fraction = 0.1
    """The last step's rate as a share of the peak, for `cosine` and `wsd`."""
    decay_fraction: Fraction = Field(default=0.2, gt=0)
    """The share of all steps over which `wsd` decays."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Applies to matrices only."""
    betas: tuple[Annotated[Fraction, Field(lt=1)], Annotated[Fraction, Field(lt=1)]] = (0.9, 0.95)
    """Decay rates of Adam's moments."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    clip: float = Field(default=1.0, ge=0)
    """Largest global gradient norm. 0 turns clipping off."""


class StabilityConfig(Section):
    margin: Positive = 1.0
    """A step is bad if its loss lies this far above the lowest running mean so far."""
    budget: Positive = 300
    """The run has diverged when an unbroken row of bad steps has summed this much excess loss."""
    skip_spikes: float | None = Field(default=None, gt=1)
    """Drop updates whose gradient norm is this many times its running mean, or not finite."""
    rollbacks: Whole = Field(default=0, le=10_000)
    """How often a diverged run may go back to a checkpoint and leave out the batches at fault."""


class ParallelConfig(Section):
    tensor: Count = Field(default=1, le=1024)
    """Ranks that share each matrix."""
    pipeline: Count = Field(default=1, le=4096)
    """Ranks that share the blocks."""
    interleave: Count = Field(default=1, le=1024)
    """Pipeline stages on each rank. Above 1 the schedule is interleaved 1F1B."""
    sequence: bool = False
    """Split the residual streams' tokens among the tensor-parallel ranks."""
    zero: Count = Field(default=1, le=3)
    """ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also weights."""
    offload: bool = False
    """Keep the optimizer on the CPU. Needs ZeRO stage 2 or 3."""


class LaunchConfig(Section):
    procs: Count | None = Field(default=None, le=256)
    """Local ranks to start when no launcher did. Default: one per GPU, else 1."""
    timeout: Positive = Field(default=1800, le=10**6)
    """Seconds that a rank waits for the others before the job ends."""


class Config(Section):
    plugins: Annotated[list[str], OneOrMany] = []
    """Modules or `.py` files that register schemes."""
    run: RunConfig
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    stability: StabilityConfig = StabilityConfig()
    parallel: ParallelConfig = ParallelConfig()
    launch: LaunchConfig = LaunchConfig()
    slurm: SlurmConfig = SlurmConfig()
