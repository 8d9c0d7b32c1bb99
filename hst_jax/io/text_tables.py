"""Rows of text, as editors and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from hst_jax.errors import UserError

MAX_BYTES = 100 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
Row = tuple[int, list[str]]  # with its line number


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is above the limit of {MAX_BYTES >> 20} MB for a list of files.")
    # File names are no prose, so the sample that is judged as language is kept to one character.
    text = charset_normalizer.from_path(
        path, steps=1, chunk_size=1, threshold=1, cp_isolation=_ENCODINGS
    ).best()
    if text is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return unicodedata.normalize("NFC", str(text)).replace("\ufeff", "").rstrip("\x1a")


def rows_of(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [clean(cell) for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    return [(line, cells) for line, cells in rows if any(cells)]


def clean(text: str) -> str:
    text = re.sub("[\0\u200b]", "", text).replace("\xa0", " ").strip()
    return re.sub(r'^="(.*)"$', r"\1", text).strip("'\"").strip()


def as_number(name: str) -> str:
    """One spelling for 007, 7 and 7.0, which spreadsheets turn into each other."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return number[1] if number else name
