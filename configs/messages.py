"""Messages whose lines stay whole in a log that several processes write at once."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from select import PIPE_BUF
from typing import TextIO


def say(message: str) -> None:
    _write(sys.stdout, message)


def say_aside(message: str) -> None:
    """For errors and progress, which go to stderr."""
    _write(sys.stderr, message)


def _write(stream: TextIO, message: str) -> None:
    with suppress(BrokenPipeError):  # Ctrl-C ends `tee` first, and a run must still save
        for lines in _unsplittable_parts(message):
            stream.write(lines)
            stream.flush()


def _unsplittable_parts(message: str) -> Iterator[str]:
    """Whole lines, as many at a time as a pipe takes without letting another writer in."""
    part = ""
    for line in message.split("\n"):
        if part and len(f"{part}{line}\n".encode(errors="backslashreplace")) > PIPE_BUF:
            yield part
            part = ""
        part += f"{line}\n"
    yield part
