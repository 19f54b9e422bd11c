"""One training step, and the loop over a task's steps. All of it is traced.

A step computes the loss, lets the hooks change its gradient, and applies the optimiser. The loss is
alpha CE(new) + (1 - alpha) (sum of weighted terms), as in equations 1 and 6 of *Universal Graph
Continual Learning*. Without stored items, both factors are 1. A term that does not act yet has the
weight zero, so the first task runs the same program as the others.

A task is three programs: `tabulate_teachers`, `run_steps` and `end_hooks`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.arrays import draw_bits, key_of
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.sharding import join_shards, map_shards
from ugcl_jax.models.checks import blame, check_shape, describe_value
from ugcl_jax.models.classifier import Outputs, known_classes
from ugcl_jax.models.params import Params, flatten_params, unflatten_params
from ugcl_jax.training.batches import Draw, draw_items, first_shard, gather_batch
from ugcl_jax.training.buffer import Examples
from ugcl_jax.training.data import Use
from ugcl_jax.training.losses import label_loss
from ugcl_jax.training.optimizers import StepContext, evaluation_point, training_point
from ugcl_jax.training.schedule import (
    ReplaySampler,
    TaskSampler,
    draw_new,
    draw_stored,
    epoch_order,
)
from ugcl_jax.training.shapes import Bucket, Shapes, step_sizes
from ugcl_jax.training.teacher import Teachers, teacher_outputs, with_table
from ugcl_jax.training.trainer import (
    HOOK_PARAMS,
    Bound,
    Hook,
    Hyper,
    Step,
    TaskEnd,
    Trainer,
    TrainState,
)


class Task(NamedTuple):
    """What stays the same throughout a task.

    Attributes:
        classes: (C,) true for the task's own outputs.
        number: how many tasks came before it.
        steps: how many steps it takes; 0 if that is not known, which keeps the learning rate fixed.
        bits: for all its random draws.
    """

    sampler: TaskSampler
    replay: ReplaySampler | None
    teachers: Teachers
    classes: Any
    number: Any
    steps: Any
    bits: Any
    scaler: Any = None


class Carry(NamedTuple):
    """What a step changes: the flat parameters, two states, and the number of the next step."""

    flat: Any
    optimizer: Any
    hooks: tuple[Any, ...]
    number: Any


class Layout(NamedTuple):
    """How to `unravel` the flat parameters, and (P,) masks of those that train and that decay."""

    unravel: Callable[[jax.Array], Params]
    trains: jax.Array
    decays: jax.Array


class Progress(NamedTuple):
    """A task under way.

    Attributes:
        log: (epochs, V) each epoch's sums of the values that `Trainer.logs` names.
        last: (V,) the latest step's values. If one is not finite, no step follows.
    """

    carry: Carry
    log: Any
    last: Any

    @classmethod
    def at_start(cls, trainer: Trainer, shapes: Shapes, carry: Carry) -> "Progress":
        log = np.zeros((shapes.epochs, len(trainer.logs)), np.float32)
        return cls(carry, log, log[0])


def carry_of(state: TrainState) -> Carry:
    """The part of a state that steps change."""
    return Carry(flatten_params(state.params), state.optimizer, state.hooks, state.steps)


def after_steps(state: TrainState, carry: Carry) -> TrainState:
    """Put a carry back into a state."""
    params = unflatten_params(state.params, carry.flat)
    return state._replace(
        params=params, optimizer=carry.optimizer, hooks=carry.hooks, steps=carry.number
    )


def layout_of(trainer: Trainer, params: Params, task: Task) -> Layout:
    """The layout of `params` in a task. The class mask and frozen layers do not train."""
    trains = trainer.network.trains(params)
    if trainer.freezes:
        is_first, head = task.number == 0, trains["head"]
        is_free = is_first | known_classes(params) & ~known_classes(task.teachers.previous)
        body = jax.tree.map(lambda on: on & is_first, trains["body"])
        trains = trains | {"body": body, "head": head | {"kernel": is_free, "bias": is_free}}

    def flat(masks: Params) -> jax.Array:
        whole = jax.tree.map(lambda mask, leaf: jnp.broadcast_to(mask, leaf.shape), masks, params)
        return flatten_params(whole)

    return Layout(
        partial(unflatten_params, params), flat(trains), flat(trainer.network.decays(params))
    )


def take_step(
    trainer: Trainer,
    shapes: Shapes,
    layout: Layout,
    task: Task,
    hyper: Hyper,
    order: Any,
    carry: Carry,
) -> tuple[Carry, jax.Array]:
    """The carry after one step, and the values that `trainer.logs` names."""
    sampler, bits = task.sampler, draw_bits(task.bits, carry.number)
    new, stored = None, None
    if sampler.fixed is None:
        new = draw_new(trainer, sampler, order, task.bits, carry.number)
    if task.replay is not None and trainer.terms_on("stored"):
        stored = draw_stored(trainer, task.replay, draw_bits(bits, Use.REPLAY))
    start = training_point(carry.flat, carry.optimizer, layout.unravel)
    if start is not carry.flat:
        carry = carry._replace(flat=jnp.where(layout.trains, start, carry.flat))
    drawn = _DrawnStep(trainer, shapes, layout, task, hyper, carry, bits, new, stored)
    value, values, gradient = drawn.loss_and_gradient(carry.flat)
    # Clipped with the rest, a large penalty would also stall the parameters that it spares.
    gradient, _ = optax.clip_by_global_norm(hyper["clip_norm"]).update(gradient, optax.EmptyState())
    hooks = list(carry.hooks)
    for number, hook in enumerate(trainer.hooks):
        if hook.part.update is not None:
            step = drawn.for_hook(number, layout.unravel(carry.flat), shapes.buckets[-1], value)
            tree, hooks[number], logged = _update_by_hook(
                hook.part, layout.unravel(gradient), hooks[number], step
            )
            gradient, values = flatten_params(tree), jnp.concatenate([values, logged])

    def value_and_gradient(flat: jax.Array) -> Any:
        return drawn.loss_and_gradient(flat)[::2]

    progress = jnp.where(task.steps > 0, jnp.float32(carry.number) / jnp.maximum(task.steps, 1), 0)
    given = layout.unravel, layout.decays, hyper, progress, task.steps, value, value_and_gradient
    change, optimizer = trainer.optimizer.update(
        gradient, carry.optimizer, StepContext(carry.flat, *given)
    )
    end = evaluation_point(carry.flat + change, optimizer, layout.unravel)
    flat = jnp.where(layout.trains, end, carry.flat)
    return Carry(flat, optimizer, tuple(hooks), carry.number + 1), values


def tabulate_teachers(trainer: Trainer, shapes: Shapes, task: Task) -> Teachers:
    """The task's teachers, with their outputs on the stored items if the shapes have a table."""
    if task.replay is None or not shapes.table:
        return task.teachers
    sizes = shapes.stored, trainer.replay_size, shapes.table
    options = {"widest": shapes.widest, "scaler": task.scaler}
    return with_table(trainer.network, task.teachers, task.replay.examples, *sizes, **options)


def run_steps(
    trainer: Trainer,
    shapes: Shapes,
    progress: Progress,
    params: Params,
    task: Task,
    hyper: Hyper,
    stop: Any,
) -> Progress:
    """Take the task's steps up to number `stop`. Only the structure of `params` is used."""
    layout, per_epoch = layout_of(trainer, params, task), jnp.maximum(task.sampler.per_epoch, 1)

    def goes_on(until: Any, progress: Progress) -> jax.Array:
        return (progress.carry.number < until) & jnp.isfinite(progress.last).all()

    def run_epoch(progress: Progress) -> Progress:
        epoch = progress.carry.number // per_epoch
        order = epoch_order(task.sampler, task.bits, epoch)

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
    sample: Examples | None,
    hyper: Hyper,
    tasks: Any,
    bits: Any,
    scaler: Any = None,
) -> tuple[Any, ...]:
    """The hooks' states after a task. `sample` has some of its items, in a random order."""

    def mean(count: int, function: Callable[[Batch], Any]) -> Any:
        assert sample is not None and count, "give the hook a number of samples"

        def of_item(slot: Any) -> Any:
            draw = draw_items(sample, jnp.full((1, 1), slot, np.int32))
            shards = gather_batch(draw, sample.labels, shapes.single, (), shapes.widest, scaler)
            return jax.tree.map(jnp.float32, function(first_shard(shards)))

        def add(slot: jax.Array, sums: Any) -> Any:
            return jax.tree.map(jnp.add, sums, of_item(slot))

        total = jnp.minimum(sample.total, count)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_item, 0))
        sums = jax.lax.fori_loop(np.int32(0), total, add, zeros)
        return jax.tree.map(lambda part: part / jnp.maximum(total, 1), sums)

    def end_hook(number: int, state: Any) -> Any:
        hook = trainer.hooks[number]
        if hook.part.end_task is None:
            return state
        end = TaskEnd(
            params=params,
            own=params.get(HOOK_PARAMS, {}).get(hook.part.name),
            hyper=hook.values(hyper),
            tasks=tasks,
            key=key_of(draw_bits(bits, Use.SAMPLES, number)),
            network=trainer.network,
            unit=trainer.unit,
            class_balance=hyper["class_balance"],
            mean=partial(mean, hook.part.samples),
        )
        part = f"the end_task of the hook {hook.part.name!r}"
        with blame(part, "give its next state"):
            return _check_state(part, hook.part.end_task(state, end), state)

    return tuple(end_hook(number, state) for number, state in enumerate(states))


class _DrawnStep(NamedTuple):
    """A step whose items have been drawn. It gathers them, and computes the loss."""

    trainer: Trainer
    shapes: Shapes
    layout: Layout
    task: Task
    hyper: Hyper
    carry: Carry
    bits: jax.Array
    new: Draw | None
    stored: Draw | None

    def loss_and_gradient(self, flat: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The loss, its parts before weighting, and its flat gradient."""

        def in_bucket(bucket: Bucket, flat: jax.Array) -> tuple[jax.Array, jax.Array]:
            params = self.layout.unravel(flat)
            value, (values, of_hooks) = self._new_loss(bucket, params)
            more, of_stored = self._stored_loss(bucket, params)
            return value + more, jnp.concatenate([values, of_stored, of_hooks])

        branches = [
            jax.value_and_grad(partial(in_bucket, bucket), has_aux=True)
            for bucket in self.shapes.buckets
        ]
        (value, values), gradient = jax.lax.switch(self._bucket_number(), branches, flat)
        return value, values, gradient

    def _bucket_number(self) -> Any:
        """The number of the cheapest bucket that the draws fit."""
        buckets, new, stored = self.shapes.buckets, self.new, self.stored
        if len(buckets) == 1 or new is None:
            return len(buckets) - 1
        reach = new.reach.max(axis=0) if buckets[0].blocks else None
        sizes = _largest_of_runs(
            step_sizes(new.load, 0 * new.load if stored is None else stored.load, reach)
        )
        return jnp.argmax((sizes <= np.stack([bucket.sizes for bucket in buckets])).all(axis=1))

    def _new_loss(self, bucket: Bucket, params: Params) -> tuple[jax.Array, Any]:
        """The loss on new items, with the values of the task and its terms, and of the hooks."""
        trainer, task, shards = self.trainer, self.task, self._new_shards(bucket)
        outputs, batch = self._outputs(params, shards, 0), join_shards(shards, trainer.unit.choose)
        known = outputs.known
        if trainer.task_softmax and not batch.has_goals:
            # A softmax over one class has no loss to learn from.
            known = jnp.where(task.classes.sum() > 1, task.classes, known)
        task_loss = label_loss(outputs.logits, batch.labels, known, self.hyper["class_balance"])
        previous = task.teachers._replace(stack=None, table=None)
        total, values = self._terms("current", outputs, shards, previous, None, task.number > 0)
        of_hooks = []
        for number, (hook, *_) in enumerate(trainer.hooks):
            if hook.loss is not None:
                given = self.carry.hooks[number], self.for_hook(number, params, bucket, None)
                of_hooks.append(_scalar(f"the loss of the hook {hook.name!r}", hook.loss, *given))
        total += self._shares[0] * task_loss + sum(of_hooks)
        return total, (jnp.append(task_loss, values), jnp.array(of_hooks, np.float32))

    def _stored_loss(self, bucket: Bucket, params: Params) -> tuple[jax.Array, jax.Array]:
        if self.stored is None or self.task.replay is None or not bucket.replayed.nodes:
            return jnp.float32(0), jnp.zeros(len(self.trainer.terms_on("stored")), np.float32)
        examples, teachers = self.task.replay.examples, self.task.teachers
        shards = self._gather(self.stored, examples.labels, bucket.replayed)
        student = self._outputs(params, shards, 1)
        return self._terms(
            "stored", student, shards, teachers, self.stored.items, examples.total > 0
        )

    def _new_shards(self, bucket: Bucket) -> Batch:
        sampler = self.task.sampler
        if self.new is not None:
            return self._gather(self.new, sampler.labels, bucket.new, bucket.blocks)
        assert sampler.fixed is not None
        return sampler.fixed

    @property
    def _shares(self) -> tuple[Any, Any]:
        """The weights of the new items' loss and of the terms: alpha and 1 - alpha."""
        if self.stored is None or self.task.replay is None:
            return np.float32(1), np.float32(1)
        stored, alpha = jnp.float32(self.task.replay.examples.total), self.hyper["alpha"]
        alpha = jnp.where(alpha < 0, stored / (stored + self.task.sampler.size), alpha)
        return jnp.where(stored > 0, alpha, 1), jnp.where(stored > 0, 1 - alpha, 1)

    def _gather(self, draw: Draw, labels: Any, shape: Any, blocks: Any = ()) -> Batch:
        return gather_batch(draw, labels, shape, blocks, self.shapes.widest, self.task.scaler)

    def _map_shards(
        self, function: Callable[[Any, Any], Outputs], shared: Any, shards: Batch, more: Any
    ) -> Outputs:
        mesh = self.trainer.mesh if len(shards.labels) > 1 else None
        return map_shards(function, mesh, shared, (shards, more))

    def _outputs(self, params: Params, shards: Batch, side: int) -> Outputs:
        def on_shard(shared: tuple[Params, Any], shard: tuple[Batch, jax.Array]) -> Outputs:
            (params, rate), (batch, bits) = shared, shard
            network = self.trainer.network.training(key_of(bits), rate)
            return network.apply(params, batch.graph, batch.items, batch.plan)._replace(known=None)

        bits = draw_bits(self.bits, Use.DROPOUT, side, np.arange(len(shards.labels)))
        outputs = self._map_shards(on_shard, (params, self.hyper.get("dropout")), shards, bits)
        return outputs._replace(known=known_classes(params))

    def _terms(
        self, on: str, student: Outputs, shards: Batch, teachers: Teachers, slots: Any, is_on: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of the terms `on` one batch, and their values."""
        trainer, teacher = self.trainer, None
        if trainer.needs_teacher(on):
            teacher = self._map_shards(
                lambda shared, shard: teacher_outputs(trainer.network, shared, *shard),
                teachers,
                shards,
                slots,
            )
            if teacher.known is None:
                teacher = teacher._replace(known=known_classes(teachers.previous))
        # A term may be NaN without items or old classes, and a factor of zero would keep that.
        gated = jax.tree.map(lambda x: jnp.where(is_on, x, jax.lax.stop_gradient(x)), student)
        student, batch = (
            gated._replace(known=student.known),
            join_shards(shards, trainer.unit.choose),
        )

        def value(number: int, term: Bound) -> jax.Array:
            key = key_of(draw_bits(self.bits, Use.TERMS, number, int(on == "stored")))
            loss = partial(term.part.loss, **term.values(self.hyper))
            part = f"the loss of the term {term.part.name!r}"
            return jnp.where(is_on, _scalar(part, loss, student, teacher, batch, key), 0)

        terms = trainer.terms_on(on)
        values = jnp.array([value(*each) for each in enumerate(terms)], np.float32)
        weights = jnp.array([self.hyper[term.weight] for term in terms], np.float32)
        return self._shares[1] * jnp.sum(weights * values), values

    def for_hook(self, number: int, params: Params, bucket: Bucket, loss: Any) -> Step:
        """What hook `number` sees of the step. XLA drops whatever the hook does not read."""
        trainer, hook, new = self.trainer, self.trainer.hooks[number], self._new_shards(bucket)
        bits = draw_bits(self.bits, Use.HOOKS, number)

        def replay(task: Any = None) -> Batch:
            stored = self.task.replay
            if stored is None or (task is not None and stored.by_task is None):
                lack = "a buffer, as `remember`" if stored is None else "by_task=True on the hook"
                raise InputError(f"the hook {hook.part.name!r} replays, which needs {lack}")
            draw = draw_stored(
                trainer, stored, draw_bits(bits, Use.REPLAY, 0 if task is None else task), task
            )
            return join_shards(
                self._gather(draw, stored.examples.labels, self.shapes.stored), trainer.unit.choose
            )

        return Step(
            params=params,
            own=params.get(HOOK_PARAMS, {}).get(hook.part.name),
            hyper=hook.values(self.hyper),
            tasks=self.task.number,
            key=key_of(bits),
            network=trainer.network,
            unit=trainer.unit,
            class_balance=self.hyper["class_balance"],
            flat=ravel_pytree(params)[0],
            number=self.carry.number,
            batch=join_shards(new, trainer.unit.choose),
            outputs=self._outputs(params, new, 0),
            loss=loss,
            replay=replay,
            stored_tasks=self.shapes.stored_tasks,
        )


def _check_state(part: str, new: Any, old: Any) -> Any:
    """Check that a hook's `new` state has the shapes of its `old` one, and cast it to its types."""
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        raise InputError(f"{part} should give a state with the keys and shapes of its init's")
    for value, like in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if jnp.result_type(value).kind == "f" and jnp.result_type(like).kind in "biu":
            raise InputError(f"{part} gives floats where its init has integers; start from 0.0")
    return jax.tree.map(lambda value, like: jnp.asarray(value, jnp.result_type(like)), new, old)


@jax.custom_batching.custom_vmap
def _largest_of_runs(sizes: jax.Array) -> jax.Array:
    """Under `vmap`, the largest sizes of all runs: if they differed, each would run all buckets."""
    return sizes


_largest_of_runs.def_vmap(lambda count, is_batched, sizes: (_largest_of_runs(sizes.max(0)), False))


def _scalar(part: str, function: Callable[..., Any], *arguments: Any) -> jax.Array:
    with blame(part, "give a scalar"):
        value = function(*arguments)
    value = jnp.asarray(value) if isinstance(value, int | float) else value
    return check_shape(part, "give a scalar", lambda shape: shape == (), value).astype(np.float32)


def _update_by_hook(
    hook: Hook, gradient: Params, state: Any, step: Step
) -> tuple[Params, Any, jax.Array]:
    assert hook.update is not None
    part, count = f"the update of the hook {hook.name!r}", len(hook.logs)
    expected = f"give a gradient like the one given, its state, and ({count},) values for its logs"
    with blame(part, expected):
        result = hook.update(gradient, state, step)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise InputError(f"{part} should {expected}, but gave {describe_value(result)}")
    if jax.tree.map(jnp.shape, result[0]) != jax.tree.map(jnp.shape, gradient):
        raise InputError(f"{part} should {expected}, but gave a gradient of other shapes")
    with blame(part, expected):
        values = jnp.asarray(result[2], np.float32)
    check_shape(part, expected, lambda shape: shape == (count,), values)
    return _check_state(part, result[0], gradient), _check_state(part, result[1], state), values
