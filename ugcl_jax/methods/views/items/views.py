"""The encodings and views of items that bring their own graph: graphs, and nodes of many graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.errors import notify
from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.graphs.collection import DESCRIPTORS, GraphSet, Items
from ugcl_jax.graphs.hashing import mix
from ugcl_jax.graphs.padded import GraphsTuple, dense_nodes
from ugcl_jax.graphs.pooling import sum_pool
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import Purpose, State, key_for
from ugcl_jax.methods.views.keeping import LEAST_KEPT, Encodings
from ugcl_jax.methods.views.panel import View
from ugcl_jax.methods.views.readouts import (
    EMBEDDING_KERNEL,
    FINGERPRINT_KERNEL,
    USUAL_SEARCH,
    WIDE_SEARCH,
    Kernel,
    Linear,
    NaiveBayes,
)
from ugcl_jax.models.encoders.embedding import Embedder
from ugcl_jax.models.encoders.ranged_features import (
    PooledFeatures,
    SurroundingFeatures,
    edge_width,
    has_own_scale,
)
from ugcl_jax.models.encoders.row_features import RowFeatures
from ugcl_jax.models.encoders.substructures import Substructures, folded
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.ranges import is_clipped, widened, without_strays

Embed: TypeAlias = Callable[[Params, Items], tuple[Encodings, np.ndarray]]
"""From a model and K host items to their encodings, and (K,) hashes of their content."""

ATOMS, DRAWN = "atom counts", "atom counts as drawn"
"""Of a molecule's parent, and of all its parts: only a label that counts those needs them."""


class ItemViews(ABC):
    """What an `ItemLearner` is made of."""

    @property
    def size_power(self) -> float:
        """In the mix, a class counts as its number of items to this power."""
        return 0.0

    @property
    @abstractmethod
    def likeness(self) -> Mapping[str, Kernel]:
        """By encoding, the kernels that find an item's nearest kept one."""

    @abstractmethod
    def kept(self, keep: int) -> int:
        """How many items it has a use for, given the setting `keep`."""

    @abstractmethod
    def model(self, state: State, task: Items) -> Params:
        """The state's model, or a first one, with encoders that are ready for `task`."""

    @abstractmethod
    def views(self, model: Params) -> dict[str, View]:
        """By name, the main one first."""

    @abstractmethod
    def encode(self, model: Params, graph: GraphsTuple) -> Encodings:
        """Of each graph or node, as far as `graph` carries what they need. Jittable."""

    @abstractmethod
    def embedder(self, mesh: Mesh | None) -> Embed:
        """`encode` for the host, which may remember its results."""

    def context(self, items: Items) -> np.uint64:
        """A hash of what the encodings depend on beyond the items' own content."""
        return np.uint64(0)

    def is_clipped(self, model: Params, items: Items) -> np.ndarray:
        """(K,) true for the items that would encode differently once ranges have widened."""
        return np.zeros(len(items), bool)

    def without_cells(self, model: Params, items: Items) -> Params:
        """`model` without any single cell of `items`."""
        return model


class RangedViews(ItemViews):
    """Views whose model holds `encoders` from `fit`, and `ranges` and `edge_ranges` so far."""

    @property
    def reads_edge_features(self) -> bool:
        return True

    @abstractmethod
    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        """The encoders' parameters."""

    def model(self, state: State, task: Items) -> Params:
        def no_rows(width: int) -> Params:
            return widened(None, np.zeros((0, width), np.float32))

        graphs = task.graphs
        model = dict(state.model or {}) or {
            "encoders": self.fit(key_for(state, Purpose.WEIGHTS), graphs),
            "ranges": no_rows(graphs.width) if has_own_scale(graphs) else None,
            "edge_ranges": no_rows(edge_width(graphs)) if graphs.parents is None else None,
            "edge_width": np.array(edge_width(graphs), np.float32),
        }
        return model | {key: widened(model[key], rows) for key, rows in _cells(model, graphs)}

    def is_clipped(self, model: Params, items: Items) -> np.ndarray:
        graphs, is_far = items.graphs, np.zeros(len(items.graphs), bool)
        for key, rows in _cells(model, graphs):
            nodes = np.flatnonzero(is_clipped(model[key], rows))
            if key == "edge_ranges":
                nodes = np.searchsorted(graphs.adjacency.indptr, nodes, side="right") - 1
            elif graphs.events is not None:
                nodes = np.r_[: graphs.node_count, graphs.events.nodes][nodes]
            is_far[graphs.graph_of(nodes)] = True
        return is_far[items.owners]

    def without_cells(self, model: Params, items: Items) -> Params:
        cells = _cells(model, items.graphs)
        return model | {key: without_strays(model[key], rows) for key, rows in cells}


@dataclass(frozen=True)
class GraphViews(RangedViews):
    """Pooled random features and a fingerprint, each read linearly and by a kernel.

    Attributes:
        folded_bits: the fingerprint's width in the linear view, where items beyond `keep` count.
        descriptor_units: the random ReLUs over a molecule's descriptors.
    """

    embedding: PooledFeatures = PooledFeatures()  # noqa: RUF009 - it is frozen
    substructures: Substructures = Substructures()  # noqa: RUF009
    folded_bits: int = 1024
    descriptor_units: int = 256

    @property
    def likeness(self) -> Mapping[str, Kernel]:
        return {"embedding": EMBEDDING_KERNEL, "substructures": FINGERPRINT_KERNEL}

    def kept(self, keep: int) -> int:
        return keep * (keep >= LEAST_KEPT)

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        encoders = {"embedding": self.embedding.fit(key, graphs)}
        encoders["substructures"] = self.substructures.fit(key, graphs)
        if graphs.graph_features is not None:
            rng = host_generator(key)
            shape = graphs.graph_features.shape[1], self.descriptor_units
            kernel = rng.normal(size=shape) / np.sqrt(shape[0])
            encoders[DESCRIPTORS] = as_float32(kernel=kernel, bias=rng.normal(size=shape[1]) / 2)
        # An empty array marks molecules, and is static under jit.
        return encoders | ({} if graphs.parents is None else as_float32(atoms=np.zeros(0)))

    def views(self, model: Params) -> dict[str, View]:
        views = {
            "embedding": View("embedding", Linear(WIDE_SEARCH, standardise=True)),
            "similar embeddings": View("embedding", EMBEDDING_KERNEL),
            "substructures": View(
                "substructures", Linear(USUAL_SEARCH), partial(folded, width=self.folded_bits)
            ),
            "similar substructures": View("substructures", FINGERPRINT_KERNEL),
        }
        if DESCRIPTORS in model["encoders"]:
            expand = partial(_with_units, model["encoders"][DESCRIPTORS])
            views[DESCRIPTORS] = View(DESCRIPTORS, Linear(USUAL_SEARCH), expand)
            kernel = replace(EMBEDDING_KERNEL, serves_classes=False)
            views["similar descriptors"] = View(DESCRIPTORS, kernel)
        if "atoms" in model["encoders"]:
            counts = Linear(WIDE_SEARCH, standardise=True)
            views[ATOMS] = View(ATOMS, counts, usual=0)
            views[DRAWN] = View(DRAWN, counts, usual=0, rival=ATOMS)
        return views

    def encode(self, model: Params, graph: GraphsTuple) -> Encodings:
        encodings = {
            "embedding": self.embedding.apply(ranged(model, "embedding"), graph).vectors,
            "substructures": self.substructures.apply(
                model["encoders"]["substructures"], graph
            ).vectors,
        }
        if isinstance(graph.globals, dict) and DESCRIPTORS in graph.globals:
            encodings[DESCRIPTORS] = graph.globals[DESCRIPTORS]
        if "atoms" in model["encoders"]:
            encodings |= dict.fromkeys((ATOMS, DRAWN), sum_pool(graph, dense_nodes(graph).nodes))
        return encodings

    def embedder(self, mesh: Mesh | None) -> Embed:
        pooled, counted = Embedder(self.embedding, mesh), Embedder(self.substructures, mesh)

        def embed(model: Params, items: Items) -> tuple[Encodings, np.ndarray]:
            drawn, items = items, _as_read(model, items)
            embedded = pooled.embed(ranged(model, "embedding"), items)
            words = counted.embed(model["encoders"]["substructures"], items).vectors
            encodings = {"embedding": embedded.vectors, "substructures": words}
            if DESCRIPTORS in model["encoders"]:
                given = items.graphs.graph_features
                width = len(model["encoders"][DESCRIPTORS]["kernel"])
                typical = np.zeros((len(items), width), np.float32)
                encodings[DESCRIPTORS] = typical if given is None else given[items.index]
            if "atoms" in model["encoders"]:
                encodings |= {ATOMS: _sums(items), DRAWN: _sums(drawn)}
            # The fingerprint tells apart some graphs that differ only in their cycles.
            salts = mix(np.arange(words.shape[1]))
            return encodings, embedded.hashes + words.astype(np.uint64) @ salts

        return embed


@dataclass(frozen=True)
class NodeInGraphViews(RangedViews):
    """Random features of a node with its neighbours, and the node's own features.

    Attributes:
        sample_size: the items that are kept, at most. They serve choices and novelty.
    """

    surroundings: SurroundingFeatures = SurroundingFeatures()  # noqa: RUF009 - it is frozen
    own: RowFeatures = RowFeatures(width=512)  # noqa: RUF009
    sample_size: int = 2048

    @property
    def size_power(self) -> float:
        # F1 counts every false alarm, so the background must weigh as much as it is common.
        return 1.0

    @property
    def likeness(self) -> Mapping[str, Kernel]:
        return {"surroundings": EMBEDDING_KERNEL}

    def kept(self, keep: int) -> int:
        return min(keep, self.sample_size) * (keep >= LEAST_KEPT)

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        return {
            "surroundings": self.surroundings.fit(key, graphs),
            "own": self.own.fit_plain(graphs),
        }

    def views(self, model: Params) -> dict[str, View]:
        # Blank boxes taken as background hide fields, and that noise drives the choice too high.
        # It would also mislead a mix, so the other views have to prove better by themselves.
        search = WIDE_SEARCH._replace(most=0.1)
        spare: dict[str, Any] = {"usual": 0, "rival": "surroundings"}
        return {
            "surroundings": View("surroundings", Linear(search)),
            "columns": View("columns", Linear(USUAL_SEARCH, standardise=True), **spare),
            "words": View("words", NaiveBayes(USUAL_SEARCH), **spare),
        }

    def encode(self, model: Params, graph: GraphsTuple) -> Encodings:
        around = self.surroundings.apply(ranged(model, "surroundings"), graph).vectors
        return self._with_own(model, around, dense_nodes(graph).nodes)

    def embedder(self, mesh: Mesh | None) -> Embed:
        embedder = Embedder(self.surroundings, mesh)

        def embed(model: Params, items: Items) -> tuple[Encodings, np.ndarray]:
            items = _as_read(model, items)
            around = embedder.embed(ranged(model, "surroundings"), items)
            rows = items.graphs.features[items.index]
            return self._with_own(model, around.vectors, rows), around.hashes

        return embed

    def _with_own(self, model: Params, around: Any, rows: Any) -> Encodings:
        return {"surroundings": around} | self.own.plain(ranged(model, "own"), rows)


def _cells(model: Params, graphs: GraphSet) -> Iterator[tuple[str, Any]]:
    """The key of each of the model's ranges, with the rows of `graphs` that it bounds."""
    changes = [graphs.events.features] if graphs.events and len(graphs.events.nodes) else []
    if model["ranges"] is not None:
        yield "ranges", np.vstack([graphs.features, *changes]) if changes else graphs.features
    has_edges = edge_width(graphs) == model["edge_width"] and model["edge_ranges"] is not None
    if has_edges and graphs.edge_features is not None:
        yield "edge_ranges", graphs.edge_features


def _as_read(model: Params, items: Items) -> Items:
    """`items` with salts as their parents, and no edge features unlike the first lesson's."""
    graphs, expected = items.graphs.as_parents(), int(model["edge_width"])
    if edge_width(graphs) != expected:
        if graphs.adjacency.nnz:
            notify(
                f"the first lesson had {expected} edge features, but this data has "
                f"{edge_width(graphs)}, so its edges count as alike; give it the same columns"
            )
        graphs = replace(graphs, edge_features=None)
    return replace(items, graphs=graphs)


def _sums(items: Items) -> np.ndarray:
    """(K, F) the sum of each graph's node features."""
    means = UNITS[items.scenario].mean_features(items)
    return (means * items.graphs.sizes[items.index, None]).astype(np.float32)


def ranged(model: Params, encoder: str) -> Params:
    """An encoder's parameters with the bounds and scales, which many lessons leave as they are."""
    return model["encoders"][encoder] | {
        key: model[key] and {part: model[key][part] for part in ("low", "high", "centre", "scale")}
        for key in ("ranges", "edge_ranges")
    }


def _with_units(params: Params, descriptors: Any) -> Any:
    xp = array_module(params, descriptors)
    bounded = xp.arcsinh(descriptors / 3) * 3
    return xp.hstack([bounded, xp.maximum(bounded @ params["kernel"] + params["bias"], 0)])
