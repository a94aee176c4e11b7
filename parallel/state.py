"""Moves the training state between the engine and layout-independent pieces.

Each parameter has one owner among its data-parallel ranks, which alone draws, saves and loads it. No rank
ever holds more than its own share and one parameter besides.
"""

import heapq
import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from normstack.parallel.layers import Piece, Weighted
from normstack.parallel.zero import WEIGHT, ZeroEngine

# Reductions over different groups may round differently. Any real fault is far beyond this.
REPLICA_TOLERANCE = 1e-3


def fill(engine: ZeroEngine, kinds: Sequence[str], value_of: Callable[[Weighted, str], Tensor]) -> None:
    """Set every parameter to `value_of(module, kind)`, which only the owner calls."""
    data = engine.groups.data
    owners = _owners(engine)
    for first in range(0, len(owners), data.size()):
        turn = owners[first : first + data.size()]
        for kind in kinds:
            # Owners work side by side, before any of them waits for another's broadcast.
            mine = {module: value_of(module, kind) for module, owner in turn if owner == data.rank()}
            for module, owner in turn:
                value = mine[module].to(engine.device) if module in mine else _blank(module, engine)
                if data.size() > 1:
                    dist.broadcast(value, group=data, group_src=owner)
                engine.write(module, value, kind)


def owned_pieces(engine: ZeroEngine, kinds: Sequence[str]) -> dict[Piece, dict[str, Tensor]]:
    """Host copies of what this rank saves. Over all ranks, each element appears once."""
    pieces: dict[Piece, dict[str, Tensor]] = {}
    for module, owner in _owners(engine):
        if not is_original(module, engine):
            continue
        for kind in kinds:
            value = engine.read(module, kind)
            for piece in module.pieces if owner == engine.groups.data.rank() else ():
                pieces.setdefault(piece, {})[kind] = piece.of_local(value).to("cpu", copy=True)
    return pieces


def is_original(module: Weighted, engine: ZeroEngine) -> bool:
    """False for a parameter that repeats one on another tensor-parallel or pipeline rank."""
    return not module.is_copy and (module.is_split or engine.groups.tensor.rank() == 0)


def replica_gap(engine: ZeroEngine) -> tuple[float, str]:
    """The largest relative difference between this rank's copy of a weight and the first copy."""
    worst = (0.0, "")
    for module in engine.modules:
        group = engine.groups.ends if module.is_tied else None if module.is_split else engine.groups.tensor
        if group is None or group.size() == 1 or not module.pieces:
            continue
        mine = engine.read(module, WEIGHT)
        first = mine.clone()
        dist.broadcast(first, group=group, group_src=0)
        if not torch.equal(mine, first):
            gap = ((mine - first).norm() / first.norm()).nan_to_num(math.inf).item()
            worst = max(worst, (gap, module.pieces[0].name))
    return worst


def _blank(module: Weighted, engine: ZeroEngine) -> Tensor:
    return torch.empty(module.shape, device=engine.device)


def _owners(engine: ZeroEngine) -> list[tuple[Weighted, int]]:
    """Largest first, each to the rank that has least so far."""
    loads = [(0, rank) for rank in range(engine.groups.data.size())]
    owners = []
    for module in sorted(engine.modules, key=lambda module: -math.prod(module.shape)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + math.prod(module.shape), rank))
        owners.append((module, rank))
    return owners
