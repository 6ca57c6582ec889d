"""A table, as HTML, CSV and LaTeX."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tabulate import tabulate

from reformer_jax.figures.selection import printable
from reformer_jax.figures.svg import add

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
_SMALLEST_P = 0.001


def score_table(scores: Mapping[str, float]) -> str:
    """A line for each metric."""
    rows = [(name, f"{value:.2f}") for name, value in scores.items()]
    return tabulate(rows, tablefmt="plain", stralign="right", colalign=["left"], disable_numparse=True)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *cells = ([cell.replace("|", "\\|") for cell in row] for row in (header, *rows))
    return tabulate(cells, header, "github", disable_numparse=True)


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
        return "[{:.1f}, {:.1f}]".format(*self.interval) if self.interval else ""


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
        wide = [any(isinstance(c, Number) and c.interval for c in column) for column in self._columns()]
        lines: list[list[object]] = [[] for _ in range(1 + len(self.rows))]
        for (title, *cells), is_wide in zip(self._columns(), wide, strict=True):
            lines[0] += [printable(f"{title}{end}") for end in ("", " low", " high")[: 1 + 2 * is_wide]]
            for line, cell in zip(lines[1:], cells, strict=True):
                values = [cell.value, *(cell.interval or ())] if isinstance(cell, Number) else [cell]
                line += [printable(v) if isinstance(v, str) else v for v in [*values, None, None]][
                    : 1 + 2 * is_wide
                ]
        csv.writer(file := io.StringIO(), lineterminator="\n").writerows(lines)
        return file.getvalue()

    def as_latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (self.header, *self.rows))
        alignment = "".join("l" if is_text else "r" for is_text in self._text_columns())
        opening = [rf"% {self.title}. Needs \usepackage{{booktabs}}.", rf"\begin{{tabular}}{{{alignment}}}"]
        return "\n".join(
            [*opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
        )

    def add_to(self, parent: Element) -> None:
        table = add(parent, "table", aria_label=self.title)
        kinds = ["text" if is_text else "number" for is_text in self._text_columns()]
        head, body = add(add(table, "thead"), "tr"), add(table, "tbody")
        for title, kind in zip(self.header, kinds, strict=True):
            add(head, "th", printable(title), scope="col", class_=kind)
        for number, (first, *cells) in enumerate(self.rows):
            row = add(body, "tr")
            heading = add(row, "th", None if self.tags else _text(first), scope="row", class_="text")
            if self.tags:
                tag, stop = printable(self.tags[number]), -1 if number else 0  # Arrow keys reach the rest.
                add(
                    heading,
                    "button",
                    _text(first),
                    data_tag=tag,
                    title=f"Show the images. {tag}",
                    tabindex=stop,
                )
            for cell, kind in zip(cells, kinds[1:], strict=True):
                is_bold = isinstance(cell, Number) and cell.bold
                element = add(row, "td", _text(cell), class_=kind + " bold" * is_bold)
                if isinstance(cell, Number) and cell.interval:
                    add(element, "small", f" {cell.brackets}")

    def _columns(self) -> list[tuple[Cell, ...]]:
        return list(zip(self.header, *self.rows, strict=True))

    def _text_columns(self) -> list[bool]:
        return [any(isinstance(cell, str) for cell in cells) for _, *cells in self._columns()]


def _text(cell: Cell) -> str:
    if isinstance(cell, Number):
        return cell.text
    return "\N{EN DASH}" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"


def _latex(cell: Cell) -> str:
    if not isinstance(cell, Number):
        return "--" if cell is None else _text(cell).translate(_LATEX)
    value = rf"$\mathbf{{{cell.text}}}$" if cell.bold else f"${cell.text}$"
    return rf"{value} {{\scriptsize ${cell.brackets}$}}" if cell.interval else value
