"""The label of each taught node of one graph, and how the node is found again.

A node is known by its id together with its features. Ids alone, such as row numbers, would carry
one network's labels into another.
"""

from typing import Any

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.hashing import mix, mix32, row_hashes, run_sums
from ugcl_jax.methods.views.keeping import Examples
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.readouts.moments import array_module


def node_hashes(items: Items) -> np.ndarray:
    """(N,) a hash of each node's id, or else its number, and its features."""
    keys = items.node_keys if has_ids(items) else mix(np.arange(items.graphs.node_count))
    return mix(row_hashes(items.graphs.features) + keys)


def has_ids(items: Items) -> bool:
    return items.node_keys is not None and len(items.node_keys) == items.graphs.node_count


def located(examples: Examples, hashes: np.ndarray) -> np.ndarray:
    """(M,) the node among (N,) `hashes` that each example is, or -1."""
    order = np.argsort(hashes)
    nodes = order[np.searchsorted(hashes, examples.hashes, sorter=order).clip(max=len(hashes) - 1)]
    return np.where(hashes[nodes] == examples.hashes, nodes, -1)


def register(nodes: np.ndarray, codes: np.ndarray, features: Any) -> Params:
    """What finds taught `nodes` where there are no ids, as in a GraphsTuple."""
    signatures = _signatures(features[nodes])
    halves = np.stack([signatures >> 16, signatures & 0xFFFF])
    return as_float32(nodes=nodes, codes=codes, signatures=halves)


def registered(taught: Params, features: Any) -> Any:
    """(M,) the rows of `features` that the register's nodes are, or -1. Jittable.

    That is the node's old number if its features are still there, or else their only row.
    """
    xp, now = array_module(taught, features), _signatures(features)
    high, low = taught["signatures"].astype(np.uint32)
    then, nodes, last = high << 16 | low, taught["nodes"].astype(np.int32), len(now) - 1
    order = xp.argsort(now)
    start, end = (xp.searchsorted(now[order], then, side) for side in ("left", "right"))
    moved = xp.where(end - start == 1, order[xp.minimum(start, last)], -1)
    return xp.where((now[xp.minimum(nodes, last)] == then) & (nodes <= last), nodes, moved)


def label_table(nodes: Any, goals: Any, count: int) -> Any:
    """(count, C) the sum of the (M, C) `goals` at each node; -1 is no node. Jittable."""
    xp = array_module(nodes, goals)
    table = xp.zeros((count + 1, goals.shape[1]), np.float32)
    if xp is not np:
        return table.at[nodes].add(goals)[:-1]
    np.add.at(table, nodes, goals)
    return table[:-1]


def _signatures(rows: Any) -> Any:
    """(K,) a uint32 hash of each row, the same on any device, and whether dense or sparse."""

    def hashed(cells: Any, columns: Any) -> Any:
        bits = cells.astype(np.float32).view(np.uint32)
        return mix32(bits + mix32(columns.astype(np.uint32))) * (cells != 0)

    if sparse.issparse(rows):
        cells = hashed(rows.data, rows.indices).astype(np.uint64)
        return run_sums(cells, rows.indptr).astype(np.uint32)
    return hashed(rows, np.arange(rows.shape[1])).sum(axis=1, dtype=np.uint32)
