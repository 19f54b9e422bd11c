"""The default learner's encoders: wide random features of each item's surroundings.

Their constants were chosen on the validation items of a dozen data sets at once. They read their
inputs through the `ranges` and `edge_ranges` among their parameters, which the learner widens with
every update, so the weights hardly depend on the first one. Features of unit scale have no ranges,
and there the weights depend on the key alone.

The encoders of edition 1 of `analytic` are only applied, with the parameters of a saved model.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.batching import on_device
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import (
    GraphsTuple,
    Plan,
    adjacency,
    edge_features,
    edge_weights,
    node_count,
    project,
    row_sums,
    sum_pool,
)
from ugcl_jax.graphs.sparse import SparseMatrix, multiply
from ugcl_jax.graphs.structure import LARGEST_COUNTED, cycle_counts
from ugcl_jax.models.encoder import Encoded, FrozenEncoder, as_converged, pool_nodes
from ugcl_jax.models.network import Block
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.ranges import measured_columns, saturate, standardise_cells
from ugcl_jax.models.reservoir import Reservoir
from ugcl_jax.runtime import quick_jit

PLAIN_COLUMNS = 96
"""Up to so many features are also pooled as they are; more are first projected to this width."""

CHUNK_CELLS = 2**24
LEAST_COLUMNS = 32
"""A large graph is diffused so many cells at a time, but in no fewer columns, which is slow."""

PLAIN_EDGE_COLUMNS = 16
EDGE_UNITS = 32
"""So many units see an edge's features together with its sender's."""

LEAST_KINDS = 4
"""Edges with kinds get weights for at least so many, as the first graphs may lack some."""


@dataclass(frozen=True)
class PooledFeatures(FrozenEncoder):
    """For graphs: a small reservoir, a wide random layer over each neighbourhood, and poolings.

    The reservoir reads a node's features, degree and short cycles, and averages over neighbours,
    so it converges on graphs of any size. Parts of the wide layer are pooled by their sum, which
    can count, by their mean and their sum over the root of the size, which compare unequal graphs,
    and by their maximum, which can detect. The inputs themselves and the graph's size are appended.

    Random units over each edge and its sender are among those inputs. They do not drive the
    reservoir, where uninformative edges would blur all else.
    """

    width: int = 640
    reservoir: Reservoir = Reservoir(units=128, spectral_radius=0.5)  # noqa: RUF009 - it is frozen
    largest_counted: int = LARGEST_COUNTED

    reads_edge_features = True

    @property
    def quotient_above(self) -> int:
        """Merging would change the cycles, so graphs in which those are counted stay whole."""
        return self.largest_counted

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        rng, units, edges = host_generator(key), self.reservoir.units, graphs.edge_width
        gains, length = np.geomspace(0.5, 3, units), row_length(graphs)
        # Rows for the log-degree, the four cycle counts and a constant.
        structure = rng.normal(size=(6, units)) * gains * np.c_[[0.6, *[0.12] * 4, 1]]
        centre = np.tanh(structure[-1]) / 2
        structure[-1] -= structure[0]
        wide_gains = rng.permutation(np.geomspace(0.3, 2, self.width))
        return as_float32(
            kernel=rng.normal(size=(graphs.width, units)) * gains / length,
            structure=structure,
            recurrent=self.reservoir.init(key, 0)["recurrent"],
            centre=centre,
            wide=rng.normal(size=(2 * units, self.width)) * wide_gains / 7,
            bias=rng.normal(size=self.width) * 0.7 * wide_gains,
            plain=_plain(rng, graphs.width, PLAIN_COLUMNS),
            plain_edges=_plain(rng, edges, PLAIN_EDGE_COLUMNS),
            of_edges=rng.normal(size=(edges, EDGE_UNITS)),
            of_senders=rng.normal(size=(graphs.width, EDGE_UNITS)) / length,
        )

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        links = adjacency(graph, plan)
        degrees = row_sums(replace(links, values=jnp.abs(links.values)))[:, None]
        counts = jnp.ones(len(degrees), degrees.dtype) if counts is None else counts
        totals = sum_pool(graph, counts[:, None] * jnp.hstack([degrees * 0 + 1, degrees]), plan)
        cycles = cycle_counts(graph, plan, totals[:, 0], self.largest_counted)
        structure = jnp.hstack([jnp.log1p(degrees), jnp.log1p(cycles), jnp.ones_like(degrees)])

        drive, plain = self._inputs(params, graph)
        drive += structure @ params["structure"]
        means = _mean_matrix(links)
        states, _, status = self.reservoir.settle(params["recurrent"], drive, means, graph, plan)
        states -= params["centre"]
        around = multiply(means, states) * jnp.sqrt(jnp.minimum(degrees, 1e4))
        wide = jnp.tanh(jnp.hstack([states, around]) @ params["wide"] + params["bias"])

        plain = jnp.hstack([plain, structure[:, :-1]])
        few = self.width * 3 // 10
        sums, sizes = pool_nodes("sum", graph, wide, plan, counts), jnp.maximum(totals[:, :1], 1)
        by_size = sums[:, few:], sums[:, :few] / jnp.sqrt(sizes), sums[:, few : 2 * few] / sizes
        parts = [("max", wide[:, few : 2 * few])]
        parts += [(pooling, plain) for pooling in ("sum", "mean", "max")]
        vectors = [pool_nodes(pooling, graph, values, plan, counts) for pooling, values in parts]
        return Encoded(jnp.hstack([*by_size, *vectors, totals, jnp.log1p(totals)]), status)

    def _inputs(self, params: Params, graph: GraphsTuple) -> tuple[jax.Array, jax.Array]:
        """What each node's features add to the reservoir's drive, and those pooled as they are."""
        nodes = standardise_cells(params["ranges"], graph.nodes)
        bounded, plain = saturate(nodes), project(nodes, params["plain"])
        drive = project(bounded, params["kernel"])
        if not len(params["of_edges"]):
            return drive, plain
        edges = _edge_inputs(params, graph)
        senders = project(bounded, params["of_senders"])[graph.senders]
        messages = jnp.tanh(saturate(edges) @ params["of_edges"]) * (1 + jnp.tanh(senders))
        of_edges = _incoming(graph, jnp.hstack([messages, edges @ params["plain_edges"]]))
        return drive, jnp.hstack([plain, of_edges])


@dataclass(frozen=True)
class SurroundingFeatures(FrozenEncoder):
    """For nodes of many graphs: a ReLU of a random projection of a node and its neighbours' mean.

    Where edges have kinds, such as left, right, above and below, each unit sees one kind. A node
    also gets the mean features of its incoming edges.

    Attributes:
        most_inputs: features beyond so many, such as a text's, share the weights of earlier ones.
    """

    width: int = 2048
    neighbour_weight: float = 0.6
    most_inputs: int = 2048

    reads_edge_kinds = True
    reads_edge_features = True

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        rng, is_bag = host_generator(key), not isinstance(graphs.features, np.ndarray)
        kinds = 1 if graphs.edge_kinds is None else int(graphs.edge_kinds.max(initial=LEAST_KINDS))
        kinds, length = min(kinds, self.width), row_length(graphs)
        inputs, edges = min(graphs.width, self.most_inputs), graphs.edge_width
        return as_float32(
            kernel=rng.standard_normal((inputs, self.width), np.float32) / length,
            neighbours=rng.standard_normal((kinds, inputs, self.width // kinds)) / length,
            bias=0.7 * (np.ones(self.width) if is_bag else rng.normal(size=self.width)),
            is_bag=is_bag,
            of_edges=rng.normal(size=(edges, self.width)) / np.sqrt(max(edges, 1)),
        )

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        nodes = _wrap_columns(
            saturate(standardise_cells(params["ranges"], graph.nodes)), self.most_inputs
        )
        if len(params["of_edges"]):
            edges = saturate(_edge_inputs(params, graph))
            sums = _incoming(graph, jnp.hstack([edges, jnp.ones((len(edges), 1), edges.dtype)]))
            means = sums[:, :-1] / jnp.where(sums[:, -1:] > 0, sums[:, -1:], 1)
            params = params | {"bias": params["bias"] + means @ params["of_edges"]}
        return self._units(params, graph._replace(nodes=nodes), plan)

    def _units(self, params: Params, graph: GraphsTuple, plan: Plan | None) -> Encoded:
        links = adjacency(graph, plan)
        projected = project(graph.nodes, params["kernel"])
        lengths = _inverse_lengths(params, projected)
        kinds = graph.edges.get("kind", 1) if isinstance(graph.edges, dict) else 1
        around = []
        for kind, kernel in enumerate(params["neighbours"], 1):
            means = _mean_matrix(replace(links, values=links.values * (kinds == kind)))
            around.append(multiply(means, lengths * project(graph.nodes, kernel)))
        around.append(jnp.zeros((len(projected), self.width % len(around)), projected.dtype))
        return _rectify(
            params, graph, lengths * projected + self.neighbour_weight * jnp.hstack(around)
        )


class _Edition1(FrozenEncoder):
    """An encoder that only saved models have. It reads no edge features, and needs no ranges."""

    reads_edge_features = False

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        raise NotImplementedError("no new model gets an encoder of edition 1")


class GraphFeatures(_Edition1, PooledFeatures):
    """Edition 1's `PooledFeatures`."""

    def _inputs(self, params: Params, graph: GraphsTuple) -> tuple[jax.Array, jax.Array]:
        return project(graph.nodes, params["kernel"]), project(graph.nodes, params["plain"])


class NeighbourFeatures(_Edition1, SurroundingFeatures):
    """Edition 1's `SurroundingFeatures`."""

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        return self._units(params, graph, plan)


@dataclass(frozen=True)
class DiffusionFeatures(_Edition1):
    """Edition 1's, for one large graph: a ReLU of a random projection, diffused with restart.

    Each step is h <- (1 - r) D^-1/2 (A + I) D^-1/2 h + r h_0. A restart r of 0.25 keeps a node
    recognisable as the graph grows around it. Features that no two nodes share, such as hashed
    ids, say nothing until they have spread, and get no restart.
    """

    width: int = 1280
    steps: int = 4

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        projected = project(graph.nodes, params["kernel"])
        projected *= _inverse_lengths(params, projected)
        return _rectify(
            params, graph, _diffuse(self.steps, params["restart"], graph, plan, projected)
        )

    def apply_in_chunks(self, params: Params, graph: GraphSet, nodes: np.ndarray) -> Encoded:
        """Columns diffuse apart. They meet only in the rows' lengths, before and afterwards."""
        (whole, plan), kernel = on_device(graph), params["kernel"]
        width, step = kernel.shape[1], max(CHUNK_CELLS // graph.node_count, LEAST_COLUMNS)
        spans = [slice(start, start + step) for start in range(0, width, step)]
        scales = jnp.ones((graph.node_count, 1), jnp.float32)
        if params["is_bag"] > 0:
            squares = sum(_projected_squares(whole.nodes, kernel[:, span]) for span in spans)
            scales = _inverse_roots(params, squares / width)
        vectors, given = np.empty((len(nodes), width), np.float32), (whole, plan, scales, nodes)
        for span in spans:
            columns = _diffuse_columns(self.steps, params["restart"], kernel[:, span], *given)
            vectors[:, span] = columns
        if params["is_bag"] > 0:
            squares = np.einsum("nh,nh->n", vectors, vectors)[:, None]
            vectors *= np.asarray(_inverse_roots(params, squares / width))
        vectors += np.asarray(params["bias"])
        return Encoded(np.maximum(vectors, 0, out=vectors), np.zeros(1, int))


def has_unscaled_features(graphs: GraphSet) -> bool:
    """Whether the node features are a user's dense columns, which may be in any unit."""
    return isinstance(graphs.features, np.ndarray) and not graphs.has_unit_scale


def row_length(graphs: GraphSet) -> float:
    """About how far standardised rows spread: 1 for each measurement, and more for the rest."""
    measured = measured_columns(graphs.features).sum() if has_unscaled_features(graphs) else 0
    return float(np.sqrt(measured + min((graphs.width - measured) / 4, 3))) or 1.0


def _diffuse(
    steps: int, restart: Any, graph: GraphsTuple, plan: Plan | None, projected: jax.Array
) -> jax.Array:
    links = adjacency(graph, plan)
    block = Block(links, row_sums(links))

    def diffuse(step: int, states: jax.Array) -> jax.Array:
        return (1 - restart) * block.propagate(states) + restart * projected

    return jax.lax.fori_loop(0, steps, diffuse, projected)


@partial(quick_jit, static_argnums=0)
def _diffuse_columns(
    steps: int,
    restart: jax.Array,
    kernel: jax.Array,
    graph: GraphsTuple,
    plan: Plan,
    scales: jax.Array,
    nodes: jax.Array,
) -> jax.Array:
    with jax.default_matmul_precision("float32"):
        return _diffuse(steps, restart, graph, plan, scales * project(graph.nodes, kernel))[nodes]


@quick_jit
def _projected_squares(features: Any, kernel: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("float32"):
        return jnp.square(project(features, kernel)).sum(axis=1, keepdims=True)


def _inverse_lengths(params: Params, states: jax.Array) -> jax.Array:
    """(N, 1) factors to unit length for bags of words, which compare by direction; else ones."""
    return _inverse_roots(params, jnp.einsum("nh,nh->n", states, states)[:, None] / states.shape[1])


def _inverse_roots(params: Params, squares: Any) -> jax.Array:
    return jnp.where((params["is_bag"] > 0) & (squares > 0), jax.lax.rsqrt(squares), 1)


def _rectify(params: Params, graph: GraphsTuple, states: jax.Array) -> Encoded:
    vectors = jax.nn.relu(states * _inverse_lengths(params, states) + params["bias"])
    return as_converged(graph, vectors)


def _mean_matrix(links: SparseMatrix) -> SparseMatrix:
    """The matrix that takes the mean over neighbours."""
    degrees = row_sums(replace(links, values=jnp.abs(links.values)))
    return replace(links, values=links.values / jnp.where(degrees > 0, degrees, 1)[links.rows])


def _wrap_columns(features: Any, width: int) -> Any:
    """`features` with each column beyond `width` added to an earlier one."""
    count, columns = features.shape
    if columns <= width:
        return features
    if isinstance(features, SparseMatrix):
        return replace(features, columns=features.columns % width, shape=(count, width))
    return jnp.pad(features, ((0, 0), (0, -columns % width))).reshape(count, -1, width).sum(axis=1)


def _plain(rng: np.random.Generator, width: int, most: int) -> np.ndarray:
    return np.eye(width) if width <= most else rng.normal(size=(width, most))


def _edge_inputs(params: Params, graph: GraphsTuple) -> jax.Array:
    """(E, D) standardised edge features; zeros if the graph lacks those of the first update."""
    features, width = edge_features(graph), len(params["of_edges"])
    if features.shape[1] != width:
        return jnp.zeros((len(features), width), features.dtype)
    return standardise_cells(params["edge_ranges"], features)


def _incoming(graph: GraphsTuple, values: jax.Array) -> jax.Array:
    """(N, H) the weighted sums of (E, H) `values` over each node's incoming edges."""
    weighted = edge_weights(graph)[:, None] * values
    return jax.ops.segment_sum(weighted, graph.receivers, node_count(graph))
