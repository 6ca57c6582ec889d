"""`score`, and the `Analysis` that it returns."""

import collections
import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from reformer_jax.analysis import tables
from reformer_jax.analysis.pairing import (
    Given,
    ScoredFile,
    match_photos,
    read_paired,
    read_renamings,
    read_training,
)
from reformer_jax.analysis.systems import System
from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import text
from reformer_jax.formats.photos import PhotoFile
from reformer_jax.metrics.captions import lacks_spaces
from reformer_jax.metrics.graphs import Names
from reformer_jax.runtime import files, outputs

if TYPE_CHECKING:
    from reformer_jax.analysis.charts import Chart
    from reformer_jax.analysis.sections import Section

_Path = str | os.PathLike[str]


def score(
    results: Given,
    references: Given | Sequence[_Path],
    *,
    against: Given | None = None,
    split: str | None = None,
    java: bool = False,
    predicates: _Path | Iterable[str] | None = None,
    seen: Given | None = None,
    names: _Path | None = None,
    synonyms: _Path | Iterable[str] | None = None,
    photos: _Path | None = None,
) -> "Analysis":
    """Scores predicted captions and scene graphs, as `reformer-jax score` does.

    >>> from reformer_jax import Scene
    >>> truths = [Scene(id=n, width=9, height=9, captions=[c]) for n, c in enumerate(["A dog.", "A cat."])]
    >>> round(score([truth.replace(caption="a dog") for truth in truths], truths).scores["BLEU-1"])
    75

    Args:
        results: A file, or scenes with a `caption`, `relations` or both. They meet their references by id.
        references: A file, a packed data set or scenes, with `captions`, `relations` or both. Their `labels`
            add CHAIRs and CHAIRi. Of several paths, the first with an image's captions, or boxes, gives them.
        against: Another system's results for the same images, to compare with.
        split: The only split of the references to use. By default, whichever have the results' images.
        java: Adds METEOR and SPICE where they can run.
        predicates: Those that mR@K averages over, or a file of them. By default, a packed train split's.
        seen: The training graphs, for zR@K and the predicates' frequencies. By default, a packed train split.
        names: A name table, or a model that was trained with one, by which both sides' graphs are renamed.
            By default, the `renamings` that the results carry.
        synonyms: For CHAIR, a file or lines that each list an object's words, its label first, with commas.
        photos: The folder for `Analysis.save`, which is then checked before the scoring.
    """
    compared = [
        ScoredFile.of(results, "results"),
        *([] if against is None else [ScoredFile.of(against, "against")]),
    ]
    truth = [ScoredFile.of(given, "references") for given in _several(references)]
    trained_on = None if seen is None else ScoredFile.of(seen, "seen")
    with _warnings() as notes:
        table = read_renamings(names) if names else None
        listed, synonym_lines = _lines(predicates), _lines(synonyms)
        paired = read_paired(compared, truth, split)
        pictures = {} if photos is None else match_photos(photos, paired.file_names)
        renaming = Names([table] if names else (s.renamings for side in paired.predictions for s in side))
        by_character = any(lacks_spaces([s.caption or "" for s in side]) for side in paired.predictions)
        packed = next((given for given in truth if given.dataset and "train" in given.dataset.splits), None)
        training = read_training(trained_on, renaming) if trained_on else None
        if trained_on and not training:
            raise UserError(f"{trained_on.name} has no relations. Name a file of the training graphs.")
        if packed and not trained_on and any(scene.relations for scene in paired.truths):
            training = read_training(packed, renaming)
        frequencies = collections.Counter(triplet[1] for triplet in (training.elements() if training else ()))
        if listed is None and packed:
            listed = list(frequencies)
        listed = [renaming.of("predicate", name) for name in listed or ()]
        systems = []
        for given, predictions in zip(compared, paired.predictions, strict=True):
            systems.append(system := System(given.name, predictions, paired.truths))
            system.score_captions(java, synonym_lines, by_character)
            system.score_graphs(renaming, listed, training)
            if not system.sheet.corpus:
                raise UserError(
                    f"{given.name} and {truth[0].name} have neither captions nor relations to compare. Results "
                    'need "caption" or "relations", and references "captions" or "relations".'
                )
    inputs = [given.path for given in (*compared, *truth, trained_on) if given and given.path]
    sources = [given.name for given in truth]
    return Analysis(systems, _Background(paired.file_names, pictures, frequencies, sources, notes, inputs))


class _Background(NamedTuple):
    """What the saved files need beside the scores."""

    file_names: Sequence[Sequence[str]]
    photos: dict[int, PhotoFile]
    frequencies: collections.Counter[str]  # Of the predicates in training.
    references: Sequence[str]
    notes: Sequence[str]
    inputs: Sequence[Path]


class Analysis:
    """What `score` returns. `print` shows the table of scores, which are times 100.

    Attributes:
        scores: The results' scores, by metric.
        against: The other system's, or None.
        ids: The scored images, as the results name them.
        per_image: By metric, the results' score of each of those. It is NaN where a metric does not apply.
        t_test: By metric, the paired t-test of the difference between the two systems' scores.
    """

    def __init__(self, systems: Sequence[System], background: _Background) -> None:
        self._systems, self._background = systems, background
        first, *others = systems
        self.scores: dict[str, float] = first.sheet.corpus
        self.against: dict[str, float] | None = others[0].sheet.corpus if others else None
        self.ids: list[str | int] = [scene.id for scene in first.predictions]
        self.per_image: dict[str, Float[np.ndarray, " images"]] = first.sheet.per_image
        self._differences = {
            metric: first.sheet.minus(other.sheet, metric)
            for other in others
            for metric in first.sheet.tallies
            if metric in other.sheet.tallies
        }
        self.t_test = {metric: difference.test for metric, difference in self._differences.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """By metric, the 95% confidence interval of the results' score. It takes two images."""
        return {metric: ends for metric in self.scores if (ends := self._systems[0].sheet.interval(metric))}

    @property
    def difference_intervals(self) -> dict[str, tuple[float, float]]:
        """By metric, the paired 95% confidence interval of the results' score minus the other system's."""
        return {metric: ends for metric, each in self._differences.items() if (ends := each.interval)}

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        if self.against is None:
            return dict(self.scores)
        tests = {metric: test._asdict() for metric, test in self.t_test.items()}
        return {**self.scores, "against": self.against, "t_test": tests}

    def save(self, path: _Path, *, photos: _Path | None = None) -> None:
        """Writes the error analysis as one HTML page, with those images' photographs that the folder `photos` has."""
        from reformer_jax.analysis import cards, page

        known = self._background
        outputs.check(path, known.inputs)
        pictures = known.photos if photos is None else match_photos(photos, known.file_names)
        browser = cards.browser(self._systems, page.image_titles(self.ids), pictures)
        private = [*known.inputs, *known.references, *(s.name for s in self._systems), *self.ids]
        notes = page.without_folders(known.notes, map(str, private))
        references = " and ".join(page.shortest_ends(known.references))
        outputs.write(path, page.as_page([*self._named], references, notes, self._sections, browser))

    def save_figures(self, folder: _Path) -> None:
        """Writes each of the page's figures as NAME.svg and NAME.pdf."""
        self._save(folder, _files(chart for section in self._sections for chart in section.figures))

    def save_tables(self, folder: _Path) -> None:
        """Writes each of the page's tables as NAME.tex and NAME.csv, and every image's scores as images.csv."""
        from reformer_jax.analysis.sections import image_table

        images = {"images.csv": image_table(self._named, self.ids).as_csv().encode()}
        self._save(folder, _files(table for section in self._sections for table in section.tables) | images)

    def __repr__(self) -> str:
        if self.against is None:
            return tables.score_table(self.scores)
        rows = []
        for metric in self.scores | self.against:
            images, _, t, p = self.t_test.get(metric, (None,) * 4)
            values = self.scores.get(metric), self.against.get(metric), images, t, p
            cells = zip(values, (".2f", ".2f", "d", "z.2f", ".2g"), strict=True)
            rows.append([metric, *("-" if value is None else format(value, spec) for value, spec in cells)])
        return tables.plain_table(rows, ["", "results", "against", "images", "t", "p"])

    @functools.cached_property
    def _named(self) -> dict[str, System]:
        from reformer_jax.analysis.page import system_names

        return dict(zip(system_names([system.name for system in self._systems]), self._systems, strict=True))

    @functools.cached_property
    def _sections(self) -> list["Section"]:
        from reformer_jax.analysis.sections import sections  # Matplotlib is slow to import.

        return sections(self._named, self._differences, self._background.frequencies)

    def _save(self, folder: _Path, contents: dict[str, bytes]) -> None:
        place = outputs.check(folder, kind="folder")
        for name, content in contents.items():
            outputs.write(outputs.check(place / name, self._background.inputs), content)


def _files(exhibits: Iterable["Chart | tables.Table"]) -> dict[str, bytes]:
    return {f"{each.name}.{suffix}": content for each in exhibits for suffix, content in each.files.items()}


def _several(references: Any) -> Sequence[Given]:
    items = references if isinstance(references, list | tuple) else ()
    return items if items and all(isinstance(item, str | os.PathLike) for item in items) else [references]


def _lines(given: _Path | Iterable[str] | None) -> list[str] | None:
    if isinstance(given, str | os.PathLike):
        if lines := [line.strip() for _, line in text.filled_lines(files.local_path(given))]:
            return lines
        raise UserError(f"{given} is empty. Write the list into it, an item a line, or leave it out.")
    return None if given is None else list(given)


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collects what is logged, since whoever reads the page has not seen the terminal.

    What holds for both systems is said once.
    """
    notes: list[str] = []

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if is_first := record.getMessage() not in notes:
            notes.append(record.getMessage())
        return is_first

    names = [name for name in logging.root.manager.loggerDict if name.startswith("reformer_jax")]
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_new)
            stack.callback(logger.removeFilter, is_new)
        yield notes
