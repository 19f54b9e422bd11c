"""Pads a task and the stored items into arrays whose shapes a stream's tasks and runs share.

`task_items` picks what a task trains on, and `requirements_of` measures that. A `Plan` has sizes
that meet the requirements of many tasks, and `arrays_of` pads one task to them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ugcl_jax.graphs.arrays import draw_bits, pad_to
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.flat import Shape, graph_loads
from ugcl_jax.graphs.sampling import as_one_graph, receptive_field, rings_around
from ugcl_jax.methods.settings import Settings
from ugcl_jax.runtime import device_memory
from ugcl_jax.training.batches import FULL_BATCH_EDGES, fits_whole, whole_batch, with_column_orders
from ugcl_jax.training.buffer import Examples, sample_items
from ugcl_jax.training.data import Capacity, Data, Use, data_of
from ugcl_jax.training.schedule import (
    ReplaySampler,
    TaskSampler,
    measure_task,
    replay_sampler,
    task_sampler,
)
from ugcl_jax.training.shapes import REPLAYED, Shapes, TaskSizes, round_up, shapes_for
from ugcl_jax.training.trainer import Trainer

LEAST_CAPACITY = Capacity(graphs=256, nodes=2048, edges=8192, entries=65536, items=256)
LARGE_CAPACITY = Capacity(graphs=2**18, nodes=2**18, edges=2**22, entries=2**22, items=2**18)
"""Capacities are rounded to powers of two up to these, and more finely beyond."""

BUSY_CELLS = 2**24
"""So many hidden units in a step, over all its runs, keep an accelerator busy."""

MAX_GROUP_SIZE = 64
ACTIVATIONS = 12
"""About so many arrays of states are held for each of a step's layers, for the gradient."""


class TaskItems(NamedTuple):
    """What one task trains on, as the host's `Items`.

    Attributes:
        items: the new items. For full batches of a large graph, within their receptive field.
        is_whole: the task trains in such full batches.
        reach: for those, as `receptive_field` gives it; None if no layer may skip a node.
        stored: the items to replay. While there are none, one item stands in to give their form.
        origins: (M,) the tasks of the stored items, numbered without gaps.
        sample: some of the new items with their context, for the hooks.
        bits: for the task's random draws.
    """

    items: Items
    is_whole: bool
    reach: np.ndarray | None
    stored: Items | None
    origins: np.ndarray
    sample: Items | None
    bits: Any


class Requirements(NamedTuple):
    """What a task requires of a `Plan`.

    Attributes:
        sizes: those of its steps.
        capacities: for its new, its stored and its sampled items.
        features: the width of dense features; 0 for sparse ones.
    """

    sizes: TaskSizes
    capacities: tuple[Capacity, Capacity, Capacity]
    features: int


class Plan(NamedTuple):
    """The sizes that some tasks share.

    Attributes:
        shapes: under False for the tasks that draw batches, and under True for full batches.
        capacities: as in `Requirements`.
        classes: the least capacity of the output layer.
        teachers: the least number of stacked teachers.
        scoring: the shape of the batches that are scored.
        group_size: how many runs train at once.
    """

    shapes: dict[bool, Shapes] = {}  # noqa: RUF012
    capacities: tuple[Capacity, ...] = (LEAST_CAPACITY,) * 3
    classes: int = 0
    teachers: int = 0
    scoring: Shape | None = None
    group_size: int = 1

    def holds(self, required: Requirements) -> bool:
        """Whether a task fits its capacities and its shapes."""
        shapes = self.shapes.get(required.sizes.is_whole)
        fits = bool(np.less_equal(required.capacities, self.capacities).all())
        return fits and shapes is not None and shapes.covers(required.sizes)

    def resize_for(self, tasks: Sequence[Requirements], width: int, is_one: bool) -> "Plan":
        """A plan with shapes for `tasks` alone, and with capacities that hold them too.

        It keeps this plan's buckets where they serve. `width` and `is_one` are as in `shapes_for`.
        """
        shapes = {}
        for is_whole in (False, True):
            if sizes := [task.sizes for task in tasks if task.sizes.is_whole == is_whole]:
                earlier = None if is_whole else self.shapes.get(False)
                shapes[is_whole] = shapes_for(
                    sizes, width, is_one, earlier.buckets if earlier else ()
                )
        lengths = np.max([self.capacities, *(task.capacities for task in tasks)], axis=0)
        return self._replace(shapes=shapes, capacities=tuple(map(_round_capacity, lengths)))


class Arrays(NamedTuple):
    """A task's items padded to the capacities of a plan, and its shapes there."""

    shapes: Shapes
    sampler: TaskSampler
    replay: ReplaySampler | None
    sample: Examples | None
    is_resident: bool


def takes_one_shape(settings: Settings) -> bool:
    """Whether steps have one shape. By default not on a CPU, where padding costs most."""
    return settings.shapes == "one" or (
        settings.shapes == "auto" and jax.default_backend() != "cpu"
    )


def group_size_for(
    settings: Settings, trainer: Trainer, plan: Plan, width: int, features: int, runs: int
) -> int:
    """How many of `runs` train at once, in even groups: as many as the device gains from."""
    most, memory = settings.parallel_runs, device_memory()
    if most is None:
        if memory is None or trainer.mesh is not None or not plan.shapes:
            return 1
        tops = [s.buckets[-1][:2] for s in plan.shapes.values()]
        sizes = np.max(tops, axis=0).sum(axis=0)
        cells, table = sizes[0] * width, max(s.table for s in plan.shapes.values())
        held = cells * ACTIVATIONS * (trainer.network.hops + 1) + (sizes.sum() * 3 + table) * width
        held += sum(_cells(capacity, features) for capacity in plan.capacities)
        most = max(min(BUSY_CELLS // cells, memory // 2 // (4 * held), MAX_GROUP_SIZE), 1)
    return -(-runs // -(-runs // int(most)))


def task_items(
    trainer: Trainer,
    batching: str,
    task: Items,
    stored: Items | None,
    origins: Any,
    bits: Any,
    replays: bool,
) -> TaskItems:
    """Pick what a `task` trains on. Only a method that `replays` gets the `stored` items."""
    unit, sample = trainer.unit, None
    if trainer.samples:
        chosen = sample_items(
            np.ones(len(task), bool), trainer.samples, draw_bits(bits, Use.SAMPLES)
        )
        sample = unit.with_context(
            task.select(chosen), trainer.fanouts, draw_bits(bits, Use.CONTEXT)
        )
    origins = np.zeros(len(stored or ()), int) if origins is None else origins
    origins = np.unique(origins, return_inverse=True)[1]
    if replays and stored is None:
        stored = unit.with_context(task.select(np.zeros(1, int)), (), bits)
    items, is_whole, reach = task, False, None
    if unit.is_one_graph and batching != "sampled":
        items, is_whole, reach = _receptive_field(trainer, task, is_forced=batching == "full")
    return TaskItems(items, is_whole, reach, stored if replays else None, origins, sample, bits)


def requirements_of(
    trainer: Trainer, task: TaskItems, epochs: int, rehearses: bool
) -> Requirements:
    """Measure a task. If it `rehearses`, terms on stored items are traced even without any."""

    def blank(items: Items) -> np.ndarray:
        return np.zeros(len(items), np.int32)

    data = data_of(
        task.items, trainer.scenario, blank(task.items), np.ones(1, bool), gathered=False
    )
    sampler = task_sampler(trainer, data, data.train[0], data.labels, 0, task.bits, None)
    tasks = int(task.origins.max(initial=0)) + 1
    replay = _replay_sampler(trainer, task, blank, Capacity(), tasks, gathered=False)
    whole = (data.graphs.loads[0], task.reach) if task.is_whole else None
    sizes = measure_task(trainer, sampler, replay, epochs, whole)
    sizes.bound[REPLAYED] = np.maximum(sizes.bound[REPLAYED], [rehearses, 0, 0])
    # The sample is at hand here, so its own size can take the place of a bound.
    single = (
        np.zeros(3, int) if task.sample is None else graph_loads(task.sample.graphs).max(axis=0)
    )
    sizes = sizes._replace(single=np.minimum(sizes.single, single))
    stored, sampled = (
        Capacity() if items is None else Capacity.of(items, items.scenario)
        for items in (task.stored, task.sample)
    )
    capacities = Capacity.of(task.items, trainer.scenario), stored, sampled
    is_dense = isinstance(task.items.graphs.features, np.ndarray)
    return Requirements(sizes, capacities, task.items.graphs.width * is_dense)


def arrays_of(
    trainer: Trainer,
    task: TaskItems,
    required: Requirements,
    plan: Plan,
    encode: Any,
    classes: np.ndarray,
) -> Arrays:
    """Pad a task to a plan. `encode(items)` gives labels for an output layer of these `classes`."""
    shapes, memory = plan.shapes[required.sizes.is_whole], device_memory()
    new, stored, sampled = plan.capacities
    is_resident = (
        task.is_whole or memory is None or 4 * _cells(new, required.features) < memory // 3
    )
    items, capacity = task.items, new
    if task.is_whole or not is_resident:
        capacity = Capacity(items=new.items)
    data = data_of(items, trainer.scenario, encode(items), classes, capacity)
    if task.is_whole:
        bucket = shapes.bucket_for(required.sizes.bound)
        assert bucket is not None
        shapes = shapes._replace(buckets=(bucket,))
        reach = None if task.reach is None else task.reach[None]
        slots = pad_to(np.arange(len(items), dtype=np.int32), new.items, -1)
        batch = whole_batch(data, 0, slots, data.labels, bucket.new, bucket.blocks, reach)
        sampler = TaskSampler(np.int32(len(items)), np.int32(1), with_column_orders(batch))
    else:
        sampler = task_sampler(trainer, data, data.train[0], data.labels, 0, task.bits, None)
    replay = _replay_sampler(trainer, task, encode, stored, shapes.stored_tasks, gathered=True)
    sample = None
    if task.sample:
        sample = _examples(task.sample, len(task.sample), np.zeros(0), encode, sampled, True)
    return Arrays(shapes, sampler, replay, sample, is_resident)


def _receptive_field(
    trainer: Trainer, task: Items, is_forced: bool
) -> tuple[Items, bool, np.ndarray | None]:
    """The task within its receptive field, unless that is too large for a full batch.

    It also gives whether the task trains in full batches, and their reach.
    """
    graphs, is_layerwise = as_one_graph(task.graphs), trainer.network.is_layerwise
    seeds, places = np.unique(task.index, return_inverse=True)
    # Where a network counts edges itself, the outermost nodes need their true ones.
    hops = trainer.network.hops + (not is_layerwise)
    rings = rings_around(graphs, seeds, hops, np.inf if is_forced else FULL_BATCH_EDGES)
    if rings is None or not (is_forced or fits_whole((sum(map(len, rings)), 0))):
        return task, False, None
    graphs, reach = (
        receptive_field(graphs, rings)
        if is_layerwise
        else (graphs.subgraph(np.concatenate(rings)), None)
    )
    return replace(task, graphs=graphs, index=places), True, reach if trainer.prunes else None


def _replay_sampler(
    trainer: Trainer,
    task: TaskItems,
    encode: Any,
    capacity: Capacity,
    tasks: int,
    gathered: bool,
) -> ReplaySampler | None:
    if task.stored is None:
        return None
    examples = _examples(task.stored, len(task.origins), task.origins, encode, capacity, gathered)
    return replay_sampler(trainer, examples, task.bits, None, tasks)


def _examples(
    items: Items, total: int, origins: np.ndarray, encode: Any, capacity: Capacity, gathered: bool
) -> Examples:
    # A stored node of one large graph has a graph of its own.
    scenario = "nodes-in-graphs" if items.scenario == "nodes" else items.scenario
    data: Data = data_of(items, scenario, encode(items), np.ones(1, bool), capacity, gathered)
    origins = pad_to(origins.astype(np.int32), len(data.owners))
    return Examples(
        data.graphs, data.owners, data.places, data.labels, origins, np.int32(total), scenario
    )


def _cells(capacity: Capacity, features: int) -> int:
    """About how many numbers a `Data` holds, with so many dense `features`."""
    return capacity.nodes * (features + 5) + 3 * capacity.edges + 2 * capacity.entries


def _round_capacity(lengths: np.ndarray) -> Capacity:
    pairs = zip(lengths, LARGE_CAPACITY, strict=True)
    return Capacity._make(round_up(n, 1 if n < large else 16) for n, large in pairs)
