"""The default learner's views of small graphs: whole ones, their nodes, and a link's past."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar

import jax
import numpy as np
from jax.tree_util import Partial

from ugcl_jax.errors import notify
from ugcl_jax.exact.coreset import Features
from ugcl_jax.exact.fitting import View
from ugcl_jax.exact.linear import Linear
from ugcl_jax.exact.readouts import NaiveBayes
from ugcl_jax.graphs.collection import SUBSTRUCTURES, TOKENS, GraphSet, Items
from ugcl_jax.graphs.hashing import mix, row_hashes
from ugcl_jax.methods.closed_form.features import HostSource, Source
from ugcl_jax.methods.closed_form.views import CAUCHY, TANIMOTO, WIDE, Makers, Views
from ugcl_jax.methods.contract import Purpose, State, key_for
from ugcl_jax.models.params import Params
from ugcl_jax.models.random_features import (
    PooledFeatures,
    SurroundingFeatures,
    has_unscaled_features,
)
from ugcl_jax.models.ranges import drop_outliers, is_clipped, widen_ranges
from ugcl_jax.models.row_features import RowFeatures
from ugcl_jax.models.substructures import Substructures, fold_bits
from ugcl_jax.models.temporal import LinkFeatures, TemporalFeatures, append_relus

TIMING, LAST, ACTIVITY, PAST = "timing", "last states", "activity", "past"


@dataclass(frozen=True)
class LinkViews(Views):
    """The past of a link's two ends, as it is and through random ReLUs."""

    units: LinkFeatures = LinkFeatures()  # noqa: RUF009 - it is frozen
    sample_size: int = 2048

    similarities: ClassVar = {PAST: CAUCHY}

    def model(self, state: State, task: Items) -> Params:
        key = key_for(state, Purpose.WEIGHTS)
        return state.model or {"encoders": self.units.fit(key, task.graphs)}

    def views(self, model: Params) -> dict[str, View]:
        return {
            "units of the past": View(PAST, Linear(), Partial(append_relus, model["encoders"])),
            PAST: View(PAST, Linear(standardise=True), weight=0),
        }

    def features(self, model: Params, source: Source) -> Makers:
        return {PAST: source.link_ends}

    def hashes(self, source: HostSource, features: Features) -> np.ndarray:
        return mix(row_hashes(features[PAST]))


class RangedViews(Views):
    """Views whose model holds `encoders` from `fit`, and `ranges` and `edge_ranges` so far.

    If the first items' edges have times, there is also the encoder `TIMING`, with views of its own.
    """

    timing: ClassVar[TemporalFeatures]
    reads_edge_features: ClassVar[bool] = True

    @abstractmethod
    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        """Draw the encoders' parameters."""

    def model(self, state: State, task: Items) -> Params:
        def no_rows(width: int) -> Params:
            return widen_ranges(None, np.zeros((0, width), np.float32))

        graphs, model = task.graphs, state.model
        if model is None:
            key = key_for(state, Purpose.WEIGHTS)
            timed = {} if graphs.events is None else {TIMING: self.timing.fit(key, graphs)}
            model = {
                "encoders": self.fit(key, graphs) | timed,
                "ranges": no_rows(graphs.width) if has_unscaled_features(graphs) else None,
                "edge_ranges": None if graphs.has_unit_scale else no_rows(graphs.edge_width),
                "edge_width": np.array(graphs.edge_width, np.float32),
            }
        return model | {key: widen_ranges(model[key], rows) for key, rows in _cells(model, graphs)}

    def views(self, model: Params) -> dict[str, View]:
        if TIMING not in model["encoders"]:
            return {}
        similar = {"similar activity": View(ACTIVITY, CAUCHY)} if self.timing.of_graphs else {}
        return {ACTIVITY: View(ACTIVITY, WIDE, weight=3), LAST: View(LAST, WIDE)} | similar

    def features(self, model: Params, source: Source) -> Makers:
        def part(number: int) -> Any:
            vectors = source.encode(self.timing, _with_ranges(model, TIMING))
            return self.timing.parts(model["encoders"][TIMING], vectors)[number]

        is_timed = TIMING in model["encoders"]
        return {LAST: partial(part, 0), ACTIVITY: partial(part, 1)} if is_timed else {}

    def prepare(self, model: Params, items: Items) -> Items:
        """Replace salts by their parents, and drop edge features unlike the first update's."""
        graphs, expected = items.graphs.canonical(), int(model["edge_width"])
        if graphs.edge_width != expected:
            if graphs.adjacency.nnz:
                notify(
                    f"the first update had {expected} edge features, but this data has "
                    f"{graphs.edge_width}, so its edges count as alike; give it the same columns"
                )
            graphs = replace(graphs, edge_features=None)
        return replace(items, graphs=graphs)

    def scales_columns(self, graphs: GraphSet) -> bool:
        return has_unscaled_features(graphs) or (
            not graphs.has_unit_scale and graphs.edge_width > 0
        )

    def is_clipped(self, model: Params, items: Items) -> np.ndarray:
        graphs, has_clipped = items.graphs, np.zeros(len(items.graphs), bool)
        for key, rows in _cells(model, graphs):
            nodes = np.flatnonzero(is_clipped(model[key], rows))
            if key == "edge_ranges":
                nodes = np.searchsorted(graphs.adjacency.indptr, nodes, side="right") - 1
            elif graphs.events is not None:
                nodes = np.r_[: graphs.node_count, graphs.events.nodes][nodes]
            has_clipped[graphs.graph_of(nodes)] = True
        return has_clipped[items.owners]

    def without_cells(self, model: Params, items: Items) -> Params:
        cells = _cells(model, items.graphs)
        return model | {key: drop_outliers(model[key], rows) for key, rows in cells}


@dataclass(frozen=True)
class GraphViews(RangedViews):
    """Pooled random features and a fingerprint, each read linearly and by a kernel.

    Attributes:
        folded_bits: the fingerprint's width in the linear view, where items beyond `keep` count.
        descriptor_units: the random ReLUs over descriptors, for the kinds of graph that have any.
    """

    embedding: PooledFeatures = PooledFeatures()  # noqa: RUF009 - it is frozen
    substructures: Substructures = Substructures()  # noqa: RUF009
    folded_bits: int = 1024
    descriptor_units: int = 256

    timing: ClassVar = TemporalFeatures(of_graphs=True)
    similarities: ClassVar = {"embedding": CAUCHY, SUBSTRUCTURES: TANIMOTO, ACTIVITY: CAUCHY}

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        return {
            "embedding": self.embedding.fit(key, graphs),
            SUBSTRUCTURES: self.substructures.fit(key, graphs),
        }

    def views(self, model: Params) -> dict[str, View]:
        return super().views(model) | {
            "embedding": View("embedding", WIDE),
            "similar embeddings": View("embedding", CAUCHY),
            SUBSTRUCTURES: View(SUBSTRUCTURES, Linear(), folding(self.folded_bits)),
            "similar substructures": View(SUBSTRUCTURES, TANIMOTO),
        }

    def features(self, model: Params, source: Source) -> Makers:
        encoders = model["encoders"]
        return super().features(model, source) | {
            "embedding": lambda: source.encode(self.embedding, _with_ranges(model, "embedding")),
            SUBSTRUCTURES: lambda: source.encode(self.substructures, encoders[SUBSTRUCTURES]),
            TOKENS: source.tokens,
        }

    def hashes(self, source: HostSource, features: Features) -> np.ndarray:
        # The fingerprint tells apart some graphs that differ only in their cycles.
        others = [each.hashes for key, each in source.embedded.items() if key != self.substructures]
        return np.sum(others, axis=0) + bit_hashes(features[SUBSTRUCTURES])


@dataclass(frozen=True)
class NodeInGraphViews(RangedViews):
    """Random features of a node with its neighbours, and the node's own features."""

    surroundings: SurroundingFeatures = SurroundingFeatures()  # noqa: RUF009 - it is frozen
    own: RowFeatures = RowFeatures(width=512)  # noqa: RUF009
    sample_size: int = 2048

    timing: ClassVar = TemporalFeatures(of_graphs=False)
    similarities: ClassVar = {"surroundings": CAUCHY, ACTIVITY: CAUCHY}
    # F1 counts every false alarm, so the background must weigh as much as it is common.
    size_power: ClassVar = 1.0

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        return {
            "surroundings": self.surroundings.fit(key, graphs),
            "own": self.own.fit_plain(graphs),
        }

    def views(self, model: Params) -> dict[str, View]:
        # Blank boxes taken as background hide fields, and that noise drives the choice too high.
        # It would also mislead the weights, so the other views have to prove better by themselves.
        spare: dict[str, Any] = {"weight": 0, "rival": "surroundings"}
        return super().views(model) | {
            "surroundings": View("surroundings", Linear(least=1e-8, most=0.1)),
            "columns": View("columns", Linear(standardise=True), **spare),
            "words": View("words", NaiveBayes(), **spare),
        }

    def features(self, model: Params, source: Source) -> Makers:
        plain = cache(lambda: self.own.plain(_with_ranges(model, "own"), source.node_features()))
        around = partial(source.encode, self.surroundings, _with_ranges(model, "surroundings"))
        return super().features(model, source) | {
            "surroundings": around,
            "columns": lambda: plain()["columns"],
            "words": lambda: plain()["words"],
        }

    def outputs(self, model: Params, source: Source) -> Any:
        """Where a document's fields were solved in groups, `contrasts` join the groups' logits."""
        if "contrasts" not in model:
            return super().outputs(model, source)
        totals = self.totals(model, source, model["contrasts"])
        return sum(totals[name] @ matrix for name, matrix in model["contrasts"].items())


def bit_hashes(words: np.ndarray) -> np.ndarray:
    """(K,) hashes of fingerprints, given as (K, W) words of packed bits."""
    return words.astype(np.uint64) @ mix(np.arange(words.shape[1]))


@cache
def folding(width: int, spare: int = 0) -> Partial:
    """Folds a fingerprint to `width` bits, without its last `spare` columns."""
    return Partial(lambda words: fold_bits(words[:, : words.shape[1] - spare], width))


def _cells(model: Params, graphs: GraphSet) -> Iterator[tuple[str, Any]]:
    """The key of each of the model's ranges, with the rows of `graphs` that it bounds."""
    changes = [graphs.events.features] if graphs.events and len(graphs.events.nodes) else []
    if model["ranges"] is not None:
        yield "ranges", np.vstack([graphs.features, *changes]) if changes else graphs.features
    has_edges = graphs.edge_width == model["edge_width"] and model["edge_ranges"] is not None
    if has_edges and graphs.edge_features is not None:
        yield "edge_ranges", graphs.edge_features


def _with_ranges(model: Params, encoder: str) -> Params:
    """An encoder's parameters with the bounds and scales, which many updates leave as they are."""
    return model["encoders"][encoder] | {
        key: model[key] and {part: model[key][part] for part in ("low", "high", "centre", "scale")}
        for key in ("ranges", "edge_ranges")
    }
