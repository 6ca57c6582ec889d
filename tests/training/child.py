"""`reformer-jax` with a mishap at an exact moment: `python -m tests.training.child MOMENT=MISHAP,... ARGUMENTS`."""

import os
import resource
import signal
import sys
import time

import orbax.checkpoint as ocp

from reformer_jax.cli import main
from reformer_jax.data.dataset import Split
from reformer_jax.inference import evaluation
from reformer_jax.training import checkpoints, loop, monitor, step
from reformer_jax.training.stages import inferred_labels


def fail():
    raise OSError("this host cannot read it")


def lose_terminal():
    """As when ssh drops: nobody reads either stream, and a hangup arrives."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    print("progress", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGHUP)


MISHAPS = {
    "hangup": lose_terminal,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "ctrl-c and hang": lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(3600)),
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    "fail": fail,
    "small batches": lambda: setattr(evaluation, "BATCH_SIZE", 8),
}


def before(owner, name, moment):
    original = getattr(owner, name)

    def watched(*arguments, **options):
        reach(moment(*arguments))
        return original(*arguments, **options)

    setattr(owner, name, watched)


def reach(moment):
    for wanted in [wanted for wanted in plan if moment.endswith(wanted)]:
        MISHAPS[plan.pop(wanted)]()


def note_read(split, indices, *_):
    # Not planning's look at one image, or the sample that standardises features.
    if split.name == "train" and 1 < len(indices) <= 8:
        print(f"read {len(indices)} images", file=sys.stderr, flush=True)
    return ""


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    plan = dict(item.split("=") for item in sys.argv[1].split(",") if item)
    before(monitor.Monitor, "_read", lambda self, number, _: f"step {number} of {self._plan.name}")
    before(loop, "_resume", lambda stage, *_: f"start of {stage.plan.name}")
    before(checkpoints.Checkpoints, "_prune", lambda self: f"saving {self._steps[0]}")
    before(ocp.StandardCheckpointHandler, "restore", lambda *_: "restoring")
    before(step.Trainer, "gradients", lambda *_: "compiling")
    before(inferred_labels, "to_regions", lambda *_: "inferring labels")
    before(os, "replace", lambda _, target: f"writing {target}")
    before(Split, "read", note_read)
    reach("start")
    sys.exit(main(sys.argv[2:]))
