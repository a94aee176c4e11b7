"""What the diagnostics measure on one sequence's [tokens, width] values."""

import math

import torch
from torch import Tensor
from torch.nn import functional

# The rank's cost grows with the cube of this.
MOST_TOKENS_FOR_RANK = 128


def rms(x: Tensor) -> Tensor:
    return x.double().square().mean().sqrt()


def angular_distance(before: Tensor, after: Tensor) -> Tensor:
    """The mean angle between a token's two vectors, as a share of 180 degrees."""
    a, b = _directions(before), _directions(after)
    # Unlike the arc cosine, this keeps its accuracy at the tiny angles of deep models.
    return (2 * torch.atan2((a - b).norm(dim=1), (a + b).norm(dim=1))).mean() / math.pi


def token_similarity(x: Tensor) -> Tensor:
    """The mean cosine over pairs of different tokens."""
    directions, count = _directions(x), len(x)
    return (directions.sum(0).square().sum() - directions.square().sum()) / (count * (count - 1))


def effective_rank(x: Tensor) -> Tensor:
    """exp of the entropy of the singular values' shares, on evenly spaced tokens."""
    x = x[:: math.ceil(len(x) / MOST_TOKENS_FOR_RANK)].double()
    gram = (x @ x.T if len(x) < x.shape[1] else x.T @ x).cpu()
    if not gram.isfinite().all():
        return x.new_tensor(math.nan)
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return torch.special.entr(singular_values / singular_values.sum()).sum().exp()


def _directions(x: Tensor) -> Tensor:
    return functional.normalize(x.double(), dim=1)
