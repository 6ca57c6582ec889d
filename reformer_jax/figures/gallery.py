"""`Gallery`: the page and the PNGs of many explanations."""

import logging
import re

from etils import epath

from reformer_jax.figures import page, selection, svg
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
        self._sections, self._titles = list[str](), list[str]()

    def __len__(self) -> int:
        return len(self._titles)

    def add(self, explanation: Explanation, reference: str | None = None) -> None:
        self._titles.append(selection.title(explanation.scene))
        if self._html:
            self._sections.append(explanation.section(reference))
        if self._png:
            path = self._png if is_one_png(self._png) else self._file_in(self._png, explanation.scene.id)
            outputs.write(path, svg.as_png(explanation.figure))

    def finish(self) -> None:
        if not self._html:
            return
        title = self._titles[0] if len(self) == 1 else f"Captions and scene graphs of {len(self)} images"
        outputs.write(self._html, content := page.as_page(self._sections, title))
        if len(content) > _LARGE_PAGE:
            size = len(content) // 10**6
            _logger.warning("%s has %d MB, and may open slowly. Give fewer images a page.", self._html, size)

    def _file_in(self, folder: epath.Path, image_id: str | int) -> epath.Path:
        """Named after the id, whatever that holds, and never the same one twice."""
        stem = re.sub(r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|]|^\.', "_", str(image_id))
        stem = stem.encode()[:_LONGEST_NAME].decode(errors="ignore")
        name, copies = f"{stem}.png", 1
        while name.casefold() in self._file_names or outputs.is_users_binary(folder / name):
            copies += 1
            name = f"{stem}-{copies}.png"
        self._file_names.add(name.casefold())
        return folder / name
