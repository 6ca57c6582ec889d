"""`reformer-jax score`."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS", help="predictions: a scene file or COCO results")
    add("--references", type=Path, required=True, metavar="F", help="a scene file, or any caption format")
    add("--against", type=Path, metavar="OTHER_RESULTS", help="compare with these by a paired t-test")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add("--no-java", action="store_true", help="leave out METEOR and SPICE, which are slow")
    add("--predicates", type=Path, metavar="F", help="names that mR@K averages over, one a line")
    add("--seen", type=Path, metavar="F", help="a scene file of the training graphs, for zR@K")


def run(args: argparse.Namespace) -> None:
    from reformer_jax.metrics import files, tables

    results = [args.results, args.against] if args.against else [args.results]
    scores, *others = files.score_files(
        results, args.references, java=not args.no_java, predicates=args.predicates, seen=args.seen
    )
    if not others:
        print(json.dumps(scores.overall) if args.json else tables.score_table(scores.overall))
        return
    against, tests = others[0].overall, files.compare(scores, others[0])
    if args.json:
        t_test = {name: test._asdict() for name, test in tests.items()}
        print(json.dumps({**scores.overall, "against": against, "t_test": t_test}))
    else:
        print(tables.comparison_table(scores.overall, against, tests))
