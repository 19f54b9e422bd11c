"""Opinions and taught labels, spread over the graph as it is now. Nothing here is stored.

Each function runs on the host with SciPy's product, and is jittable with JAX's.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, adjacency, row_sums
from ugcl_jax.graphs.sparse import multiply
from ugcl_jax.models.readouts.moments import array_module

Spread: TypeAlias = Callable[[Any], Any]
"""From (N, H) values to P values, where P = D_in^-1/2 A D_out^-1/2."""

LABEL_DOUBT = 0.08
"""A node's labelled neighbours count half where they are this share of the usual number."""

LABEL_LOGITS = 4.0
"""Brings shares of labels to about the size of the other views' logits."""

PATTERN = "label pattern"


def host_spread(graphs: GraphSet) -> Spread:
    links = graphs.adjacency
    into, out = (_inverse_roots(np, links.sum(axis=axis))[:, None] for axis in (1, 0))
    return lambda values: into * (links @ (out * values))


def padded_spread(graph: GraphsTuple) -> Spread:
    links = adjacency(graph)
    backwards = replace(links, rows=links.columns, columns=links.rows)
    into, out = (_inverse_roots(jnp, row_sums(matrix))[:, None] for matrix in (links, backwards))
    return lambda values: into * multiply(links, out * values)


def at_hops(name: str, hops: int) -> str:
    """The name of a view after so many hops."""
    return f"{name}, {hops} hop{'s' * (hops > 1)}" if hops else name


def smoothed(spread: Spread, opinions: Mapping[str, Any], hops: int) -> Iterator[tuple[str, Any]]:
    """Each view's (N, C) opinions as they are, and after each of so many hops."""
    for name, values in opinions.items():
        yield name, values
        for hop in range(1, hops + 1):
            values = spread(values)
            yield at_hops(name, hop), values


def spread_labels(
    spread: Spread, goals: Any, masses: Any, density: Any, hops: int
) -> Iterator[tuple[str, Any, Any]]:
    """For each hop, the (N, C) mean of the labels that arrive, and (N, 1) whether any does.

    Args:
        spread: one hop.
        goals: (N, C) the labels; zeros for a node without one.
        masses: (N, 1) how much each label weighs.
        density: the share of nodes that were taught.
        hops: how far to go.
    """
    values = array_module(goals, masses).hstack([goals * masses, masses])
    for hop in range(1, hops + 1):
        values = spread(values)
        mass = values[:, -1:]
        yield at_hops("labels", hop), values[:, :-1] / (mass + LABEL_DOUBT * density), mass > 0


def label_pattern(spread: Spread, taught: Any, logits: Any) -> Any:
    """(N, C) what the neighbours' classes say, by which classes the taught nodes link to.

    This serves where links join unlike nodes. `taught` are (N, C) one-hot labels or zeros, and
    a neighbour without a label counts by its `logits`.
    """
    xp = array_module(taught, logits)
    between = taught.T @ spread(taught)
    usual = between.sum(axis=0) + 1
    usual /= usual.sum()
    evidence = xp.log((between + usual) / (between.sum(axis=1, keepdims=True) + 1) / usual)
    beliefs = xp.exp(logits)
    beliefs /= beliefs.sum(axis=1, keepdims=True)
    opinions = spread(xp.where(taught.any(axis=1, keepdims=True), taught, beliefs)) @ evidence.T
    return opinions - opinions.mean(axis=1, keepdims=True)


def _inverse_roots(xp: Any, degrees: Any) -> Any:
    return xp.where(degrees > 0, 1 / xp.sqrt(xp.where(degrees > 0, degrees, 1)), 0)
