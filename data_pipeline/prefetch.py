"""Reading ahead, so that a slow disk does not stall a step."""

from collections.abc import Generator, Iterable
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class _End(NamedTuple):
    error: BaseException | None


def prefetch(iterator: Iterable[Item], depth: int = 2) -> Generator[Item, None, None]:
    """The same items, with up to `depth` read ahead on a thread that ends when this is closed."""
    if depth < 1:
        raise ValueError(f"depth must be 1 or more, not {depth}")
    items = iter(iterator)
    ready: SimpleQueue[Item | _End] = SimpleQueue()
    room, closed = Semaphore(depth), Event()

    def read_ahead() -> None:
        try:
            while room.acquire() and not closed.is_set():
                ready.put(next(items))
        except BaseException as error:
            ready.put(_End(None if isinstance(error, StopIteration) else error))

    thread = Thread(target=read_ahead, name="prefetch", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), _End):
            room.release()
            yield item
        if item.error:
            raise item.error
    finally:
        closed.set()
        room.release()
        thread.join(timeout=5)  # A read stuck on a dead mount must not hold up a stopping run.
