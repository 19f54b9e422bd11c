"""The loss of one training step, and the jitted loop over many.

A step has two sides: the new task's batch and, with replay, a batch of stored items. Parameters
travel as one flat vector, which keeps the optimiser to a few kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.devices import joined, over_shards, whole
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.units.feeds import Steps
from ugcl_jax.methods.gradient.terms import Term
from ugcl_jax.models.backbones.network import Network, Outputs, Params
from ugcl_jax.models.backbones.perceptron import Perceptron

MOST_STEPS = 64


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
        split: Any = np.split if isinstance(flat, np.ndarray) else jnp.split
        parts = zip(split(flat, ends[:-1]), self.shapes, strict=True)
        return jax.tree.unflatten(self.structure, [part.reshape(shape) for part, shape in parts])


@dataclass(frozen=True)
class Side:
    """All that is fixed when one side's loss is compiled.

    Attributes:
        batches: if not 0, the side is no part of the loss, and has so many batches a step for a
            gradient transform to read.
    """

    network: Network | Perceptron
    layout: Layout
    terms: tuple[Term, ...]
    mesh: Mesh | None = None
    batches: int = 0


class Context(NamedTuple):
    """What holds for one side throughout a task.

    Attributes:
        teacher: the flat parameters that the previous task left; None if no term needs them.
        factors: (terms,) each term's weight times its share of the loss, alpha or 1 - alpha.
        key: a legacy PRNG key, into which each step's number is folded.
        competing: if given, (C,) the only classes that the side's first term is told of.
    """

    teacher: Any
    factors: Any
    key: Any
    competing: Any = None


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
        rate: one for all, or (parameters,).
        decay: (parameters,) the weight decay of each.
        steps: in the whole task.
    """

    rate: Any
    clip_norm: Any
    decay: Any
    steps: Any


class Step(NamedTuple):
    """All that one step sees: the flat parameters, its number, and each side with its data."""

    flat: jax.Array
    number: jax.Array
    sides: tuple[Side, ...]
    contexts: list[Context]
    inputs: list[Inputs]


Rule: TypeAlias = Callable[[jax.Array, Step, Any], tuple[jax.Array, jax.Array]]
"""`rule(gradient, step, held)` gives the gradient to follow, and a vector of values to log."""


def batch_of(inputs: Inputs, number: jax.Array) -> tuple[Batch, list[jax.Array]]:
    """The shards of batch `number`, and the host's nodes, graphs and items in their slots."""
    shards, *rows = jax.tree.map(lambda part: part[number % len(part)], inputs.steps)
    if inputs.features is not None:
        shards = shards._replace(graph=shards.graph._replace(nodes=inputs.features[rows[0]]))
    return shards, rows


def side_loss(
    side: Side, params: Params, context: Context, inputs: Inputs, number: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of the side's terms at step `number`, and the terms before weighting."""
    shards, rows = batch_of(inputs, number)

    def on_shard(params: Params, batch: Batch) -> Outputs:
        return side.network.apply(params, batch.graph, batch.items, batch.plan)._replace(known=None)

    student = over_shards(on_shard, side.mesh, params, shards)
    student = student._replace(known=params["head"]["known"] > 0)
    teacher = None
    if any(term.needs_teacher for term in side.terms):
        frozen = side.layout.unflatten(context.teacher)
        if inputs.taught is None:
            teacher = over_shards(on_shard, side.mesh, frozen, shards)
        else:
            tables = zip(inputs.taught[:3], rows, strict=True)
            teacher = Outputs._make([*(table[at.ravel()] for table, at in tables), None])
        teacher = teacher._replace(known=frozen["head"]["known"] > 0)
    batch = joined(shards, side.network.classifies_graphs)
    keys = jax.random.split(jax.random.fold_in(context.key, number), len(side.terms))
    students = [student] * len(side.terms)
    if context.competing is not None:
        students[0] = student._replace(known=context.competing)
    losses = zip(side.terms, students, keys, strict=True)
    parts = jnp.stack([term.loss(new, teacher, batch, key) for term, new, key in losses])
    return parts @ context.factors, parts


def step_gradient(step: Step) -> tuple[jax.Array, jax.Array]:
    """The gradient of the sum of the sides' losses, and all their terms."""

    def loss(flat: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = step.sides[0].layout.unflatten(flat)
        each = zip(step.sides, step.contexts, step.inputs, strict=True)
        losses = (side_loss(s, params, c, i, step.number) for s, c, i in each if not s.batches)
        totals, parts = zip(*losses, strict=True)
        return jnp.stack(totals).sum(), jnp.concatenate(parts)

    return jax.grad(loss, has_aux=True)(step.flat)


def first_moments(flat: np.ndarray) -> optax.ScaleByAdamState:
    """Adam's state before a task, built on the host to save a compilation."""
    return optax.ScaleByAdamState(np.int32(0), np.zeros_like(flat), np.zeros_like(flat))


@partial(quick_jit, static_argnums=(0, 1), donate_argnums=2)
def run_steps(
    sides: tuple[Side, ...],
    rule: Rule | None,
    carry: tuple[jax.Array, optax.ScaleByAdamState],
    log: jax.Array,
    optimiser: Optimiser,
    held: Any,
    contexts: list[Context],
    inputs: list[Inputs],
    count: jax.Array,
) -> tuple[jax.Array, optax.ScaleByAdamState, jax.Array]:
    """Take `count` steps, at most `MOST_STEPS`, in one call that reuses its temporaries.

    Returns:
        The `carry`, which is the flat parameters and Adam's state, whose count numbers the steps,
        and then the (MOST_STEPS, values) `log`, with each step's terms and what `rule` gave.
    """

    def advance(index: jax.Array, carry: Any) -> Any:
        flat, moments, log = carry
        step = Step(flat, moments.count, sides, contexts, inputs)
        gradient, parts = step_gradient(step)
        clip = optax.clip_by_global_norm(optimiser.clip_norm)
        gradient, _ = clip.update(gradient, optax.EmptyState())
        # Clipped with the rest, a large penalty would also stall the parameters that it spares.
        if rule is not None:
            gradient, values = rule(gradient, step, held)
            parts = jnp.concatenate([parts, values])
        rate = optimiser.rate * (1 + jnp.cos(jnp.pi * moments.count / optimiser.steps)) / 2
        direction, moments = optax.scale_by_adam().update(gradient, moments)
        flat -= rate * (direction + optimiser.decay * flat)
        return flat, moments, log.at[index].set(parts)

    return whole(jax.lax.fori_loop(0, count, advance, (*carry, log)), sides[0].mesh)
