"""Random features whose weights owe next to nothing to the first lesson.

They read their inputs through the `ranges` and `edge_ranges` among their parameters, which the
learner widens with every lesson. For molecules and documents there are none, and the weights
depend on the key alone.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import (
    GraphsTuple,
    Plan,
    edge_features,
    edge_weights,
    node_count,
    project,
)
from ugcl_jax.graphs.sparse import SparseMatrix
from ugcl_jax.models.encoders.contract import Encoded
from ugcl_jax.models.encoders.random_features import (
    PLAIN_COLUMNS,
    GraphFeatures,
    NeighbourFeatures,
)
from ugcl_jax.models.params import Params, as_float32, host_generator
from ugcl_jax.models.ranges import measured_columns, saturated, standardised

PLAIN_EDGE_COLUMNS = 16
EDGE_UNITS = 32
"""So many units see an edge's features together with its sender's."""

BOX_LINKS = 4
"""Left, right, above and below, though a first document may lack some of them."""


def has_own_scale(graphs: GraphSet) -> bool:
    """Whether the node features are a user's dense columns, which may be in any unit."""
    return isinstance(graphs.features, np.ndarray) and graphs.parents is None


def edge_width(graphs: GraphSet) -> int:
    """D, the number of edge features."""
    return 0 if graphs.edge_features is None else graphs.edge_features.shape[1]


def row_length(graphs: GraphSet) -> float:
    """About how far standardised rows spread: 1 for each measurement, and more for the rest."""
    measured = measured_columns(graphs.features).sum() if has_own_scale(graphs) else 0
    return float(np.sqrt(measured + min((graphs.width - measured) / 4, 3))) or 1.0


@dataclass(frozen=True)
class PooledFeatures(GraphFeatures):
    """`GraphFeatures`, with random units over each edge and its sender among the pooled inputs.

    They do not drive the reservoir, where edges that say nothing would blur all else.
    """

    @property
    def reads_edge_features(self) -> bool:
        return True

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        rng, units, edges = host_generator(key), self.reservoir.units, edge_width(graphs)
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

    def inputs(
        self, params: Params, graph: GraphsTuple, plan: Plan | None
    ) -> tuple[jax.Array, jax.Array]:
        nodes = standardised(params["ranges"], graph.nodes)
        bounded, plain = saturated(nodes), project(nodes, params["plain"])
        drive = project(bounded, params["kernel"])
        if not len(params["of_edges"]):
            return drive, plain
        edges = _edge_inputs(params, graph)
        senders = project(bounded, params["of_senders"])[graph.senders]
        messages = jnp.tanh(saturated(edges) @ params["of_edges"]) * (1 + jnp.tanh(senders))
        heard = _incoming(graph, jnp.hstack([messages, edges @ params["plain_edges"]]))
        return drive, jnp.hstack([plain, heard])


@dataclass(frozen=True)
class SurroundingFeatures(NeighbourFeatures):
    """`NeighbourFeatures`, where a node also hears the mean features of its incoming edges.

    Attributes:
        most_inputs: features beyond so many, such as a text's, share the weights of earlier ones.
    """

    most_inputs: int = 2048

    @property
    def reads_edge_features(self) -> bool:
        return True

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        rng, is_bag = host_generator(key), not isinstance(graphs.features, np.ndarray)
        kinds = 1 if graphs.edge_kinds is None else int(graphs.edge_kinds.max(initial=BOX_LINKS))
        kinds, length = min(kinds, self.width), row_length(graphs)
        inputs, edges = min(graphs.width, self.most_inputs), edge_width(graphs)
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
        nodes = _wrapped(saturated(standardised(params["ranges"], graph.nodes)), self.most_inputs)
        if len(params["of_edges"]):
            edges = saturated(_edge_inputs(params, graph))
            sums = _incoming(graph, jnp.hstack([edges, jnp.ones((len(edges), 1), edges.dtype)]))
            means = sums[:, :-1] / jnp.where(sums[:, -1:] > 0, sums[:, -1:], 1)
            params = params | {"bias": params["bias"] + means @ params["of_edges"]}
        return super().apply(params, graph._replace(nodes=nodes), plan)


def _wrapped(features: Any, width: int) -> Any:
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
    """(E, D) standardised edge features; zeros if the graph lacks those of the first lesson."""
    features, width = edge_features(graph), len(params["of_edges"])
    if features.shape[1] != width:
        return jnp.zeros((len(features), width), features.dtype)
    return standardised(params["edge_ranges"], features)


def _incoming(graph: GraphsTuple, values: jax.Array) -> jax.Array:
    """(N, H) the weighted sums of (E, H) `values` over each node's incoming edges."""
    weighted = edge_weights(graph)[:, None] * values
    return jax.ops.segment_sum(weighted, graph.receivers, node_count(graph))
