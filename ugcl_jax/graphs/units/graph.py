"""Items that are whole graphs."""

import jax
import numpy as np

from ugcl_jax.graphs.collection import Features, Items, csr
from ugcl_jax.graphs.hashing import graph_hashes
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.units.base import Unit, Value


class GraphUnit(Unit):
    """A graph, such as a molecule, or the one that `link_graphs` makes of a timed link."""

    def gather(self, of_graphs: Value, of_nodes: Value) -> Value:
        return of_graphs

    def own_nodes(self, items: Items) -> np.ndarray:
        return items.graphs.nodes_of(items.index)

    def own_node_mask(self, batch: Batch) -> jax.Array:
        return batch.node_mask

    def mean_features(self, items: Items) -> Features:
        graphs = items.graphs
        shares = np.repeat(1 / np.maximum(graphs.sizes, 1), graphs.sizes)
        means = csr(shares, np.arange(graphs.node_count), graphs.offsets, graphs.node_count)
        return means[items.index] @ graphs.features

    def hashes(self, items: Items) -> np.ndarray:
        return graph_hashes(items.graphs)[items.index]
