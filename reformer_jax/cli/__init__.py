"""The `reformer-jax` command.

Each command is two functions, `NAME_flags(parser)` and `run_NAME(args)`. The second imports the library,
so that `--help` answers at once.
"""

import argparse
import atexit
import contextlib
import gc
import logging
import os
import re
import sys
from collections.abc import Sequence

from tqdm.contrib.logging import logging_redirect_tqdm

from reformer_jax import __version__
from reformer_jax.cli import data, flags, models, training
from reformer_jax.errors import UserError
from reformer_jax.runtime import streams

_COMMANDS = {
    "predict": (models, "caption photographs or regions, and draw their scene graphs"),
    "finetune": (training, "teach a model your captions, from a folder of photographs"),
    "train": (training, "train a model, or resume training"),
    "evaluate": (models, "score a model on a packed data set"),
    "ablate": (training, "train variants of a config over several seeds, and compare them"),
    "score": (models, "score saved results against references"),
    "pack": (data, "join regions, captions and graphs into a data set"),
    "inspect": (data, "describe a packed data set"),
    "extract": (data, "detect regions and features in photographs"),
    "import": (models, "turn a PyTorch checkpoint of a peer into a model folder"),
    "upload": (models, "share a model folder on the Hugging Face Hub"),
    "compile": (training, "compile every step for TPUs or GPUs that are not here"),
    "doctor": (training, "check this installation, and print what a bug report needs"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    argv = [_expanded(argument) for argument in (sys.argv[1:] if argv is None else argv)]
    parser = argparse.ArgumentParser(
        prog="reformer-jax", description="Captions and scene graphs from one model."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        getattr(module, f"{name}_flags")(command)
        command.set_defaults(run=getattr(module, f"run_{name}"))
    args, unknown = parser.parse_known_args(argv)
    if unknown and not hasattr(args, "config"):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    gc.set_threshold(50_000)  # Tracing makes many objects that live on, and each collection walks them all.
    atexit.register(gc.freeze)  # Nor need the last one.
    if args.run not in (training.run_train, training.run_ablate):
        # JAX would reserve 75% of each GPU, which fails beside a training run.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with streams.forgiving_stderr(), streams.results_to(sys.stdout), _log_to_stderr():
        try:
            if unknown:
                raise flags.unknown_flag(unknown[0])
            return args.run(args) or 0
        except BrokenPipeError:  # As under `| head`.
            return 141
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130


def _expanded(argument: str) -> str:
    """A shell leaves the tilde of --flag=~/path alone."""
    return re.sub(r"(?<==)~(?=/)", lambda _: os.path.expanduser("~"), argument, count=1)


def _log_to_stderr() -> contextlib.AbstractContextManager[None]:
    logger = logging.getLogger("reformer_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs the traceback of each error it raises.
    return logging_redirect_tqdm([logger])
