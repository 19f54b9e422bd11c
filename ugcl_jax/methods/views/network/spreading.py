"""Opinions and taught labels, spread over the graph as it is now. Nothing here is stored.

Each function runs on the host with SciPy's product, and is jittable with JAX's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.chunks import row_chunks
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, adjacency, row_sums
from ugcl_jax.graphs.sparse import multiply
from ugcl_jax.models.params import Params

EVERY = slice(None)

LABEL_DOUBT = 0.08
"""A node's labelled neighbours count half where they are this share of the usual number."""

LABEL_LOGITS = 4.0
"""Brings shares of labels to about the size of the other views' logits."""

PATTERN = "label pattern"


class Spread(Protocol):
    """From (N, H) values to the `wanted` rows of P values, where P = D_in^-1/2 A D_out^-1/2."""

    def __call__(self, values: Any, wanted: Any = EVERY) -> Any: ...


def host_spread(graphs: GraphSet) -> Spread:
    links = graphs.adjacency
    into, out = (_inverse_roots(np, links.sum(axis=axis))[:, None] for axis in (1, 0))

    def spread(values: np.ndarray, wanted: Any = EVERY) -> np.ndarray:
        # For float64 values, SciPy would copy all the weights as such.
        sent = np.multiply(out, values, dtype=np.float32)
        if isinstance(wanted, slice) or 2 * len(wanted) > len(sent):
            sums = links @ sent
            del sent
            sums = sums[wanted]
        else:
            sums = np.empty((len(wanted), sent.shape[1]), np.float32)
            for span, rows in row_chunks(links, wanted):
                sums[span] = rows @ sent
        sums *= into[wanted]
        return sums

    return spread


def padded_spread(graph: GraphsTuple) -> Spread:
    links = adjacency(graph)
    backwards = replace(links, rows=links.columns, columns=links.rows)
    into, out = (_inverse_roots(jnp, row_sums(matrix))[:, None] for matrix in (links, backwards))
    return lambda values, wanted=EVERY: (into * multiply(links, out * values))[wanted]


def at_hops(name: str, hops: int) -> str:
    """The name of a view after so many hops."""
    return f"{name}, {hops} hop{'s' * (hops > 1)}" if hops else name


def smoothed(
    spread: Spread, name: str, values: Any, hops: int, wanted: Any
) -> Iterator[tuple[str, Any]]:
    """The `wanted` rows of a view's (N, C) opinions as they are, and after each of so many hops."""
    yield name, values[wanted]
    for hop, rows in enumerate(_hops(spread, values, hops, wanted), 1):
        yield at_hops(name, hop), rows


def smoothed_mix(
    spread: Spread, opinions: Mapping[str, Any], weights: Params, hops: int, wanted: Any
) -> Any:
    """The weighted sum of all views' `smoothed` opinions.

    Spreading is linear, so by Horner's rule it takes one product a hop, whatever the views.
    """
    total: Any = 0
    for hop in range(hops, -1, -1):
        for name in sorted(opinions):
            total += weights[at_hops(name, hop)] * opinions[name][EVERY if hop else wanted]
        if hop:
            total = spread(total, EVERY if hop > 1 else wanted)
    return total


def spread_labels(
    spread: Spread, goals: Any, masses: Any, density: Any, hops: int, wanted: Any
) -> Iterator[tuple[str, Any, Any]]:
    """For each hop, the (K, C) mean of the labels that arrive, and (K, 1) whether any does.

    Args:
        spread: one hop.
        goals: (N, C) the labels; zeros for a node without one.
        masses: (N, 1) how much each label weighs.
        density: the share of nodes that were taught.
        hops: how far to go.
        wanted: the K nodes to answer for.
    """
    xp = array_module(goals, masses)
    arrivals = _hops(spread, xp.hstack([goals * masses, masses]), hops, wanted)
    for hop, values in enumerate(arrivals, 1):
        mass = values[:, -1:]
        yield at_hops("labels", hop), values[:, :-1] / (mass + LABEL_DOUBT * density), mass > 0


def label_pattern(spread: Spread, taught: Any, opinions: Mapping[str, Any], wanted: Any) -> Any:
    """(K, C) what the neighbours' classes say, by which classes the taught nodes link to.

    This serves where links join unlike nodes. `taught` are (N, C) one-hot labels or zeros, and
    a neighbour without a label counts by the mean of its views' `opinions`.
    """
    xp = array_module(taught, opinions)
    between = taught.T @ spread(taught)
    usual = between.sum(axis=0) + 1
    usual /= usual.sum()
    evidence = xp.log((between + usual) / (between.sum(axis=1, keepdims=True) + 1) / usual)
    beliefs = xp.exp(sum(opinions.values()) / len(opinions))
    beliefs /= beliefs.sum(axis=1, keepdims=True)
    beliefs = xp.where(taught.any(axis=1, keepdims=True), taught, beliefs)
    pattern = spread(beliefs, wanted) @ evidence.T
    pattern -= pattern.mean(axis=1, keepdims=True)
    return pattern


def _hops(spread: Spread, values: Any, hops: int, wanted: Any) -> Iterator[Any]:
    """The `wanted` rows after each hop. The last needs no others."""
    for _ in range(hops - 1):
        values = spread(values)
        yield values[wanted]
    if hops:
        values = spread(values, wanted)
        yield values


def _inverse_roots(xp: Any, degrees: Any) -> Any:
    return xp.where(degrees > 0, 1 / xp.sqrt(xp.where(degrees > 0, degrees, 1)), 0)
