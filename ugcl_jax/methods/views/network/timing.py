"""When a node is active, judged by the taught nodes of the graph as it is now. Nothing is stored.

Each function runs on the host for NumPy arrays, and is jittable for JAX's.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, node_count
from ugcl_jax.graphs.timeline import carried_timeline

TIMING = "timing"

PERIODS = 12
"""The graph's steps fall into so many periods of equal length."""

RIDGE = 1e-2


def host_timing(graphs: GraphSet) -> np.ndarray | None:
    """The `_rows` of one graph, or None if it has no times."""
    if (events := graphs.events) is None:
        return None
    steps = np.unique(np.r_[events.times, events.node_times])
    when = np.searchsorted(steps, events.times), max(len(steps), 1)
    return _rows(events.senders, events.receivers, events.weights, *when, graphs.node_count)


def padded_timing(graph: GraphsTuple) -> Any:
    """`host_timing`, from the timeline that `graph` carries."""
    if (timeline := carried_timeline(graph)) is None:
        return None
    is_step = timeline.steps.any(axis=1)
    steps = jnp.repeat(jnp.cumsum(is_step) - is_step, timeline.senders.shape[1])
    contacts = timeline.senders.ravel(), timeline.receivers.ravel(), timeline.weights.ravel()
    return _rows(*contacts, steps, jnp.maximum(is_step.sum(), 1), node_count(graph))


def timing_opinion(rows: Any, goals: Any, masses: Any, wanted: Any) -> Any:
    """(K, C) a ridge regression of the taught (N, C) `goals`, weighed by (N, 1) `masses`."""
    xp, total = array_module(rows, goals), masses.sum() + 1e-6
    centred = rows - (masses * rows).sum(axis=0) / total
    weighted = (masses * centred).T
    scatter = weighted @ centred + (RIDGE * total + 1) * xp.eye(rows.shape[1], dtype=rows.dtype)
    return centred[wanted] @ xp.linalg.solve(scatter, weighted @ goals)


def _rows(senders: Any, receivers: Any, weights: Any, steps: Any, total: Any, count: int) -> Any:
    """(N, D) of the contacts in and out: their shares by period, spread in time and number."""
    xp, parts = array_module(weights), []
    periods, shares = PERIODS * steps // total, steps / total
    shares = shares if xp is np else shares.astype(weights.dtype)

    def sums(places: Any, values: Any, size: int) -> Any:
        return (
            np.bincount(places, values, size)
            if xp is np
            else jnp.zeros(size, values.dtype).at[places].add(values)
        )

    for nodes in (receivers, senders):
        counts = sums(nodes * PERIODS + periods, weights, count * PERIODS).reshape(count, PERIODS)
        number = xp.maximum(counts.sum(axis=1), 1e-6)
        mean = sums(nodes, weights * shares, count) / number
        spread = sums(nodes, weights * abs(shares - mean[nodes]), count) / number
        summary = xp.stack([2 * mean, 2 * xp.sqrt(spread + 1e-4), xp.log1p(number)], axis=1)
        parts += [xp.sqrt(counts / number[:, None]), summary]
    return xp.hstack(parts).astype(np.float32)
