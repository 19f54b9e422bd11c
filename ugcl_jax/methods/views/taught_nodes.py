"""The label of each taught node of one graph, and how the node is found again.

A node is known by its id together with its features. Ids alone, such as row numbers, would carry
one network's labels into another.
"""

from typing import Any

import numpy as np

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.hashing import mix, row_hashes
from ugcl_jax.methods.views.keeping import Examples
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.ranges import clipped, with_cells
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
    """What finds taught `nodes` where there are no ids, as in a GraphsTuple: by their numbers."""
    return as_float32(nodes=nodes, codes=codes, signatures=_signatures(features[nodes]))


def registered(taught: Params, features: Any) -> Any:
    """(M,) the nodes of the register, with -1 for those that have other features now. Jittable."""
    xp, nodes = array_module(taught, features), taught["nodes"].astype(np.int32)
    then = taught["signatures"]
    now = _signatures(features[xp.minimum(nodes, features.shape[0] - 1)])
    is_same = (abs(now - then) <= 1e-4 * then[:, :1]).all(axis=1)
    return xp.where(is_same & (nodes < features.shape[0]), nodes, -1)


def label_table(nodes: Any, goals: Any, count: int) -> Any:
    """(count, C) the sum of the (M, C) `goals` at each node; -1 is no node. Jittable."""
    xp = array_module(nodes, goals)
    table = xp.zeros((count + 1, goals.shape[1]), np.float32)
    if xp is not np:
        return table.at[nodes].add(goals)[:-1]
    np.add.at(table, nodes, goals)
    return table[:-1]


def _signatures(rows: Any) -> Any:
    """(K, 3) sums of the cells, that differ between rows by far more than rounding does."""
    xp, cells = array_module(rows), clipped(None, rows)
    weights = (mix(np.arange(2 * rows.shape[1])) % 1024 / 1024).astype(np.float32).reshape(-1, 2)
    sizes = with_cells(abs, cells).sum(axis=1)
    return xp.hstack([sizes[:, None], cells @ weights])
