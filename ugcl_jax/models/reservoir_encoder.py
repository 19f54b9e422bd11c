"""The reservoir as a frozen encoder, for batches of graphs and for one large graph.

On a large graph, the iteration holds only two arrays of nodes by units: the states, and their sums
over neighbours. All else is made a chunk of nodes at a time.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.batching import feature_chunks, on_device
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, Plan, aggregate, project
from ugcl_jax.graphs.structure import largest_radius, spectral_radius
from ugcl_jax.models.encoder import Encoded, FrozenEncoder, pool_nodes
from ugcl_jax.models.params import Params
from ugcl_jax.models.reservoir import FixedPoint, Reservoir, RingReservoir, Status
from ugcl_jax.runtime import quick_jit

SMALL_GRAPH = 96
"""Graphs of at most so many nodes have little to merge."""


_aggregate = quick_jit(aggregate)


@dataclass(frozen=True)
class ReservoirEncoder(FrozenEncoder):
    """The reservoir's fixed point, pooled for graphs and as it is for nodes.

    Attributes:
        pooling: "sum", "mean" or "max"; None for nodes.
        own_radius: scale the recurrence by each graph's own spectral radius. Otherwise all graphs
            share one, as in the paper: the largest among the first task's.
    """

    reservoir: Reservoir
    pooling: str | None = "sum"
    own_radius: bool = False

    uses_hubs = True

    @property
    def quotient_above(self) -> int:
        return SMALL_GRAPH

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
        return Encoded(pool_nodes(self.pooling, graph, states, plan, counts), status)

    def apply_in_chunks(self, params: Params, graph: GraphSet, nodes: np.ndarray) -> Encoded | None:
        # A user's subclass may have other equations.
        if self.pooling is not None or type(self.reservoir) not in (Reservoir, RingReservoir):
            return None
        links = on_device(graph.bare())
        radius = float(spectral_radius(*links)[0] if self.own_radius else params["radius"])
        states, _, status = _iterate_in_chunks(self.reservoir, params, graph, links, radius)
        return Encoded(np.asarray(states)[nodes], status)


@dataclass(frozen=True)
class RingEncoder(ReservoirEncoder):
    """A type by which a saved model records that its reservoir is a ring."""

    reservoir: RingReservoir


def _iterate_in_chunks(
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
            updated, change = _update_chunk(states, sums, *weights, features, start)
            states = _write_chunk(states, updated, start)
            changes.append(float(change))
        steps, is_moving = steps + 1, bool(np.max(changes) >= reservoir.tolerance)
        del sums  # Or the next step's would be made beside them.
    status = Status.OUT_OF_STEPS if is_moving else Status.CONVERGED
    status = Status.NOT_FINITE if jnp.isnan(states.sum()) else status
    return FixedPoint(states, np.array([steps]), np.array([status]))


@quick_jit
def _update_chunk(
    states: jax.Array,
    sums: jax.Array,
    kernel: jax.Array,
    recurrent: jax.Array,
    features: Any,
    start: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The next states of the chunk at `start`, and their largest change."""
    before, aggregated = (
        jax.lax.dynamic_slice_in_dim(part, start, features.shape[0]) for part in (states, sums)
    )
    with jax.default_matmul_precision("float32"):
        updated = jnp.tanh(project(features, kernel) + aggregated @ recurrent)
    return updated, jnp.abs(updated - before).max()


@partial(quick_jit, donate_argnums=0)
def _write_chunk(states: jax.Array, chunk: jax.Array, start: jax.Array) -> jax.Array:
    """In place. In one program with `_update_chunk`, XLA would copy all the states first."""
    return jax.lax.dynamic_update_slice_in_dim(states, chunk, start, 0)
