"""The figures of an error analysis, as SVG and PDF. In all of them a system's place decides its colour."""

import dataclasses
import functools
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import matplotlib.style
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, StrMethodFormatter

from reformer_jax.figures import shapes
from reformer_jax.figures.fonts import families_for
from reformer_jax.figures.selection import printable

_Series = Mapping[str, Sequence[float]]
_GREY = "#98a1b0"
_LONGEST_LABEL = 150  # CSS pixels.
_STYLE = {
    "font.size": 10,
    "text.parse_math": False,
    "text.color": shapes.INK,
    "axes.labelcolor": shapes.INK,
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
        fonts = {"font.family": [*families_for("".join(self.labels)), "sans-serif"]}
        # The user's own Matplotlib settings must not restyle the figure, nor send its text through TeX.
        with matplotlib.style.context(["default", _STYLE, fonts]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # `families_for` has said so.
            self.draw(figure := Figure(self.size, layout="constrained"))
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        return {"svg": svg.getvalue(), "pdf": pdf.getvalue()}


def histogram(name: str, metric: str, values: Float[np.ndarray, " images"]) -> Chart:
    def draw(figure: Figure) -> None:
        axes = _axes(figure, f"{metric} of an image", "Images")
        axes.hist(values[~np.isnan(values)], bins=30, color=shapes.COLOURS[0], rwidth=0.9)

    return Chart(name, f"{metric} by image", draw)


def differences(
    name: str, metric: str, systems: Sequence[str], values: Float[np.ndarray, " images"]
) -> Chart:
    """Ties are counted and not drawn, since they may dwarf the rest."""

    def draw(figure: Figure) -> None:
        axes = _axes(figure, f"Difference in {metric} ({(values == 0).sum():,} images tie)", "Images")
        reach = np.nanmax(np.abs(values), initial=1)
        sides = values[values > 0], values[values < 0]
        for side, colour in zip(sides, shapes.COLOURS, strict=False):
            axes.hist(side, bins=40, range=(-reach, reach), color=colour, rwidth=0.9)
        labels = [
            f"{_label(system)} is better on {len(side):,}"
            for system, side in zip(systems, sides, strict=True)
        ]
        _legend(figure, [bars[0] for bars in axes.containers], labels)

    return Chart(name, f"The difference in {metric}, by image", draw, systems)


def bars(name: str, title: str, measure: str, things: Sequence[str], series: _Series) -> Chart:
    def draw(figure: Figure) -> None:
        axes = _axes(figure, measure, "", grid="x")
        for places, width, values, colour in _side_by_side(series):
            axes.barh(places, values, width, color=colour)
        axes.set_yticks(range(len(things)), map(_label, things))
        axes.set_ylim(len(things) - 0.4, -0.6)
        _legend(figure, axes.containers, series)

    return Chart(name, title, draw, [*things, *series], (5.6, 1.2 + 0.22 * len(things)))


def recall_and_frequency(
    name: str, predicates: Sequence[str], frequency: tuple[str, Sequence[int]], recall: tuple[str, _Series]
) -> Chart:
    """`frequency` and `recall` each come with the title of their axis."""

    def draw(figure: Figure) -> None:
        above, below = figure.subplots(2, sharex=True, height_ratios=(1, 2))
        above.bar(range(len(predicates)), frequency[1], color=_GREY)
        above.set(ylabel=frequency[0], ylim=(0.7, 1.5 * max(*frequency[1], 10)), yscale="log")
        above.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        above.yaxis.set_major_locator(LogLocator(numticks=8))
        above.minorticks_off()
        for places, width, values, colour in _side_by_side(recall[1]):
            below.bar(places, values, width, color=colour)
        below.set(ylabel=recall[0], ylim=(0, 100), xlim=(-0.7, len(predicates) - 0.3))
        below.set_xticks(range(len(predicates)), map(_label, predicates), rotation=90, fontsize=9)
        for axes in (above, below):
            axes.grid(axis="y")
        _legend(figure, below.containers, recall[1])

    size = min(max(0.2 * len(predicates), 5.6), 11.8), 4.4
    return Chart(name, "Frequency and recall of each predicate", draw, [*predicates, *recall[1]], size)


def recall_against_frequency(
    name: str, predicates: Sequence[str], frequency: tuple[str, Sequence[int]], recall: tuple[str, _Series]
) -> Chart:
    """The same as points. A predicate is named beside its best recall, where there is room."""

    def draw(figure: Figure) -> None:
        axes, counts = _axes(figure, f"{frequency[0]}, times", recall[0]), np.maximum(frequency[1], 1)
        for values, colour, marker in zip(recall[1].values(), shapes.COLOURS, "ox", strict=False):
            axes.plot(counts, values, marker, color=colour, markersize=5, alpha=0.8)
        axes.set(xscale="log", xlim=(0.8, reach := 4 * max(counts.max(), 5)), ylim=(-3, 104))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.minorticks_off()
        taken: list[shapes.Rect] = []
        for text, count, best in zip(
            map(_label, predicates), counts, np.max([*recall[1].values()], axis=0), strict=True
        ):
            place = shapes.Rect(
                400 * np.log(count) / np.log(reach), best, shapes.text_width(text, 9) + 8, 4.5
            )
            if best > 5 and not any(map(place.overlap, taken)):
                taken.append(place)
                axes.annotate(
                    text, (count, best), (4, 2), textcoords="offset points", size=8, in_layout=False
                )
        _legend(figure, axes.lines, recall[1])

    return Chart(name, "Recall against frequency", draw, [*predicates, *recall[1]], (5.6, 4))


def confusions(
    name: str,
    system: str,
    predicates: Sequence[str],
    others: Sequence[str],
    counts: Float[np.ndarray, "true given"],
) -> Chart:
    """The columns are `predicates` and then `others`."""

    def draw(figure: Figure) -> None:
        axes, shares = figure.subplots(), 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=0.5)
        for (row, column), share in np.ndenumerate(shares):
            if share >= 1:
                style = {
                    "color": "white" if share > 60 else shapes.INK,
                    "weight": "bold" if row == column else "normal",
                }
                axes.text(column + 0.5, row + 0.5, f"{share:.0f}", style, ha="center", va="center", size=8)
        columns = list(map(_label, [*predicates, *others]))
        axes.set_xticks(
            np.arange(len(columns)) + 0.5, columns, rotation=45, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(np.arange(len(predicates)) + 0.5, columns[: len(predicates)])
        axes.set(xlabel="Predicted", ylabel="True", ylim=(len(predicates), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)

    return Chart(name, f"What {system} takes each predicate for, in percent", draw, predicates, (5.6, 4.9))


def lengths(name: str, series: Mapping[str, Sequence[int]]) -> Chart:
    """The last series is the references."""

    def draw(figure: Figure) -> None:
        axes = _axes(figure, "Words", "Captions, %")
        longest = int(max(np.percentile(values, 99.5) for values in series.values())) + 1
        for values, colour in zip(series.values(), _with_grey_last(series), strict=True):
            shares = 100 * np.bincount(values, minlength=longest + 1)[: longest + 1] / len(values)
            axes.plot(shares, color=colour, marker="o", markersize=3.5)
        axes.set_ylim(bottom=0)
        _legend(figure, axes.lines, series)

    return Chart(name, "Caption length", draw, series)


def vocabulary(name: str, series: Mapping[str, Sequence[int]]) -> Chart:
    """Each series has a count for every word. The last is the references."""

    def draw(figure: Figure) -> None:
        axes = _axes(figure, "The most used words", "Share of all words written, %")
        for counts, colour in zip(series.values(), _with_grey_last(series), strict=True):
            shares = 100 * np.cumsum(sorted(counts, reverse=True)) / max(sum(counts), 1)
            axes.plot(np.arange(len(shares)) + 1, shares, color=colour)
        axes.set(xlim=(1, max(10, *map(len, series.values()))), ylim=(0, 101), xscale="log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.minorticks_off()
        _legend(figure, axes.lines, series)

    return Chart(name, "Vocabulary use", draw, series)


def _axes(figure: Figure, across: str, up: str, grid: str = "y") -> Axes:
    axes = figure.subplots(subplot_kw={"xlabel": across, "ylabel": up})
    getattr(axes, f"{grid}axis").grid()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return axes


def _side_by_side(
    series: _Series,
) -> Iterable[tuple[Float[np.ndarray, " bars"], float, Sequence[float], str]]:
    width = 0.8 / len(series)
    for number, values in enumerate(series.values()):
        yield np.arange(len(values)) - 0.4 + width * (number + 0.5), width, values, shapes.COLOURS[number]


def _with_grey_last(series: Mapping[str, object]) -> list[str]:
    return [*shapes.COLOURS[: len(series) - 1], _GREY]


def _legend(figure: Figure, handles: Iterable, labels: Iterable[str]) -> None:
    if len(texts := [_label(label, 1.6) for label in labels]) > 1:
        columns = len(texts) if len("".join(texts)) < 9 * figure.get_figwidth() else 1
        figure.legend(list(handles), texts, loc="outside upper right", ncols=columns)


def _label(text: str, room: float = 1) -> str:
    return shapes.shortened(printable(text), 12, room * _LONGEST_LABEL)
