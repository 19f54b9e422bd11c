"""A point of reference: a fresh network for each task."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.contract import Info, Learner, State
from ugcl_jax.methods.gradient.jobs import Job, Outcome
from ugcl_jax.methods.gradient.method import Course, Finish, GradientMethod
from ugcl_jax.methods.gradient.planning import Plan
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.gradient.trained import NetworkTraining, trained
from ugcl_jax.methods.labelling import labelling_of
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import CLASSES, refuse_regression
from ugcl_jax.models.params import Params


def independent(settings: Settings, network: Any, optimizer: Any) -> Learner:
    """A fresh network for each task, and each test item's task is given: it cannot forget.

    Asked without a task, each class gets its best log-probability among the networks, and an
    embedding is those of all the networks, side by side.
    """
    refuse_regression(settings, "independent")
    return IndependentTraining(trained(settings, Strategy(), network, optimizer).method).learner()


@dataclass(frozen=True, eq=False)
class IndependentTraining(GradientMethod):
    """A model lists "networks": each the `inner` method's "model", and its classes' "columns"."""

    inner: NetworkTraining

    @property
    def program(self) -> Hashable:
        return IndependentTraining, self.inner.program

    @property
    def shares_plans(self) -> bool:
        return self.inner.shares_plans

    def with_plan(self, plan: Plan) -> Self:
        return replace(self, inner=self.inner.with_plan(plan))

    def plan_for(self, runs: Sequence[tuple[Self, Course]]) -> Plan:
        return self.inner.plan_for([(method.inner, course) for method, course in runs])

    def start(self, state: State, task: Items) -> tuple[Job, Finish]:
        job, finish_inner = self.inner.start(State(state.seed, state.tasks), task)

        def finish(outcome: Outcome) -> tuple[State, Info]:
            own, info = finish_inner(outcome)
            classes = labelling_of(self.inner.settings).grown(state.classes, task.labels)
            columns = CLASSES.encode(np.array(own.classes, object), classes).astype(np.float32)
            earlier = state.model["networks"] if state.model else []
            model = {"networks": [*earlier, {"model": own.model, "columns": columns}]}
            return replace(state, tasks=own.tasks, classes=classes, model=model), info

        return job, finish

    def for_task(self, state: State, number: int) -> State:
        network = state.model["networks"][number]
        classes = tuple(state.classes[int(column)] for column in network["columns"])
        alone = network | {"columns": np.arange(len(classes), dtype=np.float32)}
        return replace(state, classes=classes, model={"networks": [alone]})

    def predict(self, model: Params, graph: GraphsTuple) -> jax.Array:
        columns = [network["columns"] for network in model["networks"]]
        logits = (self.inner.predict(network["model"], graph) for network in model["networks"])
        parts = [
            self._comparable(each, jax.nn.log_softmax)[:, : len(own)]
            for each, own in zip(logits, columns, strict=True)
        ]
        joined, places = jnp.hstack(parts), jnp.concatenate(columns).astype(jnp.int32)
        return jnp.full_like(joined, -jnp.inf).at[:, places].max(joined)

    def score(self, state: State, items: Items) -> np.ndarray:
        best = np.full((len(items), len(state.classes)), -np.inf, np.float32)
        for number, network in enumerate(state.model["networks"]):
            own = replace(self.for_task(state, number), model=network["model"])
            columns = network["columns"].astype(int)
            scores = self._comparable(self.inner.score(own, items), log_softmax)
            best[:, columns] = np.maximum(best[:, columns], scores)
        return best

    def embed(self, state: State, items: Items) -> np.ndarray:
        states = (replace(state, model=network["model"]) for network in state.model["networks"])
        return np.hstack([self.inner.embed(own, items) for own in states])

    def _comparable(self, logits: Any, normalise: Any) -> Any:
        """The outputs of named targets do not compete."""
        return logits if self.inner.settings.multi_target else normalise(logits, axis=1)
