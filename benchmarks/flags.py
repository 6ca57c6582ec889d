"""The flag that several benchmarks share."""

import argparse
from typing import Any

from reformer_jax.config_files import parse_value


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="config keys for every model",
    )


def settings(args: argparse.Namespace) -> dict[str, Any]:
    return {key: parse_value(key, text) for key, _, text in (pair.partition("=") for pair in args.set)}
