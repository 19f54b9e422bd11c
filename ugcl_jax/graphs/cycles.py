"""Counts of short cycles. Message passing alone takes two triangles for a hexagon."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ugcl_jax.graphs.padded import GraphsTuple, Plan, adjacency, node_owners, row_sums
from ugcl_jax.graphs.sparse import multiply

LARGEST_COUNTED = 96
"""Cycles are counted in graphs of at most so many nodes. The cost per node is in proportion."""


def cycle_counts(
    graph: GraphsTuple, plan: Plan | None = None, sizes: Any = None, largest: int = LARGEST_COUNTED
) -> jax.Array:
    """(N, 4) for lengths 3 to 6, the closed walks through each node that never turn straight back.

    A walk and its reverse count once, so an atom of benzene has [0, 0, 0, 1]. Weights and
    self-loops are ignored, and the nodes of larger graphs get zeros. Jittable.

    Args:
        graph: needs node features only for their number.
        plan: optional, for speed.
        sizes: (G,) the graphs' numbers of nodes before any were merged.
        largest: the most nodes of a graph in which cycles are counted.
    """
    owners, links = node_owners(graph, plan), adjacency(graph, plan)
    is_link, dtype = (links.values != 0) & (links.rows != links.columns), links.values.dtype
    links = replace(links, values=is_link.astype(dtype))
    degrees = row_sums(links)[:, None]
    # Column j follows walks from the node whose slot is j modulo the width: one in each graph.
    zero = jax.nn.one_hot(jnp.arange(len(owners)) % largest, largest, dtype=dtype)
    one = multiply(links, zero)
    two = multiply(links, one) - degrees * zero
    three = multiply(links, two) - (degrees - 1) * one
    pairs = one * two, two * (two - 1), two * three, three * (three - 1)
    counts = jnp.stack([pair.sum(axis=1) for pair in pairs], axis=1) / 2
    is_small = (graph.n_node if sizes is None else sizes) <= largest
    return jnp.where(jnp.asarray(is_small)[owners, None], jnp.maximum(counts, 0), 0)
