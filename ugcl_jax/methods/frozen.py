"""An encoder that its first task fixes, and learners that see only its vectors."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.errors import TrainingError, notify
from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.graphs.devices import mesh_of
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.contract import Info, Learner, Purpose, State, check_scenario, key_for
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.backbones.network import Params
from ugcl_jax.models.encoders.embedding import Embedded, embed
from ugcl_jax.models.encoders.reservoir import Status
from ugcl_jax.models.encoders.reservoir_encoder import Encoder
from ugcl_jax.models.scaler import fit_scaler, scale_graph, scale_items


class Frozen:
    """An encoder behind a scaler. Their parameters are a model's `encoder` and `scaler`."""

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        self._encoder, self._settings = encoder, settings
        self._mesh = mesh_of(settings.devices)

    def model(self, state: State, task: Items) -> Params:
        """The state's model or, before the first task, one that is drawn and scaled for it."""
        check_scenario(self._settings.scenario, task)
        if state.model is not None:
            return state.model
        scaler, key = fit_scaler(task), key_for(state, Purpose.WEIGHTS)
        return {
            "scaler": scaler,
            "encoder": self._encoder.fit(key, scale_items(scaler, task).graphs),
        }

    def embed(self, model: Params, items: Items) -> Embedded:
        """The vectors of host items."""
        scaled = scale_items(model["scaler"], items.compact())
        embedded = embed(self._encoder, model["encoder"], scaled, self._mesh)
        if not np.isfinite(embedded.vectors).all():
            raise TrainingError(
                "the encoder's states are not finite; check the scale of the features"
            )
        if unsettled(embedded):
            notify(
                f"the reservoir did not converge within {self._settings.max_steps} steps on some "
                "graphs; lower spectral_radius, raise max_steps or set graph_radius to own"
            )
        return embedded

    def apply(self, model: Params, graph: GraphsTuple) -> jax.Array:
        """The vector of each graph or node. Jittable."""
        with jax.default_matmul_precision("float32"):
            scaled = scale_graph(model["scaler"], graph)
            return self._encoder.apply(model["encoder"], scaled).vectors


def unsettled(embedded: Embedded) -> int:
    """How many items lie in graphs that did not converge."""
    return int(np.sum(embedded.status != Status.CONVERGED))


def over_encoder(settings: Settings, encoder: Encoder, readout: Learner) -> Learner:
    """`readout`, a learner of graphs, given each item as one node that holds the item's vector."""
    frozen = Frozen(settings, encoder)

    def learn(state: State, task: Items) -> tuple[State, Info]:
        task = task.compact()
        model = frozen.model(state, task)
        embedded = frozen.embed(model, task)
        inner = replace(state, model=model.get("readout"))
        inner, info = readout.learn(inner, _as_graphs(embedded.vectors, task.labels))
        info["unsettled"] = unsettled(embedded)
        return replace(inner, model=model | {"readout": inner.model}), info

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        vectors, none = frozen.apply(model, graph), jnp.zeros(0, jnp.int32)
        ones = jnp.ones(len(vectors), jnp.int32)
        apart = GraphsTuple(vectors, None, none, none, None, n_node=ones, n_edge=ones - 1)
        return readout.predict(model["readout"], apart)

    def score(state: State, items: Items) -> np.ndarray:
        graphs = _as_graphs(frozen.embed(state.model, items).vectors, items.labels)
        return readout.score(replace(state, model=state.model["readout"]), graphs)

    return Learner(State, learn, predict, score)


def _as_graphs(vectors: np.ndarray, labels: np.ndarray) -> Items:
    none = np.zeros(0, int)
    graphs = GraphSet.from_edges(vectors, none, none, np.ones(len(vectors), int))
    return Items("graphs", graphs, np.arange(len(vectors)), labels)
