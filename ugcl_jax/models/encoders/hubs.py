"""A second update of the reservoir's hubs in each step, which saves steps for all nodes.

The slowest errors bounce between a hub and its neighbours, one way in each plain step. Updating
the hubs again from their neighbours' new states, as Gauss-Seidel does, makes the round trip in one
step, and costs little because hubs are few. The fixed points are the same.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.batching import Packed, stack_sparse
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.indexing import ranges, take_rows
from ugcl_jax.graphs.padded import Hubs, Plan
from ugcl_jax.graphs.sparse import SparseMatrix, multiply

HUB_DEGREE = 10
"""On REDDIT about one node in 25 has such a degree. A lower bar saves few further steps."""


def hub_mask(graphs: GraphSet) -> np.ndarray:
    """(N,) true for hubs. A node's own edges decide, so node order and batch company do not."""
    return graphs.absolute_adjacency() @ np.ones(graphs.node_count, np.float32) >= HUB_DEGREE


def with_hubs(packed: Packed, is_hub: np.ndarray) -> Packed:
    """The batch with `Hubs` in its plan, given the host graphs' `hub_mask`."""
    nodes, slots = np.flatnonzero(take_rows(is_hub, packed.sources)), len(packed.sources)
    # Each size of room is compiled, so there are only three.
    room = next(room for room in (slots // 12, slots // 4, slots) if room >= len(nodes))
    spare, starts = (0, room - len(nodes)), packed.plan.ordering.row_starts
    degrees, edge_slots = starts[nodes + 1] - starts[nodes], len(packed.graph.senders)
    edges = ranges(starts[nodes], degrees)
    stacked = stack_sparse(
        np.pad(degrees, spare)[None],
        edges,
        np.ones(len(edges), np.float32),
        (edge_slots, edge_slots),
    )
    hubs = Hubs(
        np.pad(nodes.astype(np.int32), spare, constant_values=slots),
        jax.tree.map(lambda part: part[0], stacked),
    )
    return packed._replace(plan=packed.plan._replace(hubs=hubs))


def hub_update(
    recurrent: jax.Array, drive: jax.Array, links: SparseMatrix, plan: Plan | None
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """h <- tanh(drive + links h recurrent) for the plan's hubs, if it has any. Jittable.

    Returns:
        A function from (N, H) states, and (G,) which graphs still move, to the new states.
    """
    if plan is None or plan.hubs is None:
        return lambda states, moving: states
    nodes, edges = jax.tree.map(jnp.asarray, plan.hubs)
    values = edges.values * links.values[edges.columns]
    shape = len(nodes), len(drive)
    into_hubs = SparseMatrix(
        edges.rows, links.columns[edges.columns], values, shape, edges.ordering
    )
    own_drive, owners = (
        jnp.take(part, nodes, axis=0, mode="clip") for part in (drive, plan.owners)
    )

    def update(states: jax.Array, moving: jax.Array) -> jax.Array:
        updated = jnp.tanh(own_drive + multiply(into_hubs, states) @ recurrent)
        return states.at[jnp.where(moving[owners], nodes, len(states))].set(updated, mode="drop")

    return update
