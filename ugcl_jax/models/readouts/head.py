"""The trained readout: pooling, and an output layer that grows with the classes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.graphs.pooling import weighted_sum_and_max_pool
from ugcl_jax.models.params import Params, dense, dense_shapes

LEAST_CAPACITY = 32
POOLING = "gate", "embedding"
"""The layers of a network's body that make graph embeddings."""


class Outputs(NamedTuple):
    """What a network makes of a batch, in the same form in every scenario.

    Attributes:
        nodes: (N, H) the last layer's states.
        pooled: (G, H) graph embeddings; None where a plan's blocks left nodes out, and behind
            an encoder.
        logits: (K, C) for each item. C is the head's capacity.
        known: (C,) true for the classes seen so far. The other logits mean nothing.
    """

    nodes: Any
    pooled: Any
    logits: Any
    known: Any


def pooling_shapes(width: int) -> Params:
    """The shapes of the `POOLING` layers."""
    return {"gate": dense_shapes(width, 1), "embedding": dense_shapes(2 * width, width)}


def graph_embeddings(
    body: Params, graph: GraphsTuple, states: jax.Array, plan: Plan | None
) -> jax.Array:
    """(G, H) weighted-sum-and-max pooling of (N, H) `states`, then a linear layer."""
    pooled = weighted_sum_and_max_pool(graph, states, dense(body["gate"], states), plan)
    return dense(body["embedding"], pooled)


def empty_head(width: int) -> Params:
    """An output layer with no class. `known` records its used slots, and is never trained."""
    shapes = {"kernel": (width, 0), "bias": (0,), "known": (0,)}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def known_classes(params: Params) -> Any:
    """(C,) true for the head's used slots."""
    return params["head"]["known"] > 0


def capacity_for(count: int) -> int:
    """The slots of an output layer for `count` classes."""
    return max(LEAST_CAPACITY, 1 << int(count - 1).bit_length())


def with_classes(params: Params, count: int) -> Params:
    """`params` with an output layer for `count` classes; new units start at zero.

    Its capacity is a power of two, so that new classes rarely change a shape and recompile.
    Jittable, with `count` static.

    >>> params = with_classes(Network(width=8).init(jax.random.key(0), 5), 3)
    >>> params["head"]["kernel"].shape, int(params["head"]["known"].sum())
    ((8, 32), 3)
    """
    capacity = capacity_for(count)
    kernel, bias = (params["head"][key] for key in ("kernel", "bias"))
    xp: Any = jnp if any(isinstance(part, jax.core.Tracer) for part in (kernel, bias)) else np
    head = {
        "kernel": xp.pad(kernel, ((0, 0), (0, capacity - len(bias)))),
        "bias": xp.pad(bias, (0, capacity - len(bias))),
        "known": (np.arange(capacity) < count).astype(np.float32),
    }
    return params | {"head": head}


def with_capacity(params: Params, capacity: int) -> Params:
    """Host `params` whose output layer has so many slots: spare ones are added, or cut off."""

    def resized(part: Any) -> np.ndarray:
        part = np.asarray(part)[..., :capacity]
        return np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, capacity - part.shape[-1])])

    return params | {"head": jax.tree.map(resized, params["head"])}
