"""Seeded data sets for `accelerator.py`. Three have the sizes and the sparsity of real ones."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

import ugcl_jax as ugcl


def trees(count: int, nodes: int, classes: int = 10) -> ugcl.Dataset:
    """Random trees with a few more edges, whose features hint at their class."""
    rng = np.random.default_rng(0)
    sizes, labels = rng.integers(nodes // 2, 3 * nodes // 2, count), np.arange(count) % classes
    starts, every = np.repeat(sizes.cumsum() - sizes, sizes), np.arange(sizes.sum())
    senders = np.r_[every, every[::4]]
    earlier = (rng.random(len(senders)) * (senders - starts[senders])).astype(int)
    edges = np.stack([senders, starts[senders] + earlier], axis=1)
    features = rng.standard_normal((len(every), 16), np.float32)
    features += 0.25 * rng.standard_normal((classes, 16), np.float32)[np.repeat(labels, sizes)]
    return ugcl.from_arrays(edges[senders != edges[:, 1]], features, labels, sizes=sizes)


def aromaticity() -> ugcl.Dataset:
    """3,870 chains with rings, of about 30 atoms and 74 binary features, in 30 classes."""
    rng, labels = np.random.default_rng(0), np.arange(3870) % 30
    sizes = np.round(rng.lognormal(np.log(20 + 0.65 * labels), 0.25)).astype(int)
    features = _words(rng, np.repeat(labels, sizes), 74, 6, 0.15).toarray()
    return ugcl.from_arrays(_chains(sizes, {1: 1, 5: 10}), features, labels, sizes=sizes)


def coauthor_cs() -> ugcl.Dataset:
    """18,333 nodes in 15 classes, 82,000 edges, and about 60 of 6,805 words for each node."""
    rng, labels = np.random.default_rng(0), np.arange(18_333) % 15
    senders, others = rng.integers(len(labels) - 15, size=(2, 82_000))
    alike = others - labels[others] + labels[senders]
    edges = np.c_[senders, np.where(rng.random(len(others)) < 0.8, alike, others)]
    return ugcl.from_arrays(edges, _words(rng, labels, 6805, 60, 0.2), labels, scenario="nodes")


def cord() -> ugcl.Dataset:
    """1,000 documents of about 14 boxes in 30 classes, each with about 50 of 977 features."""
    rng = np.random.default_rng(0)
    sizes = np.maximum(np.round(rng.lognormal(np.log(11.5), 0.55, 1000)), 2).astype(int)
    labels = rng.integers(30, size=sizes.sum())
    given = _chains(sizes, {1: 1, 2: 2}), _words(rng, labels, 977, 52, 0.2), labels
    dataset = ugcl.from_arrays(*given, sizes=sizes, scenario="nodes-in-graphs")
    return replace(dataset, protocol={"task_sizes": (6,)})


def _chains(sizes: np.ndarray, periods: dict[int, int]) -> np.ndarray:
    """For each distance in `periods`, every so many nodes link to the one so far before them."""
    nodes = np.arange(sizes.sum())
    places = nodes - np.repeat(sizes.cumsum() - sizes, sizes)
    ends = {far: nodes[(places >= far) & (nodes % every == 0)] for far, every in periods.items()}
    return np.concatenate([np.c_[own, own - far] for far, own in ends.items()])


def _words(rng: Any, labels: np.ndarray, width: int, count: int, share: float) -> sparse.csr_array:
    """Rows of `count` draws of a column, of which a `share` are among those of the row's class."""
    columns, classes = rng.integers(width, size=(len(labels), count)), labels.max() + 1
    own = np.minimum(columns - columns % classes + labels[:, None], width - 1)
    columns = np.where(rng.random(columns.shape) < share, own, columns).ravel()
    cells = np.ones(len(columns), bool), (np.arange(len(columns)) // count, columns)
    return sparse.csr_array(cells, shape=(len(labels), width)).astype(np.float32)
