"""This process's place among the ranks, and the few things that all ranks do together."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from normstack.configs.errors import InputError, RunError

Result = TypeVar("Result")

# The watchdog must speak first: it can name the rank that the others wait for.
COLLECTIVE_GRACE = timedelta(minutes=3)


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store
    timeout: timedelta
    meetings: int = 0
    """How often this rank has come to a point where all ranks meet."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        self.meetings += 1
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(total, operation)
        return total.tolist()

    def collect(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        self.meetings += 1
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def each(self, action: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `action`. An error that we can explain is raised on all ranks alike."""
        try:
            outcome: Any = action()
        except (InputError, RunError) as error:
            outcome = error
        outcomes = self.collect(outcome)
        for outcome in outcomes:
            if isinstance(outcome, InputError | RunError):
                raise outcome
        return outcomes

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """The leader's result of `action`, or its error, on every rank."""
        results: list[Any] = self.each(action if self.is_leader else lambda: None)
        return results[0]


def join_world(store: dist.Store, rank: int, size: int, timeout: float) -> World:
    """Start the default process group. `LOCAL_RANK` and `LOCAL_WORLD_SIZE` choose the device."""
    device = _claim_gpu(rank) if torch.cuda.is_available() else torch.device("cpu")
    limit = timedelta(seconds=timeout) + COLLECTIVE_GRACE
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    return World(rank, size, device, store, limit)


def _claim_gpu(rank: int) -> torch.device:
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes its device from this
    torch.cuda.set_device(index)
    if os.environ.get("NORMSTACK_SHARE_GPU"):
        # NCCL refuses two ranks on one GPU unless each looks like a host of its own.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NVLS_ENABLE="0")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    return torch.device("cuda", index)
