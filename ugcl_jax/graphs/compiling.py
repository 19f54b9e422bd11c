"""Programs of many small kernels: the compiler options that suit them, and room for more."""

import gc
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax

CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 2}
"""With XLA's older emitters and fewer passes, these programs compile sooner and run as fast."""

MAPPINGS, MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def quick_jit(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Like `jax.jit`, for functions that only the host calls. No global setting changes."""

    @cache
    def compiled() -> Callable[..., Any]:
        return jax.jit(function, compiler_options=_supported_options(), **jit_options)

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
def _supported_options() -> dict[str, Any]:
    """Those of `CPU_OPTIONS` that this XLA knows; they are not a stable interface."""
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda value: value, compiler_options=CPU_OPTIONS).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return CPU_OPTIONS
