"""Kernel ridge regression over kept items, with exact leave-one-out outputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.readouts import triangular

Similarity: TypeAlias = Callable[[Any, Any], jax.Array]
"""From (K, D) and (M, D) vectors to (K, M) values of a kernel, at most 1. Jittable."""

TILE = 512
"""The host compares square tiles of this side, so that one program serves all numbers of items."""

LEAST_RIDGE = 3e-3
"""With less on its diagonal, rounding in float32 could make a kernel matrix indefinite."""

BOUND = 4
"""A standardised cell lies within so many deviations."""


def scaling_of(vectors: np.ndarray) -> Params:
    """Puts two vectors about sqrt(2) apart."""
    centre, spread = vectors.mean(axis=0, dtype=np.float64), vectors.std(axis=0, dtype=np.float64)
    varies = spread > 1e-4 * np.abs(centre) + 1e-6
    factors = varies / np.where(varies, spread, 1)
    return as_float32(centre=centre, factors=factors, size=1 / np.sqrt(max(varies.sum(), 1)))


def scaled(scaling: Params, vectors: Any) -> Any:
    """Jittable. An empty `scaling` changes nothing."""
    if "factors" not in scaling:
        return vectors
    standard = (vectors - scaling["centre"]) * scaling["factors"]
    return standard.clip(-BOUND, BOUND) * scaling["size"]


def tanimoto(left: Any, right: Any) -> jax.Array:
    """For bits packed in 16-bit whole numbers: those set in both, over those set in either."""
    halves = (jnp.asarray(side).astype(jnp.uint32) for side in (left, right))
    left, right = (side[:, ::2] << 16 | side[:, 1::2] for side in halves)

    def count(words: Any) -> jax.Array:
        return jax.lax.population_count(words).sum(axis=-1, dtype=jnp.uint32)

    both = jax.lax.map(lambda row: count(row & right), left)
    return both / jnp.maximum(count(left)[:, None] + count(right) - both, 1)


def cauchy(left: Any, right: Any) -> jax.Array:
    """1 / (1 + |a - b|^2). Its heavy tail suits any scale better than a Gaussian's does."""
    with jax.default_matmul_precision("float32"):
        squares = (left * left).sum(axis=1)[:, None] + (right * right).sum(axis=1)
        return 1 / (1 + jnp.maximum(squares - 2 * left @ right.T, 0))


def similarities(similarity: Similarity, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`similarity(left, right)` for host arrays. If they are one, only the lower half is filled."""
    matrix, tiles = np.zeros((len(left), len(right)), np.float32), _tiles(right)
    for row, tile in enumerate(_tiles(left)):
        others = tiles[: row + 1] if left is right else tiles
        results = np.hstack([_compared(similarity, tile, other) for other in others])
        part = matrix[row * TILE : (row + 1) * TILE, : len(others) * TILE]
        part[...] = results[: len(part), : part.shape[1]]
    return matrix


def kernel_ridge(
    matrix: np.ndarray, goals: np.ndarray, ridges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(M, C) coefficients a = (K + diag(ridges))^-1 goals, and the leave-one-out outputs.

    The lower half of the (M, M) `matrix` is read, and all of it is overwritten.
    """
    matrix[np.diag_indices_from(matrix)] += np.maximum(ridges, LEAST_RIDGE)
    triangular.factorise(matrix)
    coefficients = triangular.solve(matrix, goals)
    triangular.invert(matrix)
    return coefficients, goals - coefficients / np.einsum("ij,ij->j", matrix, matrix)[:, None]


def held_out_by_ridge(matrix: np.ndarray, goals: np.ndarray) -> Callable[[float], np.ndarray]:
    """The leave-one-out outputs of `kernel_ridge` for any one ridge, from one decomposition."""
    values, basis = np.linalg.eigh(matrix.astype(np.float64))
    along, squares = basis.T @ goals, np.square(basis)

    def held_out(ridge: float) -> np.ndarray:
        inverse = 1 / (np.maximum(values, 0) + ridge)
        return goals - basis @ (inverse[:, None] * along) / (squares @ inverse)[:, None]

    return held_out


def _tiles(vectors: np.ndarray) -> list[jax.Array]:
    parts = (vectors[start : start + TILE] for start in range(0, len(vectors), TILE))
    return [jax.device_put(np.pad(part, ((0, TILE - len(part)), (0, 0)))) for part in parts]


@partial(quick_jit, static_argnums=0)
def _compared(similarity: Similarity, left: Any, right: Any) -> jax.Array:
    return similarity(left, right)
