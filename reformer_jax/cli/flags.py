"""The flags that several commands share: config keys, decoding and hosts."""

import argparse
import contextlib
import dataclasses
from typing import Any

from reformer_jax.config import DEFAULTS, unknown_key
from reformer_jax.errors import UserError
from reformer_jax.inference.decoding import Decoding

PREFIX = "--config."


def values(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        default="joint",
        metavar="NAME[:PRESET]",
        help="a config file, or joint, reformer, ort or transformer; presets are demo (default), small and paper",
    )
    add_config_keys(parser)


def add_config_keys(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Set any key with {PREFIX}KEY=VALUE, as in {PREFIX}data.captions=data/coco."
    for key in DEFAULTS:
        parser.add_argument(PREFIX + key, nargs="?", const="True", help=argparse.SUPPRESS)


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    from reformer_jax.config_files import parse_value

    given = {key: getattr(args, f"config.{key}") for key in DEFAULTS}
    return {key: parse_value(key, text) for key, text in given.items() if text is not None}


def unknown_flag(argument: str) -> UserError:
    flag = argument.partition("=")[0]
    if flag.startswith(PREFIX):
        return unknown_key(flag.removeprefix(PREFIX))
    return UserError(f"Unknown argument {flag}. Settings are written {PREFIX}KEY=VALUE; see --help.")


def add_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--code", action="append", default=[], metavar="F.py", help="run this file for a model's own classes"
    )


def add_precision(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--precision", choices=("auto", "float32", "bfloat16"), default="auto", help=about)


def add_decoding(parser: argparse.ArgumentParser, batch_size: int) -> None:
    add_code(parser)
    parser.add_argument("--batch-size", type=int, default=batch_size, metavar="N")
    add_precision(parser, "auto is what the chip is quick at: bfloat16, or int8 for photographs on some CPUs")
    group = parser.add_argument_group("decoding")
    for field in dataclasses.fields(Decoding):
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, default=field.default, **field.metadata["flag"])


def decoding(args: argparse.Namespace) -> Any:
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(Decoding)}


def add_cluster(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--process-id", type=int, metavar="I", help="which one this is, from 0")
    group.add_argument(
        "--detect-cluster", action="store_true", help="ask the TPU slice, Slurm or MPI for all three"
    )


def in_cluster(args: argparse.Namespace) -> bool:
    return bool(args.coordinator or args.detect_cluster)


def joined(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    from reformer_jax.runtime import hosts

    return hosts.joined(args.coordinator, args.processes, args.process_id, args.detect_cluster)
