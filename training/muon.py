"""Muon (Jordan et al., 2024) for the blocks' matrices, on ZeRO's flat slices.

A rank orthogonalises every matrix of which it holds a part. It fetches the rest of those from its
data-parallel neighbours and tensor-parallel peers, so the update is the same in any layout.
"""

import math
from collections import defaultdict
from functools import cached_property
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from normstack.configs.schema import OptimConfig
from normstack.parallel.layers import Piece, chunk_elements
from normstack.parallel.zero import MOMENTS, ZeroEngine

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# AdamW's updates have about this RMS, so both optimizers take the same rate (Liu et al., arXiv 2502.16982).
UPDATE_RMS = 0.2


def is_orthogonalised(piece: Piece) -> bool:
    return piece.name.endswith("_proj.weight")


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """A batch of matrices with their singular values moved close to 1, scaled to `UPDATE_RMS`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # Deep models' gradients can be so small that their squares underflow.
    x = x / x.abs().amax(dim=(1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1)).to(dtype)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float() * (UPDATE_RMS * math.sqrt(x.shape[2]))


class MuonSlice:
    """Updates this rank's slice of one parameter group: matrices by Muon, all else by AdamW."""

    def __init__(self, flat: Tensor, engine: ZeroEngine, optim: OptimConfig, dtype: torch.dtype) -> None:
        self.flat, self.engine, self.momentum, self.dtype = flat, engine, optim.muon_momentum, dtype
        # Where each matrix starts, counted from this slice's start. It may reach beyond either end.
        self.starts: dict[Piece, int] = {}
        for module in engine.modules:
            holder, offset, place = engine.locate(module)
            for piece in filter(is_orthogonalised, module.pieces) if holder is flat else ():
                start = place.start - offset + piece.first_row * piece.shape[1]
                if -math.prod(piece.shape) < start < len(flat):
                    self.starts[piece] = start
        spans = sorted((start, start + math.prod(piece.shape)) for piece, start in self.starts.items())
        self.low, self.high = (
            min([0, *(span[0] for span in spans)]),
            max([len(flat), *(span[1] for span in spans)]),
        )
        edges = [(0, 0), *spans, (len(flat), len(flat))]
        self.others = [
            slice(before[1], after[0]) for before, after in pairwise(edges) if before[1] < after[0]
        ]

    @cached_property
    def _exchange(self) -> tuple[list[range], list[int]]:
        """What goes to each data-parallel rank, and how much comes from it. A dry run never asks."""
        data, size = self.engine.groups.data, len(self.flat)
        reaches: list = [None] * data.size()
        dist.all_gather_object(reaches, (self.low, self.high), data)

        def part(holder: int, reader: int) -> range:
            low, high = (edge + (reader - holder) * size for edge in reaches[reader])
            return range(size)[max(0, low) : max(0, high)]

        sent = [part(data.rank(), reader) for reader in range(data.size())]
        return sent, [len(part(holder, data.rank())) for holder in range(data.size())]

    @torch.no_grad()
    def step(self, group: dict) -> None:
        flat, state = self.flat, self.engine.optimizer.state[self.flat]
        gradient, (first, second) = flat.grad, (state[kind] for kind in MOMENTS)
        assert gradient is not None
        weights, gradients, firsts, seconds = (
            [t[part] for part in self.others] for t in (flat, gradient, first, second)
        )
        steps, (beta1, beta2) = [state["step"].clone() for _ in weights], group["betas"]
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        adamw(weights, gradients, firsts, seconds, [], steps, beta1=beta1, beta2=beta2, **settings)
        state["step"] += 1
        edges = [slice(0, 0), *self.others, slice(len(flat), len(flat))]
        matrices = [slice(before.stop, after.start) for before, after in pairwise(edges)]
        for part in matrices:
            gradient[part].lerp_(
                first[part].lerp_(gradient[part], 1 - self.momentum), self.momentum
            )  # Nesterov
        update = self._orthogonalised(self._with_neighbours(gradient))[-self.low :]
        for part in matrices:
            flat[part].mul_(1 - group["lr"] * group["weight_decay"]).sub_(update[part], alpha=group["lr"])

    def _with_neighbours(self, values: Tensor) -> Tensor:
        if self.engine.groups.data.size() == 1:
            return values
        sent, received = self._exchange
        outgoing = torch.cat([values[part.start : part.stop] for part in sent])
        wider = values.new_empty(self.high - self.low)
        dist.all_to_all_single(wider, outgoing, received, list(map(len, sent)), self.engine.groups.data)
        return wider

    def _orthogonalised(self, values: Tensor) -> Tensor:
        """In place, with the matrices of one shape in batches."""
        alike: dict[tuple[tuple[int, ...], ...], list[Tensor]] = defaultdict(list)
        for piece, start in self.starts.items():
            first = start - self.low
            alike[piece.shape, piece.whole_shape].append(
                values[first : first + math.prod(piece.shape)].view(piece.shape)
            )
        tensor = self.engine.groups.tensor
        elements = chunk_elements(values.device, tensor.size())
        for (shape, whole_shape), views in alike.items():
            count, split = max(1, elements // math.prod(whole_shape)), 1 + (shape[0] == whole_shape[0])
            for batch in (views[first : first + count] for first in range(0, len(views), count)):
                whole = torch.stack(batch)
                if tensor.size() > 1:
                    shares = [torch.empty_like(whole) for _ in range(tensor.size())]
                    dist.all_gather(shares, whole, tensor)
                    whole = torch.cat(shares, split)
                mine = orthogonalise(whole, self.dtype).chunk(tensor.size(), split)[tensor.rank()]
                torch._foreach_copy_(batch, mine.unbind())
        return values
