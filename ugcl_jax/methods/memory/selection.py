"""Which items of a class a buffer keeps: those of least cost (Zhou and Cao, 2021)."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.settings import BufferSettings

Selection: TypeAlias = Callable[
    [BufferSettings, Sequence[Items], np.ndarray, np.random.Generator], np.ndarray
]
"""(K,) costs of the items of all the pools, which lie in (K,) numbered classes."""

COVERAGE_SAMPLE = 2048
"""Coverage is measured against a sample of other classes' items, to keep its cost linear."""


def at_random(
    settings: BufferSettings, pools: Sequence[Items], groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """No cost, so that the random draw which breaks ties decides."""
    return np.zeros(len(groups))


def mean_feature(
    settings: BufferSettings, pools: Sequence[Items], groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The squared distance to the class's mean, up to a constant."""
    vectors, costs = _vectors_and_squares(pools)
    for group in range(groups.max() + 1):
        own = np.flatnonzero(groups == group)
        costs[own] -= 2 * (vectors[own] @ vectors[own].mean(axis=0))
    return costs


def coverage(
    settings: BufferSettings, pools: Sequence[Items], groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The number of other classes' items within `coverage_distance`."""
    (vectors, squares), costs = _vectors_and_squares(pools), np.zeros(len(groups))
    for group in range(groups.max() + 1):
        own = np.flatnonzero(groups == group)
        others = rng.permutation(np.flatnonzero(groups != group))[:COVERAGE_SAMPLE]
        columns = vectors[others].toarray().T
        for rows in np.array_split(own, -(-len(own) // COVERAGE_SAMPLE)):
            distances = squares[rows, None] + squares[others] - 2 * (vectors[rows] @ columns)
            costs[rows] = (distances < settings.coverage_distance**2).sum(axis=1)
    return costs


SELECTIONS: dict[str | None, Selection] = {
    "random": at_random,
    "mean-feature": mean_feature,
    "coverage": coverage,
}


def _vectors_and_squares(pools: Sequence[Items]) -> tuple[sparse.csr_array, np.ndarray]:
    parts = [sparse.csr_array(UNITS[pool.scenario].mean_features(pool)) for pool in pools]
    vectors = sparse.vstack(parts, format="csr").astype(np.float64)
    return vectors, vectors.multiply(vectors).sum(axis=1)
