"""Several hosts running the same command: joining them, and the little that they tell each other."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from reformer_jax.errors import UserError

_Result = TypeVar("_Result")


def join(coordinator: str | None, processes: int | None, process_id: int | None, detect: bool) -> None:
    """Connects this process to the others. Only `detect` lets JAX ask Slurm or a cloud's metadata host."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    if not detect and not any(given):
        return
    if not detect and not all(given):
        raise UserError(
            "--coordinator, --processes and --process-id go together. Give all three, or --detect-cluster."
        )
    # JAX would swallow SIGTERM as a preemption notice; the training loop saves and exits on it instead.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=coordinator if coordinator and coordinator.startswith("127.") else None,
        heartbeat_timeout_seconds=30,
    )


def is_leader() -> bool:
    """Whether this is the one host that writes logs and models."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, on every host."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(1 << longest.bit_length())  # Few distinct sizes, so few compilations.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def on_leader(action: Callable[[], _Result]) -> _Result:
    """Runs `action` on one host. All get its JSON result, or all raise its `UserError`."""
    if jax.process_count() == 1:
        return action()
    result, problem = None, None
    if is_leader():
        try:
            result = action()
        except UserError as error:
            problem = str(error)
    result, problem = gather([result, problem])[0]
    if problem:
        raise UserError(problem)
    return result  # type: ignore[return-value]
