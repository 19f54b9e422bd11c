"""Spectral radii of many graphs at once, on the host."""

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import GraphSet, csr


def spectral_radii(graphs: GraphSet, tolerance: float = 1e-5, max_steps: int = 500) -> np.ndarray:
    """(G,) the largest absolute eigenvalue of each graph's adjacency A; 0 without edges.

    This is power iteration on A'A, which does not oscillate on stars and other bipartite graphs.
    For a directed graph it gives the largest singular value, which bounds the radius from above
    and, unlike it, is not zero on an acyclic graph. Negative weights count by their size. Each
    graph stops when its own estimate moves by less than `tolerance`, relatively.
    """
    radii = np.zeros(len(graphs))
    active = np.flatnonzero(np.diff(graphs.adjacency.indptr[graphs.offsets]))
    bare = GraphSet(np.empty((graphs.node_count, 0), np.float32), graphs.adjacency, graphs.offsets)
    bare = bare if len(active) == len(graphs) else bare.take(active)
    vector = np.ones(bare.node_count, np.float32)
    moving = np.ones(len(active), bool)
    matrix = _absolute(bare.adjacency)
    for _ in range(max_steps):
        if not moving.any():
            break
        if 2 * bare.sizes[moving].sum() < bare.node_count:
            vector = vector[np.repeat(moving, bare.sizes)]
            bare, active, moving = bare.take(np.flatnonzero(moving)), active[moving], moving[moving]
            matrix = _absolute(bare.adjacency)
        image = matrix @ vector
        vector = matrix.T @ image
        image_norms, norms = (_norms(values, bare.offsets) for values in (image, vector))
        vector /= np.repeat(norms, bare.sizes)
        estimates = np.where(image_norms > 1e-30, norms / image_norms, 0)
        change = np.abs(estimates - radii[active])
        radii[active[moving]] = estimates[moving]
        moving &= change > tolerance * estimates
    return radii


def _absolute(matrix: sparse.csr_array) -> sparse.csr_array:
    return csr(np.abs(matrix.data), matrix.indices, matrix.indptr, matrix.shape[1])


def _norms(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    squares = np.add.reduceat(np.square(values, dtype=np.float64), offsets[:-1])
    return np.maximum(np.sqrt(squares), 1e-30).astype(np.float32)
