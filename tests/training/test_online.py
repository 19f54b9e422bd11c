"""Online streams: each batch is seen once, and nothing follows from where tasks end."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import optax
import pytest
from generated import SCENARIOS
from tiny import assert_close, noisy, split, with_targets

import ugcl_jax as ugcl
from ugcl_jax.experiments import online as driver
from ugcl_jax.experiments.algorithms import on_host
from ugcl_jax.experiments.loop import Run, run_tasks
from ugcl_jax.graphs.arrays import bits_of
from ugcl_jax.graphs.sampling import in_degrees
from ugcl_jax.methods.builtin import STRATEGIES
from ugcl_jax.models.scaler import fit_scaler, masked_scaler
from ugcl_jax.storage import files
from ugcl_jax.training.online import (
    POINTS,
    arrivals_of,
    node_batches,
    reservoir,
    stops_of,
    units_of,
    without_tasks,
)

slow = pytest.mark.slow
SMALL = {"width": 6, "depth": 1, "learning_rate": 0.02, "class_balance": 0.0}
REPLAY = SMALL | {"memory": 10, "replay_size": 4}
SEED = 3


@cache
def stream_of(scenario, online=5, **options):
    return split(noisy(scenario), online=2 if scenario == "nodes-in-graphs" else online, **options)


@cache
def runs_of(scenario, method="er", **settings):
    """The run after each task."""
    runs, learner = [], ugcl.make_learner(method, scenario, **settings)
    ugcl.run_stream(learner, stream_of(scenario), SEED, callback=runs.append)
    return learner, runs


def with_other_boundaries(stream):
    """One task for each of three pieces of the order in which the stream's items come."""
    data = on_host(stream)
    order = arrivals_of(data, bits_of(SEED)).order
    places = np.full(len(order), len(order))
    places[order[order >= 0]] = np.arange((order >= 0).sum())
    places = places[data.owners] if data.item_of is not None else places
    stages = np.searchsorted([3, 11], places, side="right")
    stages = np.where(stream.parts == "train", stages, np.arange(len(stages)) % 3)
    dataset = replace(stream.dataset, task=stages)
    moved = replace(stream, dataset=dataset, stages=stages, task_classes=stream.task_classes * 3)
    np.testing.assert_array_equal(arrivals_of(on_host(moved), bits_of(SEED)).order, order)
    return moved


def by_class(run):
    """The parameters, with the outputs in the order of their classes' names."""
    params, order = run.state.model["params"], np.argsort(run.state.classes)
    return params | {"head": jax.tree.map(lambda part: part[..., order], params["head"])}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_items_come_once_task_after_task_in_an_order_of_the_seed(scenario):
    stream = stream_of(scenario)
    data = on_host(stream)
    arrivals, count = arrivals_of(data, bits_of(0)), stops_of(data).ends[-1]
    units = np.concatenate([units_of(data, arrivals, batch) for batch in range(count + 1)])
    assert (units[: (count - 1) * data.online + 1] >= 0).all() and units[-data.online] == -1
    units, trains = units[units >= 0], stream.parts == "train"
    of_items = data.owners if scenario == "nodes-in-graphs" else np.arange(len(trains))
    assert sorted(units) == sorted(set(of_items[trains]))
    tasks = [stream.stages[of_items == unit][0] for unit in units]
    assert tasks == sorted(tasks)
    assert (arrivals_of(data, bits_of(1)).order != arrivals.order).any()


@pytest.mark.parametrize(
    "scenario", ["graphs", *(pytest.param(s, marks=slow) for s in SCENARIOS[1:])]
)
def test_the_steps_see_each_label_once_for_each_pass_and_no_class_before_its_batch(scenario):
    def count(gradient, state, step):
        seen = state["seen"] + (step.batch.labels[:, None] == np.arange(32)).sum(axis=0)
        wrong = state["wrong"] + (step.outputs.known != (seen > 0)).sum()
        return gradient, {"seen": seen, "wrong": wrong}, []

    start = {"seen": np.zeros(32, np.int32), "wrong": np.int32(0)}
    hook = ugcl.Hook("count", init=lambda params: start, update=count)
    data = ugcl.on_device(stream_of(scenario))
    algo = ugcl.make_algorithm(ugcl.Strategy(hooks=(hook,)), data, passes=2, **SMALL)
    state = algo.init(jax.random.key(0))
    for task, end in enumerate(stops_of(data).ends):
        state = algo.learn_task(state, data, task)[0]
        # Adam's count carries on.
        assert state.optimizer.count == 2 * end
    counts = np.bincount(data.labels[data.train.any(axis=0)], minlength=32)
    np.testing.assert_array_equal(state.hooks[0]["seen"], 2 * counts)
    assert state.hooks[0]["wrong"] == 0


def test_a_run_compiles_its_steps_once(monkeypatch):
    traces, learn = [], driver.learn_batches
    monkeypatch.setattr(driver, "learn_batches", lambda *given: traces.append(1) or learn(*given))
    learner = ugcl.make_learner("finetune", **SMALL | {"width": 7})
    runs = [ugcl.run_stream(learner, stream_of("graphs"), seed) for seed in range(2)]
    assert len(traces) == 1
    assert runs[0].anytime_curve != runs[1].anytime_curve


def test_the_reservoir_is_a_uniform_sample_from_which_items_only_leave():
    data, size, seeds = on_host(stream_of("graphs")), 10, 600
    counts, last = np.zeros(len(data.owners)), stops_of(data).ends[-1]
    for seed in range(seeds):
        arrivals = arrivals_of(data, bits_of(seed))
        counts[reservoir(data, arrivals, last, np.arange(size)).items] += 1
    trains = data.train.any(axis=0)
    share = size / trains.sum()
    scores = (counts[trains] - seeds * share) / np.sqrt(seeds * share * (1 - share))
    assert counts[trains].sum() == seeds * size and np.abs(scores).max() < 4 and scores.std() < 1.3

    held = set()
    for batch in range(last):
        offered = held | set(np.flatnonzero(arrivals.batches == batch))
        held = set(reservoir(data, arrivals, batch + 1, np.arange(size)).items) - {-1}
        assert held <= offered and len(held) == min(size, len(offered))


@pytest.mark.parametrize("edges", ["growing", "growing-by-label", "full"])
def test_a_batch_sees_the_graph_of_the_nodes_that_have_come(edges):
    stream = stream_of("nodes", edges=edges)
    data, graphs = on_host(stream), stream.all_items().graphs
    arrivals = arrivals_of(data, bits_of(0))
    growth, batches = without_tasks(data, arrivals).growth, node_batches(data, arrivals)
    trains = data.train.any(axis=0)
    expected = arrivals.batches[trains] * (edges != "full")
    np.testing.assert_array_equal(batches[data.places[trains]], expected)
    for batch in (0, 4, 99):
        nodes = np.flatnonzero(batches <= batch)
        counts, degrees = growth.seen(np.array([batch]), nodes[None])
        visible = graphs.subgraph(nodes)
        np.testing.assert_array_equal(counts[0], np.diff(visible.adjacency.indptr))
        np.testing.assert_allclose(degrees[0], in_degrees(visible), rtol=1e-5)


def test_a_masked_scaler_is_that_of_the_marked_rows():
    items = noisy("nodes").items()
    rows, mask = items.graphs.features.copy(), np.arange(len(items)) < 30
    rows[mask, 0], rows[mask, 1] = np.arange(30) % 2, 0.3
    items = replace(items, graphs=replace(items.graphs, features=rows)).select(mask)
    expected = {key: fit_scaler(items)[key] for key in ("mean", "scale")}
    assert_close(jax.jit(masked_scaler)(rows, mask), expected, 1e-5)


@pytest.mark.parametrize(
    ("scenario", "edges"),
    [
        ("graphs", "full"),
        pytest.param("nodes", "full", marks=slow),
        pytest.param("nodes", "growing", marks=slow),
        pytest.param("nodes-in-graphs", "full", marks=slow),
    ],
)
def test_moving_the_task_boundaries_changes_no_weight(scenario, edges):
    stream = stream_of(scenario, task_sizes=(4,), edges=edges)
    moved, settings = with_other_boundaries(stream), REPLAY
    if edges == "growing":
        # Tasks renumber the nodes, and so change which neighbours are drawn, unless all are.
        settings = REPLAY | {"fanouts": (16,), "stored_fanouts": (16,)}
        moved = replace(moved, stages=np.where(stream.parts == "train", moved.stages, 0))
    learner = ugcl.make_learner("er", scenario, **settings)
    one, three = (ugcl.run_stream(learner, each, SEED) for each in (stream, moved))
    assert (len(one.matrix), len(three.matrix)) == (1, 3)
    assert np.abs(by_class(one)["head"]["kernel"]).max() > 0.01
    assert_close(by_class(one), by_class(three), 1e-4)
    assert_close(one.state.model["scaler"], three.state.model["scaler"], 1e-5)


@slow
def test_moving_the_task_boundaries_changes_no_exact_answer():
    stream = stream_of("graphs", online=1, task_sizes=(4,))
    learner = ugcl.make_learner("gesn-slda", units=8)
    runs = (ugcl.run_stream(learner, s, SEED) for s in (stream, with_other_boundaries(stream)))
    one, three = (learner.score(run.state, stream.scored(0)[0]) for run in runs)
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize(
    ("scenario", "method"),
    [
        ("nodes", "er"),
        pytest.param("graphs", "er-ace", marks=slow),
        pytest.param("graphs", "a-gem", marks=slow),
        pytest.param("nodes-in-graphs", "er", marks=slow),
    ],
)
@pytest.mark.slow
def test_the_algorithm_and_the_learner_score_alike(scenario, method):
    run, data = runs_of(scenario, method, **REPLAY)[1][-1], ugcl.on_device(stream_of(scenario))
    algo = ugcl.make_algorithm(method, data, **REPLAY)
    matrix, curve = algo.run_anytime(jax.random.key(SEED), data)
    np.testing.assert_allclose(matrix, np.array(run.matrix, float), atol=0.02)
    np.testing.assert_allclose(curve, run.anytime_curve, atol=0.02)
    assert len(curve) == POINTS and run.anytime_curve[-1] == run.ap
    assert run.anytime == pytest.approx(np.mean(run.anytime_curve))
    assert len(run.state.memory) == REPLAY["memory"]


@slow
def test_runs_can_be_batched_and_one_that_diverges_leaves_the_others_alone():
    splits = ugcl.on_device([split(noisy("nodes"), seed, online=5) for seed in range(2)])
    algo = ugcl.make_algorithm("er", splits, **REPLAY)
    keys, rates = jax.random.split(jax.random.key(0)), np.float32([0.02, 1e30])
    matrices = jax.vmap(algo.run)(keys, splits, {"learning_rate": rates})
    assert_close(matrices[0], algo.run(keys[0], jax.tree.map(lambda part: part[0], splits)))
    assert np.isfinite(matrices[0, -1]).all() and np.isnan(matrices[1]).all()


@slow
@pytest.mark.parametrize(
    ("scenario", "data", "size", "settings"),
    [
        ("graphs", {"has_edge_data": True}, 5, {"backbone": "gine", "dropout": 0.2}),
        ("nodes", {"has_edge_data": True}, 5, {"backbone": "gine", "passes": 2}),
        ("nodes", {"is_sparse": True}, 1, {"memory": 1000}),
        ("nodes", {}, 500, {"memory": 0}),
    ],
)
def test_both_drivers_take_other_features_and_extreme_sizes(scenario, data, size, settings):
    stream, settings = split(noisy(scenario, **data), online=size), REPLAY | settings
    run = ugcl.run_stream(ugcl.make_learner("er", scenario, **settings), stream, SEED)
    data = ugcl.on_device(stream)
    matrix = ugcl.make_algorithm("er", data, **settings).run(jax.random.key(SEED), data)
    np.testing.assert_allclose(matrix, np.array(run.matrix, float), atol=0.02)
    assert len(run.anytime_curve) == POINTS
    assert len(run.state.memory or ()) == min(settings["memory"], np.sum(stream.parts == "train"))


def test_a_learner_that_diverges_says_so():
    learner = ugcl.make_learner("er", "nodes", **REPLAY | {"learning_rate": 1e30, "passes": 3})
    with pytest.raises(ugcl.TrainingError, match="task 1: training diverged by batch"):
        ugcl.run_stream(learner, stream_of("nodes"), SEED)


@pytest.mark.parametrize(
    ("scenario", "method", "settings"),
    [
        ("nodes", "er", REPLAY),
        pytest.param("graphs", "finetune", {"width": 6, "optimizer": optax.adam(0.02)}, marks=slow),
        *(pytest.param(s, "analytic", {"random_features": 32}, marks=slow) for s in SCENARIOS),
        pytest.param("nodes", "gesn-ridge", {"units": 8}, marks=slow),
    ],
)
def test_a_saved_run_goes_on_as_an_unbroken_one(scenario, method, settings, tmp_path):
    learner, (first, last) = runs_of(scenario, method, **settings)
    files.save(tmp_path / "run.json", {}, vars(first))
    saved = Run(**files.load(tmp_path / "run.json")[1])
    (resumed,) = run_tasks(learner, stream_of(scenario), saved)
    assert (resumed.matrix, resumed.anytime_curve) == (last.matrix, last.anytime_curve)
    items = stream_of(scenario).scored(1)[0]
    np.testing.assert_array_equal(*(learner.score(run.state, items) for run in (resumed, last)))
    assert len(last.anytime_curve) == POINTS and sorted(last.state.classes) == sorted(
        set(items.labels)
    )


@pytest.mark.parametrize(
    "method",
    [*sorted(STRATEGIES.keys() - {"finetune", "er", "er-ace", "a-gem"}), "independent", "gesn-lwf"],
)
def test_a_method_that_needs_boundaries_is_refused(method):
    with pytest.raises(ugcl.InputError, match=r"task boundaries.* suit are finetune, er,"):
        ugcl.run_stream(ugcl.make_learner(method, "nodes"), stream_of("nodes"))


@pytest.mark.parametrize(
    "setting",
    [
        {"epochs": 3},
        {"batch_size": 3},
        {"memory_per_class": 3},
        {"selection": "coverage"},
        {"batching": "full"},
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(setting):
    stream, message = stream_of("nodes"), f"{next(iter(setting))} cannot be set"
    with pytest.raises(ugcl.InputError, match=message):
        ugcl.run_stream(ugcl.make_learner("er", "nodes", **setting), stream)
    with pytest.raises(ugcl.InputError, match=message):
        ugcl.make_algorithm("er", ugcl.on_device(stream), **setting)


def test_what_belongs_to_the_other_kind_of_stream_is_refused():
    offline, data = split(noisy("graphs")), ugcl.on_device(stream_of("graphs"))
    with pytest.raises(ugcl.InputError, match="passes needs an online stream"):
        ugcl.run_stream(ugcl.make_learner("er", passes=2), offline)
    with pytest.raises(ugcl.InputError, match="passes needs an online stream"):
        ugcl.make_algorithm("er", ugcl.on_device(offline), passes=2)
    with pytest.raises(ugcl.InputError, match="ends no task"):
        ugcl.make_algorithm("er", data, **SMALL).end_task(None, data, 0)
    with pytest.raises(ugcl.InputError, match="one label with classes"):
        ugcl.on_device(split(with_targets(noisy("graphs"), "odd", "third"), online=5))
