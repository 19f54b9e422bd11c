"""How unlike the taught nodes a node and its surroundings are."""

import numpy as np
from scipy import sparse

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
    far = around.mean(near) - around.returning * taught
    wider = around.mean(around.mean(distances - distances[usual].mean()))
    signs = np.stack([distances, wider, -near, -far])
    spreads = signs[:, usual].std(axis=1, keepdims=True)
    # Where nearly all nodes were taught, one untaught neighbour must not decide.
    return (signs / np.maximum(spreads, [[1e-6], [1e-6], [0.05], [0.05]])).sum(axis=0)


class _Neighbours:
    """Means over each node's neighbours, by edge weight and on the host.

    Attributes:
        returning: (N,) a node's own share in the mean of its neighbours' means.
    """

    def __init__(self, graphs: GraphSet) -> None:
        links = graphs.adjacency - sparse.diags_array(graphs.adjacency.diagonal())
        self._means = sparse.diags_array(1 / np.maximum(links.sum(axis=1), 1e-30)) @ links
        self.returning = self._means.multiply(self._means.T).sum(axis=1)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Of (N,) `values`; 0 for a node without neighbours."""
        return self._means @ values
