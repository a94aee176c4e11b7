"""Ends a rank that has waited too long, after naming the ranks that it waited for."""

import faulthandler
import os
import sys
import threading
import time

from normstack.configs.errors import ExitStatus
from normstack.parallel.world import World

ROLL_CALL_SECONDS = 3.0
LAST_RESORT_SECONDS = 15.0


class Watchdog:
    """All ranks meet several times a step. The one that has come to the fewest meetings is the one behind."""

    def __init__(self, world: World, timeout: float) -> None:
        self._world, self._timeout = world, timeout
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        pause, waited, meetings = min(1.0, self._timeout / 4), 0.0, self._world.meetings
        while waited < self._timeout:
            # This timer needs no interpreter lock, so it fires even if this thread never runs again.
            faulthandler.dump_traceback_later(self._timeout + LAST_RESORT_SECONDS, exit=True)
            if self._closed.wait(pause):
                faulthandler.cancel_dump_traceback_later()
                return
            waited, meetings = (
                (waited + pause if meetings == self._world.meetings else 0.0),
                self._world.meetings,
            )
        faulthandler.dump_traceback_later(LAST_RESORT_SECONDS, exit=True)
        rank = self._world.rank
        print(
            f"rank {rank}: no progress for {self._timeout:g} s (launch.timeout). Its stacks:", file=sys.stderr
        )
        faulthandler.dump_traceback()
        try:
            print(f"rank {rank}: {self._roll_call()}", file=sys.stderr, flush=True)
        finally:
            os._exit(ExitStatus.CRASHED)

    def _roll_call(self) -> str:
        store, keys = self._world.store, [f"watchdog/{rank}" for rank in range(self._world.size)]
        store.set(keys[self._world.rank], str(self._world.meetings))
        time.sleep(ROLL_CALL_SECONDS)
        meetings = {rank: int(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}
        if silent := [rank for rank in range(len(keys)) if rank not in meetings]:
            return f"no answer from {_named(silent)}: dead or frozen."
        if len(behind := [rank for rank in meetings if meetings[rank] == min(meetings.values())]) < len(keys):
            return f"the job was waiting for {_named(behind)}."
        return "all ranks are held up in the same part of the step."


def _named(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)
