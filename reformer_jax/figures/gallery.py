"""`Gallery`: the page and the PNGs of many explanations."""

import logging
from pathlib import Path

from etils import epath

from reformer_jax.figures import files, page
from reformer_jax.figures.explanation import Explanation
from reformer_jax.runtime import outputs

_logger = logging.getLogger(__name__)
_LARGE_PAGE = 100_000_000  # bytes


def is_one_png(path: Path) -> bool:
    """Whether `path` names a picture, and not a folder for them."""
    return path.suffix.lower() == ".png" and not path.is_dir()


class Gallery:
    """Writes each PNG as it comes, and the page at the end. It keeps no full-size photograph."""

    def __init__(self, html: epath.PathLike | None = None, png: Path | None = None) -> None:
        self._html, self._png = html, png
        self._folder = files.PictureFolder(png) if png and not is_one_png(png) else None
        self._sections: list[str] = []
        self._titles: list[str] = []

    def __len__(self) -> int:
        return len(self._titles)

    def add(self, explanation: Explanation, reference: str | None = None) -> None:
        self._titles.append(explanation.figure.title)
        if self._html:
            self._sections.append(page.as_section(explanation, reference))
        if self._png:
            path = self._folder.path_for(explanation.scene.id) if self._folder else self._png
            outputs.write(path, explanation._repr_png_())

    def finish(self) -> None:
        if not self._html:
            return
        title = self._titles[0] if len(self) == 1 else f"Captions and scene graphs of {len(self)} images"
        content = page.as_page(self._sections, title)
        outputs.write(self._html, content)
        if len(content) > _LARGE_PAGE:
            size = len(content) // 10**6
            _logger.warning("%s has %d MB, and may open slowly. Give fewer images a page.", self._html, size)
