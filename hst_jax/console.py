"""Messages and progress bars, for terminals, notebooks and log files."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.markup
import rich.progress

T = TypeVar("T")

# Markup is off because messages quote users' file names.
console = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

# Control codes but for tabs and line ends, marks that reorder text, and bytes that are no Unicode.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)


def printable(text: str) -> str:
    """The text with what a terminal would obey spelt out: a file's name can hold anything."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    """Print a line, above the progress bar if there is one."""
    console.print(printable(message))


def has_live_display() -> bool:
    return console.is_terminal or console.is_jupyter


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield the items under a progress bar, or after one plain line where there is no terminal."""
    if has_live_display():
        title = rich.markup.escape(printable(description))
        yield from rich.progress.track(items, title, total, console=console, transient=True)
    else:
        say(f"{description} ({total})")
        yield from items
