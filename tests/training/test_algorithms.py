"""`make_algorithm`: batched runs equal single ones, and both equal those of the learner."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from generated import SCENARIOS
from own_parts import Linen
from timed import chats, labelled_chats
from tiny import (
    KEY,
    TINY,
    algorithm,
    assert_both_drivers_agree,
    assert_close,
    data_of,
    form_of,
    items_of,
    learner_for,
    noisy,
    split,
    stream_of,
    whole_run,
    with_targets,
)

import ugcl_jax as ugcl
from ugcl_jax.methods.builtin import STRATEGIES

slow = pytest.mark.slow
SCANNABLE = [name for name in STRATEGIES if name != "cat"]


def lane(tree, number):
    return jax.tree.map(lambda leaf: leaf[number], tree)


@slow
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("method", SCANNABLE)
def test_a_batched_run_equals_the_single_one(method, scenario):
    # Where a student starts as its teacher, the gradient is rounding noise, which Adam scales up.
    optimizer = optax.sgd(0.3) if method in ("lwf", "er-gs") else None
    data = data_of(scenario)
    algo = ugcl.make_algorithm(method, data, optimizer=optimizer, **TINY)
    keys = jax.random.split(KEY)
    hyper = {name: np.float32([value, 0.8 * value]) for name, value in algo.hyper.items()}

    def run(key, hyper):
        state, matrix, info = whole_run(algo, key, data, hyper)
        return state.params, state.buffer, matrix, info

    together, alone = jax.device_get(jax.jit(jax.vmap(run))(keys, hyper)), jax.jit(run)
    for number in range(2):
        own = alone(keys[number], lane(hyper, number))
        assert_close(lane(together, number), own, 1e-3)
    assert np.isfinite(together[2][:, -1]).all()
    assert (together[3]["losses"]["task"][0] != together[3]["losses"]["task"][1]).any()


@pytest.mark.parametrize(
    ("method", "scenario", "settings"),
    [
        ("er-gs-ls", "graphs", {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("er-gs-ls", "nodes", {"depth": 2, "teacher": "own-task"}),
                ("er-gs-ls", "nodes-in-graphs", {"dropout": 0.2}),
                # They order an older node's edges differently, so a second hop samples others.
                ("er", "nodes", {"batching": "sampled", "depth": 2, "fanouts": (2, 20)}),
                ("ewc", "nodes", {}),
                ("gem", "graphs", {}),
                # The drivers hold joint's items in other orders, and so draw other batches.
                ("joint", "nodes-in-graphs", {"batch_size": 64}),
                ("joint", "nodes", {}),
                ("er-gnn", "graphs", {"memory_per_class": 3}),
                ("er-ace", "nodes", {}),
                ("feature-extraction", "graphs", {}),
            ]
        ),
    ],
    ids=str,
)
def test_the_algorithm_equals_the_learner(method, scenario, settings):
    stream = split(noisy(scenario, 144, classes=5), task_sizes=(2, 1, 2))
    assert_both_drivers_agree(method, stream, **settings)


@slow
@pytest.mark.parametrize("metric", ["accuracy", "micro-f1"])
def test_they_agree_on_the_metrics_of_classes(metric):
    assert_both_drivers_agree("finetune", split(noisy("nodes-in-graphs"), metric=metric))


@slow
@pytest.mark.parametrize(
    ("method", "scenario", "names", "metric"),
    [
        ("er", "graphs", ("odd", "third"), "roc-auc"),
        ("joint", "graphs", ("odd", "third"), "macro-accuracy"),
        ("er-gs-ls", "nodes", ("third", "odd"), None),
        ("ewc", "nodes-in-graphs", ("size", "mass"), "rmse"),
    ],
    ids=str,
)
def test_they_agree_on_named_targets(method, scenario, names, metric):
    stream = split(with_targets(noisy(scenario), *names), metric=metric)
    assert_both_drivers_agree(method, stream, class_balance=0.5, batch_size=96)


@slow
def test_they_agree_on_numbers_in_several_tasks():
    dataset = noisy("graphs")
    kinds = np.unique(dataset.labels, return_inverse=True)[1]
    numbers = 50 + kinds + np.random.default_rng(0).random(len(kinds))
    columns = {"labels": numbers, "task": kinds // 2}
    dataset = replace(dataset, **{k: v.astype(str).astype(object) for k, v in columns.items()})
    assert_both_drivers_agree("er", split(dataset, metric="rmse"))


@slow
def test_they_agree_on_blurry_tasks():
    dataset, rng = noisy("graphs", 160), np.random.default_rng(0)
    tasks = np.unique(dataset.labels, return_inverse=True)[1] // 2
    tasks = np.where(rng.random(len(tasks)) < 0.15, 1 - tasks, tasks)
    with pytest.warns(ugcl.UgclWarning, match="blurry"):
        stream = split(replace(dataset, task=tasks.astype(str).astype(object)))
    assert_both_drivers_agree("er-ace", stream)


@slow
@pytest.mark.parametrize("metric", ["average-precision", "roc-auc", None])
def test_they_agree_on_links(metric):
    table = chats(500) if metric else labelled_chats(500)
    stream = ugcl.make_stream(ugcl.load(table), ugcl.StreamOptions(metric=metric))
    assert_both_drivers_agree("er", stream, batch_size=64)


@slow
@pytest.mark.parametrize("edges", ["isolated", "full"])
def test_they_agree_on_the_edges_that_a_task_sees(edges):
    assert_both_drivers_agree("er", split(noisy("nodes"), edges=edges), depth=2)


@slow
@pytest.mark.parametrize(
    ("scenario", "form", "settings"),
    [
        ("graphs", "is_sparse", {}),
        ("nodes", "is_sparse", {"backbone": "sage"}),
        ("nodes", "is_sparse", {"batching": "sampled"}),
        ("graphs", "has_edge_data", {"backbone": "gine"}),
        ("nodes", "has_edge_data", {"backbone": "gine"}),
    ],
    ids=str,
)
def test_they_agree_on_sparse_features_and_those_of_edges(scenario, form, settings):
    assert_both_drivers_agree("er", split(noisy(scenario, **{form: True})), **settings)


@slow
def test_they_agree_on_a_flax_module_whose_optimiser_goes_by_the_steps():
    lengths = set()

    def optimizer(steps):
        lengths.add(steps)
        return optax.sgd(optax.linear_schedule(0.3, 0, steps))

    stream, network = split(noisy("graphs"), task_sizes=(3, 1)), ugcl.from_flax(Linen(), hops=1)
    _, run = assert_both_drivers_agree("er", stream, network=network, optimizer=optimizer)
    assert lengths == {log["steps"] for log in run.log}
    assert len(lengths) == 2


@slow
@pytest.mark.parametrize("opaque", [False, True])
def test_they_agree_on_sharpness_aware_steps(opaque):
    sam = optax.contrib.sam(optax.adam(0.02), optax.sgd(0.05), opaque_mode=opaque)
    _, run = assert_both_drivers_agree("finetune", stream_of("graphs"), optimizer=sam)
    assert run.log[0]["losses"]["task"][-1] < run.log[0]["losses"]["task"][0]


def test_a_line_search_sees_the_steps_own_loss():
    def update(gradient, state, params, *, value, value_fn, **_):
        return jax.tree.map(lambda part: -0.1 * part, gradient), jnp.stack(
            [value, value_fn(params)]
        )

    optimizer = optax.GradientTransformationExtraArgs(lambda params: jnp.zeros(2), update)
    data = data_of("graphs")
    algo = ugcl.make_algorithm("finetune", data, optimizer=optimizer, **TINY)
    state, info = algo.step(algo.init(KEY), data, ugcl.take(data, items_of(data, 0)))
    assert_close(list(state.optimizer), [info["task"]] * 2)


def test_plain_descent_through_max_pooling_gives_both_drivers_the_same_weights():
    """A compiler may round two copies of the states differently; no maximum may lose its slope."""
    state, run = assert_both_drivers_agree(
        "finetune", stream_of("graphs"), optimizer=optax.sgd(0.3)
    )
    assert_close(state.params, run.state.model["params"], 2e-5)


@slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_of_a_stack_of_splits_runs_as_it_would_alone(scenario):
    streams = [stream_of(scenario, seed) for seed in (0, 1)]
    stack, keys = ugcl.on_device(streams), jax.vmap(jax.random.key)(jnp.arange(2))
    by_hand = jax.tree.map(lambda *x: jnp.stack(x), *map(ugcl.on_device, streams))
    assert_close(stack, by_hand, 0)
    algo = ugcl.make_algorithm("er", stack, **TINY)
    _, matrices, info = jax.jit(jax.vmap(partial(whole_run, algo)))(keys, stack)
    for seed, stream in enumerate(streams):
        run = ugcl.run_stream(learner_for("er", stream), stream, seed)
        assert_close(matrices[seed], np.array(run.matrix, float))
        assert_close(info["losses"]["replay"][seed, 1], np.array(run.log[1]["losses"]["replay"]))


@pytest.mark.parametrize("scenario", [pytest.param("graphs", marks=slow), "nodes"])
def test_the_items_of_tasks_to_come_change_nothing(scenario):
    """With them, the head has more outputs and the data other sizes."""
    stream = split(noisy(scenario, 400, classes=40), task_sizes=(2, 38))
    data = ugcl.on_device(stream)
    algo = ugcl.make_algorithm("er", data, **TINY)
    learner = learner_for("er", stream)
    states = (
        algo.learn_task(algo.init(KEY), data, 0)[0],
        learner.learn(learner.init(0), stream.task(0))[0],
    )
    ahead, blind = states[0].params, states[1].model["params"]
    assert len(ahead["head"]["bias"]) > len(blind["head"]["bias"])
    assert_close(ahead["body"], blind["body"])
    assert_close(ahead["head"]["kernel"][:, :2], blind["head"]["kernel"][:, :2])
    assert not ahead["head"]["known"][2:].any()
    assert not ahead["head"]["kernel"][:, 2:].any()


@cache
def over_rates():
    algo, data = algorithm("er"), data_of("graphs")
    return jax.jit(jax.vmap(lambda rate: algo.run(KEY, data, {"learning_rate": rate})))


@slow
def test_a_diverging_run_scores_nan_and_leaves_the_others_alone():
    sound, mixed = (over_rates()(np.float32([0.02, rate, 0.005])) for rate in (0.01, 1e30))
    assert np.isnan(mixed[1]).all()
    assert np.isfinite(sound[:, -1]).all()
    np.testing.assert_array_equal(mixed[::2], sound[::2])
    run = ugcl.run_stream(learner_for("er", stream_of("graphs")), stream_of("graphs"))
    assert_close(sound[0], np.array(run.matrix, float))


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize(
    ("method", "scenario"),
    [
        ("si", "graphs"),
        *(
            pytest.param(method, SCENARIOS[number % 3], marks=slow)
            for number, method in enumerate(SCANNABLE)
            if method != "si"
        ),
    ],
)
def test_no_function_changes_the_states_shapes_or_types(method, scenario, wide):
    with jax.enable_x64(wide):
        data = ugcl.on_device(stream_of(scenario))
        algo = ugcl.make_algorithm(method, data, **TINY)
        state = algo.init(KEY)
        batch = jax.eval_shape(ugcl.take, data, items_of(data, 0)[:4])
        later = [
            jax.eval_shape(algo.step, state, data, batch)[0],
            jax.eval_shape(algo.learn_task, state, data, 0)[0],
        ]
    assert [form_of(each) for each in later] == [form_of(state)] * 2
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(state)} == {4}


@slow
@pytest.mark.parametrize(
    ("method", "scenario", "settings"),
    [
        ("er-gs-ls", "graphs", {"dropout": 0.1}),
        ("gem", "nodes", {"batching": "sampled"}),
        ("twp", "nodes-in-graphs", {}),
    ],
    ids=str,
)
def test_they_agree_with_float64_on(method, scenario, settings):
    with jax.enable_x64(True):
        _, run = assert_both_drivers_agree(method, stream_of(scenario), **settings)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run.state.model)} == {"float32"}


@slow
def test_they_agree_on_named_targets_with_float64_on():
    with jax.enable_x64(True):
        assert_both_drivers_agree("er", split(with_targets(noisy("graphs"), "odd", "third")))


@slow
@pytest.mark.parametrize("method", ["gesn-replay", "cat", "independent"])
def test_the_other_trained_learners_work_with_float64_on(method):
    stream = stream_of("nodes" if method == "cat" else "graphs")
    with jax.enable_x64(True):
        learner = learner_for(method, stream, units=8, condensation_steps=2, epochs=10)
        run = ugcl.run_stream(learner, stream)
    assert run.log[0]["losses"]["task"][-1] < run.log[0]["losses"]["task"][0]
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(run.state.model)} == {4}


def test_what_cannot_be_scanned_or_does_not_fit_is_refused():
    algo, data = algorithm("er"), data_of("graphs")
    stack = ugcl.on_device([stream_of("graphs", seed) for seed in (0, 1)])
    mistakes = {
        "runs on the host": lambda: ugcl.make_algorithm("cat", data_of("nodes")),
        "does not train one network": lambda: ugcl.make_algorithm("independent", data),
        "takes what on_device gives": lambda: ugcl.make_algorithm("er", stream_of("graphs")),
        "outside jit": lambda: jax.jit(partial(ugcl.make_algorithm, "er"))(data),
        "hyper.learning_rat": lambda: algo.run(KEY, data, {"learning_rat": 1.0}),
        "vmap over several": lambda: algo.run(KEY, data, {"learning_rate": np.ones(2)}),
        "a stack of several": lambda: algo.run(KEY, stack),
        "other graphs or tasks": lambda: algo.run(KEY, data_of("nodes")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ugcl.InputError, match=message):
            mistake()
