"""Requests to stop. A signal only sets a flag; the ranks then agree on a step, save and leave."""

import signal
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received: list[int] = []


def listen_for_stop() -> None:
    """Signals may come twice, from Slurm and from torchrun, so a second one changes nothing."""
    for number in SIGNALS:
        signal.signal(number, _note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def stop_requested() -> bool:
    return bool(_received)


def _note(number: int, _frame: FrameType | None) -> None:
    _received.append(number)
