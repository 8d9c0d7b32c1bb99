"""A table of text as Markdown, CSV, LaTeX or aligned columns. Its cells stay text in each."""

import dataclasses
import re
from collections.abc import Sequence

from hst_jax.errors import unknown_name
from hst_jax.io.spreadsheet import write_csv

FORMATS = {"markdown": "md", "csv": "csv", "latex": "tex"}  # with their files' suffixes

_LATEX = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as arguments of the \\ before it.
        "[": "{[}",
        "*": "{*}",
    }
)
# An underscore inside a word and a bracket with no address after it mean nothing in Markdown.
_MARKDOWN = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | float]]
    notes: Sequence[str] = ()

    def render(self, format: str) -> str:
        """CSV holds the cells alone: it has no place for notes."""
        if format == "csv":
            rows = [dict(zip(self.header, row, strict=True)) for row in self.rows]
            return write_csv(self.header, rows)
        if format == "markdown":
            return self._markdown()
        if format == "latex":
            return self._latex()
        raise unknown_name("format", format, FORMATS)

    def aligned(self) -> str:
        """For a terminal."""
        lines = ["  ".join(row).rstrip() for row in _pad([self.header, *self.rows])]
        return "\n".join([*lines, *self.notes])

    def _markdown(self) -> str:
        def escape(cell: str | float) -> str:
            return _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))

        header, *rows = _pad([list(map(escape, row)) for row in (self.header, *self.rows)])
        rule = ["-" * len(cell) for cell in header]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return "\n".join([*lines, "", *(f"- {escape(note)}" for note in self.notes), ""])

    def _latex(self) -> str:
        header, *rows = (
            " & ".join(_one_line(cell).translate(_LATEX) for cell in row) + r" \\"
            for row in (self.header, *self.rows)
        )
        start = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        table = [start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join([*table, *(f"% {_one_line(note)}" for note in self.notes), ""])


def _one_line(cell: str | float) -> str:
    return " ".join(str(cell).splitlines())


def _pad(rows: Sequence[Sequence[str | float]]) -> list[list[str]]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [[str(cell).ljust(to) for cell, to in zip(row, widths, strict=True)] for row in rows]
