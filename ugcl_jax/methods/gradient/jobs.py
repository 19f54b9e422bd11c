"""Runs the programs of tasks that the host has prepared: one alone, or several under `vmap`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ugcl_jax.errors import TrainingError
from ugcl_jax.graphs.sharding import place, replicate
from ugcl_jax.methods.contract import Info
from ugcl_jax.models.params import Params, flatten_params, unflatten_params
from ugcl_jax.runtime import quick_jit
from ugcl_jax.training.batches import gather_batch
from ugcl_jax.training.buffer import Examples
from ugcl_jax.training.schedule import TaskSampler, draw_new, epoch_order
from ugcl_jax.training.shapes import COMPILING, STEP, Shapes
from ugcl_jax.training.step import Carry, Progress, Task, end_hooks, run_steps, tabulate_teachers
from ugcl_jax.training.trainer import Hyper, Trainer

ACCELERATION = 30
"""An accelerator takes so many times a CPU's steps in a call, which lasts a second, for Ctrl-C."""


class Job(NamedTuple):
    """One task of one run, in host arrays.

    Attributes:
        group_size: how many runs its programs are compiled for.
        is_resident: whether the device can hold the task's data. If not, the host draws and
            gathers each batch, by the same functions.
        hooks: the hooks' states.
        sample: some of the task's items, for the hooks at its end.
    """

    trainer: Trainer
    shapes: Shapes
    group_size: int
    is_resident: bool
    params: Params
    hooks: tuple[Any, ...]
    task: Task
    hyper: Hyper
    sample: Examples | None

    @property
    def program(self) -> Hashable:
        """Equal for jobs that can be stacked."""
        leaves, form = jax.tree.flatten(
            (self.params, self.hooks, self.task, self.hyper, self.sample)
        )
        return (
            self.trainer,
            self.shapes,
            self.group_size,
            self.is_resident,
            form,
            *map(np.shape, leaves),
        )


class JobResult(NamedTuple):
    """The parameters and the hooks' states after a task, and each loss by epoch."""

    params: Params
    hooks: tuple[Any, ...]
    info: Info


def run_jobs(jobs: Sequence[Job]) -> list[JobResult | Exception]:
    """Run jobs, at once where they share programs. A job that fails gives its exception."""
    groups: dict[Hashable, list[int]] = {}
    for number, job in enumerate(jobs):
        groups.setdefault(job.program, []).append(number)
    results: dict[int, JobResult | Exception] = {}
    for numbers in groups.values():
        group_size = jobs[numbers[0]].group_size
        for group in (numbers[at : at + group_size] for at in range(0, len(numbers), group_size)):
            try:
                results.update(zip(group, _run_together([jobs[n] for n in group]), strict=True))
            except Exception as error:  # Such as a user's part, or too little memory.
                results.update(dict.fromkeys(group, error))
    return [results[number] for number in range(len(jobs))]


def _run_together(jobs: list[Job]) -> list[JobResult | TrainingError]:
    first = jobs[0]
    trainer, shapes, group_size = first.trainer, first.shapes, first.group_size

    def to_device(each: list[Any]) -> Any:
        # A short group repeats its last run, so that no other program is compiled for it.
        each = each + each[-1:] * (group_size - len(each))
        return place(
            each[0] if group_size == 1 else jax.tree.map(lambda *x: np.stack(x), *each),
            trainer.mesh,
        )

    def to_host(tree: Any) -> list[Any]:
        tree = jax.device_get(tree)
        return (
            [tree]
            if group_size == 1
            else [jax.tree.map(itemgetter(n), tree) for n in range(len(jobs))]
        )

    def call(function: Callable[..., Any], reads: list[str], *arguments: Any) -> Any:
        """Run a program. It gets only the shapes that it `reads`, lest others recompile it."""
        used = Shapes._make(
            value if key in reads else None for key, value in shapes._asdict().items()
        )
        # Tuning takes an accelerator longer than it ever spares.
        program = _PROGRAMS[bool(used.is_long) and jax.default_backend() == "cpu"]
        return program(function, trainer, used, group_size > 1, *arguments)

    params, hyper = to_device([(job.params, job.hyper) for job in jobs])
    task = to_device([job.task if job.is_resident else _without_sampler(job.task) for job in jobs])
    if shapes.table and task.replay is not None:
        teachers = call(tabulate_teachers, ["stored", "widest", "table"], _without_sampler(task))
        task = task._replace(teachers=teachers)

    reads = ["buckets", "widest", "is_long"] + ["stored", "stored_tasks"] * bool(trainer.hooks)
    progress, steps = (
        to_device(list(map(_at_start, jobs))),
        max(int(job.task.steps) for job in jobs),
    )
    stride, batches = _stride(first), _host_batches(first)
    for stop in range(stride, steps + stride, stride):
        if not first.is_resident:
            task = task._replace(sampler=to_device([next(batches)]))
        given = jax.block_until_ready(progress), params, task, hyper, to_device([np.int32(stop)])
        progress = call(run_steps, reads, *given)

    ends = to_host(progress)
    trained = [unflatten_params(first.params, np.array(end.carry.flat)) for end in ends]
    hooks = [end.carry.hooks for end in ends]
    if any(hook.part.end_task for hook in trainer.hooks):
        params, sample = to_device(trained), to_device([job.sample for job in jobs])
        at_end = params, progress.carry.hooks, sample, hyper, task.number, task.bits
        hooks = to_host(call(end_hooks, ["single", "widest"], *at_end))
    return [
        _divergence(job, end) or JobResult(final, states, _info(job, end))
        for job, end, final, states in zip(jobs, ends, trained, hooks, strict=True)
    ]


def _stride(job: Job) -> int:
    """The steps that one call takes."""
    if not job.is_resident:
        return 1
    nodes = job.shapes.buckets[-1].new.nodes + job.shapes.buckets[-1].replayed.nodes
    work = STEP + nodes * job.group_size * len(job.params["head"]["kernel"])
    speed = 1 if jax.default_backend() == "cpu" else ACCELERATION
    return max(int(COMPILING * speed // work), 1)


def _without_sampler(task: Task) -> Task:
    return task._replace(sampler=TaskSampler(None, None))


def _program(
    function: Any, trainer: Trainer, shapes: Shapes, is_batched: bool, *arguments: Any
) -> Any:
    function = partial(function, trainer, shapes)
    return replicate((jax.vmap(function) if is_batched else function)(*arguments), trainer.mesh)


_PROGRAMS = {
    False: quick_jit(_program, static_argnums=(0, 1, 2, 3)),
    True: quick_jit(_program, optimised=True, static_argnums=(0, 1, 2, 3)),
}
"""By `Shapes.is_long`."""


def _at_start(job: Job) -> Progress:
    flat = flatten_params(job.params)
    carry = Carry(flat, job.trainer.optimizer.init(job.params), job.hooks, np.int32(0))
    return Progress.at_start(job.trainer, job.shapes, carry)


def _host_batches(job: Job) -> Any:
    """For each step, a sampler whose fixed batch was gathered on the host."""
    sampler, bits, bucket = job.task.sampler, job.task.bits, job.shapes.buckets[-1]
    for number in range(job.task.steps):
        if number % sampler.per_epoch == 0:
            order = epoch_order(sampler, bits, number // sampler.per_epoch)
        draw = draw_new(job.trainer, sampler, order, bits, number)
        batch = gather_batch(draw, sampler.labels, bucket.new, bucket.blocks, job.shapes.widest)
        yield TaskSampler(sampler.size, sampler.per_epoch, batch)


def _divergence(job: Job, end: Progress) -> TrainingError | None:
    step = int(end.carry.number)
    for name, value in zip(job.trainer.logs, end.last, strict=True):
        if not np.isfinite(value):
            epoch = (step - 1) // int(job.task.sampler.per_epoch) + 1
            return TrainingError(
                f"the {name} loss became {value} in epoch {epoch} (step {step}); "
                "try a lower learning_rate"
            )
    if not np.isfinite(end.carry.flat).all():
        return TrainingError("a parameter became non-finite in the last step; lower learning_rate")
    return None


def _info(job: Job, end: Progress) -> Info:
    """The task's log: its steps, and each loss by epoch. Terms that have not acted are left out."""
    trainer, task = job.trainer, job.task
    has_stored = task.replay is not None and task.replay.examples.total > 0
    acts = [True] + [task.number > 0] * len(trainer.terms_on("current"))
    acts += [has_stored] * len(trainer.terms_on("stored"))
    means = (
        end.log[: task.steps // task.sampler.per_epoch].astype(np.float64) / task.sampler.per_epoch
    )
    logged = (at for at in range(len(trainer.logs)) if at >= len(acts) or acts[at])
    losses = {trainer.logs[at]: means[:, at].round(6).tolist() for at in logged}
    return {"steps": int(task.steps), "losses": losses}
