import csv

from reformer_jax.analysis.tables import Number, Table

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
        r"a\_b \& 5\% & $\mathbf{+1.23}$ {\scriptsize $[0.5, 2.0]$} & 1,200 \\",
        r'{[}x] \textbackslash{} "y", z & -- & $< 0.001$ \\',
    ]
