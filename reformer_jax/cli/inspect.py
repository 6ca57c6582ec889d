"""`reformer-jax inspect`."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder that `pack` wrote")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from reformer_jax.data.records import Dataset
    from reformer_jax.data.summary import as_text, summarise

    summary = summarise(Dataset(args.dataset))
    print(json.dumps(summary) if args.json else as_text(summary))
