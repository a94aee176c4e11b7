"""Where the ranks of a job find each other."""

import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from normstack.configs.durable import write_whole
from normstack.configs.errors import RunError, SettingError
from normstack.launch.placement import Placement


def open_store(placement: Placement, folder: Path, timeout: float) -> dist.Store:
    """`folder` is one that all ranks see."""
    limit = timedelta(seconds=timeout)
    if placement.launcher == "torchrun":
        store = next(dist.rendezvous("env://", timeout=limit))[0]
        return dist.PrefixStore(f"normstack/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    if placement.launcher == "srun":
        return meet_through_note(placement.rank, placement.size, folder, limit)
    # Local ranks need no port, and nobody else may reach theirs.
    _keep_to_loopback()
    return dist.HashStore() if placement.size == 1 else dist.FileStore(str(folder / "store"), placement.size)


def meet_through_note(task: int, tasks: int, folder: Path, limit: timedelta) -> dist.TCPStore:
    """srun's task 0 takes a free port and leaves a note, so jobs that share a node cannot collide."""
    step = (os.environ.get(f"SLURM_{part}", "0") for part in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    note = folder / f".rendezvous-{'-'.join(step)}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError("run.dir", f"cannot write {folder}: {error.strerror}.") from error
    if is_one_node := os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        _keep_to_loopback()
    if task == 0:
        store = _serve(is_one_node, limit)
        write_whole(note, f"{store.host} {store.port}")
        try:
            store.wait([f"arrived/{other}" for other in range(1, tasks)])
        except dist.DistStoreError as error:
            absent = [str(other) for other in range(1, tasks) if not store.check([f"arrived/{other}"])]
            raise RunError(f"task {', '.join(absent)} did not start in time. See launch.timeout.") from error
        finally:
            note.unlink()
        return store
    deadline = time.monotonic() + limit.total_seconds()
    while note not in folder.iterdir():  # a listing, because NFS remembers that a name was missing
        if time.monotonic() > deadline:
            raise RunError(f"task 0 left no address in {folder}. All nodes must see that folder.")
        time.sleep(0.1)
    host, port = note.read_text().split()
    store = dist.TCPStore(host, int(port), timeout=limit)
    store.set(f"arrived/{task}", "")
    return store


def _serve(is_one_node: bool, limit: timedelta) -> dist.TCPStore:
    host, port, descriptor = socket.gethostname(), 0, None
    if is_one_node:
        # Left to itself, a store listens on every interface, whatever its host.
        listener = socket.create_server(("127.0.0.1", 0))
        (host, port), descriptor = listener.getsockname(), listener.detach()
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=limit,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def _keep_to_loopback() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
