"""Random features of what happens to each node, averaged over the steps in which anything does."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, Plan, node_count, node_owners, project
from ugcl_jax.graphs.pooling import mean_pool, sum_pool
from ugcl_jax.graphs.timeline import Moment, Timeline, scan_steps, timeline_in
from ugcl_jax.models.encoders.contract import Encoded, FrozenEncoder, settled
from ugcl_jax.models.encoders.ranged_features import row_length
from ugcl_jax.models.encoders.temporal.reservoir import DynamicReservoir
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.ranges import saturated, standardised

PLAIN_INPUTS = 8
"""More node features than this are projected to so many."""


class _Node(NamedTuple):
    """For N nodes, as of the step before: their inputs, what they heard, and its fading sum.

    Attributes:
        steps: (N, 1) those that its graph has taken.
        sums: (N, W + 1) of its random features, and last their number.
    """

    inputs: jax.Array
    heard: jax.Array
    trace: jax.Array
    steps: jax.Array
    sums: jax.Array


@dataclass(frozen=True)
class TemporalFeatures(FrozenEncoder):
    """A small `DynamicReservoir`'s last states, and then the activity of each node or graph.

    A node's activity is the mean of random ReLUs of its features, their change, what it hears now
    and heard before, how far its graph has come, and the step's gap. Only the steps count in which
    it has an event, or has just had one. `apply` takes every constant from its parameters, which
    also hold the `ranges` of the features. No weight depends on a value in the data.

    Attributes:
        density: the share of its inputs that a unit reads, so that it can stand for a simple rule.
        fading: the share of what a node has heard that is left after a step.
        norm: takes the place of the reservoir's `step_norm`.
    """

    of_graphs: bool
    reservoir: DynamicReservoir = DynamicReservoir()  # noqa: RUF009 - it is frozen
    width: int = 256
    density: float = 0.3
    fading: float = 0.8
    norm: float = 1.5

    @property
    def reads_times(self) -> bool:
        return True

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        rng, inputs = host_generator(key), min(graphs.width, PLAIN_INPUTS)
        mixing = rng.normal(size=(graphs.width, inputs)) / row_length(graphs)
        # Inputs and their change; three sums of messages, each with two more columns; two of time.
        count, scale = 5 * inputs + 8, 1 / max(min(row_length(graphs), inputs**0.5), 1)
        is_wired = rng.random((count, self.width)) < self.density
        return {"reservoir": self.reservoir.init(key, inputs)} | as_float32(
            inputs=scale * (np.eye(inputs) if inputs == graphs.width else mixing),
            kernel=rng.normal(size=is_wired.shape) * is_wired / np.sqrt(self.density),
            bias=rng.normal(size=self.width),
            fading=self.fading,
            norm=self.norm,
        )

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        def narrowed(features: Any) -> jax.Array:
            return project(saturated(standardised(params["ranges"], features)), params["inputs"])

        given = timeline_in(graph)
        first = narrowed(graph.nodes if given.initial is None else given.initial)
        timeline = given._replace(features=narrowed(given.features), initial=first)
        plain = graph._replace(nodes=first, globals=None)
        last = self.reservoir.apply(params["reservoir"], plain, timeline, params["norm"]).states
        last, rhythm = last.reshape(len(last), -1), _rhythm(timeline)
        sums = _activity(params, plain, timeline, rhythm[:, 0])
        if self.of_graphs:
            last, sums = mean_pool(graph, last, plan), sum_pool(graph, sums, plan)
        else:
            rhythm = rhythm[node_owners(graph, plan)]
        # The root evens the noise of rare and of common patterns.
        means = jnp.sqrt(sums[:, :-1] / jnp.maximum(sums[:, -1:], 1) + 1e-6)
        return settled(graph, jnp.hstack([last, means, jnp.log1p(sums[:, -1:]), rhythm]))

    def parts(self, params: Params, vectors: Any) -> tuple[Any, Any]:
        """The last states and the activity in what `apply` has given."""
        depth, units, _ = params["reservoir"]["recurrent"].shape
        return vectors[:, : depth * units], vectors[:, depth * units :]


def _rhythm(timeline: Timeline) -> jax.Array:
    """(G, 4) the mean and the spread of the log gaps, and the logs of their sum and number."""
    has_gap = timeline.gaps > 0
    logs = jnp.log(jnp.where(has_gap, timeline.gaps, 1))
    count = has_gap.sum(axis=0, dtype=logs.dtype)
    mean = logs.sum(axis=0) / jnp.maximum(count, 1)
    spread = (has_gap * jnp.abs(logs - mean)).sum(axis=0) / jnp.maximum(count, 1)
    span = jnp.log(jnp.where(count > 0, timeline.gaps.sum(axis=0), 1))
    return jnp.stack([mean, spread, span, jnp.log1p(count)], axis=1)


def _activity(
    params: Params, graph: GraphsTuple, timeline: Timeline, usual_gaps: jax.Array
) -> jax.Array:
    """The last `_Node.sums`, given (G,) each graph's mean log gap."""
    owners, first = node_owners(graph), timeline.initial
    totals, usual = jnp.maximum(timeline.steps.sum(axis=0), 1)[owners, None], usual_gaps[owners]

    def say(inputs: jax.Array, node: _Node) -> jax.Array:
        """Beside its inputs, a one to count contacts by, and how busy the sender has been."""
        return jnp.hstack([jnp.ones_like(node.steps), inputs, jnp.arcsinh(node.trace[:, :1]) / 2])

    def advance(node: _Node, now: Moment) -> _Node:
        gaps = jnp.where(now.gaps > 0, jnp.tanh((jnp.log(now.gaps) - usual) / 3), 0)
        heard = jnp.arcsinh(jnp.hstack([now.heard, node.heard, node.trace]))
        own = now.inputs, 2 * (now.inputs - node.inputs), node.steps / totals, gaps[:, None]
        units = jax.nn.relu(jnp.hstack([*own, 0.7 * heard]) @ params["kernel"] + params["bias"])
        counts = (now.is_touched | (node.heard[:, 0] != 0))[:, None]
        sums = node.sums + counts * jnp.hstack([units, jnp.ones_like(node.steps)])
        trace = params["fading"] * node.trace + now.heard
        return _Node(now.inputs, now.heard, trace, node.steps + 1, sums)

    def zeros(width: int) -> jax.Array:
        return jnp.zeros((node_count(graph), width), first.dtype)

    silence = zeros(first.shape[1] + 2)
    start = _Node(first, silence, silence, zeros(1), zeros(len(params["bias"]) + 1))
    return scan_steps(graph, timeline, first, timeline.features, say, advance, start)[1].sums
