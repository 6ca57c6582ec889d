"""The commands that train, and that check a machine for it."""

import argparse
import json
import logging
import signal

from reformer_jax.cli import flags


def train_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument(
        "--workdir", metavar="DIR", help="a folder or gs:// path (default: runs/CONFIG-PRESET)"
    )
    parser.add_argument(
        "--profile", action="store_true", help="trace steps 11 to 15 of each stage for TensorBoard"
    )
    flags.add_cluster(parser)


def run_train(args: argparse.Namespace) -> None:
    # Until training listens for signals there is nothing to save, and Python would hear Ctrl-C only after
    # an import or a wait for other hosts.
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _train(args)
    finally:
        signal.signal(signal.SIGINT, before)


def _train(args: argparse.Namespace) -> None:
    from reformer_jax.config_files import load_config, to_schema

    config = to_schema(load_config(args.config, flags.overrides(args)))

    from reformer_jax.runtime import devices, hosts
    from reformer_jax.runtime.signals import Stopped
    from reformer_jax.tools.run_summary import summary
    from reformer_jax.training.run import Run

    devices.keep_freed_memory(flags.in_cluster(args))
    with flags.joined(args):
        training = Run(config, args.workdir, args.profile)
        try:
            results = training.train()
        except Stopped as stopped:
            logging.getLogger(__name__).warning("%s", stopped)
            hosts.leave(stopped.exit_status)
        if hosts.is_leader():
            print(summary(training, results))


def finetune_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", metavar="PHOTOS", help="a folder of photographs")
    add("--captions", required=True, metavar="F", help="their captions, in any format that `pack` reads")
    add("--workdir", default="runs/finetuned", metavar="DIR", help="default: %(default)s")
    add("--model", help="the model to start from (default: the shipped one)")
    add("--hold-out", type=float, default=0.15, metavar="SHARE", help="to compare on (default: %(default)s)")
    add("--skip-bad", action="store_true", help="leave out bad rows and photographs, and list them")
    flags.add_config_keys(parser)


def run_finetune(args: argparse.Namespace) -> None:
    from reformer_jax.runtime import devices
    from reformer_jax.tools.finetune import finetune

    devices.keep_freed_memory()
    options = flags.values(args, "model", "hold_out", "skip_bad")
    print(finetune(args.photos, args.captions, args.workdir, **options, overrides=flags.overrides(args)))


def ablate_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument(
        "--variants",
        nargs="+",
        required=True,
        metavar="V",
        help="base, no-box-attention, last-layer, no-relation-loss, frozen-encoder, 2-layers to 6-layers, "
        "ordered-size, ordered-left-to-right, ordered-top-to-bottom, or KEY=VALUE; join several with commas",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    parser.add_argument("--workdir", default="runs/ablation", metavar="DIR", help="default: %(default)s")


def run_ablate(args: argparse.Namespace) -> None:
    from reformer_jax.tools.ablation import ablate, table

    print(table(ablate(args.config, flags.overrides(args), args.variants, args.seeds, args.workdir)))


def compile_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument(
        "--topology", required=True, metavar="CHIP:SHAPE", help="such as v5e:4x4, v4:2x2x2 or h100:1x8"
    )
    parser.add_argument("--hlo", metavar="DIR", help="also write what the compiler made to this folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_compile(args: argparse.Namespace) -> None:
    from reformer_jax.config_files import load_config, to_schema
    from reformer_jax.tools.compile import compile_for, cost_table

    config = to_schema(load_config(args.config, flags.overrides(args)))
    report = compile_for(config, args.topology, args.hlo)
    print(json.dumps(report) if args.json else cost_table(report))


def doctor_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It downloads nothing. The exit status is 1 if a check fails."


def run_doctor(args: argparse.Namespace) -> int:
    from reformer_jax.tools.doctor import examine

    failed = False
    for finding in examine():
        print(finding, flush=True)  # If a library crashes the process, the lines so far show where.
        failed |= finding.verdict == "FAILED"
    return int(failed)
