"""Two points of reference: a network for each task, and no learning at all."""

from collections import Counter
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple, node_count
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import Info, Learner, State, check_scenario
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.gradient.trained import trained
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import CLASSES, require_classes
from ugcl_jax.models.params import Params


def independent(settings: Settings, network: Any, optimizer: Any) -> Learner:
    """A fresh network for each task, and each test item's task is given: it cannot forget.

    Asked without a task, each class gets its best log-probability among the networks.
    """
    single = trained(settings, Strategy(), network, optimizer)

    def learn(state: State, task: Items) -> tuple[State, Info]:
        own, info = single.learn(State(state.seed, state.tasks), task)
        classes = CLASSES.grown(state.classes, task.labels)
        columns = CLASSES.encode(np.array(own.classes, object), classes).astype(np.float32)
        earlier = state.model["networks"] if state.model else []
        model = {"networks": [*earlier, {"model": own.model, "columns": columns}]}
        return replace(state, tasks=own.tasks, classes=classes, model=model), info

    def for_task(state: State, number: int) -> State:
        network = state.model["networks"][number]
        classes = tuple(state.classes[int(column)] for column in network["columns"])
        alone = network | {"columns": np.arange(len(classes), dtype=np.float32)}
        return replace(state, classes=classes, model={"networks": [alone]})

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        columns = [network["columns"] for network in model["networks"]]
        parts = [
            jax.nn.log_softmax(single.predict(network["model"], graph))[:, : len(own)]
            for network, own in zip(model["networks"], columns, strict=True)
        ]
        logits, places = jnp.hstack(parts), jnp.concatenate(columns).astype(jnp.int32)
        return jnp.full_like(logits, -jnp.inf).at[:, places].max(logits)

    def score(state: State, items: Items) -> np.ndarray:
        best = np.full((len(items), len(state.classes)), -np.inf, np.float32)
        for number, network in enumerate(state.model["networks"]):
            own = replace(for_task(state, number), model=network["model"])
            columns = network["columns"].astype(int)
            scores = log_softmax(single.score(own, items), axis=1)
            best[:, columns] = np.maximum(best[:, columns], scores)
        return best

    return Learner(State, learn, predict, score, for_task=for_task)


def majority(settings: Settings) -> Learner:
    """Answers every item with the class that has had the most training items so far."""
    require_classes(settings, "majority")

    def learn(state: State, task: Items) -> tuple[State, Info]:
        check_scenario(settings.scenario, task)
        classes = CLASSES.grown(state.classes, task.labels)
        counts = Counter(state.extras.get("counts", {})) + Counter(task.labels.tolist())
        shares = np.array([counts[name] for name in classes]) / counts.total()
        model = {"logits": np.log(shares).astype(np.float32)}
        return State(
            state.seed, state.tasks + 1, classes, model, None, {"counts": dict(counts)}
        ), {}

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        # A graph without node features still has a number of graphs.
        count = UNITS[settings.scenario].gather(lambda graph: len(graph.n_node), node_count)(graph)
        return jnp.tile(model["logits"], (count, 1))

    def score(state: State, items: Items) -> np.ndarray:
        return np.tile(state.model["logits"], (len(items), 1))

    return Learner(State, learn, predict, score)
