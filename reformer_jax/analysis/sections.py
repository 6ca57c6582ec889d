"""The tables and figures of an error analysis, for one system or two."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np

from reformer_jax.analysis import charts
from reformer_jax.analysis.page import Section
from reformer_jax.analysis.systems import CUTOFF, System
from reformer_jax.analysis.tables import Cell, Number, Table
from reformer_jax.metrics import graphs
from reformer_jax.metrics.significance import RESAMPLES, PairedTest, interval
from reformer_jax.metrics.wording import Wording

_Systems = Mapping[str, System]
_Counts = collections.Counter[str]
_RECALL, _REFERENCES = f"R@{CUTOFF}", "references"
_MOST_PREDICATES, _MOST_CONFUSED, _MOST_BARS, _MOST_ROWS = 80, 14, 14, 100


def sections(
    systems: Sequence[System], tests: Mapping[str, PairedTest], frequencies: _Counts
) -> list[Section]:
    named = dict(zip(short_names(systems), systems, strict=True))
    found = [_scores(named, tests)]
    if any(system.taken_for for system in systems):
        found += [_predicates(named, frequencies), _confusions(named)]
    if any(system.invented for system in systems):
        found.append(_invented(named))
    if any(system.captions for system in systems):
        found.append(_wording(named))
    return found


def short_names(systems: Sequence[System]) -> list[str]:
    """The files' names, or else their folders', if those tell them apart."""
    paths = [PurePath(system.name) for system in systems]
    for names in (
        [p.name.partition(".json")[0] for p in paths],
        [p.parent.name for p in paths],
        map(str, paths),
    ):
        if len(distinct := dict.fromkeys(names)) == len(systems) and not distinct.keys() & {"", _REFERENCES}:
            return list(distinct)
    return ["results", "against"][: len(systems)]


def main_metrics(systems: Sequence[System]) -> list[str]:
    """Those by which single images are worth sorting, the most telling first."""
    wanted = (
        "CIDEr-D",
        _RECALL,
        "SPICE",
        "METEOR",
        "BLEU-4",
        "ROUGE-L",
        "CHAIRi",
        "R@20",
        "R@100",
        f"zR@{CUTOFF}",
    )
    return [metric for metric in wanted if any(metric in system.per_image for system in systems)]


def invented_tag(thing: str) -> str:
    return f"Invented: {thing}"


def missed_tag(predicate: str) -> str:
    return f"Missed: {predicate}"


def confusion_tag(true: str, given: str) -> str:
    return f"“{true}” taken for “{given}”"


def ending_tag(word: str) -> str:
    return f"Ends on “{word}”"


def image_table(systems: Sequence[System]) -> Table:
    columns = {
        f"{name} {metric}" if len(systems) > 1 else metric: values
        for name, system in zip(short_names(systems), systems, strict=True)
        for metric, values in system.per_image.items()
    }
    rows: list[list[Cell]] = [
        [
            str(scene.id),
            *(None if np.isnan(values[image]) else Number(values[image]) for values in columns.values()),
        ]
        for image, scene in enumerate(systems[0].predictions)
    ]
    return Table("images", "Each image's scores", ["id", *columns], rows)


def _scores(systems: _Systems, tests: Mapping[str, PairedTest]) -> Section:
    first, *others = systems.values()
    rows = []
    for metric in {metric: None for system in systems.values() for metric in system.overall}:
        row: list[Cell] = [metric]
        for system in systems.values():
            has = metric in system.overall
            row.append(
                Number(system.overall[metric], ".2f", interval(system.resamples[metric])) if has else None
            )
        for other in others:
            both, p = metric in first.overall and metric in other.overall, metric in tests and tests[metric].p
            row += [
                _difference(first, other, metric) if both else None,
                Number(p, ".2g") if isinstance(p, float) else None,
            ]
        rows.append(row)
    header = ["Metric", *systems, *["Difference", "p"] * len(others)]
    text = f"Brackets hold 95% confidence intervals, from {RESAMPLES:,} bootstrap weightings of the images."
    if others:
        text += (
            " The difference is the first system's score minus the second's, and is bold where its paired interval"
            " excludes 0. p is from a two-tailed paired t-test of the images' own scores."
        )
    text += " This covers the choice of images, not that of a training seed."
    text += " For CHAIR, lower is better." * any(system.invented for system in systems.values())
    spreads = [_spread(systems, metric) for metric in ("CIDEr-D", _RECALL)]
    return Section(
        "Scores",
        text,
        [Table("scores", "All metrics", header, rows)],
        list(filter(None, spreads)),
        tables_first=True,
    )


def _difference(first: System, second: System, metric: str) -> Number:
    low, high = first.interval_above(second, metric)
    return Number(
        first.overall[metric] - second.overall[metric], "+.2f", (low, high), bold=low > 0 or high < 0
    )


def _spread(systems: _Systems, metric: str) -> charts.Chart | None:
    values = {
        name: system.per_image[metric] for name, system in systems.items() if metric in system.per_image
    }
    name = f"{metric.lower().replace('@', '')}-by-image"
    if len(values) == 2:
        return charts.differences(name, metric, list(values), np.subtract(*values.values()))
    return charts.histogram(name, metric, *values.values()) if values else None


def _predicates(systems: _Systems, training: _Counts) -> Section:
    hits = max((system.hits for system in systems.values()), key=len)
    true = _Counts(predicate for image in hits.values() for predicate in image["predicates"])
    frequency = training or true
    order = sorted(true, key=lambda predicate: (-frequency[predicate], predicate))
    recalls = {
        name: graphs.group_recalls(system.hits.values(), f"m{_RECALL}") for name, system in systems.items()
    }
    counts = {"In training": training, "True here": true} if training else {"True here": true}
    rows: list[list[Cell]] = [
        [p, *(c[p] for c in counts.values()), *(Number(r[p]) if p in r else None for r in recalls.values())]
        for p in order
    ]
    header = [
        "Predicate",
        *counts,
        *(f"{_RECALL} {name}" if len(systems) > 1 else _RECALL for name in systems),
    ]
    table = Table("recall-by-predicate", "Recall by predicate", header, rows, list(map(missed_tag, order)))
    shown = order[:_MOST_PREDICATES]
    data = (
        shown,
        (next(iter(counts)), [frequency[predicate] for predicate in shown]),
        (_RECALL, {name: [recall.get(p, 0) for p in shown] for name, recall in recalls.items()}),
    )
    figures = [
        charts.recall_and_frequency("recall-by-predicate", *data),
        charts.recall_against_frequency("recall-against-frequency", *data),
    ]
    text = (
        f"Each predicate's {_RECALL}, from the most frequent to the rarest. m{_RECALL} is their mean, in which a "
        "listed predicate that is never true here counts as 0. Choose a predicate to see where it is missed."
    )
    return Section("Predicates", text, [table], figures)


def _confusions(systems: _Systems) -> Section:
    counts = {
        name: collections.Counter(
            pair
            for image, given in system.taken_for.items()
            for pair in zip(system.hits[image]["predicates"], given, strict=True)
        )
        for name, system in systems.items()
    }
    together = sum(counts.values(), collections.Counter())
    wrong = [(true, given) for (true, given), _ in together.most_common() if given and given != true][
        :_MOST_ROWS
    ]
    rows: list[list[Cell]] = [[*pair, *(count[pair] for count in counts.values())] for pair in wrong]
    tags = [confusion_tag(*pair) for pair in wrong]
    table = Table("confusions", "The commonest confusions", ["True", "Taken for", *counts], rows, tags)
    commonest = [
        true for true, _ in _Counts(true for true, _ in together.elements()).most_common(_MOST_CONFUSED)
    ]
    maps = []
    for role, (name, count) in zip(("", "-against"), counts.items(), strict=False):
        cells = np.zeros((len(commonest), len(commonest) + 2))
        columns: dict[str | None, int] = {None: -1, **{true: column for column, true in enumerate(commonest)}}
        for (true, given), times in count.items():
            if true in commonest:
                cells[columns[true], columns.get(given, -2)] += times
        if count:
            maps.append(
                charts.confusions(f"confusions{role}", name, commonest, ["(another)", "(no pair)"], cells)
            )
    text = (
        f"The predicate that the top {CUTOFF} give to each true relation's two objects. With “no pair”, those "
        "objects are not among them at all. A row of a figure sums to 100% of its relations. Recall is a mean "
        "over images, so it differs a little from the diagonal."
    )
    return Section("Confusions", text, [table] if rows else [], maps)


def _invented(systems: _Systems) -> Section:
    invented = {
        name: _Counts(m.object for i in s.invented.values() for m in i) for name, s in systems.items()
    }
    named = {name: _Counts(m.object for i in s.mentioned.values() for m in i) for name, s in systems.items()}
    order = [thing for thing, _ in sum(invented.values(), _Counts()).most_common(_MOST_ROWS)]
    rows: list[list[Cell]] = [
        [thing, *(side[name][thing] for name in systems for side in (invented, named))] for thing in order
    ]
    header = [
        f"{what} by {name}" if len(systems) > 1 else what
        for name in systems
        for what in ("Invented", "Named")
    ]
    table = Table(
        "invented-objects", "Invented objects", ["Object", *header], rows, list(map(invented_tag, order))
    )
    text = (
        "An object is invented if a caption names it, and neither the image's labels nor its references do. "
        "CHAIRs is the percentage of captions with one, and CHAIRi that of all objects named (Rohrbach et al. 2018)."
    )
    if not order:
        return Section("Invented objects", f"{text} There are none.", [], [])
    shown = order[:_MOST_BARS]
    bars = {name: [count[thing] for thing in shown] for name, count in invented.items()}
    chart = charts.bars("invented-objects", "The most often invented objects", "Times invented", shown, bars)
    return Section("Invented objects", text, [table], [chart])


def _wording(systems: _Systems) -> Section:
    captioned = next(system for system in systems.values() if system.captions)
    people = Wording.of([captioned.truths[image].captions[0] for image in captioned.captions])
    sides = {name: system.wording for name, system in systems.items() if system.captions} | {
        _REFERENCES: people
    }
    summaries = [side.summary() for side in sides.values()]
    rows: list[list[Cell]] = [
        [what, *(s[what] if isinstance(s[what], int) else Number(s[what]) for s in summaries)]  # type: ignore[list-item]
        for what in summaries[0]
    ]
    tables = [
        Table("wording", "Length, vocabulary and endings", ["Measure", *sides], rows),
        _uneven_words(sides),
    ]
    endings = [_Counts(filter(None, side.endings)) for side in sides.values()]
    if words := [word for word, _ in sum(endings[:-1], _Counts()).most_common()]:
        rows = [[word, *(count[word] for count in endings)] for word in words]
        tables.append(
            Table("bad-endings", "Bad endings", ["Last word", *sides], rows, list(map(ending_tag, words)))
        )
    figures = [
        charts.lengths("caption-length", {name: side.lengths for name, side in sides.items()}),
        charts.vocabulary("vocabulary", {name: list(side.words.values()) for name, side in sides.items()}),
    ]
    text = (
        "A bad ending is an article or a preposition, as in “a man with a”. Only each image's first reference "
        "counts here, since more captions always hold more words."
    )
    return Section("Wording", text, tables, figures)


def _uneven_words(sides: Mapping[str, Wording]) -> Table:
    """The words whose use differs most between any two sides."""
    counts = [side.words for side in sides.values()]
    gaps = {
        word: max(c[word] for c in counts) - min(c[word] for c in counts) for word in sum(counts, _Counts())
    }
    words = sorted(gaps, key=lambda word: -gaps[word])[:_MOST_ROWS]
    rows: list[list[Cell]] = [[word, *(count[word] for count in counts)] for word in words]
    return Table("word-use", "Words used most unevenly", ["Word", *sides], rows)
