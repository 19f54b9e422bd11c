"""The default learner's views of the nodes of one large graph, which may grow.

Its readouts go by a node's own features, and by its surroundings: its degrees, its edges' features
and the means of its neighbours'. Those meet before the nonlinearity, which smoothing the logits
cannot do. Propagation follows the readouts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from ugcl_jax.errors import notify
from ugcl_jax.exact.coreset import Coreset, Features, positions, take
from ugcl_jax.exact.ensemble import Ensemble, EnsembleParams
from ugcl_jax.exact.fitting import View
from ugcl_jax.exact.linear import Linear
from ugcl_jax.exact.propagation import EVERY, MEANS, Edges, Propagation, centre, cosines
from ugcl_jax.exact.readouts import NaiveBayes
from ugcl_jax.exact.stacking import MOST_SAMPLES
from ugcl_jax.exact.tiles import parallel_map
from ugcl_jax.graphs.arrays import array_module, sums_at
from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.graphs.hashing import mix, row_hashes
from ugcl_jax.graphs.padded import GraphsTuple, edge_features, edge_weights, node_count
from ugcl_jax.methods.closed_form import labelled_nodes
from ugcl_jax.methods.closed_form.features import HostSource, PaddedSource, Source
from ugcl_jax.methods.closed_form.ranges import ranges_of
from ugcl_jax.methods.closed_form.views import CAUCHY, LEAST_KEPT, Makers, Views, stack_outputs
from ugcl_jax.methods.contract import Purpose, State, key_for
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.ranges import drop_outliers, is_clipped, saturate, winsorise
from ugcl_jax.models.row_features import RowFeatures

CHUNK = 4096
"""Nodes whose features are in memory at once."""

ROWS, SURROUNDINGS = "rows", "surroundings"
"""The inputs of a node, which the coreset keeps: its features as given, and its surroundings."""

SURROUNDING_UNITS = "units of the surroundings"

SENTENCE = "sentence"
"""A sentence encoder's vector, which ends the features. A model has a zero for each column."""

MOST_COLUMNS = 256
"""Wider features, such as words, would drown the structure, and are only smoothed linearly."""

HOPS = 3
"""In the surroundings, the neighbours' features are averaged over each of this many hops."""

UNITS_PER_INPUT = 16

VIEWS = {
    "units": View("units", Linear()),
    "columns": View("columns", Linear(standardise=True)),
    "direction": View("direction", Linear(ridge=True)),
    "words": View("words", NaiveBayes()),
}

FURTHER_VIEWS = {
    SURROUNDINGS: View(SURROUNDING_UNITS, Linear(least=1e-4), weight=0),
    SENTENCE: View(SENTENCE, Linear()),
}
"""A model has each of these if it has parameters by that name."""


@dataclass(frozen=True)
class LargeGraphViews(Views):
    """A node's own features, each view of them smoothed over the graph, and the training labels.

    Attributes:
        own: encodes a node's own features.
        hops: how far the views' logits are propagated.
        label_hops: how far the labels are.
        probes: at most this many labelled nodes are left out in turn, to tune by.
        sample_size: this many of the kept nodes serve novelty.
    """

    own: RowFeatures = RowFeatures()  # noqa: RUF009 - it is frozen
    hops: int = 2
    label_hops: int = 3
    probes: int = MOST_SAMPLES
    sample_size: int = 2048

    similarities: ClassVar = {"units": CAUCHY}
    tunes_on_kept: ClassVar = False

    def model(self, state: State, task: Items) -> Params:
        """Ranges come from all the graph's nodes, and so not from the order of its updates."""
        model = state.model
        if not model:
            model = {SENTENCE: np.zeros(n, np.float32)} if (n := task.sentence_width) else {}
            graphs = replace(task.graphs, features=_without_sentence(model, task.graphs.features))
            model |= {"encoder": self.own.fit(key_for(state, Purpose.WEIGHTS), graphs)}
        return model | self.own.widened(model, task.graphs)

    def views(self, model: Params) -> dict[str, View]:
        return VIEWS | {name: view for name, view in FURTHER_VIEWS.items() if name in model}

    def features(self, model: Params, source: Source) -> Makers:
        """Without the surroundings, which take the whole graph; see `inputs` and `expand`."""
        encoded = cache(lambda: self.encode(model, source.node_features()))
        names = [name for name in self.views(model) if name != SURROUNDINGS]
        makers = {name: partial(lambda key: encoded()[key], name) for name in names}
        return makers | {ROWS: source.node_features}

    def blank_features(self, model: Params, coreset: Coreset) -> Features:
        return self.expand(model, self.blank_inputs(model, coreset), EVERY)

    def kept(self, keep: int) -> int:
        return keep * (keep >= LEAST_KEPT)

    def hashes(self, source: HostSource, features: Features) -> np.ndarray:
        return labelled_nodes.node_hashes(source.items, source.items.index)

    def contents(self, model: Params, source: HostSource) -> np.ndarray:
        return mix(row_hashes(source.items.graphs.features)[source.items.index])

    def is_clipped(self, model: Params, items: Items) -> np.ndarray:
        return np.any([is_clipped(model[key], rows) for key, rows in _cells(model, items)], axis=0)

    def without_cells(self, model: Params, items: Items) -> Params:
        return model | {key: drop_outliers(model[key], rows) for key, rows in _cells(model, items)}

    def outputs(self, model: Params, source: Source) -> Any:
        """For all nodes of a padded graph. Host items go through `score`."""
        assert isinstance(source, PaddedSource)
        edges, features = Edges.of_padded(source.graph), self.compute(model, source)
        if SURROUNDINGS in model:
            table = _surroundings(model, features[ROWS], edges, _EdgeList.of_padded(source.graph))
            features[SURROUNDING_UNITS] = _surrounding_units(model[SURROUNDINGS], table)
        logits = self._logits(model, model["ensemble"], features)
        for name, columns in model["columns"].items():
            logits[name] = {v: jnp.asarray(x[:, : len(columns)]) for v, x in logits[name].items()}
        found = labelled_nodes.find_by_features(model.get("labelled"), features[ROWS])
        return self._propagate(model, logits, edges, found, EVERY)

    def score(self, model: Params, items: Items, found: Any) -> np.ndarray:
        """(K, C) outputs for host items. `found` has each labelled node's number, or -1."""
        params, graphs = model["ensemble"], items.graphs
        widths = {name: len(columns) for name, columns in model["columns"].items()}
        is_read = any(SURROUNDINGS in target.readouts for target in params.targets.values())
        inputs = self.inputs(model, graphs) if is_read else {ROWS: graphs.features}
        logits = self.node_logits(model, params, widths, inputs)
        del inputs  # Propagation needs the room.
        return self._propagate(model, logits, Edges.of_host(graphs), found, items.index)

    def node_logits(
        self, model: Params, params: EnsembleParams, widths: dict[str, int], inputs: Features
    ) -> dict[str, dict[str, np.ndarray]]:
        """By target and view, the (N, C) logits of all nodes, each chunk written into its place."""
        count = inputs[ROWS].shape[0]
        whole = {
            name: {view: np.empty((count, widths[name]), np.float32) for view in target.readouts}
            for name, target in params.targets.items()
        }

        def write(chunk: slice) -> None:
            logits = self._logits(model, params, self.expand(model, inputs, chunk))
            for name, tables in whole.items():
                for view, table in tables.items():
                    table[chunk] = logits[name][view][:, : widths[name]]

        parallel_map(write, chunks_of(count))
        return whole

    def inputs(self, model: Params, graphs: GraphSet) -> Features:
        """The inputs of all nodes."""
        around = {SURROUNDINGS: self.surroundings(model, graphs)} if SURROUNDINGS in model else {}
        return {ROWS: graphs.features} | around

    def blank_inputs(self, model: Params, coreset: Coreset) -> Features:
        """The inputs of no node."""
        if ROWS in coreset.features:
            return take(coreset.features, slice(0))
        width = len(model["encoder"]["buckets"]) + len(model.get(SENTENCE, ()))
        return {ROWS: np.zeros((0, width), np.float32)}

    def surroundings(self, model: Params, graphs: GraphSet) -> np.ndarray:
        """(N, S) the surroundings of all nodes."""
        edges, listed = Edges.of_host(graphs), _EdgeList.of_host(graphs)
        return _surroundings(model, graphs.features, edges, listed)

    def expand(self, model: Params, inputs: Features, rows: Any) -> Features:
        """All the features of some `rows` of the `inputs`."""
        some = take(inputs, rows)
        if SURROUNDINGS in some:
            some[SURROUNDING_UNITS] = _surrounding_units(model[SURROUNDINGS], some[SURROUNDINGS])
        return some | self.encode(model, some[ROWS])

    def encode(self, model: Params, rows: Any) -> Features:
        """The features that come from the nodes' own (K, F) `rows` alone."""
        features = self.own.apply(_encoder(model), others := _without_sentence(model, rows))
        if SENTENCE in model:
            vectors = rows[:, others.shape[1] :]
            features[SENTENCE] = vectors.toarray() if sparse.issparse(vectors) else vectors
        return features

    def comparable(self, model: Params, rows: Any) -> Any:
        """What the class means read of nodes with these (K, F) features."""
        return self.own.comparable(_encoder(model), _without_sentence(model, rows))

    def compared(self, model: Params, rows: Any) -> Features:
        """What novelty reads of nodes with these (K, F) features."""
        return {"units": self.encode(model, rows)["units"], ROWS: rows}

    def fit_rows(self, key: jax.Array, model: Params, rows: Any, edge_width: int) -> Params:
        """Fit the encoder, ranges and layout of the surroundings to the labelled nodes' `rows`."""
        columns = _distinct_columns(rows) if isinstance(rows, np.ndarray) else np.zeros(0)
        columns = columns[: len(columns) * (len(columns) <= MOST_COLUMNS)].astype(np.float32)
        nodes = without_edges(_without_sentence(model, rows))
        layout = {"edges": np.zeros(edge_width, np.float32)} | model.get("layout", {})
        model = model | {"encoder": self.own.fit(key, nodes, len(columns))}
        return model | self.own.widened({}, nodes) | {"layout": layout | {"columns": columns}}

    def fit_surroundings(self, key: jax.Array, table: np.ndarray) -> Params:
        """Standardise the columns that vary in a `table` of surroundings, and draw their ReLUs."""
        means = table.mean(axis=0, dtype=np.float64)
        deviations = table.std(axis=0, dtype=np.float64)
        varying, rng = _distinct_columns(table), host_generator(key)
        inputs = max(len(varying), 1)
        units, columns = min(self.own.width, UNITS_PER_INPUT * inputs), np.resize(varying, inputs)
        # Some units read all the inputs, and some only a few, which suits a rule on one or two.
        shares = rng.permutation(np.geomspace(min(3 / inputs, 1), 1, units))
        kernel = rng.standard_normal((inputs, units)) * (rng.random((inputs, units)) < shares)
        kernel *= np.geomspace(0.5, 2, units) / np.sqrt(shares * inputs)
        return as_float32(
            columns=columns,
            centre=means[columns],
            factors=(np.arange(inputs) < len(varying)) / deviations[columns].clip(min=1e-30),
            kernel=kernel,
            bias=0.7 * rng.standard_normal(units),
        )

    def _logits(self, model: Params, params: EnsembleParams, features: Features) -> dict[str, Any]:
        """As `Ensemble.logits`, with the class means of the targets that have them. Jittable."""
        logits = Ensemble(self.views(model), {}).logits(params, features)
        for name, target in params.targets.items():
            if means := target.readouts.get(MEANS):
                outputs = cosines(means, self.comparable(model, features[ROWS]))
                logits[name][MEANS] = centre(outputs) * means["scale"]
        return logits

    def _propagate(self, model: Params, logits: Any, edges: Edges, found: Any, wanted: Any) -> Any:
        """The outputs for the `wanted` nodes, from all nodes' `logits` by target and view."""
        labels, hops, totals = model.get("propagated", {}), (self.hops, self.label_hops), {}
        for name, target in model["ensemble"].targets.items():
            propagation = Propagation(target, labels.get(name), edges, logits[name], found, hops)
            totals[name] = propagation.total(wanted)
        return stack_outputs(model, totals)


def chunks_of(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, count)) for start in range(0, max(count, 1), CHUNK))


def without_edges(rows: Any) -> GraphSet:
    """A graph of nodes with these features, and no edge."""
    return GraphSet.from_edges(rows, np.zeros(0, int), np.zeros(0, int))


def convert_surroundings(kept: Features, before: Params, model: Params) -> np.ndarray:
    """Move `kept` surroundings to another model's layout. A new column is the node's own value."""
    table = kept[SURROUNDINGS]
    old, new = (each["layout"]["columns"].astype(int) for each in (before, model))
    start, places = table.shape[1] - (HOPS + 1) * len(old), positions(old, new)
    values = winsorise(model["ranges"], kept[ROWS])[:, new] if len(new) else table[:, :0]
    blocks = np.stack([values] * (HOPS + 1), axis=1)
    earlier = table[:, start:].reshape(len(table), HOPS + 1, len(old))
    blocks[..., places >= 0] = earlier[..., places[places >= 0]]
    return np.hstack([table[:, :start], blocks.reshape(len(table), -1)])


def blur_surroundings(model: Params, table: np.ndarray) -> np.ndarray:
    """Round a `table` to keep, so that a mean over one neighbour does not reveal its value."""
    rest, means = np.hsplit(table, [table.shape[1] - HOPS * len(model["layout"]["columns"])])
    if not means.size:
        return table
    ends = np.quantile(means, [0.01, 0.99], axis=0, method="nearest")
    steps = 2 ** np.floor(np.log2(np.ptp(ends, axis=0).clip(min=1e-30) / 64))
    steps = np.where(ends[0] < ends[1], steps, 2 ** np.floor(np.log2(abs(ends[0]) / 4 + 1e-30)))
    return np.hstack([rest, np.round(means.clip(*ends) / steps) * steps]).astype(np.float32)


class _EdgeList(NamedTuple):
    """(2, N) the number of edges into and out of each node, and E edges with (E, D) `features`."""

    counts: Any
    receivers: Any
    senders: Any
    features: Any

    @classmethod
    def of_padded(cls, graph: GraphsTuple) -> "_EdgeList":
        is_real = edge_weights(graph) != 0
        ends = [jnp.where(is_real, nodes, -1) for nodes in (graph.receivers, graph.senders)]
        counts = [sums_at(node_count(graph), nodes, is_real * 1.0) for nodes in ends]
        return cls(jnp.stack(counts), ends[0], ends[1], edge_features(graph))

    @classmethod
    def of_host(cls, graphs: GraphSet) -> "_EdgeList":
        links, features = graphs.adjacency, graphs.edge_features
        is_real, none = links != 0 if not links.data.all() else links, np.zeros(0, int)
        counts = np.diff(is_real.indptr), np.bincount(is_real.indices, minlength=graphs.node_count)
        if features is None:
            return cls(np.array(counts, np.float32), none, none, np.zeros((0, 0), np.float32))
        ends = np.arange(graphs.node_count).repeat(np.diff(links.indptr)), links.indices
        receivers, senders = np.where(links.data != 0, ends, -1)
        return cls(np.array(counts, np.float32), receivers, senders, features)


def _surroundings(model: Params, rows: Any, edges: Edges, listed: _EdgeList) -> Any:
    """(N, S) for the (N, F) `rows` of all nodes, in the features' own units. Jittable."""
    layout, counts = model["layout"], listed.counts[..., None]
    xp, width = array_module(counts), len(layout["edges"])
    degrees = *counts, xp.stack(edges.degrees, 1)
    parts = [xp.log1p(abs(degree)).astype(np.float32) for degree in degrees]
    if listed.features.shape[1] == width > 0:
        for ends, count in zip((listed.receivers, listed.senders), counts, strict=True):
            damped = sums_at(len(count), ends, xp.arcsinh(listed.features)) / count.clip(min=1)
            parts += [xp.arcsinh(sums_at(len(count), ends, listed.features)), damped]
    elif width:
        notify(f"the model reads {width} edge features, which this graph lacks; give it the same")
        parts.append(xp.zeros((counts.shape[1], 4 * width), np.float32))
    near, into, columns = [parts[0]], edges.degrees[0][:, None], layout["columns"].astype(np.int32)
    if len(columns):
        near = [xp.hstack([parts[0], winsorise(model["ranges"], rows)[:, columns]])]
    for _ in range(HOPS):
        sums = edges.product(np.float32(1), near[-1], EVERY)
        near.append(xp.where(into > 0, sums / xp.where(into > 0, into, 1), near[-1]))
    return xp.hstack([*parts, *(hop[:, :1] for hop in near[1:]), *(hop[:, 1:] for hop in near)])


def _surrounding_units(params: Params, table: Any) -> Any:
    """(K, D) the standardised columns of a `table` of surroundings, and their ReLUs. Jittable."""
    inputs = (table[:, params["columns"].astype(np.int32)] - params["centre"]) * params["factors"]
    xp, inputs = array_module(inputs), saturate(inputs)
    units = inputs @ params["kernel"]
    units += params["bias"]
    return xp.hstack([inputs, xp.maximum(units, 0)])


def _distinct_columns(table: np.ndarray) -> np.ndarray:
    """The columns that vary, and are no copy of an earlier one, as a hashed category's are."""
    mixed = np.random.default_rng(0).random(len(table)) @ table
    varying = np.flatnonzero(np.ptp(table, axis=0) > 1e-5 * abs(table[0]) + 1e-7)
    return np.sort(varying[np.unique(mixed[varying], return_index=True)[1]])


def _without_sentence(model: Params, rows: Any) -> Any:
    """(K, F) features without a sentence encoder's vector, which would drown the n-grams."""
    return rows[:, : -len(model[SENTENCE])] if SENTENCE in model else rows


def _encoder(model: Params) -> Params:
    return model["encoder"] | {key: model[key] for key in ("ranges", "leading_ranges")}


def _cells(model: Params, items: Items) -> Iterator[tuple[str, Any]]:
    """Yield the key of each of the model's ranges, with the features of `items` that it bounds."""
    for key, ranges in ranges_of(model).items():
        yield key, items.graphs.features[items.index][:, : len(ranges["low"])]
