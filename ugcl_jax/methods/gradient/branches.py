"""Sets up the two sides of a task's steps: the new items, and those replayed."""

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from ugcl_jax.graphs.collection import Items, among
from ugcl_jax.graphs.devices import shard_count
from ugcl_jax.graphs.sampling import fits_whole
from ugcl_jax.graphs.units.feeds import (
    Feed,
    Schedule,
    document_feed,
    field_feed,
    item_feed,
    resampled,
    shuffled,
)
from ugcl_jax.methods.contract import Purpose, State, class_numbers, generator
from ugcl_jax.methods.gradient.step import Context, Layout, Side
from ugcl_jax.methods.gradient.terms import Term, classification
from ugcl_jax.methods.gradient.training import Source
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.backbones.inference import infer
from ugcl_jax.models.backbones.network import Network, Params
from ugcl_jax.models.backbones.perceptron import Perceptron

FULL_BATCH_NODES = 50_000
FULL_BATCH_EDGES = 1_000_000
"""A task of one graph trains in full batches if its receptive field is no larger than this."""


class Setup(NamedTuple):
    """What stays the same from task to task."""

    settings: Settings
    network: Network | Perceptron
    terms: tuple[Term, ...]
    mesh: Mesh | None


class Stage(NamedTuple):
    """A task as a strategy sees it, just before or just after training.

    Attributes:
        state: has the task's classes, and counts only the earlier tasks.
        params: the network's at that moment, with units for those classes.
        task: with scaled features.
    """

    setup: Setup
    state: State
    params: Params
    task: Items


def task_sources(setup: Setup, state: State, teacher: Params, task: Items) -> list[Source]:
    """The sides whose losses add up to alpha CE + (1 - alpha) (sum of weighted terms).

    These are equations 1 and 6 of *Universal Graph Continual Learning*, with alpha the buffer's
    share of the stored and new items. Without replay, both factors are 1. The first task has the
    plain loss.

    Args:
        setup: the method.
        state: has the task's classes already, and still the buffer from before it.
        teacher: the previous task's parameters, with room for the new classes.
        task: with scaled features.
    """
    settings, memory, layout = setup.settings, state.memory, Layout.of(teacher)
    current = [term for term in setup.terms if term.on == "current" and state.tasks]
    stored = [term for term in setup.terms if term.on == "stored" and memory is not None]
    new_share = old_share = 1.0
    if stored and memory is not None:
        new_share = len(memory) / (len(memory) + len(task))
        new_share = new_share if settings.alpha is None else settings.alpha
        old_share = 1 - new_share
    keys = generator(state, Purpose.TERMS).integers(2**32, size=(2, 2), dtype=np.uint32)
    flat_teacher = layout.flatten(teacher)

    def source(terms: list[Term], factors: list[float], key: np.ndarray, feed: Feed) -> Source:
        context = Context(flat_teacher, np.array(factors, np.float32), key)
        return Source(Side(setup.network, layout, tuple(terms), setup.mesh), context, feed)

    feed = _new_items(setup, state, task, prune=all(term.logits_only for term in current))
    factors = [new_share, *(old_share * term.weight for term in current)]
    own = classification("task", settings.class_balance, "current")
    new = source([own, *current], factors, keys[0], feed)
    competing = np.arange(len(teacher["head"]["known"])) < len(state.classes)
    # A softmax over one class has no loss to learn from.
    if settings.softmax == "task" and len(set(task.labels.tolist())) > 1:
        competing[: len(state.classes)] = among(np.array(state.classes, object), task.labels)
    sources = [new._replace(context=new.context._replace(competing=competing))]
    if stored and memory is not None:
        sizes, rng = memory.graphs.sizes[memory.owners], generator(state, Purpose.REPLAY)
        schedule = resampled(sizes, settings.replay_size or settings.batch_size, feed.epochs, rng)
        labels = class_numbers(memory.labels, state.classes)
        feed = item_feed(memory, labels, schedule, shard_count(setup.mesh))
        replay = source(stored, [old_share * term.weight for term in stored], keys[1], feed)
        if any(term.needs_teacher for term in stored):
            taught = infer(setup.network, teacher, memory, states=True)
            replay = replay._replace(taught=taught._replace(known=None))
        sources.append(replay)
    return sources


def fanouts_of(settings: Settings) -> tuple[int, ...]:
    """A fanout for each layer; the last one given repeats."""
    return (settings.fanouts + settings.fanouts[-1:] * settings.depth)[: settings.depth]


def _new_items(setup: Setup, state: State, task: Items, prune: bool) -> Feed:
    settings, depth, shards = setup.settings, setup.settings.depth, shard_count(setup.mesh)
    labels, rng = class_numbers(task.labels, state.classes), generator(state, Purpose.BATCHES)

    def schedule(sizes: np.ndarray) -> Schedule:
        return shuffled(sizes, settings.batch_size, settings.epochs, rng)

    if task.scenario == "graphs":
        return item_feed(task, labels, schedule(task.graphs.sizes[task.index]), shards)
    if task.scenario == "nodes-in-graphs":
        return document_feed(task, labels, schedule(task.graphs.sizes), shards)
    if settings.batching == "full" or (
        settings.batching == "auto"
        and fits_whole(task.graphs, task.index, depth, FULL_BATCH_NODES, FULL_BATCH_EDGES)
    ):
        everything = Schedule(np.arange(len(task))[None], np.arange(settings.epochs))
        return field_feed(task, labels, everything, shards, [None] * depth, rng, prune)
    batches = schedule(np.ones(len(task), int))
    return field_feed(task, labels, batches, shards, fanouts_of(settings), rng, prune)
