"""A long search compiles more kernels than Linux lets a process map."""

import jax
import numpy as np

import ugcl_jax as ugcl
from ugcl_jax import runtime


def test_the_task_loop_frees_compiled_programs_only_when_they_are_too_many(monkeypatch):
    cleared, step = [], runtime.quick_jit(lambda values: values + 1)
    step(np.ones(3))
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    chains = ["C" * length + end for end in "ON" for length in range(1, 11)]
    stream = ugcl.make_stream(ugcl.from_smiles(chains, [chain[-1] for chain in chains]))
    for most in (10**9, 0):
        monkeypatch.setattr(runtime, "MOST_KERNELS", most)
        ugcl.run_stream(ugcl.make_learner("majority"), stream)
        assert bool(cleared) == (not most and jax.default_backend() == "cpu")
