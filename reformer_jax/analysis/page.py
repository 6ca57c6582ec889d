"""An error analysis as one HTML page. Tables and figures are made here, and images are drawn by `analysis.js`."""

import base64
import dataclasses
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

from PIL import Image

from reformer_jax.analysis.charts import Chart
from reformer_jax.analysis.tables import Table
from reformer_jax.figures import page, shapes
from reformer_jax.figures.selection import printable
from reformer_jax.figures.svg import add

_KINDS = {
    "svg": ("SVG", "image/svg+xml"),
    "pdf": ("PDF", "application/pdf"),
    "csv": ("CSV", "text/csv"),
    "tex": ("LaTeX", "application/x-tex"),
}
_LONG_TABLE, _WIDE_CHART = 32, 7  # Rows and inches.
# All photographs share these pixels, so that a page of thousands still opens at once.
_PIXELS, _LONGEST_SIDES = 250e6, (160, 640)


@dataclasses.dataclass(frozen=True)
class Section:
    """Its figures come first, as the overview, unless `tables_first`."""

    title: str
    text: str
    tables: Sequence[Table]
    charts: Sequence[Chart]
    tables_first: bool = False


@dataclasses.dataclass(frozen=True)
class Browser:
    """The data of the list of images. `filters` are the tags of `cards` that its menu offers."""

    metrics: Sequence[str]
    cutoff: int
    filters: Sequence[str]
    cards: Sequence[Mapping[str, Any]]
    photos: Sequence[str]


def thumbnail(photo: Image.Image, among: int) -> str:
    """A photograph as `Browser` holds it. It is the smaller, the more there are."""
    side = int(min(max(math.sqrt(_PIXELS / among), _LONGEST_SIDES[0]), _LONGEST_SIDES[1]))
    small = photo.copy()
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "WEBP", quality=55, method=1)
    return _data_url("image/webp", file.getvalue())


def as_page(
    systems: Sequence[str], summary: str, notes: Sequence[str], sections: Sequence[Section], browser: Browser
) -> bytes:
    main, systems = Element("main"), list(map(printable, systems))
    header = add(main, "header")
    add(header, "p", "Error analysis", class_="kicker")
    title = add(header, "h1")
    for number, name in enumerate(systems):
        add(title, "span", name, class_=f"system-{number}").tail = " against " * (number + 1 < len(systems))
    add(header, "p", printable(summary), class_="lead")
    for note in notes:
        add(header, "p", printable(note), class_="note")
    links = add(main, "nav", aria_label="Sections")
    for name in [*(section.title for section in sections), "Images"]:
        add(links, "a", name, href=f"#{_anchor(name)}")
    for section in sections:
        _add_section(main, section)
    _add_browser(main, systems, browser)

    data = {"systems": systems, "colours": shapes.COLOURS, **vars(browser)}
    del data["photos"]  # Each has an element of its own, which is read only when it is shown.
    # With no "<" in it, nothing in the data can end the element.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    colours = ";".join(f"--system-{number}:{colour}" for number, colour in enumerate(shapes.COLOURS[:2]))
    parts = [
        f"<style>:root{{{page.THEME};{colours}}}\n{page.asset('analysis.css')}</style>",
        tostring(main, encoding="unicode", method="html"),
        f'<script type="application/json" id="data">{text}</script>',
        *(
            f'<script type="text/plain" id="photo-{n}">{photo}</script>'
            for n, photo in enumerate(browser.photos)
        ),
        f"<script>{page.asset('analysis.js')}</script>",
    ]
    return page.as_document("\n".join(parts), f"Error analysis of {' against '.join(systems)}")


def _add_section(main: Element, section: Section) -> None:
    element = _titled(main, section.title)
    add(element, "p", section.text, class_="lead")
    grid = add(element, "div", class_="exhibits" + " tables-first" * section.tables_first)
    for table in section.tables if section.tables_first else ():
        _add_table(grid, table)
    for chart in section.charts:
        _add_chart(grid, chart)
    for table in () if section.tables_first else section.tables:
        _add_table(grid, table)


def _add_table(grid: Element, table: Table) -> None:
    is_long = bool(table.tags) or len(table.rows) > _LONG_TABLE
    table.add_to(_add_frame(grid, table, "table" + " long" * is_long))


def _add_chart(grid: Element, chart: Chart) -> None:
    frame = _add_frame(grid, chart, "chart" + " wide" * (chart.size[0] > _WIDE_CHART))
    width, height = (round(96 * side) for side in chart.size)
    source = _data_url("image/svg+xml", chart.files["svg"])
    add(frame, "img", src=source, alt=printable(chart.title), width=width, height=height)


def _add_frame(grid: Element, exhibit: Table | Chart, kind: str) -> Element:
    """A title and links to the files, over the element that is returned."""
    figure = add(grid, "figure", class_=kind, data_name=exhibit.name)
    caption, title = add(figure, "figcaption"), printable(exhibit.title)
    add(caption, "h3", title)
    for suffix, content in exhibit.files.items():
        name, media = _KINDS[suffix]
        link = {"href": _data_url(media, content), "download": f"{exhibit.name}.{suffix}"}
        add(caption, "a", name, aria_label=f"Save as {name}: {title}", **link)
    return add(figure, "div", class_="scroller")


def _add_browser(main: Element, systems: Sequence[str], browser: Browser) -> None:
    section = _titled(main, "Images")
    add(section, "noscript", "The list of images needs JavaScript.")
    form = add(section, "form", role="search")
    add(
        add(form, "label", "Search", class_="grow"),
        "input",
        id="query",
        type="search",
        placeholder='dog "red ball"',
    )
    places = {
        "all": "Anything",
        **{str(n): name for n, name in enumerate(systems)},
        "truth": "The references",
    }
    orders = {}
    if len(systems) > 1:
        orders = {f"lead-{n}": f"{name} most above {systems[1 - n]}" for n, name in enumerate(systems)}
    for number, name in enumerate(systems):
        whose = f" for {name}" * (len(systems) > 1)
        orders |= {f"low-{number}": f"Lowest{whose}", f"high-{number}": f"Highest{whose}"}
    menus = {
        ("place", "In"): places,
        ("filter", "With"): {"": "Anything", **{tag: tag for tag in browser.filters}},
        ("metric", "Sort by"): {str(number): metric for number, metric in enumerate(browser.metrics)},
        ("order", "Order"): {**orders, "file-0": "As in the file"},
    }
    for (name, title), options in menus.items():
        menu = add(add(form, "label", title), "select", id=name)
        for value, text in options.items():
            add(menu, "option", text, value=value)
    add(section, "p", id="count", role="status")
    add(section, "div", id="cards")
    pager = add(section, "p", class_="pager")
    add(pager, "button", "Previous", id="previous")
    add(pager, "button", "Next", id="next")


def _titled(main: Element, title: str) -> Element:
    section = add(main, "section", id=_anchor(title))
    add(section, "h2", title, tabindex=-1)
    return section


def _anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


def _data_url(media: str, content: bytes) -> str:
    return f"data:{media};base64,{base64.b64encode(content).decode()}"
