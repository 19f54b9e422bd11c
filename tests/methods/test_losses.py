import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import as_jraph, graph_of, random_graphs, ring
from jax.test_util import check_grads

import ugcl_jax as ugcl
from ugcl_jax.graphs.collection import GraphSet

GRAPHS = random_graphs([6, 1, 0, 9], directed=True, weighted=True)
GRAPH = as_jraph(GRAPHS, spare_nodes=4)
NEW, OLD = np.random.default_rng(0).normal(size=(2, len(GRAPH.nodes), 4)).astype("f")


def distance(a, b):
    return 1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def local_loss(new, old=OLD):
    return ugcl.local_structure_loss(new, old, GRAPH, ugcl.node_mask(GRAPH))


def global_loss(new, old=OLD):
    return ugcl.global_structure_loss(new, old, np.arange(len(new)) < 5)


def test_the_local_loss_follows_equations_2_to_4():
    a = GRAPHS.adjacency.toarray()
    np.fill_diagonal(a, 0)
    terms = []
    for node in np.flatnonzero(a.sum(axis=1)):
        vectors = (z[node] - np.average(z[: len(a)], axis=0, weights=a[node]) for z in (NEW, OLD))
        terms.append(distance(*vectors))
    assert 0 < len(terms) < len(a)
    assert local_loss(NEW) == pytest.approx(np.mean(terms), rel=1e-5)


def test_the_global_loss_follows_equation_5():
    assert global_loss(NEW) == pytest.approx(
        np.mean(list(map(distance, NEW[:5], OLD[:5]))), rel=1e-5
    )


@pytest.mark.parametrize("loss", [local_loss, global_loss])
def test_gradients_match_finite_differences_and_skip_the_teacher(loss):
    check_grads(jax.jit(loss), (NEW,), 1, ["rev"], atol=2e-3, rtol=2e-2, eps=1e-2)
    assert not jax.grad(loss, argnums=1)(NEW, OLD).any()
    assert loss(OLD) == pytest.approx(0, abs=1e-6)
    assert np.isnan(loss(NEW * np.nan))


@pytest.mark.parametrize("balance", [0, 1])
def test_cross_entropy_uses_known_classes_and_real_items_only(balance):
    labels, known = np.array([0, 2, 2, 2, -1]), np.array([True, True, True, False])
    logits = NEW[:5].copy()
    logits[4], logits[:, 3] = np.nan, 50
    each = np.log(np.exp(logits[:4, :3]).sum(axis=1)) - logits[np.arange(4), labels[:4]]
    expected = (each[0] + each[1:].mean()) / 2 if balance else each.mean()
    assert ugcl.cross_entropy(logits, labels, known, balance) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("case", ["benzene", "one node", "all padding"])
def test_degenerate_graphs_give_finite_bounded_gradients(case):
    graph = as_jraph(graph_of([], 1, 3) if case == "one node" else ring(6, 3), spare_nodes=5)
    real = case != "all padding"
    network = ugcl.Network(width=8)
    student, teacher = (ugcl.with_classes(network.init(jax.random.key(k), 3), 2) for k in (0, 1))

    def loss(params):
        new, old = network.apply(params, graph), network.apply(teacher, graph)
        local = ugcl.local_structure_loss(new.nodes, old.nodes, graph, ugcl.node_mask(graph) & real)
        mask = ugcl.graph_mask(graph) & real
        whole = ugcl.global_structure_loss(new.pooled, old.pooled, mask)
        return local + whole + ugcl.cross_entropy(
            new.logits, jnp.where(mask, 0, -1), new.known
        ), local

    (total, local), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(student)
    assert local == 0
    assert (total > 0) == real
    assert all(np.abs(leaf).max(initial=0) < 100 for leaf in jax.tree.leaves(gradients))


def test_sampled_nodes_have_neighbours_and_are_equally_likely():
    graphs = GraphSet.concatenate([ring(10), graph_of([(0, 1), (2, 2)], 4), ring(5)])
    graph = as_jraph(graphs, spare_nodes=3)
    keys = jax.random.split(jax.random.key(0), 2000)
    masks = np.asarray(jax.vmap(lambda key: ugcl.sample_nodes(key, graph, 3))(keys))
    assert (np.add.reduceat(masks, graphs.offsets, axis=1) == [3, 2, 3, 0]).all()
    expected = [0.3] * 10 + [1, 1, 0, 0] + [0.6] * 5 + [0] * 3
    np.testing.assert_allclose(masks.mean(axis=0), expected, atol=0.04)
