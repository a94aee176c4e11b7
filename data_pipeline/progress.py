"""What `prepare` says while it works: a bar on a terminal, plain lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich import progress
from rich.console import Console

from normstack.configs.messages import say_aside

LINE_SECONDS = 15.0


@contextmanager
def progress_display(title: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the bytes done so far."""
    if not sys.stderr.isatty():
        yield _line_printer(title, done, total)
        return
    with progress.Progress(
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda now_done: bar.update(task, completed=now_done)


def _line_printer(title: str, done_at_start: int, total: int) -> Callable[[int], None]:
    started = printed = monotonic()

    def report(done: int) -> None:
        nonlocal printed
        now = monotonic()
        if now - printed >= LINE_SECONDS and done > done_at_start:
            printed = now
            rate = (done - done_at_start) / (now - started)
            left = timedelta(seconds=round((total - done) / rate))
            share = f"{done / total:.1%} of {total / 1e6:,.0f} MB"
            say_aside(f"{title}: {share}, {rate / 1e6:.1f} MB/s, {left} left")

    return report
