"""Turns a strategy, a few parts, into a learner that trains a network task by task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.devices import mesh_of
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.contract import (
    Info,
    Learner,
    Purpose,
    State,
    check_scenario,
    generator,
    grown_classes,
    key_for,
)
from ugcl_jax.methods.gradient.branches import Setup, Stage, task_sources
from ugcl_jax.methods.gradient.step import Layout, Optimiser
from ugcl_jax.methods.gradient.terms import Term
from ugcl_jax.methods.gradient.training import Transform, train
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.backbones.inference import infer
from ugcl_jax.models.backbones.network import Network, Params, with_classes
from ugcl_jax.models.backbones.perceptron import Perceptron
from ugcl_jax.models.scaler import fit_scaler, scale_graph, scale_items


@dataclass(frozen=True)
class Strategy:
    """What a method adds to plain training.

    Attributes:
        terms: further losses, from the second task on.
        remember: `remember(memory, task, rng)` gives the stored items after a task.
        retrains: train on all that `remember` returns, in place of the task.
        freezes: after the first task, train only the output units of new classes.
        transform: `transform(stage)`, before each task, says how to change its steps' gradients.
        consolidate: `consolidate(stage)`, after each task, gives the state's `extras`.
    """

    terms: tuple[Term, ...] = ()
    remember: Callable[[Items | None, Items, np.random.Generator], Items | None] | None = None
    retrains: bool = False
    freezes: bool = False
    transform: Callable[[Stage], Transform | None] | None = None
    consolidate: Callable[[Stage], dict[str, Any]] | None = None


def trained(
    settings: Settings, strategy: Strategy, network: Network | Perceptron | None = None
) -> Learner:
    """A learner that trains `network`, by default the one of `settings`, by `strategy`."""
    if settings.regression:
        raise InputError("this method learns classes; for regression use analytic or gesn-ridge")
    network = network or Network(
        settings.scenario == "graphs",
        settings.width,
        settings.depth,
        settings.backbone,
        settings.first_residual,
    )
    setup = Setup(settings, network, strategy.terms, mesh_of(settings.devices))

    def learn(state: State, task: Items) -> tuple[State, Info]:
        check_scenario(settings.scenario, task)
        classes = grown_classes(state, task)
        task = task.compact()
        model = state.model or {
            "scaler": fit_scaler(task),
            "params": network.init(key_for(state, Purpose.WEIGHTS), task.graphs.width),
        }
        task = scale_items(model["scaler"], task)
        memory = None
        if strategy.remember is not None:
            memory = strategy.remember(state.memory, task, generator(state, Purpose.SELECTION))
        if strategy.retrains and memory is not None:
            task = memory
        grown = with_classes(model["params"], len(classes))
        stage = Stage(setup, replace(state, classes=classes), grown, task)
        params, info = _fit(strategy, stage, len(state.classes))
        state = replace(stage.state, model=model | {"params": params}, memory=memory)
        if strategy.consolidate is not None:
            state = replace(state, extras=strategy.consolidate(Stage(setup, state, params, task)))
        return replace(state, tasks=state.tasks + 1), info

    def predict(model: Any, graph: GraphsTuple) -> jax.Array:
        outputs = network.apply(model["params"], scale_graph(model["scaler"], graph))
        return jnp.where(outputs.known, outputs.logits, -jnp.inf)

    def score(state: State, items: Items) -> np.ndarray:
        scaled = scale_items(state.model["scaler"], items.compact())
        return infer(network, state.model["params"], scaled).logits[:, : len(state.classes)]

    return Learner(State, learn, predict, score, stores_examples=strategy.remember is not None)


def _fit(strategy: Strategy, stage: Stage, old_classes: int) -> tuple[Params, Info]:
    setup, state, params, task = stage
    is_old = np.arange(len(params["head"]["known"])) < old_classes
    sources = task_sources(
        setup, state, params | {"head": params["head"] | {"known": is_old}}, task
    )
    settings, layout = setup.settings, Layout.of(params)
    rate: Any = np.float32(settings.learning_rate)
    if strategy.freezes and state.tasks:
        if old_classes == len(state.classes):
            notify("the network is frozen and there is no new class, so nothing is learnt")
        body = jax.tree.map(lambda _: False, params["body"])
        rate *= layout.flatten({"body": body, "head": dict.fromkeys(params["head"], ~is_old)})
    optimiser = Optimiser(
        rate=rate,
        clip_norm=np.float32(settings.clip_norm),
        decay=settings.weight_decay * layout.flatten(setup.network.decays(params)),
        steps=np.float32(len(sources[0].feed.epochs)),
    )
    transform = None if strategy.transform is None else strategy.transform(stage)
    flat, info = train(layout.flatten(params), sources, optimiser, transform)
    return layout.unflatten(flat), info
