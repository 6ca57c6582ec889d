"""The tables and figures of an error analysis, for one system or two."""

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from reformer_jax.analysis import charts
from reformer_jax.analysis.systems import CUTOFF, System
from reformer_jax.analysis.tables import Cell, Number, Table
from reformer_jax.metrics import graphs
from reformer_jax.metrics.captions import bad_ending, bad_ending_rate
from reformer_jax.metrics.significance import Estimate
from reformer_jax.text import words_of

_Systems = Mapping[str, System]  # By their short names.
_Counts = collections.Counter[str]
_Key = TypeVar("_Key")
RECALL = f"R@{CUTOFF}"
_MOST_PREDICATES, _MOST_CONFUSED, _MOST_BARS, _MOST_ROWS = 80, 14, 14, 100

# A row of a table leads to the images that have its tag.
invented_tag = "Invented: {}".format
missed_tag = "Missed: {}".format
confusion_tag = "“{}” taken for “{}”".format
ending_tag = "Ends on “{}”".format


class Section(NamedTuple):
    title: str
    text: str
    tables: Sequence[Table] = ()
    figures: Sequence[charts.Chart] = ()


def sections(systems: _Systems, differences: Mapping[str, Estimate], frequencies: _Counts) -> list[Section]:
    found = [_scores(systems, differences)]
    if any(system.taken_for for system in systems.values()):
        found += [_predicates(systems, frequencies), _confusions(systems)]
    if any(system.invented for system in systems.values()):
        found.append(_invented(systems))
    if any(system.captions for system in systems.values()):
        found.append(_wording(systems))
    return found


def image_table(systems: _Systems, ids: Sequence[str | int]) -> Table:
    columns = {
        f"{name} {metric}" if len(systems) > 1 else metric: values
        for name, system in systems.items()
        for metric, values in system.sheet.per_image.items()
    }
    rows = [
        [str(image), *(None if np.isnan(value) else Number(value) for value in values)]
        for image, *values in zip(ids, *columns.values(), strict=True)
    ]
    return Table("images", "Each image's scores", ["id", *columns], rows)


def repeats_a_pair(caption: str) -> bool:
    words = words_of(caption)
    return len(set(itertools.pairwise(words))) < len(words) - 1


def _scores(systems: _Systems, differences: Mapping[str, Estimate]) -> Section:
    header = ["Metric", *systems]
    text = "Brackets hold 95% confidence intervals."
    metrics = dict.fromkeys(metric for system in systems.values() for metric in system.sheet.corpus)
    rows: list[list[Cell]] = [[metric, *(_score(s, metric) for s in systems.values())] for metric in metrics]
    if len(systems) > 1:
        header += ["Difference", "p"]
        text += (
            " The difference is the first system's score minus the second's, and is bold where its paired interval"
            " excludes 0. p is from a two-tailed paired t-test of the same difference."
        )
        for metric, row in zip(metrics, rows, strict=True):
            row += _difference(differences[metric]) if metric in differences else [None, None]
    text += " This covers the choice of images, not that of a training seed."
    if "CHAIRs" in metrics:
        text += " For CHAIR, lower is better."
    spreads = [_spread(systems, metric) for metric in ("CIDEr-D", RECALL) if metric in metrics]
    return Section("Scores", text, [Table("scores", "All metrics", header, rows)], spreads)


def _score(system: System, metric: str) -> Number | None:
    scores = system.sheet.corpus
    return Number(scores[metric], ".2f", system.sheet.interval(metric)) if metric in scores else None


def _difference(found: Estimate) -> list[Cell]:
    """With the decimals that it takes to tell the difference and its interval's ends from 0."""
    numbers, p = [number for number in (found.value, *(found.interval or ())) if number], found.test.p
    decimals = next((n for n in (2, 3) if all(round(number, n) for number in numbers)), 4)
    difference = Number(found.value, f"+z.{decimals}f", found.interval, bold=p is not None and p < 0.05)
    return [difference, None if p is None else Number(p, ".2g")]


def _spread(systems: _Systems, metric: str) -> charts.Chart:
    values = [system.sheet.per_image[metric] for system in systems.values() if metric in system.sheet.corpus]
    name = f"{metric.lower().replace('@', '')}-by-image"
    if len(values) == 2:
        return charts.differences(name, metric, list(systems), values[0] - values[1])
    return charts.histogram(name, metric, values[0])


def _predicates(systems: _Systems, training: _Counts) -> Section:
    hits = max((system.hits for system in systems.values()), key=len)
    true = _Counts(predicate for image in hits.values() for predicate in image["predicates"])
    counted, frequency = ("In training", training) if training else ("True here", true)
    order = sorted(true, key=lambda predicate: (-frequency[predicate], predicate))
    recalls = {name: graphs.group_recalls(s.hits.values(), f"m{RECALL}") for name, s in systems.items()}
    columns: dict[str, Mapping[str, Cell]] = {counted: frequency, "True here": true}
    for name, recall in recalls.items():
        title = f"{RECALL} {name}" if len(systems) > 1 else RECALL
        columns[title] = {predicate: Number(recall[predicate]) if recall else None for predicate in order}
    rows = _rows(order, columns.values())
    tags = list(map(missed_tag, order))
    table = Table("recall-by-predicate", "Recall by predicate", ["Predicate", *columns], rows, tags)
    shown = order[:_MOST_PREDICATES]
    series = {name: [recall.get(predicate, 0) for predicate in shown] for name, recall in recalls.items()}
    data = charts.Recalls(shown, counted, [frequency[predicate] for predicate in shown], RECALL, series)
    figures = [charts.recall_and_frequency(data), charts.recall_against_frequency(data)]
    text = (
        f"Each predicate's {RECALL}, from the most frequent to the rarest. m{RECALL} is their mean, in which a "
        "listed predicate that is never true here counts as 0. Choose a predicate to see where it is missed."
    )
    return Section("Predicates", text, [table], figures)


def _confusions(systems: _Systems) -> Section:
    counts = {name: collections.Counter[tuple[str, str | None]]() for name in systems}
    for name, system in systems.items():
        for image, answers in system.taken_for.items():
            counts[name].update(zip(system.hits[image]["predicates"], answers, strict=True))
    together = sum(counts.values(), collections.Counter())
    wrong = [(true, given) for true, given in _commonest(together) if given and given != true][:_MOST_ROWS]
    rows: list[list[Cell]] = [[*pair, *(count[pair] for count in counts.values())] for pair in wrong]
    tags = [confusion_tag(*pair) for pair in wrong]
    table = Table("confusions", "The commonest confusions", ["True", "Taken for", *counts], rows, tags)
    shown = _commonest(_Counts(true for true, _ in together.elements()))[:_MOST_CONFUSED]
    maps = [
        charts.confusions(file, name, shown, counts[name])
        for file, name in zip(("confusions", "confusions-against"), systems, strict=False)
        if counts[name]
    ]
    text = (
        f"The predicate that the top {CUTOFF} give to each true relation's two objects. With “no pair”, those "
        "objects are not among them at all. A row of a figure sums to 100% of its relations. Recall is a mean "
        "over images, so it differs a little from the diagonal."
    )
    return Section("Confusions", text, [table] if rows else [], maps)


def _invented(systems: _Systems) -> Section:
    text = (
        "An object is invented if a caption names it, and neither the image's labels nor its references do. "
        "CHAIRs is the percentage of captions with one, and CHAIRi that of all objects named (Rohrbach et al. 2018)."
    )
    columns: dict[str, _Counts] = {}
    for name, system in systems.items():
        for what, images in {"Invented": system.invented, "Named": system.mentioned}.items():
            objects = _Counts(mention.object for image in images.values() for mention in image)
            columns[f"{what} by {name}" if len(systems) > 1 else what] = objects
    invented = dict(zip(systems, list(columns.values())[::2], strict=True))
    if not (order := _commonest(*invented.values())[:_MOST_ROWS]):
        return Section("Invented objects", f"{text} There are none.")
    rows, tags = _rows(order, columns.values()), list(map(invented_tag, order))
    table = Table("invented-objects", "Invented objects", ["Object", *columns], rows, tags)
    return Section("Invented objects", text, [table], [charts.inventions(order[:_MOST_BARS], invented)])


def _wording(systems: _Systems) -> Section:
    sides = {name: list(system.captions.values()) for name, system in systems.items() if system.captions}
    truths = next(iter(systems.values())).truths
    sides["references"] = [truth.captions[0] for truth in truths if truth.captions]
    sentences = {name: [tuple(words_of(caption)) for caption in side] for name, side in sides.items()}
    words = {name: _Counts(itertools.chain.from_iterable(side)) for name, side in sentences.items()}
    summaries = [_summary(sides[name], sentences[name]) for name in sides]
    gaps = {word: np.ptp([side[word] for side in words.values()]) for word in sum(words.values(), _Counts())}
    uneven = _commonest(_Counts(gaps))[:_MOST_ROWS]
    tables = [
        Table(
            "wording", "Length, vocabulary and endings", ["Measure", *sides], _rows(summaries[0], summaries)
        ),
        Table("word-use", "Words used most unevenly", ["Word", *sides], _rows(uneven, words.values())),
    ]
    endings = [_Counts(filter(None, map(bad_ending, side))) for side in sides.values()]
    if last_words := _commonest(*endings[:-1]):
        rows, tags = _rows(last_words, endings), list(map(ending_tag, last_words))
        tables.append(Table("bad-endings", "Bad endings", ["Last word", *sides], rows, tags))
    text = (
        "A bad ending is an article or a preposition, as in “a man with a”. Only each image's first reference "
        "counts here, since more captions always hold more words."
    )
    return Section("Wording", text, tables, [charts.lengths(sentences), charts.vocabulary(words)])


def _summary(captions: Sequence[str], sentences: Sequence[tuple[str, ...]]) -> dict[str, Cell]:
    return {
        "Words in a caption, mean": Number(fmean(map(len, sentences))),
        "Different words used": len(set().union(*sentences)),
        "Different captions, %": Number(100 * len(set(sentences)) / len(sentences)),
        "Captions that repeat a word pair, %": Number(100 * fmean(map(repeats_a_pair, captions))),
        "Captions with a bad ending, %": Number(bad_ending_rate(captions)),
    }


def _commonest(*counts: collections.Counter[_Key]) -> list[_Key]:
    total = collections.Counter[_Key]()
    for count in counts:
        total.update(count)
    return [key for key, _ in total.most_common()]


def _rows(names: Iterable[str], columns: Collection[Mapping[str, Cell]]) -> list[list[Cell]]:
    return [[name, *(column[name] for column in columns)] for name in names]
