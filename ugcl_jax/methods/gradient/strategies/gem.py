"""Gradient episodic memory, and its averaged form. Both need only public names."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ugcl_jax.methods.gradient.memory import balanced_buffer
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.settings import Settings
from ugcl_jax.training.hooks import Hook, Step

RIDGE = 1e-5
"""Added to the cosines between old tasks' gradients, which may be parallel."""


def gem(settings: Settings) -> Strategy:
    """No step may point against any old task's gradient (Lopez-Paz and Ranzato, 2017)."""
    hyper = {"margin": settings.margin}
    hook = Hook("gem", update=_constrained, hyper=hyper, logs=("violated",), by_task=True)
    return Strategy(remember=balanced_buffer(settings), hooks=(hook,))


def a_gem(settings: Settings) -> Strategy:
    """A-GEM (Chaudhry et al., 2019): g loses its part that points against a stored batch's r.

    Where g . r < 0, the step follows g - r (g . r) / (r . r).
    """
    hook = Hook("a-gem", update=_averaged, logs=("violated",))
    return Strategy(remember=balanced_buffer(settings), hooks=(hook,))


def project(gradient: jax.Array, old: jax.Array, margin: Any = 0.0) -> jax.Array:
    """The (P,) vector nearest to `gradient` whose product with each row of `old` is at least 0.

    It is g + G'v, where v >= `margin` minimises v'GG'v / 2 + g'G'v: the projection of g plus
    `margin` times the sum of the rows. A g that is allowed as it is stays. Rows of zeros are
    ignored. Jittable.
    """
    with jax.default_matmul_precision("float32"):
        gram, products = old @ old.T, old @ gradient
        squares = jnp.diag(gram)
        scales = jnp.where(squares > 0, jax.lax.rsqrt(squares), 0)
        cosines = scales[:, None] * gram * scales + RIDGE * jnp.eye(len(old), dtype=gram.dtype)
        shifted = products + margin * gram.sum(axis=1)
        weights = margin + scales * _least_nonnegative(cosines, scales * shifted)
        return jnp.where((products < 0).any(), gradient + weights @ old, gradient)


def _least_nonnegative(matrix: jax.Array, linear: jax.Array) -> jax.Array:
    """The v >= 0 that minimises v'Mv / 2 + q'v, by Murty's pivoting: exact, in finite steps."""
    count, slack = len(linear), 1e-6 * jnp.abs(linear).max()

    def solved(free: jax.Array, step: Any) -> tuple[Any, ...]:
        system = jnp.where(free[:, None] & free, matrix, jnp.eye(count, dtype=matrix.dtype))
        values = jnp.linalg.solve(system, jnp.where(free, -linear, 0))
        return free, values, jnp.where(free, values, matrix @ values + linear) < -slack, step

    def pivot(carry: Any) -> Any:
        free, _, wrong, step = carry
        return solved(free ^ (jnp.arange(count) == jnp.argmax(wrong)), step + 1)

    start = jnp.zeros(count, bool), jnp.zeros_like(linear), linear < -slack, 0
    end = jax.lax.while_loop(lambda c: c[2].any() & (c[3] < 32 * count), pivot, start)
    return jnp.maximum(end[1], 0)


def _constrained(gradient: Any, state: Any, step: Step) -> tuple[Any, Any, Any]:
    """A batch from each old task: all its stored items, or `replay_size` of them."""
    flat, unravel = ravel_pytree(gradient)

    def add_row(task: jax.Array, rows: jax.Array) -> jax.Array:
        own = jax.grad(step.loss_on)(step.params, step.replay(task))
        return rows.at[task].set(ravel_pytree(own)[0])

    count, zeros = jnp.minimum(step.tasks, step.stored_tasks), jnp.zeros_like(flat)
    old = jax.lax.fori_loop(0, count, add_row, jnp.tile(zeros, (step.stored_tasks, 1)))
    violated = jnp.sum(old @ flat < 0) / jnp.maximum(old.any(axis=1).sum(), 1)
    return unravel(project(flat, old, step.hyper["margin"])), state, [violated]


def _averaged(gradient: Any, state: Any, step: Step) -> tuple[Any, Any, Any]:
    reference = jax.grad(step.loss_on)(step.params, step.replay())
    product, square = (optax.tree.vdot(reference, other) for other in (gradient, reference))
    share = jnp.minimum(product, 0) / jnp.where(square > 0, square, 1)
    return optax.tree.add_scale(gradient, -share, reference), state, [product < 0]
