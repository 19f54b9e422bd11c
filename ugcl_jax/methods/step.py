"""The jitted parts of a training step: a gradient for each side, then the update.

A step has two sides: the new task's batch and, with replay, a batch of stored items. Compiled
apart, they need a program for each side's shape rather than for each pair of shapes, and on a
CPU compiling is a large part of a run. Parameters travel as one flat vector, which keeps both
the optimiser's program and the cost of a call small.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.devices import joined, over_shards, whole
from ugcl_jax.graphs.feeds import Steps
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.methods.terms import Term
from ugcl_jax.models.network import Network, Outputs, Params


@dataclass(frozen=True)
class Layout:
    """Where each parameter lies in the flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Params) -> "Layout":
        leaves, structure = jax.tree.flatten(params)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    def flatten(self, params: Params) -> np.ndarray:
        """On the host. A scalar stands for a whole leaf."""
        leaves = map(np.broadcast_to, jax.tree.leaves(params), self.shapes)
        return np.concatenate([leaf.ravel() for leaf in leaves], dtype=np.float32)

    def unflatten(self, flat: Any) -> Params:
        """On the host or under `jit`."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        split = np.split if isinstance(flat, np.ndarray) else jnp.split
        parts = zip(split(flat, ends[:-1]), self.shapes, strict=True)
        return jax.tree.unflatten(self.structure, [part.reshape(shape) for part, shape in parts])


@dataclass(frozen=True)
class Side:
    """All that is fixed when one side's gradient is compiled."""

    network: Network
    layout: Layout
    terms: tuple[Term, ...]
    mesh: Mesh | None = None


class Context(NamedTuple):
    """What holds for one side throughout a task.

    Attributes:
        teacher: the flat parameters that the previous task left.
        factors: (terms,) each term's weight times its share of the loss, alpha or 1 - alpha.
        key: a legacy PRNG key, into which each step's number is folded.
    """

    teacher: Any
    factors: Any
    key: Any


class Inputs(NamedTuple):
    """A side's data. Step n takes entry n, modulo their number, of the stacked `steps`.

    Attributes:
        steps: the batches, and the host rows that their slots stand for.
        features: a row for each host node, if the batches come without features.
        taught: the teacher's outputs on all the host's rows, if they were computed beforehand.
    """

    steps: Steps
    features: Any = None
    taught: Outputs | None = None


class Optimiser(NamedTuple):
    """Adam with clipping, decoupled decay, and a rate that falls to zero along a cosine.

    Attributes:
        decay: (parameters,) the weight decay of each.
        steps: in the whole task.
    """

    rate: Any
    clip_norm: Any
    decay: Any
    steps: Any


def side_loss(
    side: Side, flat: jax.Array, context: Context, inputs: Inputs, number: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of the side's terms at step `number`, and the terms before weighting."""
    shards, *rows = jax.tree.map(lambda part: part[number % len(part)], inputs.steps)
    if inputs.features is not None:
        shards = shards._replace(graph=shards.graph._replace(nodes=inputs.features[rows[0]]))

    def on_shard(flat: jax.Array, batch: Batch) -> Outputs:
        params = side.layout.unflatten(flat)
        return side.network.apply(params, batch.graph, batch.items, batch.plan)._replace(known=None)

    def with_known(outputs: Outputs, flat: jax.Array) -> Outputs:
        return outputs._replace(known=side.layout.unflatten(flat)["head"]["known"] > 0)

    student = with_known(over_shards(on_shard, side.mesh, flat, shards), flat)
    taught = None
    if inputs.taught is not None:
        tables = zip(inputs.taught[:3], rows, strict=True)
        taught = Outputs._make([*(table[at.ravel()] for table, at in tables), None])
    elif any(term.needs_teacher for term in side.terms):
        taught = over_shards(on_shard, side.mesh, context.teacher, shards)
    teacher = None if taught is None else with_known(taught, context.teacher)
    batch = joined(shards, side.network.classifies_graphs)
    keys = jax.random.split(jax.random.fold_in(context.key, number), len(side.terms))
    losses = zip(side.terms, keys, strict=True)
    parts = jnp.stack([term.loss(student, teacher, batch, key) for term, key in losses])
    return parts @ context.factors, parts


@partial(quick_jit, static_argnums=0)
def side_gradient(
    side: Side, flat: jax.Array, context: Context, inputs: Inputs, number: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `side_loss`, and its terms."""
    gradient = jax.grad(side_loss, argnums=1, has_aux=True)
    return whole(gradient(side, flat, context, inputs, number), side.mesh)


def first_moments(flat: np.ndarray) -> optax.ScaleByAdamState:
    """Adam's state before a task, built on the host to save a compilation."""
    return optax.ScaleByAdamState(np.int32(0), np.zeros_like(flat), np.zeros_like(flat))


@partial(quick_jit, donate_argnums=(1, 2))
def update(
    optimiser: Optimiser, flat: jax.Array, moments: optax.ScaleByAdamState, gradients: list[Any]
) -> tuple[jax.Array, optax.ScaleByAdamState]:
    """One step along the sum of the sides' `gradients`. `moments.count` numbers the steps."""
    rate = optimiser.rate * (1 + jnp.cos(jnp.pi * moments.count / optimiser.steps)) / 2
    clip = optax.clip_by_global_norm(optimiser.clip_norm)
    gradient, _ = clip.update(sum(gradients[1:], gradients[0]), optax.EmptyState())
    direction, moments = optax.scale_by_adam().update(gradient, moments)
    return flat - rate * (direction + optimiser.decay * flat), moments
