import csv

import pytest

from reformer_jax.analysis.tables import Number, Table, markdown_table

ROWS = [
    ["a_b & 5%", Number(1.23456, "+.2f", (0.5, 2), bold=True), 1200],
    ['[x] \\ "y", z', None, Number(1e-9, ".2g")],
]
TABLE = Table("name", "Title", ["Word", "Score", "n"], ROWS)


def test_csv_has_every_digit_and_the_intervals_ends():
    assert list(csv.reader(TABLE.as_csv().splitlines())) == [
        ["Word", "Score", "Score low", "Score high", "n"],
        ["a_b & 5%", "1.23456", "0.5", "2", "1200"],
        ['[x] \\ "y", z', "", "", "", "1e-09"],
    ]


def test_latex_keeps_text_as_text():
    lines = TABLE.as_latex().splitlines()
    assert lines[1] == r"\begin{tabular}{lrr}"
    assert lines[5:7] == [
        r"a\_b \& 5\% & $\mathbf{+1.23}$ {\scriptsize $[0.50, 2.00]$} & 1,200 \\",
        r'{[}x] \textbackslash{} "y", z & -- & $< 0.001$ \\',
    ]


@pytest.mark.parametrize("text", ["=SUM(1,2)", "+cmd|x", "-2+3", "@A1", " =1", "\t=1", "\uff1d1"])
def test_csv_has_no_formulas(text):
    table = Table("name", "Title", [text, text], [[text, Number(-1.5, interval=(-2, -1))], ["-7", 3]])
    header, row, plain = csv.reader(table.as_csv().splitlines())
    assert all(cell[0] == "'" and text.strip() in cell for cell in (*header, row[0]))
    assert row[1:] + plain[:2] == ["-1.5", "-2", "-1", "-7", "3"]


def test_markdown_keeps_bars_and_digits():
    last = markdown_table(["a", "b"], [["x|y", "1.50"]]).splitlines()[-1]
    assert last.split() == ["|", r"x\|y", "|", "1.50", "|"]
