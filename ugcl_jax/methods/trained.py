"""Turns a strategy, a few parts, into a learner that trains a network task by task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.devices import mesh_of, shard_count
from ugcl_jax.graphs.feeds import Schedule, item_feed
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.contract import Info, Learner, State, class_numbers, generator, grown_classes
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.step import Context, Objective
from ugcl_jax.methods.terms import Term
from ugcl_jax.methods.training import step_inputs, task_feed, train
from ugcl_jax.models.inference import infer
from ugcl_jax.models.network import Network, with_classes
from ugcl_jax.models.scaler import fit_scaler, scale_graph, scale_items

BATCHES, REPLAY, SELECTION, TERMS = range(4)


@dataclass(frozen=True)
class Strategy:
    """What a method adds to plain training.

    Attributes:
        terms: further losses, from the second task on.
        remember: `remember(memory, task, rng)` gives the stored items after a task.
        retrains: train on all that `remember` returns, in place of the task.
    """

    terms: tuple[Term, ...] = ()
    remember: Callable[[Items | None, Items, np.random.Generator], Items | None] | None = None
    retrains: bool = False


def trained(settings: Settings, strategy: Strategy) -> Learner:
    """A learner that trains the network of `settings` by `strategy`."""
    if settings.regression:
        raise InputError(
            "this method learns classes only; for regression use analytic or gesn-ridge"
        )
    mesh = mesh_of(settings.devices)
    network = Network(
        settings.scenario == "graphs",
        settings.width,
        settings.depth,
        settings.backbone,
        settings.first_residual,
    )

    def learn(state: State, task: Items) -> tuple[State, Info]:
        classes = grown_classes(state, task)
        task = task.compact()
        model = state.model or {
            "scaler": fit_scaler(task),
            "params": jax.device_get(network.init(jax.random.key(state.seed), task.graphs.width)),
        }
        task = scale_items(model["scaler"], task)
        memory = None
        if strategy.remember is not None:
            memory = strategy.remember(state.memory, task, generator(state, SELECTION))
        if strategy.retrains and memory is not None:
            task = memory
        grown = replace(state, classes=classes, model=model)
        params, info = _fit(settings, strategy, network, mesh, grown, task)
        model = model | {"params": params}
        return replace(grown, tasks=state.tasks + 1, model=model, memory=memory), info

    def predict(model: Any, graph: GraphsTuple) -> jax.Array:
        outputs = network.apply(model["params"], scale_graph(model["scaler"], graph))
        return jnp.where(outputs.known, outputs.logits, -jnp.inf)

    def score(state: State, items: Items) -> np.ndarray:
        scaled = scale_items(state.model["scaler"], items.compact())
        return infer(network, state.model["params"], scaled).logits[:, : len(state.classes)]

    return Learner(State, learn, predict, score, stores_examples=strategy.remember is not None)


def _fit(
    settings: Settings,
    strategy: Strategy,
    network: Network,
    mesh: Mesh | None,
    state: State,
    task: Items,
) -> tuple[Any, Info]:
    """Train on `task`. `state` has its classes already, and the old model and memory still."""
    memory, old = state.memory, state.model["params"]
    terms = tuple(
        term
        for term in strategy.terms
        if state.tasks and (term.on == "current" or memory is not None)
    )
    objective = Objective(
        network, terms, settings.class_balance, settings.clip_norm, settings.weight_decay, mesh
    )
    params = with_classes(old, len(state.classes))
    known = np.pad(
        old["head"]["known"], (0, len(params["head"]["known"]) - len(old["head"]["known"]))
    )
    teacher = params | {"head": params["head"] | {"known": known}}

    labels = class_numbers(task.labels, state.classes)
    feeds = {"current": task_feed(settings, objective, task, labels, generator(state, BATCHES))}
    epochs, shares, taught = feeds["current"].epochs, [1.0, 1.0], None
    if memory is not None and any(term.on == "stored" for term in terms):
        size = len(epochs), settings.replay_size or settings.batch_size
        draws = generator(state, REPLAY).integers(len(memory), size=size, dtype=np.int32)
        labels = class_numbers(memory.labels, state.classes)
        feeds["stored"] = item_feed(memory, labels, Schedule(draws, epochs), shard_count(mesh))
        taught = infer(network, teacher, memory, states=True)
        alpha = (
            len(memory) / (len(memory) + len(task)) if settings.alpha is None else settings.alpha
        )
        shares = [alpha, 1 - alpha]

    key = generator(state, TERMS).integers(2**32, size=2, dtype=np.uint32)
    context = Context(teacher, np.array(shares, np.float32), key)
    inputs = step_inputs(objective, feeds, taught, settings.learning_rate)
    return train(objective, params, context, inputs, epochs)
