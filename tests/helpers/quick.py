"""Shortens the tests' time, most of which is tracing and compiling. Import it before NumPy."""

import gc
import os
import runpy
from importlib.metadata import version

# Two workers share two cores, so threads that spin while they wait only take time from the other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if version("jaxlib").startswith("0.10."):  # A flag that XLA does not know ends the process.
    os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


def compile_quickly():
    """For this process only: commands that the tests start compile as they do for users."""
    import jax

    import ugcl_jax.api  # noqa: F401
    from ugcl_jax import runtime
    from ugcl_jax.exact import kernels
    from ugcl_jax.exact.tiles import is_tracing

    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    runtime.CPU_OPTIONS["xla_backend_optimization_level"] = 0
    # This one program is compiled seldom and runs long.
    optimised = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    fast, plain = jax.jit(kernels._tanimoto, compiler_options=optimised), kernels._tanimoto
    kernels._KERNELS["tanimoto"] = lambda *given: (plain if is_tracing(given) else fast)(*given)
    gc.freeze()
    gc.set_threshold(100_000)


if __name__ == "__main__":
    compile_quickly()
    runpy.run_module("ugcl_jax.cli")
