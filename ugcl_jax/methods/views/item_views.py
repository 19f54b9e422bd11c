"""The encodings and views of items that bring their own graph: graphs, and nodes of many graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.graphs.collection import DESCRIPTORS, GraphSet, Items
from ugcl_jax.graphs.hashing import mix
from ugcl_jax.graphs.padded import GraphsTuple, dense_nodes
from ugcl_jax.methods.closed_form.calibration import ShrinkageRange
from ugcl_jax.methods.views.panel import Encodings, View
from ugcl_jax.methods.views.readouts import Kernel, Linear, NaiveBayes
from ugcl_jax.models.encoders.embedding import Embedder
from ugcl_jax.models.encoders.ranged_features import PooledFeatures, SurroundingFeatures
from ugcl_jax.models.encoders.row_features import RowFeatures
from ugcl_jax.models.encoders.substructures import Substructures, folded
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.readouts.kernels import cauchy, tanimoto
from ugcl_jax.models.readouts.moments import array_module

Embed: TypeAlias = Callable[[Params, Items], tuple[Encodings, np.ndarray]]
"""From a model and K host items to their encodings, and (K,) hashes of their content."""

WIDE_SEARCH = ShrinkageRange(1e-8, 10.0)
USUAL_SEARCH = ShrinkageRange(1e-3, 100.0)
KERNEL_SEARCH = ShrinkageRange(1e-2, 1.0)


class ItemViews(ABC):
    """What the learner of `item_learner` is made of.

    A `model` holds the `encoders` that `fit` gave, and the `ranges` and `edge_ranges` so far.
    """

    size_power: ClassVar[float] = 0.0

    @property
    def reads_edge_features(self) -> bool:
        return True

    @abstractmethod
    def most_kept(self, keep: int) -> int:
        """How many items it has a use for, of the `keep` that it may keep."""

    @abstractmethod
    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        """The encoders' parameters."""

    @abstractmethod
    def views(self, model: Params) -> dict[str, View]:
        """By name, the main one first."""

    @abstractmethod
    def encode(self, model: Params, graph: GraphsTuple) -> Encodings:
        """Of each graph or node, as far as `graph` carries what they need. Jittable."""

    @abstractmethod
    def embedder(self, mesh: Mesh | None) -> Embed:
        """`encode` for the host, which may remember its results."""


@dataclass(frozen=True)
class GraphViews(ItemViews):
    """Pooled random features and a fingerprint, each read linearly and by a kernel.

    Attributes:
        folded_bits: the fingerprint's width in the linear view, where items beyond `keep` count.
        descriptor_units: the random ReLUs over a molecule's descriptors.
    """

    embedding: PooledFeatures = PooledFeatures()  # noqa: RUF009 - it is frozen
    substructures: Substructures = Substructures()  # noqa: RUF009
    folded_bits: int = 1024
    descriptor_units: int = 256

    def most_kept(self, keep: int) -> int:
        return keep

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        encoders = {"embedding": self.embedding.fit(key, graphs)}
        encoders["substructures"] = self.substructures.fit(key, graphs)
        if graphs.graph_features is not None:
            rng = host_generator(key)
            shape = graphs.graph_features.shape[1], self.descriptor_units
            kernel = rng.normal(size=shape) / np.sqrt(shape[0])
            encoders[DESCRIPTORS] = as_float32(kernel=kernel, bias=rng.normal(size=shape[1]) / 2)
        return encoders

    def views(self, model: Params) -> dict[str, View]:
        views = {
            "embedding": View("embedding", Linear(WIDE_SEARCH, standardise=True)),
            "similar embeddings": View("embedding", Kernel(KERNEL_SEARCH, cauchy, True)),
            "substructures": View(
                "substructures", Linear(USUAL_SEARCH), partial(folded, width=self.folded_bits)
            ),
            "similar substructures": View("substructures", Kernel(KERNEL_SEARCH, tanimoto)),
        }
        if DESCRIPTORS in model["encoders"]:
            expand = partial(_with_units, model["encoders"][DESCRIPTORS])
            views[DESCRIPTORS] = View(DESCRIPTORS, Linear(USUAL_SEARCH), expand)
        return views

    def encode(self, model: Params, graph: GraphsTuple) -> Encodings:
        encodings = {
            "embedding": self.embedding.apply(_ranged(model, "embedding"), graph).vectors,
            "substructures": self.substructures.apply(
                model["encoders"]["substructures"], graph
            ).vectors,
        }
        if isinstance(graph.globals, dict) and DESCRIPTORS in graph.globals:
            encodings[DESCRIPTORS] = graph.globals[DESCRIPTORS]
        return encodings

    def embedder(self, mesh: Mesh | None) -> Embed:
        pooled, counted = Embedder(self.embedding, mesh), Embedder(self.substructures, mesh)

        def embed(model: Params, items: Items) -> tuple[Encodings, np.ndarray]:
            embedded = pooled.embed(_ranged(model, "embedding"), items)
            words = counted.embed(model["encoders"]["substructures"], items).vectors
            encodings = {"embedding": embedded.vectors, "substructures": words}
            if DESCRIPTORS in model["encoders"]:
                given = items.graphs.graph_features
                width = len(model["encoders"][DESCRIPTORS]["kernel"])
                typical = np.zeros((len(items), width), np.float32)
                encodings[DESCRIPTORS] = typical if given is None else given[items.index]
            # The fingerprint tells apart some graphs that differ only in their cycles.
            salts = mix(np.arange(words.shape[1]))
            return encodings, embedded.hashes + words.astype(np.uint64) @ salts

        return embed


@dataclass(frozen=True)
class NodeInGraphViews(ItemViews):
    """Random features of a node with its neighbours, and the node's own features.

    Attributes:
        sample_size: the items that are kept, at most. They only choose shrinkages and weights.
    """

    surroundings: SurroundingFeatures = SurroundingFeatures()  # noqa: RUF009 - it is frozen
    own: RowFeatures = RowFeatures(width=512)  # noqa: RUF009
    sample_size: int = 2048

    # F1 counts every false alarm, so the background must weigh as much as it is common.
    size_power = 1.0

    def most_kept(self, keep: int) -> int:
        return min(keep, self.sample_size)

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        return {
            "surroundings": self.surroundings.fit(key, graphs),
            "own": self.own.fit_plain(graphs),
        }

    def views(self, model: Params) -> dict[str, View]:
        # Blank boxes taken as background hide fields, and that noise drives the choice too high.
        search = WIDE_SEARCH._replace(most=0.1)
        return {
            "surroundings": View("surroundings", Linear(search)),
            "columns": View("columns", Linear(USUAL_SEARCH, standardise=True), usual=0),
            "words": View("words", NaiveBayes(USUAL_SEARCH), usual=0),
        }

    def encode(self, model: Params, graph: GraphsTuple) -> Encodings:
        around = self.surroundings.apply(_ranged(model, "surroundings"), graph).vectors
        return self._with_own(model, around, dense_nodes(graph).nodes)

    def embedder(self, mesh: Mesh | None) -> Embed:
        embedder = Embedder(self.surroundings, mesh)

        def embed(model: Params, items: Items) -> tuple[Encodings, np.ndarray]:
            around = embedder.embed(_ranged(model, "surroundings"), items)
            rows = items.graphs.features[items.index]
            return self._with_own(model, around.vectors, rows), around.hashes

        return embed

    def _with_own(self, model: Params, around: Any, rows: Any) -> Encodings:
        return {"surroundings": around} | self.own.plain(_ranged(model, "own"), rows)


def _ranged(model: Params, encoder: str) -> Params:
    return model["encoders"][encoder] | {key: model[key] for key in ("ranges", "edge_ranges")}


def _with_units(params: Params, descriptors: Any) -> Any:
    xp = array_module(params, descriptors)
    bounded = xp.arcsinh(descriptors / 3) * 3
    return xp.hstack([bounded, xp.maximum(bounded @ params["kernel"] + params["bias"], 0)])
