"""Where the ranks of a job find each other."""

import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from normstack.configs.errors import RunError
from normstack.launch.placement import Placement
from normstack.parallel.files import replace_file


def open_store(placement: Placement, folder: Path, timeout: float) -> dist.Store:
    """`folder` is one that all ranks see."""
    limit = timedelta(seconds=timeout)
    if placement.launcher == "torchrun":
        store = next(dist.rendezvous("env://", timeout=limit))[0]
        return dist.PrefixStore(f"normstack/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    if placement.launcher == "srun":
        return _meet_through_note(placement, folder, limit)
    # Local ranks need no port, and nobody else may reach theirs.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    return dist.HashStore() if placement.size == 1 else dist.FileStore(str(folder / "store"), placement.size)


def _meet_through_note(placement: Placement, folder: Path, limit: timedelta) -> dist.Store:
    """Rank 0 takes a free port and leaves a note, so jobs that share a node cannot collide."""
    step = (os.environ.get(f"SLURM_{part}", "0") for part in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    note = folder / f".rendezvous-{'-'.join(step)}"
    folder.mkdir(parents=True, exist_ok=True)
    if placement.rank == 0:
        host = socket.gethostname()
        store = dist.TCPStore(host, 0, is_master=True, timeout=limit, wait_for_workers=False)
        replace_file(note, f"{host} {store.port}")
        try:
            store.wait([f"arrived/{rank}" for rank in range(1, placement.size)])
        except dist.DistStoreError as error:
            absent = [str(rank) for rank in range(1, placement.size) if not store.check([f"arrived/{rank}"])]
            raise RunError(f"rank {', '.join(absent)} did not start in time. See launch.timeout.") from error
        finally:
            note.unlink()
        return store
    deadline = time.monotonic() + limit.total_seconds()
    while note not in folder.iterdir():  # a listing, because NFS remembers that a name was missing
        if time.monotonic() > deadline:
            raise RunError(f"rank 0 left no address in {folder}. All nodes must see that folder.")
        time.sleep(0.1)
    host, port = note.read_text().split()
    store = dist.TCPStore(host, int(port), timeout=limit)
    store.set(f"arrived/{placement.rank}", "")
    return store
