"""CSV in which a file name stays text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Spreadsheets run a cell that starts with one of these as a formula. The apostrophe that defuses
# them is in the list too, so that reading can undo it.
_NEEDS_APOSTROPHE = ("=", "+", "-", "@", "\t", "\r", "'")


def write_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue()


def read_csv(text: str) -> list[dict[str, str]]:
    """Raises ValueError if the text is empty, or a row is not as long as the header."""
    lines = filter(None, csv.reader(io.StringIO(text, newline="")))
    header, *rows = ([cell.removeprefix("'") for cell in line] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_NEEDS_APOSTROPHE) else value
