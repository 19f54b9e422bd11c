"""The graph echo state network of *Continual Learning with Graph Reservoirs*."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.padded import GraphsTuple, Plan, adjacency, node_owners, project
from ugcl_jax.graphs.sparse import SparseMatrix, multiply
from ugcl_jax.models.encoders.hubs import hub_update
from ugcl_jax.models.encoders.implicit import differentiable
from ugcl_jax.models.params import Params, drawn


class Status(IntEnum):
    """How a graph's iteration ended."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    NOT_FINITE = 2


class FixedPoint(NamedTuple):
    """(N, H) node states, and for each graph (G,) the steps that it took and its `Status`."""

    states: Any
    steps: Any
    status: Any


@dataclass(frozen=True)
class Reservoir:
    """From h = 0, repeats h_v <- tanh(x_v W_in + (sum of w h_u over edges u -> v) W / radius).

    >>> graph, reservoir = to_graphs_tuple(from_smiles(["CCO"]).graphs), Reservoir(units=8)
    >>> params = reservoir.init(jax.random.key(0), graph.nodes.shape[1])
    >>> states, steps, status = jax.jit(reservoir.apply)(params, graph, spectral_radius(graph))
    >>> sum_pool(graph, states)[0].shape, int(status[0])
    ((8,), 0)

    Attributes:
        units: H.
        spectral_radius: of W. Below 1, and with `radius` that of the adjacency, the paper's
            necessary condition for a unique fixed point holds.
        input_scale: W_in is uniform between plus and minus this.
        tolerance: a graph stops when none of its states changes by as much. It then stays as it
            is, so no result depends on the other graphs in a batch.
        max_steps: the cap on the iteration.
    """

    units: int = 256
    spectral_radius: float = 0.9
    input_scale: float = 1.0
    tolerance: float = 1e-4
    max_steps: int = 100

    def init(self, key: jax.Array, features: int) -> Params:
        """Random `input` (F, H) and `recurrent` (H, H) weights, the same under `jit` and `vmap`."""

        def draw(rng: np.random.Generator) -> Params:
            recurrent = self._recurrent(rng)
            inputs = self.input_scale * rng.uniform(-1, 1, (features, self.units))
            return {"input": inputs.astype(np.float32), "recurrent": recurrent.astype(np.float32)}

        return drawn(key, draw)

    def apply(
        self, params: Params, graph: GraphsTuple, radius: Any, plan: Plan | None = None
    ) -> FixedPoint:
        """Iterate to the fixed point. Jittable, and differentiable in both modes.

        The derivatives, by weights, features, edge weights and radius, are those of the exact
        fixed point, so they hold for the graphs that have converged.

        Args:
            params: from `init`.
            graph: with (N, F) node features.
            radius: the adjacency's spectral radius: one for all graphs, or (G,) each graph's own.
            plan: optional, for speed. The hubs that it names are updated twice a step.

        Returns:
            (N, H) `states` in the dtype of the features and weights, and (G,) each graph's `steps`
            and `status`: 0 for converged, 1 for out of steps and 2 for not finite.
        """
        links = adjacency(graph, plan)
        radii = jnp.broadcast_to(jnp.where(radius > 0, radius, 1), len(graph.n_node))
        links = replace(links, values=links.values / radii[node_owners(graph, plan)[links.rows]])
        with jax.default_matmul_precision("float32"):
            drive = project(graph.nodes, params["input"])
        return self.settle(params["recurrent"], drive, links, graph, plan)

    def settle(
        self,
        recurrent: jax.Array,
        drive: jax.Array,
        links: SparseMatrix,
        graph: GraphsTuple,
        plan: Plan | None = None,
    ) -> FixedPoint:
        """The fixed point of h = tanh(drive + links h recurrent), for each of `graph`'s graphs."""
        owners, limits = node_owners(graph, plan), (self.tolerance, self.max_steps)
        # Half precision is too coarse to reach the tolerance, so only the result has it.
        given = jnp.result_type(recurrent, drive)
        working = jnp.promote_types(given, jnp.float32)
        recurrent, drive = jnp.asarray(recurrent, working), jnp.asarray(drive, working)
        links = replace(links, values=links.values.astype(working))
        found = self._iterate(*jax.lax.stop_gradient((recurrent, drive, links)), graph, plan)
        inputs = recurrent, drive, replace(links, ordering=None)
        states = differentiable(*limits, len(graph.n_node), found.states, owners, *inputs)
        return found._replace(states=states.astype(given))

    def _recurrent(self, rng: np.random.Generator) -> np.ndarray:
        weights = rng.uniform(-1, 1, (self.units, self.units))
        return weights * (self.spectral_radius / np.abs(np.linalg.eigvals(weights)).max())

    def _mixed(self, heard: jax.Array, recurrent: jax.Array) -> jax.Array:
        return heard @ recurrent

    def _iterate(
        self,
        recurrent: jax.Array,
        drive: jax.Array,
        links: SparseMatrix,
        graph: GraphsTuple,
        plan: Plan | None,
    ) -> FixedPoint:
        owners, count = node_owners(graph, plan), len(graph.n_node)
        update_hubs = hub_update(recurrent, drive, links, plan)

        def largest_by_graph(change: jax.Array) -> jax.Array:
            by_node = jnp.abs(change).max(axis=1)
            return jax.ops.segment_max(by_node, owners, count, indices_are_sorted=True)

        def advance(carry: Any) -> Any:
            states, steps, moving = carry
            updated = jnp.tanh(drive + self._mixed(multiply(links, states), recurrent))
            updated = update_hubs(jnp.where(moving[owners, None], updated, states), moving)
            return updated, steps + moving, largest_by_graph(updated - states) >= self.tolerance

        def unfinished(carry: Any) -> jax.Array:
            return carry[2].any() & (carry[1].max() < self.max_steps)

        # Accelerators' default precision is too coarse to reach the tolerance.
        with jax.default_matmul_precision("float32"):
            first = update_hubs(jnp.tanh(drive), jnp.ones(count, bool))
            start = first, jnp.ones(count, jnp.int32), largest_by_graph(first) >= self.tolerance
            states, steps, moving = jax.lax.while_loop(unfinished, advance, start)
        broken = jax.ops.segment_max(jnp.isnan(states.sum(axis=1)) * 1, owners, count) > 0
        status = jnp.where(moving, Status.OUT_OF_STEPS, Status.CONVERGED)
        status = jnp.where(broken, Status.NOT_FINITE, status)
        return FixedPoint(states, steps, status.astype(jnp.int32))


@dataclass(frozen=True)
class RingReservoir(Reservoir):
    """A `Reservoir` whose units form one cycle (Gallicchio and Micheli, 2020).

    Each unit feeds only the next, with the weight `spectral_radius`, so W shifts the states and
    needs no dense product. The iteration reads that one weight from `recurrent[-1, 0]`.
    """

    def _recurrent(self, rng: np.random.Generator) -> np.ndarray:
        return self.spectral_radius * np.roll(np.eye(self.units), 1, axis=1)

    def _mixed(self, heard: jax.Array, recurrent: jax.Array) -> jax.Array:
        return recurrent[-1, 0] * jnp.roll(heard, 1, axis=1)
