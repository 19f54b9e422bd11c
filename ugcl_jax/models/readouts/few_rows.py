"""The kernels of a few vectors with many kept ones, on the host, in one pass over the latter."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.derived import while_alive
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.kernels import BOUND, TILE, scaled

FEW_ROWS = 16


def tanimoto(vectors: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """(K, M) `kernels.tanimoto`."""
    (own, own_counts), (words, counts) = _packed(vectors), _packed_once(kept)
    # A fingerprint is mostly zeros, and only its other words can meet any bit.
    shared = (np.bitwise_count(words[row > 0] & row[row > 0, None]) for row in own.T)
    both = np.array([each.sum(axis=0, dtype=np.int32) for each in shared])
    return (both / np.maximum(own_counts[:, None] + counts - both, 1)).astype(np.float32)


def cauchy(scalings: Sequence[Params], vectors: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
    """For each scaling, (K, M) `kernels.cauchy` of the `scaled` vectors.

    Scaling is affine but for a few bounded cells, so it moves to the other side of the product.
    """
    own = [scaled(scaling, vectors) for scaling in scalings]
    pulled = [each * s["factors"] * s["size"] for each, s in zip(own, scalings, strict=True)]
    products, results = np.split(np.vstack(pulled) @ kept.T, len(scalings)), []
    for scaling, left, weights, dots in zip(scalings, own, pulled, products, strict=True):
        squares, cuts = _bounded(kept, scaling["centre"], scaling["factors"])
        dots = dots - (weights @ scaling["centre"])[:, None] + scaling["size"] * (cuts @ left.T).T
        squares = (left * left).sum(axis=1)[:, None] + scaling["size"] ** 2 * squares
        results.append(1 / (1 + np.maximum(squares - 2 * dots, 0)))
    return results


def _packed(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(W, K) the words of each fingerprint, and (K,) how many bits it has."""
    words = np.ascontiguousarray(vectors.T, np.uint16)
    return words, np.bitwise_count(words).sum(axis=0, dtype=np.int32)


_packed_once = while_alive(_packed)


@while_alive
def _bounded(
    kept: np.ndarray, centre: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array]:
    """(M,) the squared lengths of the standardised rows, and (M, D) what bounding adds to them."""
    squares, cuts = [], []
    for start in range(0, len(kept), TILE):
        rows = (kept[start : start + TILE] - centre) * factors
        inside = rows.clip(-BOUND, BOUND)
        squares.append(np.square(inside).sum(axis=1))
        cuts.append(sparse.csr_array(inside - rows))
    return np.concatenate(squares), sparse.vstack(cuts, format="csr")
