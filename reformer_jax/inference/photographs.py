"""From whatever a user hands a model to scenes. This is the one module of inference that knows the detector."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from reformer_jax.errors import UserError
from reformer_jax.feature_source import BOTTOM_UP, FEATURELESS_SOURCE
from reformer_jax.formats.parsing.report import MAX_BOXES, Report
from reformer_jax.formats.photo_files import find_photos, holds_several
from reformer_jax.formats.photos import PhotoFile, is_photo, read_photo
from reformer_jax.formats.scene_file import note_stray_boxes
from reformer_jax.model.card import Card
from reformer_jax.runtime import files
from reformer_jax.scene import Scene

if TYPE_CHECKING:
    from reformer_jax.detector import Detector

_logger = logging.getLogger(__name__)
_BOTTOM_UP_WIDTH = 2048
Input = Scene | str | os.PathLike[str] | Image.Image | np.ndarray
_INPUT_TYPES = Scene | str | os.PathLike | Image.Image | np.ndarray


def detector_for(
    card: Card, weights: str | None = None, classes: Sequence[str] | None = None, **options: Any
) -> "Detector":
    """The detector that makes regions as the model's training data had them."""
    from reformer_jax.detector import Detector

    # An imported checkpoint does not name its features. Only `import` gives a model that many regions.
    if (card.feature_source, card.feature_dim, card.max_regions) == (None, _BOTTOM_UP_WIDTH, MAX_BOXES):
        _logger.warning(
            "This imported model is taken to read bottom-up features, as its project's models usually do."
        )
        card = card.replace(feature_source=BOTTOM_UP)
    if card.config.use_features and card.feature_source is None:
        raise UserError(
            "This model was trained on features from an unnamed extractor, which cannot be made from a "
            "photograph here. Give it region files, or train on the output of `reformer-jax extract`."
        )
    return Detector.from_source(
        card.feature_source or FEATURELESS_SOURCE, weights, classes=classes, **options
    )


def is_one_image(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return not holds_several(files.local_path(source))
    return isinstance(source, _INPUT_TYPES)


def each_image(inputs: Any) -> Iterator[Input | PhotoFile]:
    """Opens folders, and finds fault with an input before the detector, which may need a download, is asked."""
    several = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | dict | np.ndarray)
    listed = filter(_is_path, inputs if isinstance(inputs, list | tuple) else ())
    # Found together, photographs of one name get ids that tell them apart. Of a generator, only paths are read ahead.
    of_list, report = {str(photo): photo for photo in find_photos(listed)}, Report()
    for are_paths, run in itertools.groupby(inputs if several else [inputs], _is_path):
        if are_paths:
            found = [photo for path in run for photo in find_photos([path])]
            together = of_list or {str(photo): photo for photo in find_photos(found)}
            for photo in found:
                if not (photo.member or is_photo(photo.path)):
                    read_photo(photo)  # It says what is wrong.
                yield together.get(str(photo), photo)
            continue
        for source in run:
            if not (isinstance(source, _INPUT_TYPES) or hasattr(source, "__array__")):
                raise UserError(
                    f"A {type(source).__name__} cannot be described. Give a Scene, a PIL image, an array, "
                    "or the path of a photograph or a folder."
                )
            yield note_stray_boxes(source, report) if isinstance(source, Scene) else source
    report.log()


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)
