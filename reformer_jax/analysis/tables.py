"""Tables, as plain text, CSV and LaTeX."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from reformer_jax.figures.selection import printable

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[*"},  # After the end of a row, they would be its options.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_FORMULA = re.compile(r"(?!-[0-9]+$)\s*[-+=@\uff0b\uff0d\uff1d\uff20]")  # What a spreadsheet would compute.
_SMALLEST_P = 0.001


class Number(NamedTuple):
    """A value with its format, and perhaps a confidence interval. CSV has all its digits."""

    value: float
    format: str = ".1f"
    interval: tuple[float, float] | None = None
    bold: bool = False

    @property
    def text(self) -> str:
        is_tiny = self.format.endswith("g") and self.value < _SMALLEST_P
        return f"< {_SMALLEST_P}" if is_tiny else format(self.value, self.format)

    @property
    def brackets(self) -> str:
        return "[{0:{2}}, {1:{2}}]".format(*self.interval, self.format.lstrip("+")) if self.interval else ""


Cell = str | int | Number | None


@dataclasses.dataclass(frozen=True)
class Table:
    """`name` is that of its files. On the page, each row leads to the images that have its entry of `tags`."""

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    tags: Sequence[str] = ()

    @property
    def files(self) -> dict[str, bytes]:
        return {"csv": self.as_csv().encode(), "tex": self.as_latex().encode()}

    def as_csv(self) -> str:
        """A column with intervals becomes three."""
        columns: list[list[object]] = []
        for title, *cells in zip(self.header, *self.rows, strict=True):
            columns.append([_csv(cell) for cell in (title, *cells)])
            intervals = [cell.interval if isinstance(cell, Number) else None for cell in cells]
            for end, name in enumerate(("low", "high") if any(intervals) else ()):
                columns.append([_csv(f"{title} {name}"), *(ends and ends[end] for ends in intervals)])
        csv.writer(file := io.StringIO(), lineterminator="\n").writerows(zip(*columns, strict=True))
        return file.getvalue()

    def as_latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (self.header, *self.rows))
        alignment = "".join("l" if kind == "text" else "r" for kind in self.column_kinds())
        opening = [rf"% {self.title}. Needs \usepackage{{booktabs}}.", rf"\begin{{tabular}}{{{alignment}}}"]
        lines = [*opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
        return "\n".join(lines)

    def column_kinds(self) -> list[str]:
        columns = zip(self.header, *self.rows, strict=True)
        return ["text" if any(isinstance(cell, str) for cell in cells) else "number" for _, *cells in columns]


def plain_table(rows: Iterable[Sequence[Cell]], header: Sequence[str] = ()) -> str:
    cells = [list(map(as_text, row)) for row in rows]
    return tabulate(cells, header, "plain", stralign="right", colalign=["left"], disable_numparse=True)


def score_table(scores: Mapping[str, float]) -> str:
    return plain_table((name, f"{value:.2f}") for name, value in scores.items())


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *cells = ([cell.replace("|", "\\|") for cell in row] for row in (header, *rows))
    return tabulate(cells, header, "github", disable_numparse=True)


def as_text(cell: Cell) -> str:
    if isinstance(cell, Number):
        return cell.text
    return "\N{EN DASH}" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"


def _csv(cell: Cell) -> object:
    if isinstance(cell, str):
        return f"'{text}" if _FORMULA.match(text := printable(cell)) else text
    return cell.value if isinstance(cell, Number) else cell


def _latex(cell: Cell) -> str:
    if not isinstance(cell, Number):
        return "--" if cell is None else as_text(cell).translate(_LATEX)
    value = rf"$\mathbf{{{cell.text}}}$" if cell.bold else f"${cell.text}$"
    return rf"{value} {{\scriptsize ${cell.brackets}$}}" if cell.interval else value
