"""How unlike the taught nodes a node and its surroundings are."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ugcl_jax.graphs.chunks import links_from_others
from ugcl_jax.graphs.collection import GraphSet


def strangeness(
    graphs: GraphSet, distances: np.ndarray, is_taught: np.ndarray, usual: np.ndarray
) -> np.ndarray:
    """(N,) for the nodes of one graph, as a sum of four signs, each in deviations of `usual` nodes.

    They are a node's (N,) `distances` from the kept nodes, those two hops around it, and how few
    nodes were taught one and two hops around it. A taught node does not count for itself.
    """
    around = _Neighbours(graphs)
    taught = is_taught - around.mean(is_taught.astype(np.float64))[usual].mean()
    near = around.mean(taught)
    far = around.mean(near) - around.returning() * taught
    wider = around.mean(around.mean(distances - distances[usual].mean()))
    signs = np.stack([distances, wider, -near, -far])
    spreads = signs[:, usual].std(axis=1, keepdims=True)
    # Where nearly all nodes were taught, one untaught neighbour must not decide.
    return (signs / np.maximum(spreads, [[1e-6], [1e-6], [0.05], [0.05]])).sum(axis=0)


class _Neighbours:
    """Means over each node's other neighbours, by edge weight, on the host and in chunks."""

    def __init__(self, graphs: GraphSet) -> None:
        self._graphs = graphs
        degrees = self._by_node(lambda span, links: links.sum(axis=1))
        self._shares = 1 / np.maximum(degrees, 1e-30)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Of (N,) `values`; 0 for a node without neighbours."""
        return self._shares * self._by_node(lambda span, links: links @ values)

    def returning(self) -> np.ndarray:
        """(N,) a node's own share in the mean of its neighbours' means."""
        backwards = self._graphs.adjacency.T.tocsr()

        def there_and_back(span: slice, links: sparse.csr_array) -> np.ndarray:
            return links.astype(np.float64).multiply(backwards[span]) @ self._shares

        return self._shares * self._by_node(there_and_back)

    def _by_node(self, reduce: Callable[[slice, sparse.csr_array], np.ndarray]) -> np.ndarray:
        results = np.zeros(self._graphs.node_count)
        for span, links in links_from_others(self._graphs, np.arange(len(results))):
            results[span] = reduce(span, links)
        return results
