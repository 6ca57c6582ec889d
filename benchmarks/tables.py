"""Trains and scores the models of a paper's table, and prints it with the published numbers in brackets.

Finished models are kept, and stopped ones resume. docs/reproducing.md says how to make the data.
"""

import argparse
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import reformer_jax
from benchmarks import common
from benchmarks.published import TABLES, Row, Table, Training
from data_prep import recipe
from reformer_jax.analysis.tables import markdown_table
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.training.run import Run

Scores = Mapping[str, float | None]


def _parser() -> argparse.ArgumentParser:
    parser = common.parser(__doc__, with_settings=True)
    add = parser.add_argument
    add("table", choices=TABLES)
    add("--data", type=Path, default="data", metavar="DIR", help="has the packed sets (default: %(default)s)")
    add("--glove", default="downloads/glove.6B.zip", metavar="F", help="default: %(default)s")
    add("--workdir", type=Path, default="runs/papers", metavar="DIR", help="default: %(default)s")
    add("--no-java", action="store_true", help="leave out METEOR and SPICE")
    add("--commands", action="store_true", help="only print each model's `reformer-jax train` command")
    return parser


@recipe.command(_parser())
def main(args: argparse.Namespace) -> None:
    table = TABLES[args.table]
    trainings = {row.training.name: row.training for row in table.rows}
    configs = {name: load_config(each.config, _settings(each, args)) for name, each in trainings.items()}
    if args.commands:
        print("\n".join(_command(training, args) for training in trainings.values()))
        return
    # Making a run checks it, so a mistake in the last does not wait for days of training.
    runs = [Run(to_schema(config), args.workdir / name) for name, config in configs.items()]
    for run in runs:
        run.train()
    scores: list[Scores] = [_scores(row, args) for row in table.rows]
    if table.p_values:
        scores.append(_p_values(table.rows[0], table.rows[1], args))
    print(markdown(table, scores))


def markdown(table: Table, scores: Sequence[Scores]) -> str:
    """`scores` has an item for each row, then one for any p-values. A score that is missing shows as a dash."""
    columns = table.columns.split()
    rows = [(row.title, row.published, ".1f") for row in table.rows]
    if table.p_values:
        rows.append(("p", table.p_values, ".2g"))
    lines = []
    for (title, published, style), ours in zip(rows, scores, strict=True):
        found = ("-" if (value := ours.get(name)) is None else format(value, style) for name in columns)
        lines.append([title, *(f"{a} ({b})" for a, b in zip(found, published.split(), strict=True))])
    return markdown_table(["", *columns], lines)


def _settings(training: Training, args: argparse.Namespace) -> dict[str, Any]:
    sets = {"data.captions": training.captions, "data.graphs": training.graphs}
    inputs = {key: str(args.data / name) for key, name in sets.items() if name}
    inputs |= {"data.glove": args.glove} if training.glove else {}
    # What makes a row that row comes last, so that no --set turns two rows into one model.
    return inputs | common.settings(args) | dict(training.settings)


def _command(training: Training, args: argparse.Namespace) -> str:
    flags = [f"--config.{key}={value}" for key, value in _settings(training, args).items()]
    folder = args.workdir / training.name
    return shlex.join(["reformer-jax", "train", f"--config={training.config}", f"--workdir={folder}", *flags])


def _predictions(row: Row, args: argparse.Namespace) -> Path:
    beam = f"-beam-{row.beam}" if row.beam else ""
    return args.workdir / row.training.name / f"{row.split}-{row.task or 'captions'}{beam}.jsonl"


def _scores(row: Row, args: argparse.Namespace) -> Scores:
    dataset = args.data / (row.training.graphs if row.task else row.training.captions)
    scores = reformer_jax.load(args.workdir / row.training.name).evaluate(
        dataset, row.split, task=row.task, java=not args.no_java, out=_predictions(row, args), beam=row.beam
    )
    return {name.removeprefix(f"{row.task}/"): value for name, value in scores.items()}


def _p_values(first: Row, second: Row, args: argparse.Namespace) -> Scores:
    ours, theirs = _predictions(second, args), _predictions(first, args)
    references = args.data / first.training.captions
    analysis = reformer_jax.score(ours, references, against=theirs, split=first.split, java=not args.no_java)
    return {name: test.p for name, test in analysis.t_test.items()}


if __name__ == "__main__":
    sys.exit(main())
