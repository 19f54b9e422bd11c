"""What JAX runs on, and how: memory, cores, threads and compiler options.

Most programs here have many small kernels, so they are compiled with fewer passes than XLA's
default.
"""

import gc
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, wraps
from itertools import chain, islice
from typing import Any

import jax
from jax.extend.backend import get_backend

CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}
"""With fewer passes, these programs compile sooner, and run as fast. Wide vectors speed them up."""

QUICK_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_use_fusion_emitters": False},
    "gpu": {"xla_gpu_autotune_level": 0},
}
"""By backend, what spares compiling time: XLA's older emitters, and untuned matrix products."""

MOST_KERNELS = 20_000
"""On a CPU each holds about two of the 65,530 memory mappings that Linux allows a process."""

_SHORTAGE = re.compile(r"RESOURCE_EXHAUSTED|[Oo]ut of memory|std::bad_alloc")


def memory_shortage(error: BaseException) -> str | None:
    """The first line of `error` if the host or a device ran out of memory; otherwise None."""
    line = str(error).partition("\n")[0]
    # XLA has no type for it, and JAX passes its error on as either of these.
    is_xla = type(error) in (jax.errors.JaxRuntimeError, ValueError) and _SHORTAGE.search(line)
    return line if is_xla or isinstance(error, MemoryError) else None


def device_memory() -> int | None:
    """The bytes that JAX may use on an accelerator; None for a CPU, which has the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(work: Callable[[Any], Any], jobs: Iterable[Any], workers: int) -> Iterator[Any]:
    """`map(work, jobs)` in threads, under the caller's JAX settings and a few jobs ahead."""
    jobs = iter(jobs)
    if len(first := list(islice(jobs, 2))) < 2:
        yield from map(work, first)
        return
    device, is_wide = jax.config.jax_default_device, jax.config.jax_enable_x64  # type: ignore[attr-defined, unused-ignore]

    def as_the_caller(job: Any) -> Any:
        with jax.default_device(device), jax.enable_x64(is_wide):
            return work(job)

    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for job in chain(first, jobs):
            pending.append(pool.submit(as_the_caller, job))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        yield from map(Future.result, pending)


def quick_jit(
    function: Callable[..., Any], optimised: bool = False, **jit_options: Any
) -> Callable[..., Any]:
    """Like `jax.jit`, for functions that only the host calls. No global setting changes.

    One that is `optimised` compiles for twice as long, and runs about a quarter faster on a CPU.
    """

    @cache
    def compiled() -> Callable[..., Any]:
        return jax.jit(function, compiler_options=_supported_options(optimised), **jit_options)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return compiled()(*arguments)

    return call


def make_room_to_compile() -> None:
    """Drop all compiled programs once they have `MOST_KERNELS`, as XLA crashes without mappings."""
    backend = get_backend()
    if backend.platform == "cpu" and _kernels(len(backend.live_executables())) > MOST_KERNELS:
        jax.clear_caches()
        gc.collect()


@lru_cache(maxsize=1)
def _kernels(programs: int) -> int:
    """The number of live kernels, counted again only when that of the `programs` changes."""
    modules = (module for each in get_backend().live_executables() for module in each.hlo_modules())
    return sum(len(module.computations()) for module in modules)


@cache
def _supported_options(optimised: bool) -> dict[str, Any]:
    """The compiler options that this XLA knows; they are not a stable interface."""
    backend = jax.default_backend()
    options = CPU_OPTIONS if backend == "cpu" else {}
    options = options if optimised else options | QUICK_OPTIONS.get(backend, {})
    return {key: value for key, value in options.items() if _is_known(key, value)}


def _is_known(key: str, value: Any) -> bool:
    try:
        jax.jit(lambda number: number, compiler_options={key: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
