"""Sets up the branches of a task's loss: on the new items, and on those replayed."""

from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.devices import shard_count
from ugcl_jax.graphs.units import UNITS, Feeding, Unit
from ugcl_jax.graphs.units.feeds import Feed, resampled
from ugcl_jax.methods.contract import Purpose, State, generator
from ugcl_jax.methods.gradient.layout import ParameterLayout
from ugcl_jax.methods.gradient.objectives import objective_of
from ugcl_jax.methods.gradient.step import Context, LossBranch
from ugcl_jax.methods.gradient.terms import Term, classification
from ugcl_jax.methods.gradient.training import Source
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import ClassMasks
from ugcl_jax.models.backbones.classifier import Classifier
from ugcl_jax.models.backbones.inference import infer
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.head import Outputs

Teachers: TypeAlias = list[tuple[Params, np.ndarray]]
"""Frozen parameters, each with a (K,) mask of the stored items that it teaches."""


class Setup(NamedTuple):
    """What stays the same from task to task."""

    settings: Settings
    network: Classifier
    unit: Unit
    terms: tuple[Term, ...]
    mesh: Mesh | None

    @property
    def fanouts(self) -> tuple[int, ...]:
        """A fanout for each of the network's hops; the last one given repeats."""
        given, hops = self.settings.fanouts, self.network.hops
        return (given + given[-1:] * hops)[:hops]

    @property
    def replay_size(self) -> int:
        return self.settings.replay_size or self.settings.batch_size

    def branch(self, params: Params, terms: list[Term], batches: int = 0) -> LossBranch:
        layout = ParameterLayout.of(params)
        return LossBranch(self.network, self.unit, layout, tuple(terms), self.mesh, batches)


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

    def encoded(self, items: Items) -> np.ndarray:
        """Internal: the labels of `items` as a batch holds them."""
        return objective_of(self.setup.settings).encode(self.state, items.labels)


def task_sources(stage: Stage, masks: ClassMasks) -> list[Source]:
    """The branches whose losses add up to alpha CE + (1 - alpha) (sum of weighted terms).

    These are equations 1 and 6 of *Universal Graph Continual Learning*, with alpha the buffer's
    share of the stored and new items. Without replay, both factors are 1. The first task has the
    plain loss. The stage's parameters are the teacher, and its state has the buffer from before.
    """
    setup, state, teacher, task = stage
    settings, memory = setup.settings, state.memory
    current = [term for term in setup.terms if term.on == "current" and state.tasks]
    stored = [term for term in setup.terms if term.on == "stored" and memory is not None]
    new_share = old_share = 1.0
    if stored and memory is not None:
        new_share = len(memory) / (len(memory) + len(task))
        new_share = new_share if settings.alpha is None else settings.alpha
        old_share = 1 - new_share
    keys = generator(state, Purpose.TERMS).integers(2**32, size=(2, 2), dtype=np.uint32)
    frozen = ParameterLayout.of(teacher).flatten(teacher), masks.old

    def source(terms: list[Term], factors: list[float], key: np.ndarray, feed: Feed) -> Source:
        known = np.tile(masks.known, (len(terms), 1))
        context = Context(np.array(factors, np.float32), known, key, frozen)
        return Source(setup.branch(teacher, terms), context, feed)

    feed = _new_items(stage, prunes=all(term.logits_only for term in current))
    factors = [new_share, *(old_share * term.weight for term in current)]
    own = classification("task", settings.class_balance, "current")
    sources = [source([own, *current], factors, keys[0], feed)]
    if settings.softmax == "task":
        sources[0].context.known[0] = masks.own
    if stored and memory is not None:
        unit, rng = UNITS[memory.scenario], generator(state, Purpose.REPLAY)
        schedule = resampled(unit.sizes(memory), setup.replay_size, feed.epochs, rng)
        labels = stage.encoded(memory)
        feed = unit.stored_feed(memory, labels, schedule, shard_count(setup.mesh))
        sources.append(source(stored, [old_share * term.weight for term in stored], keys[1], feed))
    return sources


def with_teacher_outputs(
    stage: Stage, sources: list[Source], teachers: Teachers | None = None
) -> list[Source]:
    """`task_sources`, with the teachers run on the stored items once and not in every step."""
    new, *replayed = sources
    memory = stage.state.memory
    if memory is None or not any(t.needs_teacher for s in replayed for t in s.branch.terms):
        return sources
    taught = infer(stage.setup.network, stage.params, memory, states=True)._replace(known=None)
    if teachers is not None:
        taught = _retaught(stage.setup.network, memory, taught, teachers)
    return [new, replayed[0]._replace(taught=taught)]


def _retaught(network: Classifier, memory: Items, taught: Outputs, teachers: Teachers) -> Outputs:
    """`taught` with each teacher's rows, and a row of `known` for each item.

    A graph that holds items of several teachers gets the last one's states.
    """
    nodes, pooled, logits, _ = jax.tree.map(np.array, taught)
    known = np.zeros(logits.shape, bool)
    for params, mask in teachers:
        own = infer(network, params, memory.select(mask).compact(), states=True)
        graphs, width = np.unique(memory.owners[mask]), len(own.known)
        nodes[memory.graphs.nodes_of(graphs)] = own.nodes
        if pooled is not None:
            pooled[graphs] = own.pooled
        logits[mask, :width], known[mask, :width] = own.logits, own.known
    return Outputs(nodes, pooled, logits, known)


def _new_items(stage: Stage, prunes: bool) -> Feed:
    setup, state, _, task = stage
    settings, is_layerwise = setup.settings, setup.network.is_layerwise
    feeding = Feeding(
        settings.batch_size,
        settings.epochs,
        shard_count(setup.mesh),
        settings.batching,
        setup.fanouts,
        keeps_degrees=is_layerwise,
        prunes=prunes and is_layerwise,
    )
    labels = stage.encoded(task)
    return setup.unit.task_feed(task, labels, feeding, generator(state, Purpose.BATCHES))
