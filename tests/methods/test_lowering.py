"""What the learners really run on the CPU must lower for the other backends too."""

import inspect
import sys

import pytest
from generated import easy_dataset, molecule_rows
from timed import relays

import ugcl_jax as ugcl
from ugcl_jax.graphs.compiling import quick_jit

# On one graph and on links, `analytic` runs on the host alone.
DATA = {
    "graphs": lambda: easy_dataset("graphs"),
    "documents": lambda: easy_dataset("nodes-in-graphs"),
    "molecules": lambda: ugcl.from_smiles(*list(zip(*molecule_rows(), strict=True))[:2]),
    "dynamic": lambda: ugcl.load(relays()),
}


@pytest.fixture
def lowered(monkeypatch):
    """The text for CUDA and TPU of each distinct program, taken just before it runs."""
    texts, jitted_code = {}, quick_jit(abs).__code__

    def spying(call):
        jitted = inspect.getclosurevars(call).nonlocals["compiled"]

        def spy(*arguments):
            name = call.__name__, type(arguments[0])
            if name not in texts:
                traced = jitted().trace(*arguments)
                texts[name] = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
            return call(*arguments)

        return spy

    for module in [each for name, each in sys.modules.items() if name.startswith("ugcl_jax.")]:
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value.__code__ is jitted_code:
                monkeypatch.setattr(module, name, spying(value))
    return texts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "data"), [*(("analytic", data) for data in DATA), ("dyngesn-slda", "dynamic")]
)
def test_the_exact_learners_programs_need_no_cpu_kernel(request, method, data):
    stream = ugcl.make_stream(DATA[data]())
    small = {"random_features": 64} if method == "analytic" else {}
    learner = ugcl.make_learner(method, **stream.problem, **small)
    texts = request.getfixturevalue("lowered")  # Only now are all the modules imported.
    ugcl.run_stream(learner, stream)
    assert texts
    assert not [name for name, text in texts.items() if "cpu_csr" in text or "lapack" in text]
