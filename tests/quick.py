"""Shortens the tests' time, most of which is tracing and compiling. Import it before NumPy."""

import gc
import os
from importlib.metadata import version

# Two workers share two cores, so threads that spin while they wait only take time from the other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if version("jaxlib").startswith("0.10."):  # A flag that XLA does not know ends the process.
    os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


def compile_quickly():
    """For this process only: commands that the tests start compile as they do for users."""
    import jax

    import ugcl_jax.api  # noqa: F401
    from ugcl_jax.graphs import compiling
    from ugcl_jax.models.readouts import kernels

    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    compiling.CPU_OPTIONS["xla_backend_optimization_level"] = 0
    # This one program is compiled seldom and runs long.
    optimised = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    kernels._compared = jax.jit(
        kernels._compared.__wrapped__, static_argnums=0, compiler_options=optimised
    )
    gc.freeze()
    gc.set_threshold(100_000)
