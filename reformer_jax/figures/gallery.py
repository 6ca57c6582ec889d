"""`Gallery`: the page and the PNGs of many explanations."""

import collections
import logging
import re

from etils import epath

from reformer_jax.figures import page, svg
from reformer_jax.figures.explanation import Explanation
from reformer_jax.runtime import outputs

_logger = logging.getLogger(__name__)
_LARGE_PAGE, _LONGEST_NAME = 100_000_000, 200  # bytes


def is_one_png(path: epath.Path) -> bool:
    """Whether `path` names a picture, and not a folder for them."""
    return path.suffix.lower() == ".png" and not path.is_dir()


class Gallery:
    """Writes each PNG as it comes, and the page at the end. It keeps no full-size photograph."""

    def __init__(self, html: epath.Path | None = None, png: epath.Path | None = None) -> None:
        self._html, self._png, self._file_names = html, png, set[str]()
        self._sections, self._titles = list[str](), collections.Counter[str]()

    def __len__(self) -> int:
        return self._titles.total()

    def add(self, explanation: Explanation, reference: str | None = None) -> None:
        figure = explanation.figure
        name = figure.title if isinstance(figure.scene.id, str) else str(figure.scene.id)
        self._titles[figure.title] += 1
        if (copies := self._titles[figure.title]) > 1:
            figure = figure._replace(title=f"{figure.title} ({copies})")
        if self._html:
            attention = explanation.word_attention, explanation.box_attention
            self._sections.append(page.as_section(figure, *attention, reference))
        if self._png:
            path = self._png if is_one_png(self._png) else self._file_in(self._png, name)
            outputs.write(path, svg.as_png(figure))

    def finish(self) -> None:
        if not self._html:
            return
        title = (
            next(iter(self._titles)) if len(self) == 1 else f"Captions and scene graphs of {len(self)} images"
        )
        outputs.write(self._html, content := page.as_page(self._sections, title))
        if len(content) > _LARGE_PAGE:
            size = len(content) // 10**6
            _logger.warning("%s has %d MB, and may open slowly. Give fewer images a page.", self._html, size)

    def _file_in(self, folder: epath.Path, image_name: str) -> epath.Path:
        """Named after the image, whatever its name holds, and never the same one twice."""
        stem = re.sub(r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|]|^\.', "_", image_name)
        stem = stem.encode()[:_LONGEST_NAME].decode(errors="ignore")
        name, copies = f"{stem}.png", 1
        while name.casefold() in self._file_names or outputs.is_users_binary(folder / name):
            copies += 1
            name = f"{stem}-{copies}.png"
        self._file_names.add(name.casefold())
        return folder / name
