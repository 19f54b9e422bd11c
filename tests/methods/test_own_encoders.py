"""Users' encoders under the exact and the trained readouts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from generated import (
    CLASSES,
    QUICK,
    SCENARIOS,
    as_jraph,
    assert_same,
    easy_dataset,
    edge_dataset,
    ring,
)
from own_parts import LINEN, edge_sums, no_params

import ugcl_jax as ugcl
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.methods.frozen import frozen_encoder
from ugcl_jax.models import embedding

OWN_FEATURES = ugcl.Encoder(no_params, lambda params, graph: graph.nodes, standardise=False)


def embedded(encoder, graphs):
    items = ugcl.Items("graphs", graphs, np.arange(len(graphs)), np.full(len(graphs), ""))
    return embedding.Embedder(frozen_encoder(ugcl.Settings(), encoder)).embed({}, items).vectors


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("readout", ["lda", "ridge"])
def test_the_exact_learner_is_the_pure_functions_on_the_encoders_vectors(scenario, readout):
    items = easy_dataset(scenario).items()
    if items.are_graphs:  # Ridge's bias shows only where classes differ in size.
        items = items.select((items.labels != items.labels[0]) | (items.index % 5 == 0)).compact()
    learner = ugcl.closed_form(
        ugcl.Settings(scenario=scenario, shrinkage=0.1), OWN_FEATURES, readout
    )
    state = learner.init(0)
    for update in np.array_split(np.argsort(items.labels), 3):
        state, info = learner.learn(state, items.select(update))
    x = items.graphs.features.reshape(len(items), -1, 7).sum(axis=1)
    labels = np.array([state.classes.index(label) for label in items.labels])
    kernel, bias = getattr(ugcl, readout)(ugcl.moments_of(x, labels, state.classes), 0.1)
    expected = (x @ kernel + bias) / info["confidence_temperature"]
    expected -= expected.mean(axis=1, keepdims=True)
    jitted = jax.jit(learner.predict)(state.model, ugcl.to_graphs_tuple(items.graphs))
    for scores in (learner.score(state, items), jitted[: len(items)]):
        np.testing.assert_allclose(scores, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("method", ["gesn-slda", "gesn-replay"])
@pytest.mark.slow
def test_an_encoder_that_reads_edges_serves_both_kinds_of_readout(method, scenario):
    optimizer = {"optimizer": optax.adam(0.05)} if method == "gesn-replay" else {}
    encoder = ugcl.Encoder(no_params, edge_sums)
    learner = ugcl.make_learner(method, scenario, encoder=encoder, **optimizer, **QUICK)
    assert ugcl.run_stream(learner, ugcl.make_stream(edge_dataset(scenario))).ap > 95


def test_any_strategy_trains_a_readout_of_a_frozen_module():
    settings, stream = ugcl.Settings(**QUICK), ugcl.make_stream(easy_dataset("graphs", CLASSES[:4]))
    learner = ugcl.trained_readout(settings, ugcl.make_strategy("gem", settings), LINEN)
    first = learner.learn(learner.init(0), stream.task(0))[0]
    run = ugcl.run_stream(learner, stream)
    assert run.ap > 75
    assert_same(run.state.model["encoder"], first.model["encoder"])
    assert run.state.memory.graphs.features.shape == (30, 12)
    assert run.state.memory.graphs.adjacency.nnz == 0


@pytest.mark.parametrize("pooled_by_the_user", [True, False])
def test_a_plain_sum_over_a_long_ring_counts_its_nodes(pooled_by_the_user):
    def apply(params, graph):
        return ugcl.sum_pool(graph, graph.nodes) if pooled_by_the_user else graph.nodes

    rings = GraphSet.concatenate([ring(97), ring(200)])
    assert embedded(ugcl.Encoder(no_params, apply), rings).ravel().tolist() == [97, 200]


def test_an_encoder_sees_a_lone_node_as_real():
    encoder = ugcl.Encoder(no_params, lambda _, graph: graph.nodes * ugcl.node_mask(graph)[:, None])
    lone = as_jraph(GraphSet.from_edges(np.ones((1, 1)), np.array([0]), np.array([0])))
    assert frozen_encoder(ugcl.Settings(), encoder).apply({}, lone).vectors.tolist() == [[1]]


@pytest.mark.parametrize("told_by", ["edge_kinds", "edge_features"])
def test_the_quotient_and_the_cache_tell_edges_apart(told_by):
    def marked(marks):
        ends = np.arange(100), (np.arange(100) + 1) % 100
        given = {"kinds": marks} if told_by == "edge_kinds" else {"edge_features": marks[:, None]}
        return GraphSet.from_edges(np.ones((100, 1)), *ends, **given)

    real_nodes = []

    def apply(params, graph):
        jax.debug.callback(real_nodes.append, ugcl.node_mask(graph).sum())
        marks = graph.edges["kind"] if told_by == "edge_kinds" else graph.edges["features"][:, 0]
        weighted = graph._replace(edges=ugcl.edge_weights(graph) * marks**2)
        return ugcl.aggregate(graph, ugcl.aggregate(weighted, graph.nodes) ** 2)

    graphs = GraphSet.concatenate([marked(np.arange(100) // run % 2 + 1) for run in (100, 1, 2)])
    plain, merged = (
        embedded(ugcl.Encoder(no_params, apply, quotient=q), graphs) for q in (False, True)
    )
    assert plain.ravel().tolist() == merged.ravel().tolist() == [800, 5000, 5900]
    assert real_nodes == [300, 5]


def test_no_learner_is_spared_work_by_another(monkeypatch):
    counts, encode = [], embedding.encode
    monkeypatch.setattr(embedding, "encode", lambda *a: counts.append(len(a[2])) or encode(*a))
    stream, totals = ugcl.make_stream(easy_dataset("graphs")), []
    for _ in range(2):
        ugcl.run_stream(ugcl.make_learner("gesn-slda", units=24), stream)
        totals.append(sum(counts))
    assert totals[1] == 2 * totals[0] == 2 * np.sum(stream.parts != "valid")


@pytest.mark.parametrize(
    ("encoder", "scenario", "message"),
    [
        (len, "graphs", r"wrap a flax module.*Encoder\(init, apply\)"),
        (
            replace(OWN_FEATURES, apply=lambda p, g: g.nodes[:, 0]),
            "graphs",
            r"or \(G, D\).*\(32,\)",
        ),
        (replace(OWN_FEATURES, apply=lambda p, g: jnp.ones((3, 2))), "nodes", r"node vectors for"),
        (replace(OWN_FEATURES, apply=lambda p, g: p["w"]), "nodes", "raised KeyError"),
        (replace(OWN_FEATURES, init=lambda key, g: "weights"), "nodes", "pytree of arrays"),
        (
            ugcl.Encoder(no_params, lambda p, g: ugcl.sum_pool(g, g.nodes), quotient=True),
            "graphs",
            "quotient=True should give",
        ),
    ],
)
def test_a_wrong_encoder_is_named_with_what_was_expected(encoder, scenario, message):
    with pytest.raises(ugcl.InputError, match=message):
        learner = ugcl.closed_form(ugcl.Settings(scenario=scenario), encoder)
        learner.learn(learner.init(0), easy_dataset(scenario).items())
