"""What a scheme is, and the operations it is handed. Imports only torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor

Streams = tuple[Tensor, ...]
Result = TypeVar("Result")


class NormCall(NamedTuple):
    """One fused operation: Norm(alpha * x + scale * y), and second + y beside it."""

    x: Tensor
    y: Tensor | None = None
    second: Tensor | None = None
    alpha: float = 1.0
    scale: float = 1.0
    for_sublayer: bool = False
    gives_sum: bool = True
    """False where the sum is not used, which spares writing it."""


class Operations(ABC):
    """The sublayers and norms of one block.

    Tensors are [tokens, width]. Streams are fp32; a sublayer's result has the training precision. Each
    `name` is a norm, a gain or a weight of this block's own, created because the scheme uses it.
    """

    eps: float
    """The model's one epsilon."""

    @abstractmethod
    def attention(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def ffn(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def gain(self, name: str, x: Tensor) -> Tensor:
        """x times a learned vector that starts at 1."""

    @abstractmethod
    def weight(self, name: str, *shape: int) -> Tensor:
        """Learned, in fp32. A vector starts at 0; a matrix starts as `init_std` says, and decays."""

    @abstractmethod
    def normalise(self, name: str, call: NormCall) -> tuple[Tensor, Tensor, Tensor | None]:
        """The norm, the sum that went into it, and the updated second stream."""

    def norm(self, name: str, x: Tensor, y: Tensor | None = None, alpha: float = 1.0) -> Tensor:
        """Norm(alpha * x + y), as a stream."""
        return self.normalise(name, NormCall(x, y, alpha=alpha, gives_sum=False))[0]

    def pre_norm(self, name: str, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Norm(x + y), rounded for a sublayer to read."""
        return self.normalise(name, NormCall(x, y, for_sublayer=True, gives_sum=False))[0]

    def add_pre_norm(self, name: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """x + y as a stream, and its norm for a sublayer to read."""
        normed, total, _ = self.normalise(name, NormCall(x, y, for_sublayer=True))
        return total, normed

    def dual_norm(self, name: str, x: Tensor, second: Tensor, y: Tensor, scale: float = 1.0) -> Streams:
        """Both streams take y: Norm(x + scale * y) and second + y."""
        normed, _, updated = self.normalise(name, NormCall(x, y, second, scale=scale, gives_sum=False))
        assert updated is not None
        return normed, updated

    def fused(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """function(*arguments). The fast path compiles it once, so what differs by block must be a tensor."""
        return function(*arguments)


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, whole and unfused.

    `role` is one of embed_tokens, q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, lm_head;
    or the name of one of the scheme's own weights.
    """

    role: str
    fan_out: int
    fan_in: int

    @property
    def in_block(self) -> bool:
        return self.role.endswith("_proj")

    @property
    def writes_stream(self) -> bool:
        return self.role in ("o_proj", "down_proj")

    @property
    def xavier_std(self) -> float:
        return (2 / (self.fan_in + self.fan_out)) ** 0.5


class Scheme(ABC):
    """A norm placement: its equations, its constants and its initial weights."""

    streams: ClassVar[int] = 1
    head_norms: ClassVar[str] = ""
    """Which of q, k and v get an RMSNorm per head."""
    joint_norms: ClassVar[str] = ""
    """Which of q, k and v get one RMSNorm across all heads instead."""
    inner_norms: ClassVar[bool] = False
    """Whether each sublayer has a norm just before its output projection."""
    truncate_at: ClassVar[float | None] = None
    """Initial weights beyond this many standard deviations are drawn again."""

    def __init__(self, depth: int, width: int) -> None:
        self.depth, self.width = depth, width
        self.constants = {"std": 0.02} | self.default_constants()

    def default_constants(self) -> dict[str, float]:
        """The numbers in the recipe, besides `std`. The run prints them and a config may replace them."""
        return {}

    def start(self, embedding: Tensor) -> Streams:
        return (embedding,) * self.streams

    @abstractmethod
    def block(self, ops: Operations, index: int, streams: Streams) -> Streams:
        """What the block with this global index does to the streams."""

    def merge(self, ops: Operations, streams: Streams) -> Tensor:
        """What the output head reads."""
        return ops.pre_norm("final", streams[0])

    def init_std(self, matrix: Matrix) -> float:
        """Weights start normal with this deviation. `output_scale` shrinks those that write to a stream."""
        scale = self.constants.get("output_scale", 1.0) if matrix.writes_stream else 1.0
        return self.constants["std"] * scale


REGISTRY: dict[str, type[Scheme]] = {}
SchemeType = TypeVar("SchemeType", bound=type[Scheme])


def register(name: str) -> Callable[[SchemeType], SchemeType]:
    def add(scheme: SchemeType) -> SchemeType:
        if not (name.isidentifier() and name == name.lower()):
            raise ValueError(f"'{name}' must be lower case letters, digits and underscores")
        if REGISTRY.setdefault(name, scheme) is not scheme:
            raise ValueError(f"a scheme named '{name}' already exists")
        return scheme

    return add
