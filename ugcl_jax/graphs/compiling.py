"""Programs of many small kernels: the compiler options that suit them, and room for more."""

import gc
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax

CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 2}
"""With fewer passes, these programs compile sooner, and run as fast or faster."""

QUICK_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_use_fusion_emitters": False},
    "gpu": {"xla_gpu_autotune_level": 0},
}
"""By backend, what spares compiling time: XLA's older emitters, and untuned matrix products."""

MAPPINGS, MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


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
    """Drop all compiled programs once three quarters of Linux's memory mappings are taken.

    Each kernel on a CPU holds a few, and XLA crashes when none is left.
    """
    if not MOST_MAPPINGS.exists():
        return
    if 4 * MAPPINGS.read_bytes().count(b"\n") > 3 * int(MOST_MAPPINGS.read_bytes()):
        jax.clear_caches()
        gc.collect()


@cache
def _supported_options(optimised: bool) -> dict[str, Any]:
    """Those that this XLA knows; they are not a stable interface."""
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
