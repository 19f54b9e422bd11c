"""The class-balanced replay buffer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import Features, Items, csr
from ugcl_jax.graphs.hashing import graph_hashes
from ugcl_jax.graphs.sampling import neighbourhoods
from ugcl_jax.methods.settings import Settings, given

DEFAULT_CAPACITY = 1000
DEFAULT_PER_CLASS = 100
COVERAGE_RIVALS = 2048
"""Coverage is measured against a sample of other classes' items, to keep its cost linear."""


def balanced_quotas(counts: np.ndarray, capacity: int) -> np.ndarray:
    """How many items each class keeps, if the largest class gives one up until all fit."""
    quotas = np.zeros_like(counts)
    for place, group in enumerate(np.argsort(counts, kind="stable")):
        quotas[group] = min(counts[group], (capacity - quotas.sum()) // (len(counts) - place))
    return quotas


def update_buffer(
    settings: Settings, memory: Items | None, task: Items, rng: np.random.Generator
) -> Items | None:
    """The buffer after `task`: its items join, then the largest classes shrink to fit.

    A stored node comes with its graph, kept once, or with a sampled neighbourhood of one large
    graph. Either way, replay never reaches back into old data.
    """
    pools = [task] if memory is None else [memory, task]
    labels = np.concatenate([pool.labels for pool in pools])
    groups, counts = np.unique(labels, return_inverse=True, return_counts=True)[1:]
    capacity = given(settings.memory, DEFAULT_CAPACITY)
    if settings.memory_per_class is not None:
        counts = np.minimum(counts, settings.memory_per_class)
        capacity = counts.sum() if settings.memory is None else capacity
    quotas = balanced_quotas(counts, capacity)

    order = np.lexsort((rng.random(len(labels)), _costs(settings, pools, groups, rng), groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    kept = np.zeros(len(labels), bool)
    kept[order] = ranks < quotas[groups[order]]
    if not kept.any():
        return None

    added = self_contained(task.select(kept[-len(task) :]), settings.stored_fanouts, rng)
    parts = [added] if memory is None else [memory.select(kept[: len(memory)]).compact(), added]
    return _each_graph_once(Items.concatenate(parts))


def extend_buffer(
    settings: Settings, memory: Items | None, task: Items, rng: np.random.Generator
) -> Items | None:
    """ER-GNN's buffer: each task adds its best items of each class, and none ever leaves."""
    own = {
        "memory": None,
        "memory_per_class": given(settings.memory_per_class, DEFAULT_PER_CLASS),
        "selection": settings.selection or "mean-feature",
    }
    added = update_buffer(settings.model_copy(update=own), None, task, rng)
    if memory is None or added is None:
        return memory or added
    return _each_graph_once(Items.concatenate([memory, added]))


def self_contained(items: Items, fanouts: Sequence[int], rng: np.random.Generator) -> Items:
    """`items` with no more of the data than they need: their graphs, or sampled neighbourhoods."""
    if items.scenario != "nodes":
        return items.compact()
    graphs = neighbourhoods(items.graphs, items.index, fanouts, rng)
    return Items("nodes-in-graphs", graphs, graphs.offsets[:-1], items.labels)


def keep_everything(memory: Items | None, task: Items, rng: np.random.Generator) -> Items:
    """All the items so far. Those of one large graph move to its newest form."""
    if memory is None:
        return task
    if task.scenario != "nodes":
        return Items.concatenate([memory, task])
    index, first = np.unique(np.r_[task.index, memory.index], return_index=True)
    return replace(task, index=index, labels=np.r_[task.labels, memory.labels][first])


def _each_graph_once(items: Items) -> Items:
    if items.are_graphs:
        return items
    graphs, owners = items.graphs, items.owners
    first, which = np.unique(graph_hashes(graphs), return_index=True, return_inverse=True)[1:]
    index = items.index - graphs.offsets[owners] + graphs.offsets[first[which[owners]]]
    return replace(items, index=index).compact()


def _costs(
    settings: Settings, pools: list[Items], groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each class keeps its items of least cost; the rankings are Zhou and Cao's (2021).

    `mean-feature` is the distance to the class mean. `coverage` is the number of other classes'
    items within `coverage_distance`.
    """
    costs = np.zeros(len(groups))
    if settings.selection in (None, "random"):
        return costs
    vectors = sparse.vstack([sparse.csr_array(_vectors(pool)) for pool in pools], format="csr")
    vectors = vectors.astype(np.float64)
    squares = vectors.multiply(vectors).sum(axis=1)
    for group in range(groups.max() + 1):
        own, others = np.flatnonzero(groups == group), np.flatnonzero(groups != group)
        if settings.selection == "mean-feature":
            costs[own] = squares[own] - 2 * (vectors[own] @ vectors[own].mean(axis=0))
            continue
        others = rng.permutation(others)[:COVERAGE_RIVALS]
        rivals = vectors[others].toarray().T
        for rows in np.array_split(own, -(-len(own) // COVERAGE_RIVALS)):
            distances = squares[rows, None] + squares[others] - 2 * (vectors[rows] @ rivals)
            costs[rows] = (distances < settings.coverage_distance**2).sum(axis=1)
    return costs


def _vectors(items: Items) -> Features:
    """(K, F) a node's input features, or their mean over a graph."""
    graphs = items.graphs
    if not items.are_graphs:
        return graphs.features[items.index]
    shares = np.repeat(1 / np.maximum(graphs.sizes, 1), graphs.sizes)
    means = csr(shares, np.arange(graphs.node_count), graphs.offsets, graphs.node_count)
    return means[items.index] @ graphs.features
