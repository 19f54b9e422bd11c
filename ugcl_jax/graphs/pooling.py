"""From (N, H) node states to (G, H) graph states. All jittable; an empty graph gives zeros."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ugcl_jax.graphs.arrays import at
from ugcl_jax.graphs.padded import GraphsTuple, Plan, node_owners
from ugcl_jax.graphs.sparse import Ordering, SparseMatrix, multiply

TIED = 1e-5
"""States within this share of their graph's largest share its gradient."""


def sum_pool(graph: GraphsTuple, states: jax.Array, plan: Plan | None = None) -> jax.Array:
    """The sum of each graph's node states."""
    owners = node_owners(graph, plan)
    return jax.ops.segment_sum(states, owners, len(graph.n_node), indices_are_sorted=True)


def weighted_sum_pool(
    graph: GraphsTuple, states: jax.Array, weights: jax.Array, plan: Plan | None = None
) -> jax.Array:
    """The sum of each graph's node states, each times its (N,) `weights`."""
    if plan is None:
        return sum_pool(graph, weights[:, None] * states)
    # As a sparse product, the sum needs neither a weighted copy nor a scatter.
    starts = jnp.cumulative_sum(graph.n_node, include_initial=True)
    nodes, shape = jnp.arange(len(states), dtype=starts.dtype), (len(graph.n_node), len(states))
    return multiply(SparseMatrix(plan.owners, nodes, weights, shape, Ordering(starts)), states)


def mean_pool(graph: GraphsTuple, states: jax.Array, plan: Plan | None = None) -> jax.Array:
    """The mean of each graph's node states."""
    return sum_pool(graph, states, plan) / jnp.maximum(graph.n_node, 1)[:, None]


def max_pool(graph: GraphsTuple, states: jax.Array, plan: Plan | None = None) -> jax.Array:
    """The largest of each graph's node states, unit by unit. Ties share the gradient."""
    largest = _segment_max(len(graph.n_node), states, node_owners(graph, plan))
    return jnp.where(graph.n_node[:, None] > 0, largest, 0)


def weighted_sum_and_max_pool(
    graph: GraphsTuple, states: jax.Array, gates: jax.Array, plan: Plan | None = None
) -> jax.Array:
    """(G, 2H): sum of sigmoid(gate_v) h_v beside max of h_v, for (N, 1) `gates`."""
    weighted = sum_pool(graph, jax.nn.sigmoid(gates) * states, plan)
    return jnp.concatenate([weighted, max_pool(graph, states, plan)], axis=1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _segment_max(count: int, states: jax.Array, owners: jax.Array) -> jax.Array:
    return jax.ops.segment_max(states, owners, count, indices_are_sorted=True)


@_segment_max.defjvp
def _segment_max_slope(count: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX's own derivative takes more passes over the states, and compares them exactly."""
    states, owners = primals
    largest = _segment_max(count, states, owners)
    # XLA may compute the states again for this comparison, and round them otherwise.
    is_largest = states >= at(largest - TIED * jnp.abs(largest), owners)
    sums = partial(
        jax.ops.segment_sum, segment_ids=owners, num_segments=count, indices_are_sorted=True
    )
    ties = jnp.maximum(sums(is_largest.astype(states.dtype)), 1)
    return largest, sums(jnp.where(is_largest, tangents[0], 0)) / ties
