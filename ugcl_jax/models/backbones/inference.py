"""A network's outputs on host graphs of any number and size."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.batching import batches, bucket, fill, stack_sparse
from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.graphs.sampling import in_degrees
from ugcl_jax.graphs.sparse import SparseMatrix
from ugcl_jax.models.backbones.network import Network, Outputs, Params, apply_head
from ugcl_jax.models.backbones.perceptron import Perceptron

CHUNK_NODES = 32_768
CHUNK_EDGES = 1_048_576
"""A graph with more nodes or edges than a chunk is worked through a layer at a time."""


def infer(
    network: Network | Perceptron, params: Params, items: Items, states: bool = False
) -> Outputs:
    """Outputs as NumPy arrays, with a row of logits for each item.

    With `states`, also the state of every node and the embedding of every graph.
    """
    graphs, known = items.graphs, np.asarray(params["head"]["known"]) > 0
    params = jax.device_put(params)
    too_large = graphs.node_count > CHUNK_NODES or graphs.adjacency.nnz > CHUNK_EDGES
    if items.scenario == "nodes" and too_large and isinstance(network, Network):
        nodes = layer_by_layer(network, params, graphs)
        return Outputs(
            nodes, None, np.asarray(apply_head(params["head"], nodes[items.index])), known
        )
    parts = []
    for members, packed in batches(graphs):
        outputs = jax.device_get(_apply(network, params, packed.graph, packed.plan))
        node_count = int(packed.graph.n_node[: len(members)].sum())
        logits = outputs.logits[: len(members) if items.are_graphs else node_count]
        parts.append([logits, outputs.nodes[:node_count], outputs.pooled[: len(members)]])
        if not states:
            del parts[-1][1:]
    logits, *rest = map(np.concatenate, zip(*parts, strict=True))
    return Outputs._make([*(rest or (None, None)), logits[items.index], known])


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
            counts = np.pad(loads[start:end, 0], (0, height - (end - start)))[None]
            parts = matrix.indices[span], matrix.data[span]
            stacked = stack_sparse(counts, *parts, (slots, capacity), gradients=False)
            block = jax.tree.map(lambda part: part[0], stacked)
            updated = _convolve(network, number, params, block, inputs, degrees, start)
            states[start:end] = np.asarray(updated)[: end - start]
    return states[:count]


@partial(quick_jit, static_argnums=0)
def _apply(network: Network, params: Params, graph: GraphsTuple, plan: Plan) -> Outputs:
    return network.apply(params, graph, plan=plan)


@partial(quick_jit, static_argnums=(0, 1))
def _convolve(
    network: Network,
    number: int,
    params: Params,
    block: SparseMatrix,
    states: jax.Array,
    degrees: jax.Array,
    first: jax.Array,
) -> jax.Array:
    return network.convolve(params, number, block, states, degrees, first)
