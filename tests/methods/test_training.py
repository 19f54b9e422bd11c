from functools import partial

import jax
import numpy as np
import pytest
from generated import QUICK, SCENARIOS, as_jraph, easy_dataset, random_graphs
from steps import arguments, gradient_and_terms, second_task, step_gradient, transformed
from ugcl_jax.methods.gradient.optimizers import optimizer_factory

import ugcl_jax as ugcl
from ugcl_jax.graphs.batching import batches
from ugcl_jax.graphs.spectral import spectral_radius
from ugcl_jax.methods.gradient import step, training
from ugcl_jax.methods.gradient.strategies import importance
from ugcl_jax.models.backbones import inference
from ugcl_jax.models.encoders.random_features import (
    DiffusionFeatures,
    GraphFeatures,
    NeighbourFeatures,
)
from ugcl_jax.models.encoders.reservoir_encoder import ReservoirEncoder


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_fast_step_equals_the_plain_one(scenario):
    """Plain: segment sums, every node in every layer, and the teacher run within the step."""
    sources, flat = second_task(scenario)
    fast, plain = (gradient_and_terms(*arguments(sources, flat, plain)) for plain in (False, True))
    assert (fast[1] > 0).all()
    np.testing.assert_allclose(fast[1], plain[1], rtol=1e-4)
    np.testing.assert_allclose(fast[0], plain[0], atol=1e-4)


@pytest.mark.parametrize("scenario", ["graphs", "nodes"])
def test_second_derivatives_through_the_csr_kernel_equal_the_plain_ones(scenario):
    sources, flat, transform = transformed("twp", scenario)
    transform = transform._replace(held=(*transform.held[:2], np.float32(1)))
    fast, plain = (
        gradient_and_terms(*arguments(sources, flat, plain), transform=transform)[0]
        for plain in (False, True)
    )
    np.testing.assert_allclose(fast, plain, atol=1e-4 * np.abs(plain).max())


def test_a_receptive_field_gives_the_loss_of_the_whole_graph():
    sources, flat = second_task("nodes", class_balance=0)
    branch, task = sources[0].branch, ugcl.make_stream(easy_dataset("nodes")).task(1)
    outputs = branch.network.apply(branch.layout.unflatten(flat), as_jraph(task.graphs), task.index)
    labels = np.searchsorted(sorted(set(easy_dataset("nodes").labels)), task.labels.astype(str))
    expected = float(ugcl.cross_entropy(outputs.logits, labels, outputs.known))
    assert gradient_and_terms(*arguments(sources[:1], flat))[1][0] == pytest.approx(
        expected, rel=1e-5
    )


def test_the_step_gradient_is_that_of_the_published_total_loss():
    sources, flat = second_task("graphs", alpha=None)
    alpha = 30 / (30 + 32)
    weights = np.array([alpha, *((1 - alpha) * np.array([1, 0.3, 0.7]))])
    branches, _, *rest, number = arguments(sources, flat)
    evaluate = jax.jit(lambda flat: step_gradient(step.Step(flat, number, branches, *rest)))
    gradient = np.asarray(evaluate(flat)[0])
    direction = 1e-3 * gradient / np.linalg.norm(gradient)
    ahead, behind = (weights @ np.asarray(evaluate(flat + sign * direction)[1]) for sign in (1, -1))
    assert (ahead - behind) / 2 == pytest.approx(gradient @ direction, rel=2e-2)


def two_tasks(method, scenario, dataset=None, **changes):
    learner = ugcl.make_learner(method, scenario, **QUICK | changes)
    stream = ugcl.make_stream(dataset or easy_dataset(scenario))
    first, first_info = learner.learn(learner.init(0), stream.task(0))
    return first, first_info, *learner.learn(first, stream.task(1))


def test_each_term_is_logged_by_epoch_from_the_second_task_on():
    _, first, _, second = two_tasks("er-gs-ls", "graphs", distil_current=True, epochs=3)
    assert list(first["losses"]) == ["task"]
    names = {"task", "replay", "local", "global", "local-current", "global-current"}
    assert set(second["losses"]) == names
    assert all(len(values) == 3 and max(values) > 0 for values in second["losses"].values())


def test_the_buffers_size_does_not_change_the_number_of_steps():
    assert {two_tasks("er", "graphs", memory=size)[3]["steps"] for size in (0, 10, 1000)} == {50}


def test_for_nodes_the_pooling_head_stays_as_drawn():
    first, _, second, _ = two_tasks("er-gs-ls", "nodes", weight_decay=0.5)
    before, after = (state.model["params"]["body"] for state in (first, second))
    np.testing.assert_array_equal(before["embedding"]["kernel"], after["embedding"]["kernel"])
    assert not np.allclose(before["input_kernel"], after["input_kernel"])


def test_sampled_batches_learn_in_one_shape(monkeypatch):
    shapes = traced_shapes(monkeypatch)
    learner = ugcl.make_learner(
        "er", "nodes", **QUICK | {"batch_size": 6}, batching="sampled", fanouts=(2,)
    )
    run = ugcl.run_stream(learner, ugcl.make_stream(easy_dataset("nodes")))
    assert run.ap > 80
    assert run.log[0]["steps"] == 25 * 4
    assert len(shapes) == 2


def traced_shapes(monkeypatch):
    shapes, run_steps = set(), training.run_steps

    def spy(branches, rule, *rest):
        shapes.add((branches, str(jax.tree.map(np.shape, rest))))
        return run_steps(branches, rule, *rest)

    monkeypatch.setattr(training, "run_steps", spy)
    return shapes


def test_a_long_stream_is_traced_a_bounded_number_of_times():
    traces = []

    def counted(student, teacher, batch, key):
        traces.append(student.logits.shape)
        return student.logits.sum() * 0

    settings = ugcl.Settings(**QUICK | {"epochs": 1})
    learner = ugcl.trained(settings, ugcl.replay_strategy(settings, ugcl.Term("count", counted)))
    dataset = easy_dataset("graphs", classes=tuple(map(str, range(40))), each=5)
    assert len(ugcl.run_stream(learner, ugcl.make_stream(dataset)).matrix) == 20
    # The first is the check before training, which compiles nothing.
    assert traces == [(8, 32), (8, 32), (8, 64)]


def test_a_loss_that_turns_non_finite_stops_the_run_and_says_where():
    settings = ugcl.Settings(**QUICK)
    broken = ugcl.Term("broken", lambda student, *_: student.logits.sum() * np.nan)
    learner = ugcl.trained(settings, ugcl.replay_strategy(settings, broken))
    with pytest.raises(
        ugcl.TrainingError, match=r"task 2: the broken loss became nan in epoch 1 \(step 1\)"
    ):
        ugcl.run_stream(learner, ugcl.make_stream(easy_dataset("graphs")))


@pytest.mark.parametrize("method", ["er-gs-ls", "gesn-slda", "analytic"])
def test_empty_edgeless_and_one_node_graphs_work(method):
    sizes = np.tile([0, 1, 3], 8)
    labels = np.repeat(list("abcd"), 6)
    features = np.repeat(np.eye(4)[np.arange(24) // 6], sizes, axis=0)
    dataset = ugcl.from_arrays(
        np.zeros((0, 2), int), features, labels, sizes=sizes, scenario="graphs"
    )
    learner, state = ugcl.make_learner(method, **QUICK), two_tasks(method, "graphs", dataset)[2]
    scores = learner.score(state, dataset.items())
    assert np.isfinite(scores).all()
    assert (np.array(state.classes)[scores.argmax(axis=1)] == labels)[sizes > 0].mean() > 0.8


def lowered_programs():
    plain = [(*second_task(scenario), None) for scenario in SCENARIOS]
    for sources, flat, transform in (transformed("gem"), transformed("twp"), *plain):
        branches, flat, contexts, inputs, count = arguments(sources, flat)
        rules = (step.CompiledRule(transform.rule, transform.names, 1),) if transform else ()
        names = [t for s in branches if not s.batches for t in s.terms] + [
            n for r in rules for n in r.names
        ]
        optimizer = optimizer_factory(ugcl.Settings())(
            branches[0].layout, branches[0].layout.unflatten(np.asarray(flat)), 1
        )
        update = step.Update(1.0, (transform.held,) if transform else (), optimizer, flat != 0)
        carry, log = (flat, optimizer().init(flat)), np.zeros((1, len(names)), "f")
        rest = carry, log, update, contexts, inputs, np.arange(2, dtype="i")
        yield partial(step.run_steps.__wrapped__, branches, rules), rest
    graphs = random_graphs([5, 6], width=7)
    ((_, (graph, plan, _)),) = batches(graphs)
    network, params = branches[0].network, branches[0].layout.unflatten(flat)
    yield lambda *rest: inference._apply.__wrapped__(network, *rest), (params, graph, plan)
    for measure in (importance.fisher, importance.output_sensitivity):
        add_up = partial(importance._add_up.__wrapped__, measure, network, branches[0].unit)
        yield add_up, (params, inputs[1]._replace(taught=None), count, params)
    yield spectral_radius, (graph, plan)
    reservoir = ReservoirEncoder(ugcl.Reservoir(8), own_radius=True)
    for encoder in (reservoir, GraphFeatures(8), DiffusionFeatures(8), NeighbourFeatures(8)):
        yield encoder.apply, (encoder.fit(jax.random.key(0), graphs), graph, plan)


def test_every_jitted_program_lowers_for_each_backend_with_its_own_kernel():
    for function, inputs in lowered_programs():
        leaves, structure = jax.tree.flatten(inputs)

        @jax.jit
        def flat(*leaves, function=function, structure=structure):
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        for platform in ("cpu", "cuda", "tpu"):
            allowed = [jax.export.DisabledSafetyCheck.custom_call("cpu_csr_sparse_dense_ffi")]
            text = jax.export.export(flat, platforms=[platform], disabled_checks=allowed)(
                *leaves
            ).mlir_module()
            assert ("cpu_csr_sparse_dense" in text) == (platform == "cpu")
            assert "cusparse" not in text
            assert platform == "cpu" or "bcsr_dot_general" not in text
