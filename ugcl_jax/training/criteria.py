"""The losses that suit a batch's labels: class numbers, or a goal for each output. Jittable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ugcl_jax.graphs.padded import Batch
from ugcl_jax.training.losses import cross_entropy, distillation_loss, masked_mean

UNLIKELY = 1e-4
"""The Fisher's sum leaves out classes less likely than this, relative to the second likeliest."""


class Curvature(NamedTuple):
    """One item's Fisher information over the logits: the sum of weight * direction * direction'.

    Attributes:
        weights: (C,) the largest first.
        directions: (C, C) a row for each.
        rank: how many matter.
    """

    weights: jax.Array
    directions: jax.Array
    rank: jax.Array


class Criterion(NamedTuple):
    """Functions with the arguments of `cross_entropy` and `distillation_loss`.

    Attributes:
        curvature: `curvature(logits, labels, known)`, for one item.
    """

    loss: Callable[..., jax.Array]
    distillation: Callable[..., jax.Array]
    curvature: Callable[..., Curvature]


def criterion_of(batch: Batch) -> Criterion:
    """The one for the kind of labels that `batch` has."""
    return criterion_for(batch.labels)


def criterion_for(labels: Any) -> Criterion:
    """The one for `labels` as a batch holds them."""
    return _SIGMOIDS if labels.dtype.kind == "f" else _SOFTMAX


def masked_binary_cross_entropy(
    logits: jax.Array, goals: jax.Array, known: jax.Array, balance: Any = 0.0
) -> jax.Array:
    """The sum over the outputs that have a goal, as a mean over the items that have any.

    Args:
        logits: (K, C).
        goals: (K, C) from 0 to 1, or NaN.
        known: (C,) true for the outputs that count.
        balance: a goal of 0 or 1 weighs n^-balance, where n counts it for its output in the batch.
    """
    has_goal = ~jnp.isnan(goals) & known
    goals, logits = jnp.where(has_goal, goals, 0.5), jnp.where(has_goal, logits, 0)
    alike = sum((goals == side) * (goals == side).sum(axis=0) for side in (0, 1))
    weights = has_goal * jnp.maximum(alike, 1).astype(logits.dtype) ** -balance
    weights *= has_goal.sum(axis=0) / jnp.maximum(weights.sum(axis=0), 1e-30)
    losses = weights * optax.sigmoid_binary_cross_entropy(logits, goals)
    return masked_mean(losses.sum(axis=1), has_goal.any(axis=1))


def _binary_distillation(
    student: jax.Array, teacher: jax.Array, known: jax.Array, mask: jax.Array, temperature: Any
) -> jax.Array:
    """The sum over the known outputs of KL(sigmoid(teacher / T) || sigmoid(student / T))."""
    counts = mask[:, None] & known
    new, old = (jnp.where(counts, logits, 0) / temperature for logits in (student, teacher))
    old, entropy = jax.lax.stop_gradient(old), optax.sigmoid_binary_cross_entropy
    goals = jax.nn.sigmoid(old)
    return masked_mean((entropy(new, goals) - entropy(old, goals)).sum(axis=1), mask)


def _softmax_curvature(logits: jax.Array, labels: jax.Array, known: jax.Array) -> Curvature:
    shares = jax.nn.softmax(logits, where=known)
    order = jnp.argsort(-shares)
    likely = jnp.sum(shares > UNLIKELY * shares[order[1]])
    return Curvature(
        shares[order], jax.nn.one_hot(order, len(shares), dtype=shares.dtype) - shares, likely
    )


def _sigmoid_curvature(logits: jax.Array, goals: jax.Array, known: jax.Array) -> Curvature:
    weights = jnp.where(jnp.isnan(goals), 0, jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits))
    order = jnp.argsort(-weights)
    return Curvature(
        weights[order],
        jax.nn.one_hot(order, len(weights), dtype=weights.dtype),
        jnp.sum(weights > 0),
    )


_SOFTMAX = Criterion(cross_entropy, distillation_loss, _softmax_curvature)
_SIGMOIDS = Criterion(masked_binary_cross_entropy, _binary_distillation, _sigmoid_curvature)
