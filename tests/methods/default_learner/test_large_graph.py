"""The default learner on the nodes of one graph."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import sparse

import ugcl_jax as ugcl
from ugcl_jax.methods.closed_form.state import kept_counts

COUNT, LABELLED = 600, 400
LEARNER = ugcl.make_learner("analytic", "nodes", random_features=48)


def large_graph(signal=1.0, shift=0, linked=0.9, seed=0):
    """Four classes. A share `linked` of the edges leads to the class `shift` places on."""
    rng, kinds = np.random.default_rng(seed), np.arange(COUNT) % 4
    senders, receivers = rng.integers(COUNT, size=(2, 4 * COUNT))
    aimed = receivers - receivers % 4 + (senders + shift) % 4
    receivers = np.where(rng.random(len(senders)) < linked, aimed, receivers)
    features = (signal * np.eye(4)[kinds] + rng.normal(size=(COUNT, 4))) * [1, 10, 1e3, 1e5]
    return ugcl.from_arrays(np.c_[senders, receivers], features, kinds, scenario="nodes").items()


def train(*updates, learner=LEARNER):
    state = learner.init(0)
    for items in updates:
        state, info = learner.learn(state, items)
    return state, info


def known(items):
    return items.select(np.arange(LABELLED))


def accuracy(state, items, learner=LEARNER):
    answers = np.array(state.classes)[learner.score(state, items).argmax(axis=1)]
    return np.mean((answers == items.labels)[LABELLED:])


@pytest.mark.parametrize(
    ("items", "view"),
    [
        (large_graph(signal=0), "label"),
        (large_graph(signal=0, shift=2), "label"),
        (large_graph(signal=5, linked=0), ("units", "columns", "direction", "words")),
    ],
    ids=["like nodes link", "unlike nodes link", "links say nothing"],
)
def test_the_weight_goes_to_the_views_that_know(items, view):
    state, info = train(known(items))
    assert accuracy(state, items) > 0.93
    assert sum(share for name, share in info["views"].items() if name.startswith(view)) > 0.8


def test_the_order_of_updates_does_not_matter():
    items, results = large_graph(), []
    for updates in (
        [np.arange(LABELLED)],
        np.split(np.argsort(-np.arange(LABELLED) % 4), [2, 150]),
    ):
        state, _ = train(*map(items.select, updates))
        results.append(LEARNER.score(state, items)[:, np.argsort(state.classes)])
    np.testing.assert_allclose(*results, atol=0.02)


def test_a_graph_with_more_labels_than_the_statistics_take_keeps_the_same_nodes(monkeypatch):
    items = large_graph(signal=3)
    rare = known(items).select((np.arange(LABELLED) % 4 > 0) | (np.arange(LABELLED) < 20))
    learner = ugcl.make_learner("analytic", "nodes", random_features=48, keep=40)
    whole = train(rare, learner=learner)[0]
    monkeypatch.setattr("ugcl_jax.methods.closed_form.large_graph.MOST_NODES", 60)
    sampled = train(rare, learner=learner)[0]
    assert sorted(sampled.extras.ids) == sorted(whole.extras.ids)
    (totals,) = sampled.extras.statistics.totals.values()
    assert sorted(totals[totals > 0]) == [5, 18, 18, 18]
    assert accuracy(sampled, items, learner) > 0.9


def test_nothing_goes_stale_as_edges_arrive():
    items = large_graph()
    bare = replace(items.graphs, adjacency=sparse.csr_array((COUNT, COUNT), dtype=np.float32))
    early, late = items.select(np.arange(300)), items.select(np.arange(300, LABELLED))
    grown, whole = train(replace(early, graphs=bare), late)[0], train(early, late)[0]
    np.testing.assert_allclose(LEARNER.score(grown, items), LEARNER.score(whole, items), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*another graph")
def test_labels_are_not_carried_into_another_graph_with_the_same_ids():
    state, _ = train(known(large_graph(signal=3)))
    other = large_graph(signal=3, seed=1)
    moved = np.roll(np.arange(COUNT), 1)
    other = replace(other, graphs=other.graphs.subgraph(moved), labels=other.labels[moved])
    assert accuracy(state, other) > 0.93
    logits = jax.jit(LEARNER.predict)(state.model, ugcl.to_graphs_tuple(other.graphs))
    np.testing.assert_allclose(logits[:COUNT], LEARNER.score(state, other), atol=0.02)


def test_features_of_few_values_do_not_pass_another_graph_off_as_the_known_one():
    def coarse(seed, moved):
        items, kinds = large_graph(seed=seed), np.arange(COUNT) % 4
        noise = np.random.default_rng(seed).integers(4, size=COUNT)
        values = np.where(np.random.default_rng(seed + 9).random(COUNT) < 0.7, kinds, noise)
        graphs = replace(items.graphs, features=np.eye(4, dtype=np.float32)[values])
        return replace(items, graphs=graphs.subgraph(moved), labels=items.labels[moved])

    state, _ = train(known(coarse(0, np.arange(COUNT))))
    other = coarse(1, np.random.default_rng(0).permutation(COUNT))
    with pytest.warns(ugcl.UgclWarning, match="another graph"):
        assert accuracy(state, other) > 0.93


def test_training_labels_outlast_a_change_of_features():
    items = large_graph(signal=0)
    later = replace(items, graphs=replace(items.graphs, features=items.graphs.features + 1))
    state, _ = train(known(items))
    assert accuracy(state, later) > 0.93
    state, _ = LEARNER.learn(state, later.select(np.arange(LABELLED, LABELLED + 12)))
    assert accuracy(state, later) > 0.93


def test_a_slip_among_sparse_features_is_bounded():
    items, rng = large_graph(linked=0), np.random.default_rng(0)
    years = np.arcsinh((1990 + 10 * (np.arange(COUNT) % 4) + rng.normal(size=COUNT)) / 2000)
    years[3] = 3
    words = sparse.csr_array(np.c_[years, rng.random((COUNT, 99)) < 0.05], dtype=np.float32)
    items = replace(items, graphs=replace(items.graphs, features=words))
    assert accuracy(train(known(items))[0], items) > 0.93


def test_labelled_nodes_are_found_without_ids_after_renumbering():
    items = large_graph(signal=0)
    state, moved = train(known(items))[0], np.roll(np.arange(COUNT), 7)
    graph = ugcl.to_graphs_tuple(items.graphs.subgraph(moved))
    logits = jax.jit(LEARNER.predict)(state.model, graph)[:COUNT]
    np.testing.assert_allclose(logits, LEARNER.score(state, items)[moved], atol=0.02)


def test_with_nothing_kept_no_label_is_spread():
    learner = ugcl.make_learner("analytic", "nodes", random_features=48, keep=0)
    state, _ = train(known(large_graph(signal=0)), learner=learner)
    assert accuracy(state, large_graph(signal=0), learner) < 0.7
    assert kept_counts(state) == {"vectors": 0, "labels": 0}
    assert kept_counts(train(known(large_graph()))[0]) == {"vectors": LABELLED, "labels": LABELLED}


@pytest.mark.parametrize("fault", ["cell", "zero column", "two nodes"])
def test_no_first_update_ruins_a_model(fault):
    items = large_graph(signal=4, linked=0)
    features = items.graphs.features.copy()
    features[1, 0] += 1e9 * (fault == "cell")
    features[:, 3] *= fault != "zero column"
    first = replace(items, graphs=replace(items.graphs, features=features))
    first = first.select(np.flatnonzero(np.arange(40) % 4 < 2))
    if fault == "two nodes":
        small = items.graphs.subgraph(np.arange(2))
        first = ugcl.Items("nodes", small, np.arange(2), items.labels[:2])
    alone = accuracy(train(known(items))[0], items)
    assert accuracy(train(first, known(items))[0], items) > alone - 0.02 > 0.9


def test_wide_sparse_features_and_numeric_targets_agree_under_jit():
    items, rng = large_graph(), np.random.default_rng(0)
    words = sparse.csr_array((rng.random((COUNT, 300)) < 0.03).astype(np.float32))
    items = replace(items, graphs=replace(items.graphs, features=words))
    learner = ugcl.make_learner("analytic", "nodes", random_features=48, regression=True)
    state, _ = train(known(items), learner=learner)
    scores = learner.score(state, items)
    assert np.abs(scores[:, 0] - items.labels.astype(float))[LABELLED:].mean() < 0.4
    logits = jax.jit(learner.predict)(state.model, ugcl.to_graphs_tuple(items.graphs))
    np.testing.assert_allclose(logits[:COUNT], scores, atol=1e-3)
