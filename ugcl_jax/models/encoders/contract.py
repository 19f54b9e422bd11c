"""What the library asks of a frozen encoder."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.graphs.pooling import max_pool, sum_pool, weighted_sum_pool


class Encoded(NamedTuple):
    """(G, D) or (N, D) vectors, and (G,) how each graph's iteration ended, as a `Status`."""

    vectors: Any
    status: Any


class FrozenEncoder(ABC):
    """From a padded graph to a vector for each graph or node. Hashable."""

    @property
    def quotient_above(self) -> int | None:
        """Graphs of more nodes may come as their 1-WL quotient; None if that would be wrong."""
        return None

    @property
    def uses_hubs(self) -> bool:
        """Whether it gains from `Plan.hubs`."""
        return False

    @property
    def reads_edge_kinds(self) -> bool:
        return False

    @property
    def reads_edge_features(self) -> bool:
        return False

    @property
    def reads_times(self) -> bool:
        """Whether a graph is to bring its `Timeline`."""
        return False

    @property
    def standardises(self) -> bool:
        """Whether its continuous input columns are standardised."""
        return True

    @abstractmethod
    def fit(self, key: jax.Array, graphs: GraphSet) -> Any:
        """Its parameters, drawn on the host for the first task's graphs."""

    @abstractmethod
    def apply(
        self, params: Any, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        """Jittable. For a quotient graph, (N,) `counts` say how many nodes each one stands for."""

    def apply_in_chunks(self, params: Any, graph: GraphSet, nodes: np.ndarray) -> Encoded | None:
        """What `apply` gives for some `nodes` of one large host graph, in less memory.

        None if the encoder has no such way.
        """
        return None


def pooled(
    pooling: str, graph: GraphsTuple, states: jax.Array, plan: Plan | None, counts: Any
) -> jax.Array:
    """(G, H) the sum, mean or max of `states`, with each node taken `counts` times."""
    if pooling == "max":
        return max_pool(graph, states, plan)
    counts = jnp.ones(len(states), states.dtype) if counts is None else counts
    sums = weighted_sum_pool(graph, states, counts, plan)
    return (
        sums if pooling == "sum" else sums / jnp.maximum(sum_pool(graph, counts[:, None], plan), 1)
    )


def settled(graph: GraphsTuple, vectors: jax.Array) -> Encoded:
    """The result of an encoder that has no iteration to report on."""
    return Encoded(vectors, jnp.zeros(len(graph.n_node), jnp.int32))
