"""The process-wide settings that only the command line may change."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

from ugcl_jax.cli.compilation_cache import cache_compilations
from ugcl_jax.errors import InputError
from ugcl_jax.estimator.cluster import Peers, peers_of

CLUSTER_VARIABLES = "UGCL_COORDINATOR", "UGCL_PROCESSES", "UGCL_PROCESS_ID"
DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
HEARTBEAT_SECONDS = 100
"""After so long without a sign of life from one process, JAX ends all the others."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def make_deterministic() -> None:
    """Have a GPU add in a fixed order, and not tune kernels by timing them. Call before `start`."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISTIC}".strip()


def start(device: str | None = None, distributed: bool = False, trains: bool = False) -> None:
    """Set JAX up before its first use, for a command that mostly `trains`, or else reads files.

    Raises:
        InputError: there is no such `device`, or the cluster cannot be joined.
    """
    _keep_freed_memory(in_each_thread=trains)
    cache_compilations()
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if distributed:
        _join_cluster()
    if device is not None and jax.default_backend() != device:
        extra = "tpu" if device == "tpu" else "cuda12 or cuda13"
        raise InputError(
            f"--device {device}: JAX finds no {device.upper()} here, only "
            f"{jax.default_backend()}; install the extra {extra}, or leave out --device"
        )


@contextlib.contextmanager
def started(distributed: bool) -> Iterator[Peers]:
    """`start`, for a command whose processes each have their own data, and all end alike."""
    start(distributed=distributed)
    peers = peers_of(distributed)
    with peers.together():
        # A process takes its share by the paths' places, so other lists would drop or repeat some.
        peers.agree(sys.argv[1:], "--distributed: give every process the same arguments")
        yield peers


def _join_cluster() -> None:
    coordinator, processes, process_id = given = [os.environ.get(n, "") for n in CLUSTER_VARIABLES]
    explicit: dict[str, Any] = {}
    if any(given):
        if not (coordinator and processes.isdecimal() and process_id.isdecimal()):
            raise InputError(
                f"--distributed: set all of {', '.join(CLUSTER_VARIABLES)} (host:port and two "
                "numbers), or none of them to detect the cluster"
            )
        is_loopback = coordinator.startswith(("127.", "localhost:", "[::1]"))
        explicit = {
            "coordinator_address": coordinator,
            "num_processes": int(processes),
            "process_id": int(process_id),
            "coordinator_bind_address": coordinator if is_loopback else None,
            "cluster_detection_method": "deactivate",
        }
    # A program records its call stack, which differs in the process that prints. In JAX 0.12, the
    # CPU's collectives of programs that differ at all wait on each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # That service would swallow the SIGTERM with which a scheduler or a user ends the job.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **explicit)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"--distributed: no cluster could be joined ({error}); "
            f"outside Slurm, MPI and TPU pods, set {', '.join(CLUSTER_VARIABLES)}"
        ) from None


def _keep_freed_memory(in_each_thread: bool) -> None:
    """glibc hands large blocks back to the system, which must clear them again for every batch."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            tune = ctypes.CDLL(None).mallopt
            tune(_M_MMAP_THRESHOLD, 32 * 2**20)
            tune(_M_TRIM_THRESHOLD, 256 * 2**20)
            # Threads that share an arena keep less, but wait for each other in small steps.
            if not in_each_thread:
                tune(_M_ARENA_MAX, 2)
