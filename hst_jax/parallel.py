"""Work on other threads: many files at once in bounded memory, or one task now and then."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_PIXELS_AT_ONCE = 100_000_000
# What may wait for its turn. A larger item is worked on alone, so that it has all the memory.
_WAITING_PIXELS = 2**24
_WAITING_ITEMS = 8


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def in_parallel(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    pixels: int = 1,
    most_threads: int = _MAX_THREADS,
) -> Iterator[Result]:
    """Like `map`, on threads (decoders and XLA release the GIL), with few results waiting.

    `pixels` is the size of the largest image: huge ones get fewer threads, and none waits.
    """
    threads = max(1, min(usable_cores(), _MAX_THREADS, most_threads, _PIXELS_AT_ONCE // pixels))
    waiting: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > min(2 * threads, _PIXELS_AT_ONCE // pixels):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def read_ahead(items: Iterator[Item], pixels: Callable[[Item], int]) -> Generator[Item, None, None]:
    """The items, made a few ahead on another thread, until a large one has shown itself."""

    def few() -> list[Item]:
        taken = []
        for item in items:
            taken.append(item)
            if len(taken) == _WAITING_ITEMS or sum(map(pixels, taken)) > _WAITING_PIXELS:
                break
        return taken

    with ThreadPoolExecutor(1) as thread:
        taken = few()
        while taken and pixels(taken[-1]) <= _WAITING_PIXELS:
            coming = thread.submit(few)
            yield from taken
            taken = coming.result()
            del coming
    while taken:
        yield taken.pop(0)
    yield from items


def work_behind(
    work: Callable[[Item], Result], items: Iterable[Item], pixels: Callable[[Item], int]
) -> Generator[Result, None, None]:
    """As `in_parallel`, for items whose sizes are known only as they come."""
    waiting: collections.deque[tuple[Future[Result], int]] = collections.deque()
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        for item in items:
            size = pixels(item)
            while waiting and (
                len(waiting) > _WAITING_ITEMS or size + sum(n for _, n in waiting) > _WAITING_PIXELS
            ):
                yield waiting.popleft()[0].result()
            if size > _WAITING_PIXELS:
                yield work(item)
            else:
                waiting.append((pool.submit(work, item), size))
            del item  # before the next is made
        while waiting:
            yield waiting.popleft()[0].result()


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
