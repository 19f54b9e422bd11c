"""Runs the programs of tasks that the host has prepared: one alone, or several under `vmap`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ugcl_jax.errors import InputError, TrainingError
from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.devices import place, whole
from ugcl_jax.methods.contract import Info
from ugcl_jax.models.params import Params, flatten_params, unflatten_params
from ugcl_jax.training import loop
from ugcl_jax.training.batches import batch_of
from ugcl_jax.training.buffer import Pool
from ugcl_jax.training.feeds import Feed, epoch_order, new_draw
from ugcl_jax.training.loop import Progress
from ugcl_jax.training.shapes import COMPILING, STEP, Shapes
from ugcl_jax.training.step import Carry, Task
from ugcl_jax.training.trainer import Hyper, Trainer

ACCELERATION = 30
"""A call returns after about a second, for Ctrl-C. An accelerator's has so many times the steps."""


class Job(NamedTuple):
    """One run's task, in host arrays.

    Attributes:
        lanes: how many runs its programs are compiled for.
        is_resident: whether the device can hold the task's data. If not, the host draws and
            gathers each batch, by the same functions.
        hooks: their states.
        sample: for the hooks, at the task's end.
    """

    trainer: Trainer
    shapes: Shapes
    lanes: int
    is_resident: bool
    params: Params
    hooks: tuple[Any, ...]
    task: Task
    hyper: Hyper
    sample: Pool | None


class Outcome(NamedTuple):
    """The parameters and the hooks' states after a task, and each loss by epoch."""

    params: Params
    hooks: tuple[Any, ...]
    info: Info


def run_jobs(jobs: Sequence[Job]) -> list[Outcome | Exception]:
    """Those that share their programs run at once. One that diverges leaves the others alone."""
    groups: dict[Hashable, list[int]] = {}
    for number, job in enumerate(jobs):
        leaves, structure = jax.tree.flatten(job[4:])
        groups.setdefault((*job[:4], structure, *map(np.shape, leaves)), []).append(number)
    outcomes: dict[int, Outcome | Exception] = {}
    for numbers in groups.values():
        lanes = jobs[numbers[0]].lanes
        for own in (numbers[at : at + lanes] for at in range(0, len(numbers), lanes)):
            try:
                outcomes.update(zip(own, _run_together([jobs[n] for n in own]), strict=True))
            except InputError as error:  # A user's part is met only when it is traced.
                outcomes.update(dict.fromkeys(own, error))
    return [outcomes[number] for number in range(len(jobs))]


def _run_together(jobs: list[Job]) -> list[Outcome | TrainingError]:
    trainer, shapes, lanes, is_resident = jobs[0][:4]

    def placed(part: Callable[[Job], Any]) -> Any:
        # Spare lanes repeat a run, so that no other program is compiled for fewer.
        parts = [part(job) for job in jobs]
        parts += parts[-1:] * (lanes - len(jobs))
        return place(
            parts[0] if lanes == 1 else jax.tree.map(lambda *x: np.stack(x), *parts), trainer.mesh
        )

    def call(function: Callable[..., Any], shapes: Shapes, *arguments: Any) -> Any:
        return _PROGRAMS[shapes.is_long](function, trainer, shapes, lanes > 1, *arguments)

    def each(tree: Any) -> list[Any]:
        tree = jax.device_get(tree)
        return [
            tree if lanes == 1 else jax.tree.map(lambda x, n=n: x[n], tree)
            for n in range(len(jobs))
        ]

    params, hyper = placed(lambda job: (job.params, job.hyper))
    task = placed(lambda job: job.task if is_resident else _without_feed(job.task))
    roomless = shapes._replace(rooms=(), lengths=(), is_long=False)
    if shapes.table and task.replay is not None:
        task = task._replace(teachers=call(loop.teach, roomless, _without_feed(task)))

    progress, steps = placed(_at_start), max(int(job.task.steps) for job in jobs)
    stride, feeds = _stride(jobs[0]), _host_feeds(jobs[0])
    for number in range(stride, steps + stride, stride):
        if not is_resident:
            task = task._replace(feed=place(next(feeds), trainer.mesh))
        stop = place(np.full((lanes,) * (lanes > 1), number, np.int32), trainer.mesh)
        given = jax.block_until_ready(progress), params, task, hyper, stop
        progress = call(loop.run_steps, shapes._replace(lengths=()), *given)

    ends = each(progress)
    trained = {
        id(job): unflatten_params(job.params, np.array(end.carry.flat))
        for job, end in zip(jobs, ends, strict=True)
    }
    hooks = [end.carry.hooks for end in ends]
    if any(hook.part.end_task for hook in trainer.hooks):
        params, sample = placed(lambda job: (trained[id(job)], job.sample))
        at_end = params, progress.carry.hooks, sample, hyper, task.number, task.bits
        hooks = each(call(loop.end_hooks, roomless, *at_end))
    return [
        _fault(job, end) or Outcome(trained[id(job)], own, _info(job, end))
        for job, end, own in zip(jobs, ends, hooks, strict=True)
    ]


def _stride(job: Job) -> int:
    """The steps that one call takes."""
    if not job.is_resident:
        return 1
    nodes = job.shapes.rooms[-1].new.nodes + job.shapes.rooms[-1].replayed.nodes
    work = STEP + nodes * job.lanes * len(job.params["head"]["kernel"])
    speed = 1 if jax.default_backend() == "cpu" else ACCELERATION
    return max(int(COMPILING * speed // work), 1)


def _without_feed(task: Task) -> Task:
    return task._replace(feed=Feed(None, None))


def _program(
    function: Any, trainer: Trainer, shapes: Shapes, is_batched: bool, *arguments: Any
) -> Any:
    function = partial(function, trainer, shapes)
    return whole((jax.vmap(function) if is_batched else function)(*arguments), trainer.mesh)


_PROGRAMS = {
    False: quick_jit(_program, static_argnums=(0, 1, 2, 3)),
    True: quick_jit(_program, optimised=True, static_argnums=(0, 1, 2, 3)),
}
"""By `Shapes.is_long`."""


def _at_start(job: Job) -> Progress:
    flat = flatten_params(job.params)
    carry = Carry(flat, job.trainer.optimizer.init(job.params), job.hooks, np.int32(0))
    return Progress.at_start(job.trainer, job.shapes, carry)


def _host_feeds(job: Job) -> Any:
    """For each step, a feed that holds just its batch."""
    feed, bits, room = job.task.feed, job.task.bits, job.shapes.rooms[-1]
    for number in range(job.task.steps):
        if number % feed.per_epoch == 0:
            order = epoch_order(feed, bits, number // feed.per_epoch)
        draw = new_draw(job.trainer, feed, order, bits, number)
        batch = batch_of(draw, feed.labels, room.new, room.blocks, job.shapes.widest)
        yield Feed(feed.size, feed.per_epoch, batch)


def _fault(job: Job, end: Progress) -> TrainingError | None:
    step = int(end.carry.number)
    for name, value in zip(job.trainer.logs, end.last, strict=True):
        if not np.isfinite(value):
            epoch = (step - 1) // int(job.task.feed.per_epoch) + 1
            return TrainingError(
                f"the {name} loss became {value} in epoch {epoch} (step {step}); "
                "try a lower learning_rate"
            )
    if not np.isfinite(end.carry.flat).all():
        return TrainingError("a parameter became non-finite in the last step; lower learning_rate")
    return None


def _info(job: Job, end: Progress) -> Info:
    """Terms that have not acted are left out."""
    trainer, task = job.trainer, job.task
    has_stored = task.replay is not None and task.replay.pool.total > 0
    acts = [True] + [task.number > 0] * len(trainer.terms_on("current"))
    acts += [has_stored] * len(trainer.terms_on("stored"))
    means = end.log[: task.steps // task.feed.per_epoch].astype(np.float64) / task.feed.per_epoch
    logged = (at for at in range(len(trainer.logs)) if at >= len(acts) or acts[at])
    losses = {trainer.logs[at]: means[:, at].round(6).tolist() for at in logged}
    return {"steps": int(task.steps), "losses": losses}
