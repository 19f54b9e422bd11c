"""Items that an encoder has turned into rows of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ugcl_jax.graphs.collection import Features, GraphSet, Items
from ugcl_jax.graphs.hashing import row_hashes
from ugcl_jax.graphs.units.node import NodeItems


def vector_items(vectors: Features, labels: np.ndarray) -> Items:
    """Items for (K, D) `vectors`, which stand as the features of `Items.graphs`."""
    none = np.zeros(0, int)
    table = GraphSet.from_edges(vectors, none, none)
    return Items("vectors", table, np.arange(len(labels)), labels)


class VectorUnit(NodeItems):
    """A row without any context."""

    def hashes(self, items: Items) -> np.ndarray:
        return row_hashes(self.mean_features(items))

    def with_context(self, items: Items, fanouts: Sequence[int], bits: Any) -> Items:
        return self.joined([items])

    def joined(self, parts: Sequence[Items]) -> Items:
        rows = np.concatenate([self.mean_features(part) for part in parts])
        return vector_items(rows, np.concatenate([part.labels for part in parts]))

    def accumulated(self, earlier: Items, task: Items) -> Items:
        return self.joined([earlier, task])
