"""The figures of an error analysis, as SVG and PDF. In all of them a system's place decides its colour."""

import collections
import dataclasses
import functools
import io
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import NamedTuple

import matplotlib.style
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from reformer_jax.figures import layout
from reformer_jax.figures.fonts import families_for, shortened, text_width
from reformer_jax.figures.selection import printable

_GREY = "#98a1b0"
_PHONE = 3.8  # Inches.
_LONGEST_LABEL = 150  # CSS pixels.
_STYLE = {
    "font.size": 10,
    "text.parse_math": False,
    "text.color": layout.INK,
    "axes.labelcolor": layout.INK,
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "svg.fonttype": "none",  # Text stays text.
    "svg.hashsalt": "reformer-jax",  # The same data gives the same file.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}


@dataclasses.dataclass(frozen=True)
class Chart:
    """`name` is that of its files, and `size` is in inches. `labels` decide the fonts."""

    name: str
    title: str
    draw: Callable[[Figure], None]
    labels: Iterable[str] = ()
    size: tuple[float, float] = (5.6, 3.3)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        return self._drawn(self.size[0], "svg", "pdf")

    def for_a_phone(self) -> bytes:
        """Drawn anew, since shrinking it would shrink its text."""
        return self._drawn(_PHONE, "svg")["svg"]

    def _drawn(self, width: float, *kinds: str) -> dict[str, bytes]:
        files = {kind: io.BytesIO() for kind in kinds}
        fonts = {"font.family": [*families_for("".join(self.labels)), "sans-serif"]}
        # The user's own Matplotlib settings must not restyle the figure, nor send its text through TeX.
        with matplotlib.style.context(["default", _STYLE, fonts]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # `families_for` has said so.
            self.draw(figure := Figure((width, self.size[1]), layout="constrained"))
            for kind, file in files.items():
                undated = {"Date" if kind == "svg" else "CreationDate": None}
                figure.savefig(file, format=kind, metadata=undated)
        return {kind: file.getvalue() for kind, file in files.items()}


class Recalls(NamedTuple):
    """Each predicate's count, and each system's recall of it. `counted` and `metric` name the two axes."""

    predicates: Sequence[str]
    counted: str
    counts: Sequence[int]
    metric: str
    series: Mapping[str, Sequence[float]]


def histogram(name: str, metric: str, values: Float[np.ndarray, " images"]) -> Chart:
    def draw(figure: Figure) -> None:
        axes = _axes(figure, f"{metric} of an image", "Images")
        reach = np.nanmax(values, initial=1)
        axes.hist(values[~np.isnan(values)], bins=30, range=(0, reach), color=layout.COLOURS[0], rwidth=0.9)

    return Chart(name, f"{metric} by image", draw)


def differences(
    name: str, metric: str, systems: Sequence[str], values: Float[np.ndarray, " images"]
) -> Chart:
    """Ties are counted and not drawn, since they may dwarf the rest."""

    def draw(figure: Figure) -> None:
        axes = _axes(figure, f"Difference in {metric} ({(values == 0).sum():,} images tie)", "Images")
        reach = np.nanmax(np.abs(values), initial=1)
        sides = values[values > 0], values[values < 0]
        for side, colour in zip(sides, layout.COLOURS, strict=False):
            axes.hist(side, bins=40, range=(-reach, reach), color=colour, rwidth=0.9)
        labels = [f"{_labels(systems)[n]} is better on {len(side):,}" for n, side in enumerate(sides)]
        _legend(figure, [bars[0] for bars in axes.containers], labels, room=2)

    return Chart(name, f"The difference in {metric}, by image", draw, systems)


def inventions(things: Sequence[str], counts: Mapping[str, collections.Counter[str]]) -> Chart:
    def draw(figure: Figure) -> None:
        axes = _axes(figure, "Times invented", "", grid="x")
        _side_by_side(axes.barh, [[count[thing] for thing in things] for count in counts.values()])
        axes.set_yticks(range(len(things)), _labels(things))
        axes.set_ylim(len(things) - 0.4, -0.6)
        _legend(figure, axes.containers, counts)

    size = 5.6, 1.2 + 0.22 * len(things)
    return Chart("invented-objects", "The most often invented objects", draw, [*things, *counts], size)


def recall_and_frequency(data: Recalls) -> Chart:
    def draw(figure: Figure) -> None:
        above, below = figure.subplots(2, sharex=True, height_ratios=(1, 2))
        above.bar(places := range(len(data.counts)), data.counts, color=_GREY)
        above.set(ylabel=data.counted, ylim=(0.7, 1.5 * max(*data.counts, 10)))
        _logarithmic(above, "y").set_major_locator(LogLocator(numticks=8))
        _side_by_side(below.bar, list(data.series.values()))
        below.set_xticks(places, _labels(data.predicates), rotation=90, fontsize=9)
        shown = places if figure.get_figwidth() > _PHONE else places[:20]
        below.set(ylabel=data.metric, ylim=(0, 100), xlim=(-0.7, len(shown) - 0.3))
        for axes in (above, below):
            axes.grid(axis="y")
        _legend(figure, below.containers, data.series)

    labels, size = [*data.predicates, *data.series], (min(max(0.2 * len(data.counts), 5.6), 11.8), 4.4)
    return Chart("recall-by-predicate", "Frequency and recall of each predicate", draw, labels, size)


def recall_against_frequency(data: Recalls) -> Chart:
    """The same as points. A predicate is named beside its best recall, where there is room."""

    def draw(figure: Figure) -> None:
        axes, counts = _axes(figure, f"{data.counted}, times", data.metric), np.maximum(data.counts, 1)
        for values, colour, marker in zip(data.series.values(), layout.COLOURS, "ox", strict=False):
            axes.plot(counts, values, marker, color=colour, markersize=5, alpha=0.8)
        axes.set(xlim=(0.8, reach := 4 * max(counts.max(), 5)), ylim=(-3, 104))
        _logarithmic(axes, "x")
        taken: list[layout.Rect] = []
        bests = np.max([*data.series.values()], axis=0)
        for text, count, best in zip(_labels(data.predicates), counts, bests, strict=True):
            across = (96 * figure.get_figwidth() - 80) * math.log(count, reach)
            place = layout.Rect(across, best, text_width(text, 12) + 8, 4.5)
            if best > 5 and not any(map(place.overlap, taken)):
                taken.append(place)
                name = axes.annotate(text, (count, best), (4, 2), textcoords="offset points", size=9)
                name.set_in_layout(False)
        _legend(figure, axes.lines, data.series)

    labels = [*data.predicates, *data.series]
    return Chart("recall-against-frequency", "Recall against frequency", draw, labels, (5.6, 4))


def confusions(
    name: str, system: str, predicates: Sequence[str], counts: Mapping[tuple[str, str | None], int]
) -> Chart:
    """`counts` is by true and given predicate."""

    def draw(figure: Figure) -> None:
        shown = predicates if figure.get_figwidth() > _PHONE else predicates[:8]
        columns: dict[str | None, int] = {None: -1, **{true: column for column, true in enumerate(shown)}}
        cells = np.zeros((len(shown), len(shown) + 2))
        for (true, given), times in counts.items():
            if true in shown:
                cells[columns[true], columns.get(given, -2)] += times
        axes, shares = figure.subplots(), 100 * cells / np.maximum(cells.sum(axis=1, keepdims=True), 1)
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=0.5)
        for row, column in np.argwhere(shares >= 1):
            colour = "white" if shares[row, column] > 60 else layout.INK
            style = {"color": colour, "weight": "bold" if row == column else "normal", "size": 9}
            axes.text(column + 0.5, row + 0.5, f"{shares[row, column]:.0f}", style, ha="center", va="center")
        labels = [*_labels(shown), "(another)", "(no pair)"]
        axes.set_xticks(np.arange(len(labels)) + 0.5, labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(np.arange(len(shown)) + 0.5, labels[:-2])
        axes.set(xlabel="Predicted", ylabel="True", ylim=(len(shown), 0), frame_on=False)
        axes.tick_params(length=0)

    return Chart(name, f"What {system} takes each predicate for, in percent", draw, predicates, (5.6, 4.9))


def lengths(sentences: Mapping[str, Sequence[Sequence[str]]]) -> Chart:
    """The last side is the references."""

    def draw(figure: Figure) -> None:
        axes, sides = _axes(figure, "Words", "Captions, %"), [list(map(len, s)) for s in sentences.values()]
        end = int(max(np.percentile(side, 99.5) for side in sides)) + 2
        for side, colour in zip(sides, [*layout.COLOURS[: len(sides) - 1], _GREY], strict=True):
            axes.plot(100 * np.bincount(side, minlength=end)[:end] / len(side), "o-", c=colour, ms=3.5)
        axes.set_ylim(bottom=0)
        _legend(figure, axes.lines, sentences)

    return Chart("caption-length", "Caption length", draw, sentences)


def vocabulary(words: Mapping[str, collections.Counter[str]]) -> Chart:
    """The last side is the references."""

    def draw(figure: Figure) -> None:
        axes = _axes(figure, "The most used words", "Share of all words written, %")
        for side, colour in zip(words.values(), [*layout.COLOURS[: len(words) - 1], _GREY], strict=True):
            shares = 100 * np.cumsum(sorted(side.values(), reverse=True)) / max(side.total(), 1)
            axes.plot(np.arange(len(shares)) + 1, shares, color=colour)
        axes.set(xlim=(1, max(10, *map(len, words.values()))), ylim=(0, 101))
        _logarithmic(axes, "x")
        _legend(figure, axes.lines, words)

    return Chart("vocabulary", "Vocabulary use", draw, words)


def _axes(figure: Figure, across: str, up: str, grid: str = "y") -> Axes:
    axes = figure.subplots(subplot_kw={"xlabel": across, "ylabel": up})
    getattr(axes, f"{grid}axis").grid()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return axes


def _logarithmic(axes: Axes, name: str) -> Axis:
    axes.set(**{f"{name}scale": "log"})
    axes.minorticks_off()
    (axis := getattr(axes, f"{name}axis")).set_major_formatter("{x:,.0f}")
    return axis


def _side_by_side(bars: Callable[..., object], series: Sequence[Sequence[float]]) -> None:
    width = 0.8 / len(series)
    for number, values in enumerate(series):
        places = np.arange(len(values)) - 0.4 + width * (number + 0.5)
        bars(places, values, width, color=layout.COLOURS[number])


def _legend(figure: Figure, handles: Iterable, labels: Iterable[str], room: float = 1.6) -> None:
    if len(texts := _labels(labels, room)) > 1:
        columns = len(texts) if len("".join(texts)) < 9 * figure.get_figwidth() else 1
        figure.legend(list(handles), texts, loc="outside upper right", ncols=columns)


def _labels(texts: Iterable[str], room: float = 1) -> list[str]:
    return [shortened(printable(text), 12, room * _LONGEST_LABEL) for text in telling_parts(list(texts))]


def telling_parts(names: Sequence[str]) -> list[str]:
    """A long name without the beginning that it shares with another, so that cutting its end leaves it distinct."""
    parts = []
    for name in names:
        shared = max(len(commonprefix([name, other])) for other in {*names} - {name} or [""])  # noqa: RUF071
        parts.append(f"…{name[shared - 6 :]}" if shared > 12 and len(name) > 20 else name)
    return parts
