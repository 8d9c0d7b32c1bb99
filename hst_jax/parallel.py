"""Work on other threads: many files at once in bounded memory, or one task now and then."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_PIXELS_AT_ONCE = 100_000_000


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], pixels: int = 1
) -> Iterator[Result]:
    """Like `map`, on threads (decoders release the GIL), with few results waiting.

    `pixels` is the size of the largest image: huge ones get fewer threads.
    """
    threads = max(1, min(usable_cores(), _MAX_THREADS, _PIXELS_AT_ONCE // pixels))
    waiting: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


@contextlib.contextmanager
def repeating(task: Callable[[], object], seconds: float) -> Iterator[None]:
    """Run the task at this interval, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            task()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
