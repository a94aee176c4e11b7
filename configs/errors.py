"""How a command ends, and the error that blames the input rather than the program."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class ExitStatus(IntEnum):
    FINISHED = 0
    CRASHED = 1
    BAD_INPUT = 2
    DIVERGED = 3
    STOPPED = 75


class InputError(Exception):
    """The user's input is wrong. The message names the place and the remedy; no traceback is shown."""


class SettingError(InputError):
    """One setting is wrong. The loader adds the file and line that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return SettingError, (self.key, self.problem)


class RunError(Exception):
    """The machine let the run down, as with a full disk. The message says all; no traceback is shown."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name and lists the rest."""
    names = sorted(valid)
    nearest = get_close_matches(wrong, names, n=1, cutoff=0.4)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Valid: {', '.join(names) or 'none'}."
