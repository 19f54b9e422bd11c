"""A frozen encoder behind a feature scaler, both of which the first task fixes."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ugcl_jax.errors import InputError, TrainingError, notify
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.hashing import graph_hashes, row_hashes
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.graphs.sharding import mesh_of
from ugcl_jax.graphs.timeline import STILL_STEPS
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import Purpose, State, check_scenario, key_for
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.backbone import Backbone
from ugcl_jax.models.checks import describe_value
from ugcl_jax.models.embedding import Embedded, Embedder
from ugcl_jax.models.encoder import CustomEncoder, Encoder, FrozenEncoder
from ugcl_jax.models.params import Params
from ugcl_jax.models.reservoir import Reservoir, RingReservoir, Status
from ugcl_jax.models.reservoir_encoder import ReservoirEncoder, RingEncoder
from ugcl_jax.models.scaler import fit_scaler, scale_graph, scale_items
from ugcl_jax.models.temporal import DynamicEncoder, DynamicReservoir

_EMBEDDERS: ContextVar[Callable[..., Embedder]] = ContextVar("embedders", default=Embedder)


@contextmanager
def shared_embeddings() -> Iterator[None]:
    """Let learners that are made in this context, with equal encoders, embed a graph only once."""
    token = _EMBEDDERS.set(lru_cache(maxsize=1)(_EMBEDDERS.get()))
    try:
        yield
    finally:
        _EMBEDDERS.reset(token)


class Frozen:
    """An encoder behind a scaler. Their parameters are a model's `encoder` and `scaler`."""

    def __init__(self, settings: Settings, encoder: Any) -> None:
        self._encoder, self._scenario = frozen_encoder(settings, encoder), settings.scenario
        self._embedder = _EMBEDDERS.get()(self._encoder, mesh_of(settings.devices))

    def model(self, state: State, task: Items) -> Params:
        """The state's model or, before the first task, one that is drawn and scaled for it."""
        check_scenario(self._scenario, task)
        if state.model is not None:
            return state.model
        encoder, key = self._encoder, key_for(state, Purpose.WEIGHTS)
        if encoder.reads_times and task.graphs.events is None:
            notify(f"the edges have no times, so each graph stays as it is for {STILL_STEPS} steps")
        scaler = fit_scaler(task, encoder.reads_edge_features, encoder.standardises)
        return {"scaler": scaler, "encoder": encoder.fit(key, scale_items(scaler, task).graphs)}

    def embed(self, model: Params, items: Items) -> Embedded:
        """The vectors of host items."""
        scaled = scale_items(model["scaler"], items.compact())
        embedded = self._embedder.embed(model["encoder"], scaled)
        if not np.isfinite(embedded.vectors).all():
            raise TrainingError(
                "the encoder's states are not finite; check the scale of the features"
            )
        if count_unconverged(embedded):
            reservoir: Reservoir = self._encoder.reservoir  # type: ignore[attr-defined]
            notify(
                f"the reservoir did not converge within {reservoir.max_steps} steps on some "
                "graphs; lower spectral_radius, raise max_steps or set graph_radius to own"
            )
        return embedded

    def context(self, items: Items) -> np.uint64:
        """A hash of what the vectors depend on beyond the items' own hashes."""
        return _context_hash(items, self._encoder.reads_times)

    def apply(self, model: Params, graph: GraphsTuple) -> jax.Array:
        """The vector of each graph or node. Jittable."""
        with jax.default_matmul_precision("float32"):
            scaled = scale_graph(model["scaler"], graph, self._encoder.reads_times)
            return self._encoder.apply(model["encoder"], scaled).vectors


def frozen_encoder(settings: Settings, encoder: Any) -> FrozenEncoder:
    """Wrap what the user gave as an encoder, for the items of the settings' scenario."""
    pooling = UNITS[settings.scenario].choose(of_graphs=settings.pooling, of_nodes=None)
    if isinstance(encoder, FrozenEncoder):
        return encoder
    if isinstance(encoder, Reservoir):
        kind: Any = RingEncoder if isinstance(encoder, RingReservoir) else ReservoirEncoder
        return kind(encoder, pooling, own_radius=settings.graph_radius == "own")
    if isinstance(encoder, DynamicReservoir):
        return DynamicEncoder(encoder, pooling)
    if isinstance(encoder, Backbone):
        encoder = Encoder(encoder.init, encoder.apply, standardise=encoder.standardise)
    if isinstance(encoder, Encoder):
        return CustomEncoder(encoder, pooling)
    raise InputError(
        f"the encoder should be an Encoder, a Backbone or a Reservoir, but is "
        f"{describe_value(encoder)}; wrap a flax module with from_flax(module, hops=K), and "
        "functions with Encoder(init, apply)"
    )


def _context_hash(items: Items, times: bool) -> np.uint64:
    """A hash of a whole large graph; zero where each item brings its own graph."""
    if not UNITS[items.scenario].is_one_graph:
        return np.uint64(0)
    links, digest = items.graphs.adjacency, hashlib.blake2b(digest_size=8)
    parts = [links.indptr, links.indices, links.data, row_hashes(items.graphs.features)]
    for part in parts + ([graph_hashes(items.graphs)] if times and items.graphs.events else []):
        digest.update(np.ascontiguousarray(part).data)
    return np.frombuffer(digest.digest(), "<u8")[0]


def count_unconverged(embedded: Embedded) -> int:
    """How many items lie in graphs that did not converge."""
    return int(np.sum(embedded.status != Status.CONVERGED))
