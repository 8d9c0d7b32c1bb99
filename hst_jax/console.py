"""Messages and progress bars, for terminals, notebooks and log files."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.progress

T = TypeVar("T")

# Markup is off because messages quote users' file names.
console = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    """Print a line, above the progress bar if there is one."""
    console.print(message)


def has_live_display() -> bool:
    return console.is_terminal or console.is_jupyter


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield the items under a progress bar, or after one plain line where there is no terminal."""
    if has_live_display():
        yield from rich.progress.track(items, description, total, console=console, transient=True)
    else:
        say(f"{description} ({total})")
        yield from items
