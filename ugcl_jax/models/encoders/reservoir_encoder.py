"""Encoders that need no training: from a padded graph to a vector for each graph or node."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.graphs.pooling import max_pool, sum_pool
from ugcl_jax.graphs.sparse import Ordering, SparseMatrix, multiply
from ugcl_jax.graphs.spectral import largest_radius, spectral_radius
from ugcl_jax.models.backbones.network import Params
from ugcl_jax.models.encoders.reservoir import Reservoir


class Encoded(NamedTuple):
    """(G, D) or (N, D) vectors, and (G,) how each graph's iteration ended, as a `Status`."""

    vectors: Any
    status: Any


class Encoder(Protocol):
    """A frozen, hashable description of an encoder."""

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        """Float32 parameters, drawn and scaled on the host for the first task's graphs."""

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        """Jittable. For a quotient graph, (N,) `counts` say how many nodes each one stands for."""


@dataclass(frozen=True)
class ReservoirEncoder:
    """The reservoir's fixed point, pooled for graphs and as it is for nodes.

    Attributes:
        pooling: "sum", "mean" or "max"; None for nodes.
        own_radius: scale the recurrence by each graph's own spectral radius. Otherwise all graphs
            share one, as in the paper: the largest among the first task's.
    """

    reservoir: Reservoir
    pooling: str | None = "sum"
    own_radius: bool = False

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        params = self.reservoir.init(key, graphs.width)
        if self.own_radius:
            return params
        # Three digits are plenty, and let folds share their embeddings.
        return params | {"radius": np.array(float(f"{largest_radius(graphs):.3g}"), np.float32)}

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        radius = spectral_radius(graph, plan, counts) if self.own_radius else params["radius"]
        states, _, status = self.reservoir.apply(params, graph, radius, plan)
        if self.pooling is None:
            return Encoded(states, status)
        return Encoded(pooled(self.pooling, graph, states, plan, counts), status)


def pooled(
    pooling: str, graph: GraphsTuple, states: jax.Array, plan: Plan | None, counts: Any
) -> jax.Array:
    """(G, H) the sum, mean or max of `states`, with each node taken `counts` times."""
    if pooling == "max":
        return max_pool(graph, states, plan)
    counts = jnp.ones((len(states), 1)) if counts is None else counts[:, None]
    if plan is None:
        sums = sum_pool(graph, counts * states)
    else:
        # As a sparse product, the sum needs neither a weighted copy nor a scatter.
        starts = jnp.cumulative_sum(graph.n_node, include_initial=True)
        nodes, shape = jnp.arange(len(states), dtype=starts.dtype), (len(graph.n_node), len(states))
        members = SparseMatrix(plan.owners, nodes, counts[:, 0], shape, Ordering(starts))
        sums = multiply(members, states)
    return sums if pooling == "sum" else sums / jnp.maximum(sum_pool(graph, counts, plan), 1)
