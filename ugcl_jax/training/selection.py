"""Which items of a class a buffer keeps: those of least cost (Zhou and Cao, 2021)."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.units import UNITS

Selection: TypeAlias = Callable[[Sequence[Items], np.ndarray, float, Any], np.ndarray]
"""(K,) costs of the items of all the pools, which lie in (K,) numbered classes.

It also takes the setting `coverage_distance`, and `bits` for its draws.
"""

COVERAGE_SAMPLE = 2048
"""Coverage is measured against a sample of other classes' items, to keep its cost linear."""


def mean_feature(
    pools: Sequence[Items], groups: np.ndarray, distance: float, bits: Any
) -> np.ndarray:
    """The squared distance to the class's mean, up to a constant."""
    vectors, costs = _vectors_and_squares(pools)
    for group in range(groups.max() + 1):
        own = np.flatnonzero(groups == group)
        costs[own] -= 2 * (vectors[own] @ vectors[own].mean(axis=0))
    return costs


def coverage(pools: Sequence[Items], groups: np.ndarray, distance: float, bits: Any) -> np.ndarray:
    """The number of other classes' items within `distance`."""
    (vectors, squares), costs = _vectors_and_squares(pools), np.zeros(len(groups))
    rng = np.random.default_rng(int(bits))
    for group in range(groups.max() + 1):
        own = np.flatnonzero(groups == group)
        others = rng.permutation(np.flatnonzero(groups != group))[:COVERAGE_SAMPLE]
        columns = vectors[others].toarray().T
        for rows in np.array_split(own, -(-len(own) // COVERAGE_SAMPLE)):
            distances = squares[rows, None] + squares[others] - 2 * (vectors[rows] @ columns)
            costs[rows] = (distances < distance**2).sum(axis=1)
    return costs


SELECTIONS: dict[str, Selection] = {"mean-feature": mean_feature, "coverage": coverage}


def _vectors_and_squares(pools: Sequence[Items]) -> tuple[sparse.csr_array, np.ndarray]:
    parts = [sparse.csr_array(UNITS[pool.scenario].mean_features(pool)) for pool in pools]
    vectors = sparse.vstack(parts, format="csr").astype(np.float64)
    return vectors, vectors.multiply(vectors).sum(axis=1)
