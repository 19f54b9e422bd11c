"""A task's three programs: the teacher's table, the steps, and the hooks at its end. All traced."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.arrays import drawn_bits, key_of
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.models.checks import blamed
from ugcl_jax.models.params import Params
from ugcl_jax.training.batches import batch_of, first_shard, items_drawn
from ugcl_jax.training.buffer import Pool
from ugcl_jax.training.feeds import epoch_order
from ugcl_jax.training.hooks import OWN, TaskEnd
from ugcl_jax.training.schedule import Use
from ugcl_jax.training.shapes import Shapes
from ugcl_jax.training.step import Carry, Task, layout_of, like_state, take_step
from ugcl_jax.training.teacher import Teachers, with_table
from ugcl_jax.training.trainer import Hyper, Trainer


class Progress(NamedTuple):
    """A task under way.

    Attributes:
        log: (epochs, V) the sums of each epoch's values.
        last: (V,) those of the latest step. If one is not finite, no step follows.
    """

    carry: Carry
    log: Any
    last: Any

    @classmethod
    def at_start(cls, trainer: Trainer, shapes: Shapes, carry: Carry) -> "Progress":
        log = np.zeros((shapes.epochs, len(trainer.logs)), np.float32)
        return cls(carry, log, log[0])


def teach(trainer: Trainer, shapes: Shapes, task: Task) -> Teachers:
    """The task's teachers, with their outputs on the stored items if the shapes have a table."""
    if task.replay is None or not shapes.table:
        return task.teachers
    sizes = shapes.stored, trainer.replay_size, shapes.table
    options = {"widest": shapes.widest, "scaler": task.scaler}
    return with_table(trainer.network, task.teachers, task.replay.pool, *sizes, **options)


def run_steps(
    trainer: Trainer,
    shapes: Shapes,
    progress: Progress,
    params: Params,
    task: Task,
    hyper: Hyper,
    stop: Any,
) -> Progress:
    """Take the task's steps up to number `stop`. `params` show the form of the flat ones."""
    layout, per_epoch = layout_of(trainer, params, task), jnp.maximum(task.feed.per_epoch, 1)

    def goes_on(until: Any, progress: Progress) -> jax.Array:
        return (progress.carry.number < until) & jnp.isfinite(progress.last).all()

    def run_epoch(progress: Progress) -> Progress:
        epoch = progress.carry.number // per_epoch
        order = epoch_order(task.feed, task.bits, epoch)

        def step(progress: Progress) -> Progress:
            carry, values = take_step(trainer, shapes, layout, task, hyper, order, progress.carry)
            return Progress(carry, progress.log.at[epoch].add(values), values)

        return jax.lax.while_loop(
            partial(goes_on, jnp.minimum(stop, (epoch + 1) * per_epoch)), step, progress
        )

    return jax.lax.while_loop(partial(goes_on, jnp.minimum(stop, task.steps)), run_epoch, progress)


def end_hooks(
    trainer: Trainer,
    shapes: Shapes,
    params: Params,
    states: tuple[Any, ...],
    sample: Pool | None,
    hyper: Hyper,
    tasks: Any,
    bits: Any,
    scaler: Any = None,
) -> tuple[Any, ...]:
    """The hooks' states after a task, of whose items `sample` has some in a random order."""

    def mean(count: int, function: Callable[[Batch], Any]) -> Any:
        assert sample is not None and count, "give the hook a number of samples"

        def of_item(slot: Any) -> Any:
            draw = items_drawn(sample, jnp.full((1, 1), slot, np.int32))
            shards = batch_of(draw, sample.labels, shapes.single, (), shapes.widest, scaler)
            return jax.tree.map(jnp.float32, function(first_shard(shards)))

        def add(slot: jax.Array, sums: Any) -> Any:
            return jax.tree.map(jnp.add, sums, of_item(slot))

        total = jnp.minimum(sample.total, count)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_item, 0))
        sums = jax.lax.fori_loop(np.int32(0), total, add, zeros)
        return jax.tree.map(lambda part: part / jnp.maximum(total, 1), sums)

    def ended(number: int, state: Any) -> Any:
        hook = trainer.hooks[number]
        if hook.part.end_task is None:
            return state
        end = TaskEnd(
            params=params,
            own=params.get(OWN, {}).get(hook.part.name),
            hyper=hook.values(hyper),
            tasks=tasks,
            key=key_of(drawn_bits(bits, Use.SAMPLES, number)),
            network=trainer.network,
            unit=trainer.unit,
            class_balance=hyper["class_balance"],
            mean=partial(mean, hook.part.samples),
        )
        part = f"the end_task of the hook {hook.part.name!r}"
        with blamed(part, "give its next state"):
            return like_state(part, hook.part.end_task(state, end), state)

    return tuple(ended(number, state) for number, state in enumerate(states))
