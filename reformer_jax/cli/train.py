"""`reformer-jax train`."""

import argparse
import logging


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        default="joint",
        metavar="NAME[:PRESET]",
        help="a config file, or joint, reformer, ort or transformer; presets are demo (default), small and paper",
    )
    parser.epilog = "Set any key with --config.KEY=VALUE, as in --config.data.captions=data/coco."
    parser.set_defaults(overrides=[])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--workdir", metavar="DIR", help="a folder or gs:// path (default: runs/CONFIG-PRESET)"
    )
    parser.add_argument(
        "--profile", action="store_true", help="trace steps 11 to 15 of each stage for TensorBoard"
    )
    hosts = parser.add_argument_group("several hosts", "Run the same command on each.")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")
    hosts.add_argument(
        "--detect-cluster", action="store_true", help="ask the TPU slice, Slurm or MPI for all three"
    )


def run(args: argparse.Namespace) -> int:
    from reformer_jax.config_files import load_config, parse_overrides, to_schema

    config = to_schema(load_config(args.config, parse_overrides(args.overrides)))

    from reformer_jax import hosts, runtime
    from reformer_jax.training.run import Run
    from reformer_jax.training.signals import Stopped
    from reformer_jax.training.summary import summary

    runtime.keep_freed_memory()
    hosts.join(args.coordinator, args.processes, args.process_id, args.detect_cluster)
    if not hosts.is_leader():
        logging.getLogger("reformer_jax").setLevel(logging.ERROR)
    training = Run(config, args.workdir, args.profile)
    try:
        results = training.train()
    except Stopped as stopped:
        logging.getLogger(__name__).warning("%s", stopped)
        return stopped.exit_status
    if hosts.is_leader():
        print(summary(training, results))
    return 0
