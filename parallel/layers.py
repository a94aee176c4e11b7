"""Layers whose weights are split among tensor-parallel ranks, and where each share lies in the whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional

from normstack.parallel.projection import Activation, Products, project

IGNORED_TARGET = -1
# Matrix products are fastest when a rank's share of the vocabulary is a multiple of this.
VOCABULARY_ALIGNMENT = 64
# A chunk of work should fit a CPU's cache, and keep a GPU busy for longer than its launches take.
CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}


def chunk_elements(device: torch.device, ranks: int) -> int:
    """Across ranks each chunk costs collectives, so there the chunks are large on any device."""
    return CHUNK_ELEMENTS["cuda" if ranks > 1 else device.type]


class TensorGroup:
    """The ranks that share each matrix. This one is a single rank, and needs no process group."""

    size, rank = 1, 0
    splits_tokens = False

    def enter(self, x: Tensor) -> Tensor:
        """From a stream to the input of a split layer."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """From the partial outputs of a split layer to a stream."""
        return x

    def share(self, weight: Tensor) -> Tensor:
        """A replicated weight of which each rank sees only part of the gradient."""
        return weight

    def sum(self, x: Tensor) -> Tensor:
        """The sum over the ranks, which each then applies to its own share of a split layer."""
        return x

    def whole_stream(self, x: Tensor) -> Tensor:
        """All tokens of a stream, to look at. No gradient flows back."""
        return x

    def cross_entropy_in_place(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each row's loss. The logits become its gradient."""
        logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        of_target = logs.gather(1, targets[:, None])
        torch.exp(logs, out=logits).scatter_(1, targets[:, None], of_target.expm1().to(logits.dtype))
        return -of_target[:, 0]


@dataclass(frozen=True)
class Piece:
    """A box of one named tensor of the whole model, held in some rows of a local parameter."""

    name: str
    whole_shape: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]
    first_row: int = 0

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole[
            tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))
        ]

    def of_local(self, local: Tensor) -> Tensor:
        return local[self.first_row : self.first_row + self.shape[0]]


class Weighted(nn.Module):
    """A module with one parameter. Its pieces name that parameter's contents whatever the layout."""

    def __init__(self, shape: tuple[int, ...], pieces: list[Piece], is_split: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.shape, self.pieces, self.is_split = shape, pieces, is_split
        self.is_tied = False  # the first and last pipeline ranks each hold a copy
        self.is_copy = False  # and this is the last one's
        self.gradient_sink: Tensor | None = None  # where backward adds the gradient, if not to autograd
        self.products: Products | None = None

    def project(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        return project(x, self.weight, activation, self.gradient_sink, self.products)


def offer_rounded(stream: Tensor, rounded: Tensor) -> None:
    """A layer that is given this very tensor, unchanged, reads `rounded` and makes no copy of its own."""
    vars(stream)["rounded"] = {(rounded.dtype, stream._version): rounded}


def _rounded(stream: Tensor, dtype: torch.dtype) -> Tensor:
    offered = getattr(stream, "rounded", None)
    return offered[key] if offered and (key := (dtype, stream._version)) in offered else stream.to(dtype)


class ColumnLinear(Weighted):
    """Several projections of one input as one product. A rank computes its share of each output."""

    def __init__(self, inputs: int, outputs: Mapping[str, int], group: TensorGroup) -> None:
        pieces, rows = [], 0
        for name, size in outputs.items():
            share = size // group.size
            pieces.append(Piece(name, (size, inputs), (group.rank * share, 0), (share, inputs), rows))
            rows += share
        super().__init__((rows, inputs), pieces, is_split=True)
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.group.enter(_rounded(x, self.weight.dtype)))


class RowLinear(Weighted):
    """A projection of an input that is split among the ranks."""

    def __init__(self, inputs: int, name: str, outputs: int, group: TensorGroup) -> None:
        shape = (outputs, inputs // group.size)
        piece = Piece(name, (outputs, inputs), (0, group.rank * shape[1]), shape)
        super().__init__(shape, [piece], is_split=True)
        self.group = group

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        return self.group.leave(self.project(x, activation))


class Vocabulary(Weighted):
    """A rank's rows of the embedding or of the output head. Padding rows belong to no piece."""

    def __init__(self, name: str, vocab_size: int, width: int, group: TensorGroup) -> None:
        rows = ceil(vocab_size / (group.size * VOCABULARY_ALIGNMENT)) * VOCABULARY_ALIGNMENT
        first = group.rank * rows
        real = max(0, min(rows, vocab_size - first))
        pieces = [Piece(name, (vocab_size, width), (first, 0), (real, width))] if real else []
        super().__init__((rows, width), pieces, is_split=True)
        self.group, self.first_token, self.real_rows = group, first, real

    def forward(self, x: Tensor) -> Tensor:
        """Tokens to vectors, or vectors to logits. ZeRO-3 gathers a weight only for `forward`."""
        return self._logits(x) if x.is_floating_point() else self._look_up(x)

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            return functional.embedding(tokens, self.weight)
        local = tokens - self.first_token
        elsewhere = (local < 0) | (local >= self.real_rows)
        vectors = functional.embedding(local.masked_fill(elsewhere, 0), self.weight)
        return self.group.leave(vectors.masked_fill(elsewhere[:, None], 0))

    def _logits(self, x: Tensor) -> Tensor:
        logits = self.project(self.group.enter(_rounded(x, self.weight.dtype)))
        if self.real_rows == self.shape[0]:
            return logits
        return logits.masked_fill(torch.arange(self.shape[0], device=x.device) >= self.real_rows, -torch.inf)


def weighted_modules(model: nn.Module) -> list[Weighted]:
    return [module for module in model.modules() if isinstance(module, Weighted)]
