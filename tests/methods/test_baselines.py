"""Each baseline's defining property, against a calculation that shares none of its paths."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import QUICK, as_jraph, assert_same, easy_dataset
from jax.flatten_util import ravel_pytree
from scipy import optimize, special
from scipy.sparse import csr_array
from steps import KEEP, flat

import ugcl_jax as ugcl
from ugcl_jax.methods.gradient.baselines import project
from ugcl_jax.models.scaler import scale_items


@cache
def stream_of(scenario="graphs"):
    return ugcl.make_stream(easy_dataset(scenario), ugcl.StreamOptions(task_sizes=(2, 1, 3)))


def learnt(method, tasks, scenario="graphs", **changes):
    """The state and the info after each task. Brief training leaves gradients worth measuring."""
    changes = {"epochs": 2, "learning_rate": 0.01} | changes
    learner = ugcl.make_learner(method, scenario, **QUICK | changes)
    results = [(learner.init(0), None)]
    for number in range(tasks):
        results.append(learner.learn(results[-1][0], stream_of(scenario).task(number)))
    return tuple(zip(*results[1:], strict=True))


def network_of(scenario):
    return ugcl.Network(scenario == "graphs", 16, 2, first_residual=scenario != "graphs")


def jacobians(state, items, scenario):
    """(K, C) logits of scaled items, and their (K, C, P) Jacobian, from one plain jraph graph."""
    theta, unravel = ravel_pytree(state.model["params"])

    def logits(theta):
        outputs = network_of(scenario).apply(unravel(theta), as_jraph(items.graphs), items.index)
        return (outputs.logits[:, : len(state.classes)],) * 2

    jacobian, values = jax.jit(jax.jacrev(logits, has_aux=True))(theta)
    return np.asarray(values, float), np.asarray(jacobian, float)


def first_task(state, scenario="graphs"):
    return scale_items(state.model["scaler"], stream_of(scenario).task(0))


def loss_gradients(state, items):
    logits, jacobian = jacobians(state, items, "graphs")
    errors = special.softmax(logits, axis=1) - (items.labels[:, None] == np.array(state.classes))
    return np.einsum("kc,kcp->kp", errors, jacobian)


def assert_close(found, expected):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def watched(method, before=KEEP, **changes):
    """Settings, and the method's strategy as the second of a chain that ends in `KEEP`."""
    settings = ugcl.Settings(**QUICK | {"epochs": 2, "learning_rate": 0.01} | changes)
    return settings, ugcl.chain(before, ugcl.make_strategy(method, settings), KEEP)


@pytest.mark.slow
def test_sparse_features_give_the_importances_of_dense_ones():
    learner = ugcl.make_learner("twp", "nodes", **QUICK | {"epochs": 2}, backbone="gat")
    task = stream_of("nodes").task(0)
    marks = (task.graphs.features > 1).astype("f")
    tasks = (
        replace(task, graphs=replace(task.graphs, features=f)) for f in (marks, csr_array(marks))
    )
    assert_close(*(flat(learner.learn(learner.init(0), t)[0].extras["importance"]) for t in tasks))


@pytest.mark.parametrize("scenario", ["graphs", "nodes", "nodes-in-graphs"])
@pytest.mark.slow
def test_ewc_keeps_the_fisher_of_single_examples_under_the_models_own_labels(scenario):
    (state,), _ = learnt("ewc", 1, scenario, penalty=6)
    logits, jacobian = jacobians(state, first_task(state, scenario), scenario)
    shares = special.softmax(logits, axis=1)
    scores = jacobian - np.einsum("kc,kcp->kp", shares, jacobian)[:, None]
    fisher = np.einsum("kc,kcp->p", shares, scores**2) / len(shares)
    assert_close(flat(state.extras["importance"]), 3 * fisher)


def test_the_importance_comes_from_a_bounded_sample():
    (state,), _ = learnt("mas", 1, penalty=1, importance_samples=1)
    logits, jacobian = jacobians(state, first_task(state), "graphs")
    each = np.abs(2 * np.einsum("kc,kcp->kp", logits, jacobian))
    assert np.isclose(each, flat(state.extras["importance"]), atol=1e-4).all(axis=1).sum() == 1


def test_ewc_pulls_towards_every_old_task_by_that_tasks_importance():
    runs = []
    ugcl.run_stream(ugcl.trained(*watched("ewc")), stream_of(), callback=runs.append)
    first, both = (flat(run.state.extras["chain"][1]["importance"]) for run in runs[:2])
    optima = [flat(run.state.model["params"]) for run in runs[:2]]
    before, _, after = runs[2].state.extras["chain"]
    theta = flat(after["params"])
    expected = 2 * first * (theta - optima[0]) + 2 * (both - first) * (theta - optima[1])
    assert_close(flat(after["gradient"]) - flat(before["gradient"]), expected)


def test_a_huge_penalty_does_not_slow_the_units_that_it_spares():
    held, frozen = (
        learnt(method, 2, epochs=25, penalty=1e12)[1][1]["losses"]["task"][-1]
        for method in ("mas", "feature-extraction")
    )
    assert held == pytest.approx(frozen, abs=0.1)


def test_a_penalty_outlives_the_growth_of_the_output_layer():
    stream = ugcl.make_stream(
        easy_dataset("graphs", tuple(map(str, range(34))), each=3),
        ugcl.StreamOptions(task_sizes=(30,)),
    )
    learner = ugcl.make_learner("gesn-ewc", **QUICK | {"epochs": 2})
    first, _ = learner.learn(learner.init(0), stream.task(0))
    second, _ = learner.learn(first, stream.task(1))
    before, after = (state.extras["importance"]["head"]["kernel"] for state in (first, second))
    assert (before.shape[1], after.shape[1]) == (32, 64)
    assert (after[:, :32] >= before).all()
    assert before[:, :30].min() > 0


def test_mas_weighs_by_the_outputs_sensitivity_and_holds_the_latest_parameters():
    (first, second), _ = learnt("mas", 2, penalty=3)
    logits, jacobian = jacobians(first, first_task(first), "graphs")
    expected = np.abs(2 * np.einsum("kc,kcp->kp", logits, jacobian)).mean(axis=0)
    assert_close(flat(first.extras["importance"]), 3 * expected)
    assert_same(second.extras["anchor"], second.model["params"])


@pytest.mark.slow
def test_twp_adds_the_attentions_sensitivity_to_the_losss():
    (state,), _ = learnt("twp", 1, penalty=2, topology_weight=0.01)
    items, (theta, unravel) = first_task(state), ravel_pytree(state.model["params"])
    edges = items.graphs.adjacency.tocoo()

    def attention_by_graph(theta):
        body = unravel(theta)["body"]
        states = items.graphs.features @ body["input_kernel"] + body["input_bias"]
        messages = states @ body["layers_0"]["Dense_0"]["kernel"]
        scores = jnp.mean(messages[edges.row] * jnp.tanh(messages[edges.col]), axis=1)
        return jnp.mean(scores.reshape(len(items), -1) ** 2, axis=1)

    by_topology = np.abs(jax.jit(jax.jacrev(attention_by_graph))(theta)).mean(axis=0)
    by_loss = np.abs(loss_gradients(state, items)).mean(axis=0)
    assert_close(flat(state.extras["importance"]) / 2 - by_loss, 0.01 * by_topology)


@pytest.mark.slow
def test_twps_sparsity_term_reaches_the_gradient():
    settings, strategy = watched("twp", sparsity=0.5)
    data = ugcl.on_device(stream_of())
    algo = ugcl.make_algorithm(strategy, data, **settings.model_dump(exclude_unset=True))
    state, batch = algo.init(jax.random.key(0)), ugcl.take(data, np.flatnonzero(data.train[0])[:8])
    for _ in range(4):
        state, _ = algo.step(state, data, batch)
    before, _, after = algo.step(state, data, batch)[0].hooks
    gradient = flat(after["gradient"]) - flat(before["gradient"])
    theta, unravel = ravel_pytree(state.params)
    step = 1e-4 * gradient / np.linalg.norm(gradient)
    ahead, behind = (
        algo.step(state._replace(params=unravel(theta + sign * step)), data, batch)[1]["sparsity"]
        for sign in (1, -1)
    )
    assert 0.5 * (ahead - behind) / 2 == pytest.approx(gradient @ step, rel=0.05)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("margin", [0, ugcl.Settings().margin])
def test_gem_solves_the_quadratic_programme_and_harms_no_old_task(seed, margin):
    rng = np.random.default_rng(seed)
    old = rng.normal(size=(8, 12)) * 10 ** rng.uniform(-2, 2, (8, 1))
    old[5], old[6], old[7] = old[0] * 3, old[1] + old[2], 0
    gradient, unit = rng.normal(size=12), old[:7] / np.linalg.norm(old[:7], axis=1)[:, None]
    gradient *= -np.sign(old[0] @ gradient)
    shifted = gradient + margin * old.sum(axis=0)
    size = np.linalg.norm(shifted)
    nearest = optimize.minimize(
        lambda x: np.sum((x - shifted / size) ** 2),
        shifted / size,
        constraints=optimize.LinearConstraint(unit, 0),
        tol=1e-10,
    ).x
    projected = jax.jit(project)(gradient, old, margin) / size
    np.testing.assert_allclose(projected, nearest, atol=5e-4)
    assert (unit @ projected).min() > -5e-4


def test_gems_margin_applies_only_when_a_constraint_is_violated():
    old = np.eye(3, dtype="f")[:2]
    np.testing.assert_allclose(project(np.array([1.0, 2, -3]), old, 0.5), [1, 2, -3])
    projected = project(np.array([-1.0, 2, -3]), old, 0.5)
    np.testing.assert_allclose(projected, [0, 2.5, -3], atol=1e-3)


@pytest.mark.slow
def test_gem_has_a_constraint_from_all_that_is_stored_of_each_old_task():
    (_, state, last), _ = learnt("gem", 3, memory=9, margin=0)
    params = ugcl.with_classes(state.model["params"], len(last.classes))
    gradients = loss_gradients(ugcl.State(0, 2, last.classes, {"params": params}), state.memory)
    is_first = np.isin(state.memory.labels, stream_of().task_classes[0])
    assert list(np.bincount(state.extras["origins"])) == [is_first.sum(), (~is_first).sum()]
    old = np.stack([gradients[is_first].mean(axis=0), gradients[~is_first].mean(axis=0)])
    harmful = np.random.default_rng(0).normal(0, 0.01, old.shape[1]) - np.linalg.pinv(old).sum(1)
    expected = harmful + optimize.nnls(old.T, -harmful)[0] @ old

    swap = ugcl.Transform(lambda gradient, step, held: (held, jnp.zeros(0)), harmful.astype("f"))
    one_step = {"epochs": 1, "batch_size": 64, "memory": 9, "margin": 0}
    parts = watched("gem", ugcl.Strategy(transform=lambda stage: swap), **one_step)
    after, info = ugcl.trained(*parts).learn(state, stream_of().task(2))
    assert info["losses"]["violated"] == [1]
    assert_close(flat(after.extras["chain"][2]["gradient"]), expected)


def test_distillation_is_the_divergence_of_the_softened_old_classes():
    student, teacher = np.random.default_rng(0).normal(0, 3, (2, 5, 4))
    student[4] = np.nan
    old, new = (special.softmax(logits[:4, :3] / 2, axis=1) for logits in (teacher, student))
    found = ugcl.distillation_loss(student, teacher, np.arange(4) < 3, np.arange(5) < 4, 2.0)
    assert found == pytest.approx(special.rel_entr(old, new).sum(axis=1).mean(), rel=1e-5)


def test_lwf_trains_a_task_on_its_own_units_and_dk_is_that_loss_with_other_defaults():
    # New units start at zero and nothing moves, so three classes of their own give log 3.
    _, infos = learnt("lwf", 3, learning_rate=1e-12)
    assert infos[2]["losses"]["task"][0] == pytest.approx(np.log(3), abs=1e-4)
    _, infos = learnt("dk", 3, learning_rate=1e-12)
    assert infos[2]["losses"]["task"][0] == pytest.approx(np.log(6), abs=1e-4)
    states, infos = learnt("lwf", 3)
    assert infos[2]["losses"]["distillation"][-1] > 0
    assert_same(states, learnt("dk", 3, softmax="task", temperature=2, distillation=1)[0])


def test_feature_extraction_changes_only_the_new_output_units():
    before, after = (s.model["params"] for s in learnt("feature-extraction", 2, weight_decay=1)[0])
    assert_same(before["body"], after["body"])
    changed = (before["head"]["kernel"] != after["head"]["kernel"]).any(axis=0)
    assert list(np.flatnonzero(changed)) == [2]
    learner = ugcl.make_learner("feature-extraction", **QUICK)
    with pytest.warns(ugcl.UgclWarning, match="nothing is learnt"):
        learner.learn(learnt("finetune", 1)[0][0], stream_of().task(0))


def test_independent_gives_each_task_a_network_that_saw_nothing_else():
    learner, stream = ugcl.make_learner("independent", **QUICK), stream_of()
    state = ugcl.run_stream(learner, stream).state
    single = ugcl.make_learner("finetune", **QUICK)
    alone, _ = single.learn(ugcl.State(0, tasks=2), stream.task(2))
    own, items = learner.for_task(state, 2), stream.task(2)
    assert learner.uses_task_identity
    assert own.classes == alone.classes
    expected = special.log_softmax(single.score(alone, items), axis=1)
    np.testing.assert_allclose(learner.score(own, items), expected, atol=1e-6)


def test_majority_answers_with_the_commonest_class_of_all_tasks():
    items, learner = easy_dataset("graphs").items(), ugcl.make_learner("majority")
    state = learner.init(0)
    for labels, commonest in (("aaab", "a"), ("ccb", "a"), ("bbc", "b")):
        task = ugcl.Items("graphs", items.graphs, np.arange(len(labels)), np.array(list(labels)))
        state, _ = learner.learn(state, task)
        assert set(np.array(state.classes)[learner.score(state, items).argmax(axis=1)]) == {
            commonest
        }


@pytest.mark.slow
def test_er_gnn_adds_each_classs_most_typical_items_and_drops_none():
    states, _ = learnt("er-gnn", 3, memory_per_class=3, memory=4)
    assert [len(state.memory) for state in states] == [6, 9, 18]
    task, memory = first_task(states[0]), states[-1].memory
    means, kept = (i.graphs.features.reshape(len(i), 4, -1).mean(axis=1) for i in (task, memory))
    for name in states[0].classes:
        own = means[task.labels == name]
        nearest = own[np.argsort(np.linalg.norm(own - own.mean(axis=0), axis=1))[:3]]
        assert sorted(nearest.tolist()) == sorted(kept[memory.labels == name].tolist())


def plain_vectors(state, items):
    """Standardised sums of the reservoir's states, iterated in NumPy."""
    weights, graphs = state.model["encoder"], scale_items(state.model["scaler"], items).graphs
    states = np.zeros((graphs.node_count, QUICK["units"]))
    for _ in range(200):
        mixed = graphs.adjacency @ states @ weights["recurrent"] / weights["radius"]
        states = np.tanh(graphs.features @ weights["input"] + mixed)
    scaler = state.model["readout"]["scaler"]
    return (states.reshape(len(graphs), 4, -1).sum(axis=1) - scaler["mean"]) / scaler["scale"]


@pytest.mark.parametrize("readout", ["linear", "mlp"])
def test_a_gesn_readout_trains_on_a_reservoir_that_never_changes(readout):
    (first, state), _ = learnt("gesn-naive", 2, readout=readout)
    assert_same(first.model["encoder"], state.model["encoder"])
    items, params = stream_of().task(2), state.model["readout"]["params"]
    hidden = plain_vectors(state, items)
    if readout == "mlp":
        hidden = np.maximum(hidden @ params["body"]["kernel"] + params["body"]["bias"], 0)
        assert hidden.shape[1] == 256
    learner = ugcl.make_learner("gesn-naive", **QUICK, readout=readout)
    expected = hidden @ params["head"]["kernel"] + params["head"]["bias"]
    assert_close(learner.score(state, items), expected[:, :3])


def test_gesn_ewc_has_the_fisher_of_logistic_regression():
    (state,), _ = learnt("gesn-ewc", 1, penalty=2)
    vectors, head = (
        plain_vectors(state, stream_of().task(0)),
        state.model["readout"]["params"]["head"],
    )
    shares = special.softmax((vectors @ head["kernel"] + head["bias"])[:, :2], axis=1)
    expected = (vectors**2).T @ (shares * (1 - shares)) / len(vectors)
    assert_close(state.extras["importance"]["head"]["kernel"][:, :2], expected)


def test_gesn_lwf_keeps_the_old_classes_softened_shares_on_the_new_items():
    def divergence(method, **changes):
        _, *states = learnt(method, 3, epochs=10, **changes)[0]
        learner, items = ugcl.make_learner(method, **QUICK), stream_of().task(2)
        old, new = (special.softmax(learner.score(s, items)[:, :3] / 2, axis=1) for s in states)
        return special.rel_entr(old, new).sum(axis=1).mean()

    assert divergence("gesn-lwf", distillation=100) < divergence("gesn-naive") / 3


@pytest.mark.parametrize(("method", "kept"), [("gesn-replay", 30), ("gesn-joint", 48)])
def test_gesn_replay_and_joint_store_vectors(method, kept):
    (_, state), _ = learnt(method, 2)
    vectors = np.vstack([plain_vectors(state, stream_of().task(number)) for number in range(2)])
    distances = np.abs(state.memory.graphs.features[:, None] - vectors).max(axis=2)
    assert distances.min(axis=1).max() < 0.01
    assert len(set(distances.argmin(axis=1))) == kept
