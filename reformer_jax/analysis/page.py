"""An error analysis as one HTML page. The template holds tables and figures, and its script draws the images."""

import base64
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from reformer_jax.analysis.cards import Browser
from reformer_jax.analysis.sections import Section
from reformer_jax.analysis.systems import CUTOFF
from reformer_jax.analysis.tables import as_text
from reformer_jax.figures.layout import COLOURS
from reformer_jax.figures.selection import printable

_KINDS = {"svg": "SVG", "pdf": "PDF", "csv": "CSV", "tex": "LaTeX"}
_MEDIA = {"svg": "image/svg+xml", "webp": "image/webp"}  # The others are only saved, and need no type.


def as_page(
    systems: Sequence[str],
    references: str,
    notes: Sequence[str],
    sections: Sequence[Section],
    browser: Browser,
) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, finalize=_printable
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.globals.update(
        data_url=_data_url, as_text=as_text, kinds=_KINDS, colours=COLOURS, cutoff=CUTOFF
    )
    page = templates.get_template("page.html")
    text = page.render(
        systems=systems, references=references, notes=notes, sections=sections, browser=browser
    )
    return text.encode()


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _data_url(suffix: str, content: bytes) -> Markup:
    media = _MEDIA.get(suffix, "application/octet-stream")
    return Markup(f"data:{media};base64,{base64.b64encode(content).decode()}")
