"""The reservoir's fixed point on one large graph, with only two arrays of nodes by units.

They are the states and their sums over neighbours. All else is made a chunk of nodes at a time.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.chunks import feature_chunks
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.padded import GraphsTuple, Plan, aggregate, project
from ugcl_jax.models.encoders.reservoir import FixedPoint, Reservoir, Status
from ugcl_jax.models.params import Params

_aggregate = quick_jit(aggregate)


def settled_in_chunks(
    reservoir: Reservoir,
    params: Params,
    graph: GraphSet,
    links: tuple[GraphsTuple, Plan],
    radius: float,
) -> FixedPoint:
    """What `reservoir.apply` gives for one `graph`, whose edges are on a device as `links`."""
    recurrent = params["recurrent"] / (radius if radius > 0 else 1)
    weights, chunks = jax.device_put((params["input"], recurrent)), feature_chunks(graph)
    states, steps, is_moving = jnp.zeros((graph.node_count, len(recurrent)), jnp.float32), 0, True
    while is_moving and steps < reservoir.max_steps:
        sums, changes = _aggregate(links[0], states, links[1]), []
        for start, features in chunks:
            updated, change = _advanced(states, sums, *weights, features, start)
            states = _written(states, updated, start)
            changes.append(float(change))
        steps, is_moving = steps + 1, bool(np.max(changes) >= reservoir.tolerance)
        del sums  # Or the next step's would be made beside them.
    status = Status.OUT_OF_STEPS if is_moving else Status.CONVERGED
    status = Status.NOT_FINITE if jnp.isnan(states.sum()) else status
    return FixedPoint(states, np.array([steps]), np.array([status]))


@quick_jit
def _advanced(
    states: jax.Array,
    sums: jax.Array,
    kernel: jax.Array,
    recurrent: jax.Array,
    features: Any,
    start: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The next states of the chunk at `start`, and their largest change."""
    own, heard = (
        jax.lax.dynamic_slice_in_dim(part, start, features.shape[0]) for part in (states, sums)
    )
    with jax.default_matmul_precision("float32"):
        updated = jnp.tanh(project(features, kernel) + heard @ recurrent)
    return updated, jnp.abs(updated - own).max()


@partial(quick_jit, donate_argnums=0)
def _written(states: jax.Array, chunk: jax.Array, start: jax.Array) -> jax.Array:
    """In place. In one program with `_advanced`, XLA would copy all the states first."""
    return jax.lax.dynamic_update_slice_in_dim(states, chunk, start, 0)
