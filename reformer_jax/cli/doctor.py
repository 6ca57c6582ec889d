"""`reformer-jax doctor`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It downloads nothing. The exit status is 1 if a check fails."


def run(args: argparse.Namespace) -> int:
    from reformer_jax.tools.doctor import examine

    failed = False
    for finding in examine():
        print(finding, flush=True)  # If a library crashes the process, the lines so far show where.
        failed |= finding.verdict == "FAILED"
    return int(failed)
