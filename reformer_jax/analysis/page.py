"""An error analysis as one HTML page. It is made to be mailed, so its names tell no folders."""

import base64
import collections
import re
from collections.abc import Iterable, Sequence

import jinja2
from markupsafe import Markup

from reformer_jax.analysis.cards import Browser
from reformer_jax.analysis.charts import telling_parts
from reformer_jax.analysis.sections import Section
from reformer_jax.analysis.systems import CUTOFF
from reformer_jax.analysis.tables import as_text
from reformer_jax.figures.layout import COLOURS
from reformer_jax.figures.selection import printable
from reformer_jax.formats.photos import PHOTO_SUFFIX

_ROOTED = re.compile(r"[/\\~]|\w+:[/\\]")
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
    templates.globals.update(data_url=_data_url, as_text=as_text, brief=telling_parts(systems))
    templates.globals.update(kinds=_KINDS, colours=COLOURS, cutoff=CUTOFF)
    page = templates.get_template("page.html")
    text = page.render(
        systems=systems, references=references, notes=notes, sections=sections, browser=browser
    )
    return text.encode()


def shortest_ends(paths: Sequence[str]) -> list[str]:
    """Each file's name, with only the folders that tell it from the others."""
    parts = [re.split(r"[/\\]", path.rstrip("/\\")) for path in paths]
    endings = [["/".join(each[start:]) for start in reversed(range(len(each)))] for each in parts]
    counts = collections.Counter(ending for each in set(map(tuple, endings)) for ending in each)
    return [next((ending for ending in each if counts[ending] == 1), each[-1]) for each in endings]


def system_names(paths: Sequence[str]) -> list[str]:
    """The files' names, or else the nearest folders' that tell them apart."""
    ends = shortest_ends(paths)
    for names in ([end.partition("/")[0].partition(".json")[0] for end in ends], ends):
        if len(set(names) - {"", "references"}) == len(paths) and len(set(paths)) == len(paths):
            return names
    return ["results", "against"][: len(paths)]


def image_titles(ids: Sequence[str | int]) -> list[str]:
    pairs = zip(names := list(map(str, ids)), shortest_ends(names), strict=True)
    return [end if PHOTO_SUFFIX.search(name) or _ROOTED.match(name) else name for name, end in pairs]


def without_folders(notes: Sequence[str], paths: Iterable[str]) -> list[str]:
    folders = {found[0] for path in paths if (found := re.match(r".+[/\\](?=[^/\\])", path))}
    for folder in sorted(folders | {repr(folder)[1:-1] for folder in folders}, key=len, reverse=True):
        notes = [note.replace(folder, "") for note in notes]
    return list(notes)


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _data_url(suffix: str, content: bytes) -> Markup:
    media = _MEDIA.get(suffix, "application/octet-stream")
    return Markup(f"data:{media};base64,{base64.b64encode(content).decode()}")
