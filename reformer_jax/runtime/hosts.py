"""Several hosts running the same command: joining them, the little that they tell each other, and leaving."""

import contextlib
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from reformer_jax.errors import UserError
from reformer_jax.runtime import devices, streams

_Result = TypeVar("_Result")
_HEARTBEAT_TIMEOUT_SECONDS = 30
_FAREWELL_SECONDS = 3


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, process_id: int | None, detect: bool
) -> Iterator[None]:
    """Runs a command on several hosts. An error then ends this process, and its absence ends the others.

    Only `detect` lets JAX ask Slurm or a cloud's metadata host.
    """
    if not detect and (coordinator, processes, process_id) == (None, None, None):
        yield
        return
    _join(coordinator, processes, process_id, detect)
    _share_gpus()
    try:
        with streams.native_output_to_stderr():
            if not is_leader():
                logging.getLogger("reformer_jax").setLevel(logging.ERROR)
            yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        leave(2)
    except KeyboardInterrupt:
        leave(130)
    except Exception:
        traceback.print_exc()
        print("error: If a connection broke, another host has ended: its log says why.", file=sys.stderr)
        leave(1)


def _join(coordinator: str | None, processes: int | None, process_id: int | None, detect: bool) -> None:
    if not detect and None in (coordinator, processes, process_id):
        raise UserError(
            "--coordinator, --processes and --process-id go together. Give all three, or --detect-cluster."
        )
    if coordinator is not None and not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"--coordinator {coordinator} lacks a host or a port. Write it as HOST:PORT.")
    if processes is not None and process_id is not None and not 0 <= process_id < processes:
        raise UserError(f"--process-id {process_id} is not one of {processes} processes. Count them from 0.")
    # JAX would swallow SIGTERM as a preemption notice; the training loop saves and exits on it instead.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator if coordinator and coordinator.startswith("127.") else None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise UserError(
            f"No cluster was found ({error}) Give --coordinator, --processes and --process-id."
        ) from None


def _share_gpus() -> None:
    """Processes that see the same GPUs part them. They ask the coordinator, as `gather` would take every GPU."""
    client, me = global_state.client, global_state.process_id
    seen = json.dumps([devices.installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")])
    assert client is not None
    client.key_value_set(f"gpus/{me}", seen)
    everyone = range(global_state.num_processes)
    sharers = [other for other in everyone if client.blocking_key_value_get(f"gpus/{other}", 300_000) == seen]
    devices.take_gpus(sharers.index(me), len(sharers))


def leave(status: int) -> NoReturn:
    """Ends this process now. Python's own exit would wait for threads and for hosts that may never come."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # Its reader may have gone.
            stream.flush()
    # Hosts that all leave at once meet here, so that none takes another's exit for a crash.
    farewell = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    farewell.start()
    farewell.join(_FAREWELL_SECONDS)
    os._exit(status)


def is_leader() -> bool:
    """Whether this is the one host that writes logs and models."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, on every host."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(1 << max(longest.bit_length(), 10))  # Few distinct sizes, so few compilations.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def on_leader(action: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs `action(*arguments)` on one host. All get its JSON result, or all raise its `UserError`."""
    if jax.process_count() == 1:
        return action(*arguments)
    result, problem = None, None
    if is_leader():
        try:
            result = action(*arguments)
        except UserError as error:
            problem = str(error)
    result, problem = gather([result, problem])[0]
    if problem:
        raise UserError(problem)
    return result  # type: ignore[return-value]


def check_alike(settings: Mapping[str, Any]) -> None:
    """Refuses hosts that disagree, which would wait for each other's programs for ever."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(f"This is one of {jax.process_count()} hosts of a slice. Add --detect-cluster.")
    first, *others = gather(settings)
    for host, other in enumerate(others, 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UserError(
                f"Hosts 0 and {host} differ in {', '.join(keys)}. Run the same command, with the same "
                "release and the same data, on every host."
            )
