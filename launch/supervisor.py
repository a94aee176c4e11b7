"""Starts local ranks, passes on requests to stop, and sees to it that none outlives the others."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from typing import Any

from normstack.configs.errors import ExitStatus
from normstack.configs.messages import say_aside
from normstack.training.stopping import SIGNALS, stop_requested

# How long the others get, once a rank has left, to finish what they are saying.
GRACE_SECONDS = 2.0
GRACE_SECONDS_AFTER_SUCCESS = 60.0


def supervise(target: Callable[..., object], jobs: Sequence[tuple[Any, ...]], start_method: str) -> int:
    """Run `target(*job)` for each job in a process of its own. Returns the status of the whole."""
    ranks = []
    try:
        for job in jobs:
            ranks.append(start_child(target, job, start_method))
        while not (ended := wait([process.sentinel for process in ranks], timeout=0.2)):
            if stop_requested():
                os.kill(ranks[0].pid, signal.SIGUSR1)
        first = next(process for process in ranks if process.sentinel in ended)
        first.join()
        deadline = time.monotonic() + (GRACE_SECONDS if first.exitcode else GRACE_SECONDS_AFTER_SUCCESS)
        for process in ranks:
            process.join(max(0.0, deadline - time.monotonic()))
        return _overall_status([process.exitcode for process in ranks], first.exitcode)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()


def start_child(target: Callable[..., object], job: tuple[Any, ...], start_method: str) -> Any:
    """A process that ends with this one, and holds requests to stop until it has its handlers."""
    context: Any = multiprocessing.get_context(start_method)
    process = context.Process(target=_run_until_orphaned, args=(target, job))
    sys.stdout.flush()
    if start_method == "spawn":
        resource_tracker.ensure_running()  # starting it later would unblock the signals
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    process.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return process


def _overall_status(codes: list[int | None], first: int) -> int:
    killed = [(rank, signal.Signals(-code).name) for rank, code in enumerate(codes) if code and code < 0]
    for rank, name in killed:
        say_aside(f"error: rank {rank} was killed by {name}.")
    if killed or (not first and any(code != 0 for code in codes)):
        return ExitStatus.CRASHED
    return first


def _run_until_orphaned(target: Callable[..., object], job: tuple[Any, ...]) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(ExitStatus.CRASHED)

    threading.Thread(target=follow_parent, daemon=True).start()
    target(*job)
