"""Rows of text, as editors and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from hst_jax.errors import UserError
from hst_jax.io.names import stem

MAX_BYTES = 100 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
Row = tuple[int, list[str]]  # with its line number


def read_text(path: Path) -> str:
    text = str(_decoded(path))
    return unicodedata.normalize("NFC", text).replace("\ufeff", "").rstrip("\x1a")


def check_encoding(path: Path, unknown: list[tuple[int, str]]) -> None:
    """Refuse a table whose encoding may be why these names, on these lines, match no file.

    Nearly any bytes pass for Windows-1252, so only the files can tell it from GBK or Windows-1251.
    """
    lines = [line for line, name in unknown if not name.isascii()]
    if lines and _decoded(path).encoding == "cp1252":
        raise UserError(
            f"{path} is not UTF-8, and read as Windows-1252, {len(lines)} of its names match no "
            f"file, the first on line {lines[0]}. Save it as UTF-8 (in Excel: CSV UTF-8)."
        )


def _decoded(path: Path) -> charset_normalizer.CharsetMatch:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is above the limit of {MAX_BYTES >> 20} MB for a list of files.")
    # File names are no prose, so the sample that is judged as language is kept to one character.
    text = charset_normalizer.from_path(
        path, steps=1, chunk_size=1, threshold=1, cp_isolation=_ENCODINGS
    ).best()
    if text is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return text


def rows_of(text: str, delimiter: str) -> list[Row]:
    """A quoted cell may span lines, but a quote that is never closed swallows no row."""
    lines, rows, start = re.split(r"\r\n?|\n", text), [], 0
    width = 0
    while start < len(lines):
        record = _record(lines, start, delimiter, width)
        reader = csv.reader(record, delimiter=delimiter, skipinitialspace=True)
        try:
            cells, length = next(reader), reader.line_num
        except (_OpenQuoteError, csv.Error):
            cells, length = lines[start].split(delimiter), 1
        rows.append((start + 1, [clean(cell) for cell in cells]))
        start, width = start + length, len(cells) or width
    return [(line, cells) for line, cells in rows if any(cells)]


class _OpenQuoteError(Exception):
    pass


def _record(lines: list[str], start: int, delimiter: str, width: int) -> Iterator[str]:
    """The lines that a row may take: up to one as wide as the last row, or that names an image."""
    yield lines[start] + "\n"
    width = width if width > 1 else lines[start].count(delimiter) + 1
    for place in range(start + 1, len(lines)):
        cells = [clean(cell) for cell in lines[place].split(delimiter)]
        if len(cells) >= width or any(not cell.endswith(stem(cell)) for cell in cells):
            break
        yield lines[place] + "\n"
    raise _OpenQuoteError


def clean(text: str) -> str:
    text = re.sub("[\0\u200b]", "", text).replace("\xa0", " ").strip()
    return re.sub(r'^="(.*)"$', r"\1", text).strip("'\"").strip()


def as_number(name: str) -> str:
    """One spelling for 007, 7 and 7.0, which spreadsheets turn into each other."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return number[1] if number else name
