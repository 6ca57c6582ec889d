"""`score`, and the `Analysis` that it returns."""

import collections
import contextlib
import functools
import logging
import logging.handlers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from reformer_jax.analysis.names import Names
from reformer_jax.analysis.pairing import Given, Input, Paired, read_paired, read_training
from reformer_jax.analysis.systems import System
from reformer_jax.errors import UserError
from reformer_jax.figures import files
from reformer_jax.formats.parsing import text
from reformer_jax.metrics import significance, tables
from reformer_jax.metrics.graphs import Triplet
from reformer_jax.runtime import outputs
from reformer_jax.runtime.files import in_bucket

if TYPE_CHECKING:
    from reformer_jax.analysis.page import Section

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
        synonyms: For CHAIR, a file or lines that each list an object's words, its label first, with commas.
    """
    compared = [Input.of(results, "results"), *([] if against is None else [Input.of(against, "against")])]
    truth = [Input.of(given, "references") for given in _several(references)]
    inputs = [*compared, *truth, *([] if seen is None else [Input.of(seen, "seen")])]
    with _warnings() as notes:
        renaming, listed = Names(names), _lines(predicates)
        synonym_lines = _lines(synonyms)
        paired = read_paired(compared, truth, split)
        packed = next((given for given in truth if given.dataset and "train" in given.dataset.splits), None)
        training = None
        if seen is not None and not (training := renaming.triplets(read_training(inputs[-1]))):
            raise UserError(f"{inputs[-1].name} has no relations. Name a file of the training graphs.")
        if seen is None and packed and any(scene.relations for scene in paired.truths):
            training = renaming.triplets(read_training(packed))
        if listed is None and packed:
            listed = [predicate for _, predicate, _ in training or ()]
        listed = listed and sorted({renaming.of("predicate", name) for name in listed})
        systems = []
        for given, predictions in zip(compared, paired.predictions, strict=True):
            systems.append(system := System(given.name, predictions, paired.truths, predicates=listed))
            system.score_captions(java, synonym_lines)
            system.score_graphs(renaming, training)
            if not system.overall:
                raise UserError(
                    f"{given.name} and {truth[0].name} have neither captions nor relations to compare. Results "
                    'need "caption" or "relations", and references "captions" or "relations".'
                )
    sources = " and ".join(given.name for given in truth)
    return Analysis(systems, paired, training, sources, notes, [given.path for given in inputs if given.path])


class Analysis:
    """What `score` returns. `print` shows the table of scores, which are times 100.

    Attributes:
        scores: The results' scores, by metric.
        against: The other system's, or None.
        ids: The scored images, as the results name them.
        per_image: By metric, the results' score of each of those. It is NaN where a metric does not apply.
        t_test: By metric, the paired t-test of the results against the other system.
    """

    def __init__(
        self,
        systems: Sequence[System],
        paired: Paired,
        training: Mapping[Triplet, int] | None,
        references: str,
        notes: Sequence[str],
        inputs: Sequence[Path],
    ) -> None:
        self._systems, self._paired, self._training = systems, paired, training
        self._references, self._notes, self._inputs = references, notes, inputs
        first, *others = systems
        self.scores: dict[str, float] = first.overall
        self.against: dict[str, float] | None = others[0].overall if others else None
        self.ids: list[str | int] = [scene.id for scene in first.predictions]
        self.per_image: dict[str, Float[np.ndarray, " images"]] = first.per_image
        self.t_test: dict[str, significance.PairedTest] = {
            metric: significance.paired_t_test(values, other.per_image[metric])
            for other in others
            for metric, values in first.per_image.items()
            if metric in other.per_image
        }

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """By metric, the 95% confidence interval of the results' score."""
        return {
            metric: significance.interval(values) for metric, values in self._systems[0].resamples.items()
        }

    @property
    def difference_intervals(self) -> dict[str, tuple[float, float]]:
        """By metric, the paired 95% confidence interval of the results' score minus the other system's."""
        first, *others = self._systems
        return {
            metric: first.interval_above(other, metric)
            for other in others
            for metric in first.resamples
            if metric in other.resamples
        }

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        if self.against is None:
            return dict(self.scores)
        tests = {metric: test._asdict() for metric, test in self.t_test.items()}
        return {**self.scores, "against": self.against, "t_test": tests}

    def save(self, path: _Path, *, photos: _Path | None = None) -> None:
        """Writes the error analysis as one HTML page, with those images' photographs that the folder `photos` has."""
        from reformer_jax.analysis import cards, sections
        from reformer_jax.analysis.page import as_page

        check_destination(path, self._inputs)
        gallery = cards.browser(self._systems, self._paired.file_names, photos)
        titles = sections.short_names(self._systems)
        summary = f"{len(self.ids):,} images, scored against {self._references}. Scores are times 100."
        outputs.write(
            os.path.expanduser(path), as_page(titles, summary, self._notes, self._sections, gallery)
        )

    def save_figures(self, folder: _Path) -> None:
        """Writes each of the page's figures as NAME.svg and NAME.pdf."""
        self._save_each(folder, [chart for section in self._sections for chart in section.charts])

    def save_tables(self, folder: _Path) -> None:
        """Writes each of the page's tables as NAME.tex and NAME.csv, and every image's scores as images.csv."""
        from reformer_jax.analysis.sections import image_table

        self._save_each(folder, [table for section in self._sections for table in section.tables])
        self._write(folder, "images.csv", image_table(self._systems).as_csv().encode())

    def __repr__(self) -> str:
        if self.against is None:
            return tables.score_table(self.scores)
        return tables.comparison_table(self.scores, self.against, self.t_test)

    @functools.cached_property
    def _sections(self) -> list["Section"]:
        from reformer_jax.analysis.sections import sections  # Matplotlib is slow to import.

        frequencies = collections.Counter[str]()
        for (_, predicate, _), count in (self._training or {}).items():
            frequencies[predicate] += count
        return sections(self._systems, self.t_test, frequencies)

    def _save_each(self, folder: _Path, exhibits: Sequence[Any]) -> None:
        check_destination(folder, folder=True)
        for exhibit in exhibits:
            for suffix, content in exhibit.files.items():
                self._write(folder, f"{exhibit.name}.{suffix}", content)

    def _write(self, folder: _Path, name: str, content: bytes) -> None:
        check_destination(path := os.path.join(os.path.expanduser(folder), name), self._inputs)
        outputs.write(path, content)


def check_destination(path: _Path, inputs: Iterable[_Path] = (), *, folder: bool = False) -> None:
    """Refuses an output that cannot be written, or that would replace an input."""
    if in_bucket(path):
        return
    files.check_output(Path(os.path.expanduser(path)), folder=folder)
    if os.path.realpath(os.path.expanduser(path)) in {
        os.path.realpath(os.path.expanduser(given)) for given in inputs
    }:
        raise UserError(f"{path} is an input, and would be overwritten. Name another output.")


def _several(references: Any) -> Sequence[Given]:
    is_list = isinstance(references, list | tuple) and references
    return (
        references if is_list and all(isinstance(r, str | os.PathLike) for r in references) else [references]
    )


def _lines(given: _Path | Iterable[str] | None) -> list[str] | None:
    if isinstance(given, str | os.PathLike):
        if lines := [line.strip() for _, line in text.filled_lines(Path(os.path.expanduser(given)))]:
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
