"""Runs jobs on several processes, in order and with few of them in memory.

Each process has a pipe of its own, so either side sees at once that the other has died. The standard
pools share one: they hang if a worker is killed while it writes, and their workers outlive a killed parent.
"""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Under Slurm or taskset, fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Generator[Result, None, None]:
    """Like `map`. Each process gets `work` once, so it may keep a cache from job to job."""
    if workers == 1:
        yield from map(work, jobs)
        return
    context = multiprocessing.get_context("spawn")
    idle: SimpleQueue[Connection] = SimpleQueue()
    running: deque[Future[Result]] = deque()
    with ExitStack() as stack:
        couriers = stack.enter_context(ThreadPoolExecutor(workers))
        for _ in range(workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(work, theirs), daemon=True)
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            idle.put(ours)
        for job in jobs:
            running.append(couriers.submit(_delegate, job, idle))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _delegate(job: Any, idle: SimpleQueue[Connection]) -> Any:
    pipe = idle.get()
    try:
        pipe.send(job)
        result = pipe.recv()
    except (EOFError, OSError):
        raise BrokenExecutor("a worker died") from None
    finally:
        idle.put(pipe)
    if isinstance(result, Exception):
        raise result
    return result


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    # Ctrl-C and Slurm signal every process, and stopping is the parent's job.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            job = pipe.recv()
            try:
                result = work(job)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pipe.send(result)
