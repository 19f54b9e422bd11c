"""What the learners really run on the CPU must lower for the other backends too."""

import gc
import inspect
from types import FunctionType

import jax
import pytest
from generated import CLASSES, QUICK, SCENARIOS, easy_dataset, molecule_rows, random_graphs
from timed import relays

import ugcl_jax as ugcl
from ugcl_jax.exact import kernels
from ugcl_jax.exact.tiles import program
from ugcl_jax.graphs.batching import batches
from ugcl_jax.models.random_features import (
    PooledFeatures,
    SurroundingFeatures,
)
from ugcl_jax.models.reservoir_encoder import ReservoirEncoder
from ugcl_jax.runtime import quick_jit

# On one graph and on links, `analytic` runs on the host alone.
DATA = {
    "graphs": lambda: easy_dataset("graphs"),
    "documents": lambda: easy_dataset("nodes-in-graphs"),
    "molecules": lambda: ugcl.from_smiles(*list(zip(*molecule_rows(), strict=True))[:2]),
    "dynamic": lambda: ugcl.load(relays()),
}


def text_for_accelerators(jitted, *arguments):
    return jitted.trace(*arguments).lower(lowering_platforms=("cuda", "tpu")).as_text()


def assert_portable(texts):
    """`texts` are those of programs, by name."""
    assert texts
    calls = "cpu_csr", "lapack", "cusparse", "bcsr_dot_general"
    assert not [(name, k) for name, text in texts.items() for k in calls if k in text]


@pytest.fixture
def lowered(monkeypatch):
    """The text for CUDA and TPU of each distinct program, taken just before it runs."""
    texts, jitted_code = {}, quick_jit(abs).__code__
    # The tests' own version of this program is a plain `jax.jit`.
    monkeypatch.setitem(kernels._KERNELS, "tanimoto", program(kernels._tanimoto, fetch=False))

    def spying(call, jitted):
        def spy(*arguments):
            first = arguments[0]
            named = inspect.unwrap(first if inspect.isfunction(first) else call)
            name = named.__name__, named.__code__, type(first)  # Lambdas share a name.
            if name not in texts:
                texts[name] = text_for_accelerators(jitted(), *arguments)
            return jitted()(*arguments)

        return lambda: spy

    gc.unfreeze()  # Frozen objects are not listed.
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    gc.freeze()
    for call in functions:
        if call.__code__ is jitted_code:
            (cell,) = call.__closure__
            monkeypatch.setattr(cell, "cell_contents", spying(call, cell.cell_contents))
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
    assert_portable(texts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "methods"),
    [("graphs", ("gem", "twp")), ("nodes", ("ewc",)), ("nodes-in-graphs", ("mas",))],
)
def test_the_trained_learners_programs_need_no_cpu_kernel(scenario, methods, lowered):
    settings = ugcl.Settings(scenario=scenario, **QUICK)
    strategy = ugcl.chain(*(ugcl.make_strategy(name, settings) for name in ("er-gs-ls", *methods)))
    stream = ugcl.make_stream(easy_dataset(scenario, CLASSES[:4]))
    ugcl.run_stream(ugcl.trained(settings, strategy), stream)
    names = {name for name, *_ in lowered}
    assert names >= {"tabulate_teachers", "run_steps", "end_hooks"}
    assert ("_embed", ugcl.Network) in {(name, kind) for name, _, kind in lowered}
    assert_portable(lowered)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_pure_task_needs_no_cpu_kernel(scenario):
    data = ugcl.on_device(ugcl.make_stream(easy_dataset(scenario, CLASSES[:4])))
    algo = ugcl.make_algorithm("er-gs-ls", data, **QUICK)
    state = algo.init(jax.random.key(0))
    assert_portable({"learn_task": text_for_accelerators(algo.learn_task, state, data, 0)})


def test_a_cpu_alone_gets_the_csr_kernel():
    graphs = random_graphs([5, 6], width=7)
    ((_, (graph, plan, _)),) = batches(graphs)
    network, reservoir = ugcl.Network(width=8), ReservoirEncoder(ugcl.Reservoir(8), own_radius=True)
    params = network.init(jax.random.key(0), 7)
    programs = {
        "network": (network.apply, params, graph, None, plan),
        "radius": (ugcl.spectral_radius, graph, plan),
    }
    for encoder in (reservoir, PooledFeatures(8), SurroundingFeatures(8)):
        params = encoder.fit(jax.random.key(0), graphs) | {"ranges": None}
        programs[encoder] = encoder.apply, params, graph, plan
    for name, (function, *arguments) in programs.items():
        traced = jax.jit(function).trace(*arguments)
        assert "cpu_csr_sparse_dense" in traced.lower(lowering_platforms=("cpu",)).as_text()
        assert_portable({name: text_for_accelerators(jax.jit(function), *arguments)})
