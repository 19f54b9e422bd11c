"""Learners that train only a readout of a frozen encoder's vectors."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.graphs.units.vector import vector_items
from ugcl_jax.methods.contract import Info, Learner, State
from ugcl_jax.methods.frozen import Frozen, unsettled
from ugcl_jax.methods.gradient.objectives import read_outputs
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.gradient.trained import gradient_learner
from ugcl_jax.methods.settings import PerceptronSettings, Settings
from ugcl_jax.models.backbones.perceptron import Perceptron
from ugcl_jax.models.params import Params
from ugcl_jax.models.scaler import scale_rows

HIDDEN_UNITS = {"linear": None, "mlp": 256}


def trained_readout(
    settings: Settings, strategy: Strategy, encoder: Any, optimizer: Any = None
) -> Learner:
    """A learner that trains a readout of a frozen `encoder` by `strategy`.

    The readout is linear or an MLP, by the setting `readout`. The strategy's tasks and memory hold
    the encoder's vectors in place of graphs.

    Args:
        settings: for the scenario, the steps and the pooling.
        strategy: as in `trained`. There is no graph for the structure losses to act on.
        encoder: as in `closed_form`.
        optimizer: as in `trained`.
    """
    return perceptron_learner(settings, strategy, encoder, perceptron_of(settings), optimizer)


def perceptron_of(settings: PerceptronSettings) -> Perceptron:
    """The readout that `settings` describe."""
    return Perceptron(HIDDEN_UNITS[settings.readout])


def readout_batch_size(settings: Settings) -> int:
    """A readout draws single items, where a network would draw documents of many."""
    return settings.batch_size * UNITS[settings.scenario].typical_items


def perceptron_learner(
    settings: Settings, strategy: Strategy, encoder: Any, readout: Perceptron, optimizer: Any
) -> Learner:
    """`trained_readout`, with the readout given."""
    of_vectors = settings.model_copy(update={"batch_size": readout_batch_size(settings)})
    inner = gradient_learner(of_vectors, "vectors", strategy, readout, optimizer)
    frozen = Frozen(settings, encoder)

    def learn(state: State, task: Items) -> tuple[State, Info]:
        task = task.compact()
        model = frozen.model(state, task)
        embedded = frozen.embed(model, task)
        state = replace(state, model=model.get("readout"))
        state, info = inner.learn(state, vector_items(embedded.vectors, task.labels))
        info["unsettled"] = unsettled(embedded)
        return replace(state, model=model | {"readout": state.model}), info

    def logits(model: Params, vectors: Any) -> jax.Array:
        outputs = readout.of_rows(model["params"], scale_rows(model["scaler"], vectors))
        return jnp.where(outputs.known, read_outputs(model, outputs.logits), -jnp.inf)

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        return logits(model["readout"], frozen.apply(model, graph))

    def score(state: State, items: Items) -> np.ndarray:
        vectors = vector_items(frozen.embed(state.model, items).vectors, items.labels)
        return inner.score(replace(state, model=state.model["readout"]), vectors)

    return Learner(State, learn, predict, score)
