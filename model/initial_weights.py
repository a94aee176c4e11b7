"""Initial weights, decided by the seed and each tensor's global name and by nothing else."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from normstack.model.blueprint import Blueprint
from normstack.model.decoder import EMBEDDING, HEAD, Decoder
from normstack.model.schemes.base import Matrix
from normstack.parallel.layers import Piece, Weighted, weighted_modules


def initial_value(module: Weighted, blueprint: Blueprint, seed: int) -> Tensor:
    """This rank's fp32 value of one parameter. Vectors and padding rows start at zero."""
    value = torch.zeros(module.shape)
    for piece in module.pieces:
        if len(piece.whole_shape) == 2:
            piece.of_local(value).copy_(piece.of_whole(_draw(piece, blueprint, seed)))
    return value


def initialised_decoder(blueprint: Blueprint, seed: int) -> Decoder:
    decoder = Decoder(blueprint)
    for module in weighted_modules(decoder):
        module.weight.data = initial_value(module, blueprint, seed)
    return decoder


def _draw(piece: Piece, blueprint: Blueprint, seed: int) -> Tensor:
    # A tied matrix starts as a head: an embedding's larger scale would saturate the softmax.
    name = HEAD if piece.name == EMBEDDING and blueprint.model.tie_embeddings else piece.name
    std = blueprint.scheme.init_std(Matrix(name.split(".")[-2], *piece.whole_shape))
    # NumPy takes the whole digest as its seed; torch keeps 32 bits, and deep models would repeat matrices.
    digest = hashlib.sha256(f"{seed}/{piece.name}".encode()).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest)))
    values = generator.standard_normal(piece.whole_shape, dtype=np.float32)
    if limit := blueprint.scheme.truncate_at:
        flat = values.reshape(-1)
        outliers = np.flatnonzero((flat > limit) | (flat < -limit))  # no second copy of the values
        while outliers.size:
            flat[outliers] = generator.standard_normal(outliers.size, dtype=np.float32)
            outliers = outliers[np.abs(flat[outliers]) > limit]
    values *= std
    return torch.from_numpy(values)
