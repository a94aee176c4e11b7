"""Ends a rank that has waited too long, after naming the ranks that it waited for."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from normstack.configs.errors import ExitStatus
from normstack.configs.messages import say_aside
from normstack.parallel.world import World

LONGEST_LAG_SECONDS = 120.0
ROLL_CALL_SECONDS = 3.0
LAST_RESORT_SECONDS = 15.0
# The last resort writes a few bytes at a time, so the ranks of a node take turns.
TURN_SECONDS, TURNS = 0.1, 16


class Watchdog:
    """All ranks meet several times a step. The one that has come to the fewest meetings is the one behind."""

    def __init__(self, world: World, timeout: float) -> None:
        self._world, self._timeout = world, timeout
        # A rank that is ahead began to wait up to a step later, and answers the roll call that much later.
        self._patience = min(timeout / 2, LONGEST_LAG_SECONDS) + ROLL_CALL_SECONDS
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """After a timeout this never returns, so a lost connection is not reported as a crash."""
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        pause, waited, meetings = min(1.0, self._timeout / 4), 0.0, self._world.meetings
        rank = self._world.rank
        last_resort = self._patience + LAST_RESORT_SECONDS + rank % TURNS * TURN_SECONDS
        while waited < self._timeout:
            # This timer needs no interpreter lock, so it fires even if this thread never runs again.
            faulthandler.dump_traceback_later(self._timeout + last_resort, exit=True)
            if self._closed.wait(pause):
                faulthandler.cancel_dump_traceback_later()
                return
            waited, meetings = (
                (waited + pause if meetings == self._world.meetings else 0.0),
                self._world.meetings,
            )
        faulthandler.dump_traceback_later(last_resort, exit=True)
        report = [f"no progress for {self._timeout:g} s (launch.timeout). Its stacks:", *_other_stacks()]
        try:
            say_aside("\n".join(f"rank {rank}: {line}" for line in report))
            say_aside(f"rank {rank}: {self._roll_call()}")
        finally:
            os._exit(ExitStatus.CRASHED)

    def _roll_call(self) -> str:
        store, keys = self._world.store, [f"watchdog/{rank}" for rank in range(self._world.size)]
        store.set(keys[self._world.rank], str(self._world.meetings))
        deadline = time.monotonic() + self._patience
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.5)
        meetings = {rank: int(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}
        if silent := [rank for rank in range(len(keys)) if rank not in meetings]:
            return f"no answer from {_named(silent)}: dead or frozen."
        if len(behind := [rank for rank in meetings if meetings[rank] == min(meetings.values())]) < len(keys):
            return f"the job was waiting for {_named(behind)}."
        return "all ranks are held up in the same part of the step."


def _other_stacks() -> Iterator[str]:
    """Reads no source file, since the disk may be what hangs."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident():
            yield f"{names.get(thread, 'A native thread')}, most recent call first:"
            for frame, line in traceback.walk_stack(innermost):
                yield f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'


def _named(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)
