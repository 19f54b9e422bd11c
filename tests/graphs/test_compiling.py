"""A long search compiles more kernels than Linux lets a process map."""

import subprocess
import sys

import pytest

from ugcl_jax.graphs import compiling

SCRIPT = """
import sys
from pathlib import Path
import jax, numpy as np
import ugcl_jax as ugcl
from ugcl_jax.graphs import compiling

def mappings():
    return compiling.MAPPINGS.read_text().count("\\n")

chains = ["C" * length + end for end in "ON" for length in range(1, 11)]
stream = ugcl.make_stream(ugcl.from_smiles(chains, [chain[-1] for chain in chains]))
step = compiling.quick_jit(lambda values: jax.numpy.tanh(values) + 1)
for size in range(2, 42):
    step(np.ones(size))
compiling.MOST_MAPPINGS = Path(sys.argv[1])
for limit in (2 * mappings(), mappings()):
    compiling.MOST_MAPPINGS.write_text(f"{limit}\\n")
    before = mappings()
    ugcl.run_stream(ugcl.make_learner("majority"), stream)
    print(before - mappings())
"""


@pytest.mark.skipif(not compiling.MOST_MAPPINGS.exists(), reason="only Linux limits the mappings")
def test_the_task_loop_frees_compiled_programs_only_when_mappings_run_out(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    # In a process of its own, so that the other tests keep their programs.
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "limit"], text=True)
    with_room, without = map(int, output.split())
    assert with_room < 40 <= without
