"""Turns a strategy, a few parts, into a learner that trains a network task by task."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.batching import example_graph
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.devices import mesh_of
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import (
    Info,
    Learner,
    Purpose,
    State,
    check_scenario,
    generator,
    key_for,
)
from ugcl_jax.methods.gradient.branches import Setup, Stage, task_sources, with_teacher_outputs
from ugcl_jax.methods.gradient.layout import ParameterLayout
from ugcl_jax.methods.gradient.objectives import objective_of, read_outputs
from ugcl_jax.methods.gradient.optimizers import OptimizerFactory, optimizer_factory
from ugcl_jax.methods.gradient.step import Update
from ugcl_jax.methods.gradient.strategy import Strategy, check_strategy, transforms_of
from ugcl_jax.methods.gradient.training import trace_loss, train
from ugcl_jax.methods.labelling import labelling_of
from ugcl_jax.methods.settings import Settings, with_defaults
from ugcl_jax.methods.targets import ClassMasks
from ugcl_jax.models.backbones.classifier import Classifier
from ugcl_jax.models.backbones.custom import Backbone, as_classifier
from ugcl_jax.models.backbones.inference import infer
from ugcl_jax.models.backbones.network import Network
from ugcl_jax.models.checks import described
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.head import with_classes
from ugcl_jax.models.scaler import fit_scaler, scale_graph, scale_items


def trained(
    settings: Settings,
    strategy: Strategy,
    network: Network | Backbone | None = None,
    optimizer: Any = None,
) -> Learner:
    """A learner that trains a network by `strategy`.

    Args:
        settings: for the scenario, the steps and the default parts.
        strategy: what is added to plain training, such as that from `make_strategy`.
        network: a `Network`, or a `Backbone` such as that from `from_flax`. It takes the place of
            the settings `backbone`, `width`, `depth` and `first_residual`.
        optimizer: any optax transformation, or a function from a task's number of steps to one.
            It starts afresh in each task, and takes the place of `learning_rate` and
            `weight_decay`. It gets gradients that `clip_norm` and the transforms have acted on.
    """
    given = network_of(settings) if network is None else network
    classifier = as_classifier(given, classifies_graphs=_items_are_graphs(settings))
    return gradient_learner(settings, settings.scenario, strategy, classifier, optimizer)


def network_of(settings: Settings) -> Network:
    """The network that `settings` describe."""
    shape = settings.width, settings.depth, settings.backbone, settings.first_residual
    return Network(_items_are_graphs(settings), *shape, settings.dropout)


def gradient_learner(
    settings: Settings, scenario: str, strategy: Strategy, network: Classifier, optimizer: Any
) -> Learner:
    """`trained`, for items of `scenario`."""
    check_strategy(strategy)
    settings = with_defaults(settings, {"softmax": strategy.softmax, "alpha": strategy.alpha})
    setup = Setup(settings, network, UNITS[scenario], strategy.terms, mesh_of(settings.devices))
    optimizers, objective = optimizer_factory(settings, optimizer), objective_of(settings)
    width = labelling_of(settings).width

    def learn(state: State, task: Items) -> tuple[State, Info]:
        check_scenario(scenario, task)
        grown, task = objective.grown(state, task.labels), task.compact()
        model = state.model or _first_model(network, state, task)
        task = scale_items(model["scaler"], task)
        memory = _remembered(strategy, state, task)
        if strategy.retrains and memory is not None:
            task = memory
        params = with_classes(model["params"], width(grown.classes))
        masks, stage = objective.masks(state, grown, task.labels), Stage(setup, grown, params, task)
        if not state.tasks:
            _rehearse(stage, masks, memory)
        params, info = _fit(strategy, optimizers, stage, masks, memory)
        if strategy.shortlist is not None:
            memory = _remembered(strategy, state, strategy.shortlist(stage._replace(params=params)))
        state = replace(
            stage.state, model=model | (grown.model or {}) | {"params": params}, memory=memory
        )
        if strategy.consolidate is not None:
            state = replace(state, extras=strategy.consolidate(Stage(setup, state, params, task)))
        return replace(state, tasks=state.tasks + 1), info

    def predict(model: Any, graph: GraphsTuple) -> jax.Array:
        outputs = network.apply(model["params"], scale_graph(model["scaler"], graph))
        return jnp.where(outputs.known, read_outputs(model, outputs.logits), -jnp.inf)

    def score(state: State, items: Items) -> np.ndarray:
        scaled = scale_items(state.model["scaler"], items.compact())
        logits = infer(network, state.model["params"], scaled).logits
        return read_outputs(state.model, logits)[:, : width(state.classes)]

    return Learner(State, learn, predict, score, stores_examples=strategy.remember is not None)


def _items_are_graphs(settings: Settings) -> bool:
    return UNITS[settings.scenario].gather(of_graphs=True, of_nodes=False)


def _first_model(network: Classifier, state: State, task: Items) -> Params:
    reads_edges = network.reads_edge_features
    features = example_graph(task.graphs) if reads_edges else task.graphs.width
    return {
        "scaler": fit_scaler(task, reads_edges, network.standardises),
        "params": jax.device_get(network.init(key_for(state, Purpose.WEIGHTS), features)),
    }


def _remembered(strategy: Strategy, state: State, task: Items) -> Items | None:
    if strategy.remember is None:
        return None
    memory = strategy.remember(state.memory, task, generator(state, Purpose.SELECTION))
    if memory is not None and not isinstance(memory, Items):
        raise InputError(f"remember should give Items or None, but gave {described(memory)}")
    return memory


def _rehearse(stage: Stage, masks: ClassMasks, memory: Items | None) -> None:
    """Trace a user's terms, which act from the second task on, before the first is trained."""
    modules = (getattr(term.loss, "__module__", "") for term in stage.setup.terms)
    if not all(str(module).startswith("ugcl_jax.") for module in modules):
        later = stage._replace(state=replace(stage.state, tasks=1, memory=memory))
        trace_loss(
            ParameterLayout.of(stage.params).flatten(stage.params), task_sources(later, masks)
        )


def _fit(
    strategy: Strategy,
    optimizers: OptimizerFactory,
    stage: Stage,
    masks: ClassMasks,
    memory: Items | None,
) -> tuple[Params, Info]:
    """`memory` is the buffer with the task's items in it."""
    setup, state, params, _ = stage
    replaying = stage
    if strategy.replays_task and state.tasks:
        replaying = stage._replace(state=replace(state, memory=memory))
    teachers = strategy.teachers(replaying) if strategy.teachers else None
    sources = with_teacher_outputs(replaying, task_sources(replaying, masks), teachers)
    layout, trains = ParameterLayout.of(params), setup.network.trains(params)
    if strategy.freezes and state.tasks:
        is_new = masks.known & ~masks.old
        if not is_new.any():
            notify("the network is frozen and there is no new class, so nothing is learnt")
        head = trains["head"] | {"kernel": is_new, "bias": is_new}
        trains = {"body": jax.tree.map(lambda _: False, params["body"]), "head": head}
    transforms = transforms_of(strategy, stage)
    update = Update(
        clip_norm=np.float32(setup.settings.clip_norm),
        aux=tuple(transform.held for transform in transforms),
        optimizer=optimizers(layout, setup.network.decays(params), len(sources[0].feed.epochs)),
        trains=layout.flatten(trains) > 0,
    )
    flat, info = train(layout.flatten(params), sources, transforms, update)
    return layout.unflatten(flat), info
