"""Trains a network on one task: the host's side of the loop."""

from collections.abc import Iterator

import jax
import numpy as np

from ugcl_jax.errors import TrainingError
from ugcl_jax.graphs.batching import take_rows
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.devices import place, shard_count
from ugcl_jax.graphs.feeds import Feed, Schedule, document_feed, field_feed, item_feed, shuffled
from ugcl_jax.graphs.sampling import fits_whole
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.step import Context, Inputs, Objective, optimiser, run_steps
from ugcl_jax.models.network import Outputs, Params

FULL_BATCH_NODES = 50_000
FULL_BATCH_EDGES = 1_000_000
"""A task of one graph trains in full batches if its receptive field is no larger than this."""

CALL_NODES = 16_384
CALL_STEPS = 64
"""One jitted call takes as many steps as these allow."""


def task_feed(
    settings: Settings,
    objective: Objective,
    task: Items,
    labels: np.ndarray,
    rng: np.random.Generator,
) -> Feed:
    """The batches of the new task, for all its epochs."""
    shards, depth = shard_count(objective.mesh), objective.network.depth

    def schedule(sizes: np.ndarray) -> Schedule:
        return shuffled(sizes, settings.batch_size, settings.epochs, rng)

    if task.scenario == "graphs":
        return item_feed(task, labels, schedule(task.graphs.sizes[task.index]), shards)
    if task.scenario == "nodes-in-graphs":
        return document_feed(task, labels, schedule(task.graphs.sizes), shards)
    prune = all(term.on != "current" for term in objective.terms)
    if settings.batching == "full" or (
        settings.batching == "auto"
        and fits_whole(task.graphs, task.index, depth, FULL_BATCH_NODES, FULL_BATCH_EDGES)
    ):
        everything = Schedule(np.arange(len(task))[None], np.arange(settings.epochs))
        return field_feed(task, labels, everything, shards, [None] * depth, rng, prune)
    fanouts = (settings.fanouts + settings.fanouts[-1:] * depth)[:depth]
    return field_feed(task, labels, schedule(np.ones(len(task), int)), shards, fanouts, rng, prune)


def step_inputs(
    objective: Objective, feeds: dict[str, Feed], taught: Outputs | None, rate: float
) -> Iterator[tuple[Inputs, int]]:
    """Stacks of steps on the devices, each with the number of them that are real.

    Args:
        objective: gives the devices.
        feeds: by side.
        taught: the teacher's outputs on the whole buffer, to be looked up instead of recomputed.
        rate: the learning rate, which falls to zero along a cosine.
    """
    total, mesh = len(feeds["current"].epochs), objective.mesh
    room = CALL_NODES // max(sum(feed.nodes for feed in feeds.values()), 1)
    length = min(1 << max(room.bit_length() - 1, 0), CALL_STEPS)
    latest: dict[str, tuple[object, object]] = {}
    for start in range(0, total, length):
        steps = np.minimum(np.arange(start, start + length, dtype=np.int32), total - 1)
        loads = {side: feed.load(steps) for side, feed in feeds.items()}
        for side, load in loads.items():
            # A full batch comes back as the same object, and stays on the devices.
            if side not in latest or latest[side][0] is not load:
                latest[side] = load, place(load.batch, mesh, axis=1)
        looked_up = {}
        if taught is not None:
            sources = loads["stored"][1:]
            rows = map(take_rows, taught[:3], sources)
            looked_up["stored"] = place(Outputs(*rows, None), mesh, axis=1)  # type: ignore[call-arg]
        rates = (rate * (1 + np.cos(np.pi * steps / total)) / 2).astype(np.float32)
        batches = {side: placed for side, (_, placed) in latest.items()}
        yield Inputs(batches, looked_up, *place((steps, rates), mesh)), min(length, total - start)


def train(
    objective: Objective,
    params: Params,
    context: Context,
    inputs: Iterator[tuple[Inputs, int]],
    epochs: np.ndarray,
) -> tuple[Params, Info]:
    """Run all the steps. Returns host parameters, and the mean of each loss term by epoch.

    Raises:
        TrainingError: if a loss or a parameter turns non-finite.
    """
    names = ["task", *(term.name for term in objective.terms)]
    # Donation may overwrite these, so the caller's arrays are copied first.
    params = jax.tree.map(np.array, params)
    # Adam's state starts at zero; building it on the host saves a compilation.
    shapes = jax.eval_shape(optimiser(objective).init, params)
    moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    carry = place((params, moments), objective.mesh)
    context = place(context, objective.mesh)
    logs: list[np.ndarray] = []

    def collect(log: jax.Array, count: int) -> None:
        parts = np.asarray(log)[:count]
        if not np.isfinite(parts).all():
            row, column = np.argwhere(~np.isfinite(parts))[0]
            step = sum(map(len, logs)) + row
            raise TrainingError(
                f"the {names[column]} loss became {parts[row, column]} in epoch "
                f"{epochs[step] + 1} (step {step + 1}); try a lower learning_rate"
            )
        logs.append(parts)

    pending = None
    for stacked, count in inputs:
        carry, log = run_steps(objective, carry, context, stacked, count)
        # Reading one call behind lets the host build batches while the device works.
        if pending is not None:
            collect(*pending)
        pending = log, count
    assert pending is not None
    collect(*pending)
    params = jax.device_get(carry[0])
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise TrainingError("a parameter became non-finite in the last step; lower learning_rate")
    by_epoch = (np.bincount(epochs, part) / np.bincount(epochs) for part in np.concatenate(logs).T)
    losses = {name: means.round(6).tolist() for name, means in zip(names, by_epoch, strict=True)}
    return params, {"steps": len(epochs), "losses": losses}
