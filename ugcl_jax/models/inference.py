"""A network's embeddings of host graphs of any number and size."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.batching import (
    BATCH_NODES,
    batches,
    bucket,
    fill,
    shape_for,
    sparse_entries,
    usual_shape,
)
from ugcl_jax.graphs.collection import GraphSet, Items, csr
from ugcl_jax.graphs.flat import Shape, graph_loads
from ugcl_jax.graphs.indexing import offsets_of, take_rows
from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.graphs.sampling import in_degrees
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.models.classifier import Classifier, empty_head
from ugcl_jax.models.network import Network
from ugcl_jax.models.params import Params
from ugcl_jax.runtime import quick_jit

CHUNK_NODES = 32_768
CHUNK_EDGES = 1_048_576
"""A graph with more nodes or edges than a chunk is worked through a layer at a time."""


def embed(
    network: Classifier, params: Params, items: Items, shape: Shape | None = None
) -> np.ndarray:
    """(K, H) what the output layer reads of each item, in batches of `shape` if one is given."""
    graphs, unit = items.graphs, UNITS[items.scenario]
    if not network.reads_edge_features:
        graphs = graphs.without_edge_data()
    # Without the output layer, no new class changes a shape.
    params = jax.device_put(
        {"body": params["body"], "head": empty_head(len(params["head"]["kernel"]))}
    )
    if unit.is_one_graph and _is_large(graphs) and isinstance(network, Network):
        return layer_by_layer(network, params, graphs)[items.index]
    parts = []
    for members, packed in batches(graphs, shape=shape):
        count = unit.choose(len(members), int(packed.graph.n_node[: len(members)].sum()))
        parts.append(np.asarray(_embed(network, params, *packed[:2]))[:count])
    return np.concatenate(parts)[items.index]


def scoring_shape(items: Items) -> Shape:
    """A shape for `embed` that suits these items, and any fewer."""
    graphs = items.compact().graphs
    total = graph_loads(graphs).sum(axis=0)
    if len(graphs) > 1 or _is_large(graphs):
        return usual_shape(total, BATCH_NODES if total[0] > BATCH_NODES // 8 else BATCH_NODES // 8)
    return shape_for(total)


def layer_by_layer(
    network: Network,
    params: Params,
    graphs: GraphSet,
    nodes: int = CHUNK_NODES,
    edges: int = CHUNK_EDGES,
) -> np.ndarray:
    """(N, H) exact last states, with two layers' states and one chunk of edges in memory."""
    count, matrix = graphs.node_count, graphs.adjacency
    loads = np.diff(matrix.indptr)[:, None]
    chunks = [row[row >= 0][[0, -1]] + [0, 1] for row in fill(loads, np.array([edges]), nodes)]
    height = bucket(max(end - start for start, end in chunks))
    capacity = bucket(max(matrix.indptr[end] - matrix.indptr[start] for start, end in chunks))
    # The spare rows let the last chunk be as tall as the others.
    slots = bucket(count + height)
    degrees = jnp.asarray(np.pad(in_degrees(graphs), (0, slots - count)))
    states = np.zeros((slots, network.width), np.float32)
    body = jax.device_get(params["body"])
    states[:count] = graphs.features @ body["input_kernel"] + body["input_bias"]
    for number in range(network.depth):
        inputs, states = jnp.asarray(states), np.zeros_like(states)
        for start, end in chunks:
            span = slice(matrix.indptr[start], matrix.indptr[end])
            starts = offsets_of(np.pad(loads[start:end, 0], (0, height - (end - start))))
            rows = csr(matrix.data[span], matrix.indices[span], starts, slots)
            block = sparse_entries(rows, capacity)
            features = None
            if graphs.edge_features is not None:
                entries = span.start + np.arange(capacity)
                features = take_rows(graphs.edge_features, entries)
            updated = _convolve(network, number, params, block, inputs, degrees, start, features)
            states[start:end] = np.asarray(updated)[: end - start]
    return states[:count]


def _is_large(graphs: GraphSet) -> bool:
    return graphs.node_count > CHUNK_NODES or graphs.adjacency.nnz > CHUNK_EDGES


@partial(quick_jit, static_argnums=0)
def _embed(network: Classifier, params: Params, graph: GraphsTuple, plan: Plan) -> jax.Array:
    outputs = network.apply(params, graph, plan=plan)
    return outputs.pooled if network.classifies_graphs else outputs.nodes


@partial(quick_jit, static_argnums=(0, 1))
def _convolve(network: Network, number: int, params: Params, *arguments: Any) -> jax.Array:
    return network.convolve(params, number, *arguments)
