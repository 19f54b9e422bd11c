"""Gradient episodic memory (Lopez-Paz and Ranzato, 2017)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.devices import shard_count
from ugcl_jax.graphs.hashing import item_hashes
from ugcl_jax.graphs.units.feeds import Schedule, item_feed
from ugcl_jax.methods.contract import Purpose, class_numbers, generator
from ugcl_jax.methods.gradient.branches import Stage
from ugcl_jax.methods.gradient.step import Context, Layout, Side, Step, side_loss
from ugcl_jax.methods.gradient.terms import classification
from ugcl_jax.methods.gradient.trained import Strategy
from ugcl_jax.methods.gradient.training import Source, Transform
from ugcl_jax.methods.memory.buffer import update_buffer
from ugcl_jax.methods.settings import Settings

RIDGE = 1e-5
"""Added to the cosines between old tasks' gradients, which may be parallel."""


def gem(settings: Settings) -> Strategy:
    """No step may point against the gradient on any old task's stored items."""
    remember = partial(update_buffer, settings)
    return Strategy(remember=remember, transform=_constrained, consolidate=_origins)


def project(gradient: jax.Array, old: jax.Array, margin: Any = 0.0) -> jax.Array:
    """The (P,) vector nearest to `gradient` whose product with each row of `old` is at least 0.

    It is g + G'v, where v >= 0 minimises v'GG'v / 2 + g'G'v. As in the paper, `margin` is then
    added to v, unless g was allowed as it was. Rows of zeros are ignored. Jittable.
    """
    with jax.default_matmul_precision("float32"):
        gram, products = old @ old.T, old @ gradient
        squares = jnp.diag(gram)
        scales = jnp.where(squares > 0, jax.lax.rsqrt(squares), 0)
        cosines = scales[:, None] * gram * scales + RIDGE * jnp.eye(len(old))
        weights = scales * _least_nonnegative(cosines, scales * products) + margin
        return jnp.where((products < 0).any(), gradient + weights @ old, gradient)


def _least_nonnegative(matrix: jax.Array, linear: jax.Array) -> jax.Array:
    """The v >= 0 that minimises v'Mv / 2 + q'v, by Murty's pivoting: exact, in finite steps."""
    count, slack = len(linear), 1e-6 * jnp.abs(linear).max()

    def solved(free: jax.Array, step: Any) -> tuple[Any, ...]:
        system = jnp.where(free[:, None] & free, matrix, jnp.eye(count))
        values = jnp.linalg.solve(system, jnp.where(free, -linear, 0))
        return free, values, jnp.where(free, values, matrix @ values + linear) < -slack, step

    def pivot(carry: Any) -> Any:
        free, _, wrong, step = carry
        return solved(free ^ (jnp.arange(count) == jnp.argmax(wrong)), step + 1)

    start = jnp.zeros(count, bool), jnp.zeros(count), linear < -slack, 0
    end = jax.lax.while_loop(lambda c: c[2].any() & (c[3] < 32 * count), pivot, start)
    return jnp.maximum(end[1], 0)


def _origins(stage: Stage) -> dict[str, Any]:
    """The task that each stored item came from, found by its hash."""
    state = stage.state
    if state.memory is None:
        return {}
    known = dict(zip(state.extras.get("hashes", ()), state.extras.get("origins", ()), strict=True))
    hashes = item_hashes(state.memory)
    return {"hashes": hashes, "origins": np.array([known.get(h, state.tasks) for h in hashes])}


def _constrained(stage: Stage) -> Transform | None:
    """A batch from each old task at each step: all its stored items, or `replay_size` of them."""
    setup, state, memory = stage.setup, stage.state, stage.state.memory
    if memory is None:
        return None
    settings, origins = setup.settings, state.extras["origins"]
    by_size = np.argsort(memory.graphs.sizes[memory.owners], kind="stable")
    episodes = [by_size[origins[by_size] == task] for task in np.unique(origins)]
    # Room in powers of two keeps the number of compilations small.
    room = max(1 << (len(episodes) - 1).bit_length(), 2)
    size, rng = settings.replay_size or settings.batch_size, generator(state, Purpose.REPLAY)

    def source(epochs: np.ndarray) -> Source:
        draws = np.full((len(epochs), room, size), -1, np.int32)
        for number, members in enumerate(episodes):
            # Evenly spaced from a random start: distinct, equally likely, and of steady size.
            taken = min(size, len(members))
            places = np.arange(taken) * len(members) // taken
            places = places + rng.integers(len(members), size=(len(epochs), 1))
            draws[:, number, :taken] = members[places % len(members)]
        schedule = Schedule(draws.reshape(-1, size), np.repeat(epochs, room))
        labels = class_numbers(memory.labels, state.classes)
        feed = item_feed(memory, labels, schedule, shard_count(setup.mesh))
        terms = (classification("memory", settings.class_balance, "stored"),)
        layout = Layout.of(stage.params)
        context = Context(None, np.ones(1, np.float32), np.zeros(2, np.uint32))
        return Source(Side(setup.network, layout, terms, setup.mesh, room), context, feed)

    held = np.int32(len(episodes)), np.float32(settings.margin)
    return Transform(_project_step, held, ("violated",), source)


def _project_step(gradient: jax.Array, step: Step, held: Any) -> tuple[jax.Array, jax.Array]:
    count, margin = held
    side, context, inputs = step.sides[-1], step.contexts[-1], step.inputs[-1]

    def add_row(task: jax.Array, rows: jax.Array) -> jax.Array:
        def loss(flat: jax.Array) -> jax.Array:
            number = step.number * side.batches + task
            return side_loss(side, side.layout.unflatten(flat), context, inputs, number)[0]

        return rows.at[task].set(jax.grad(loss)(step.flat))

    old = jax.lax.fori_loop(0, count, add_row, jnp.zeros((side.batches, len(gradient))))
    return project(gradient, old, margin), jnp.sum(old @ gradient < 0)[None] / count
