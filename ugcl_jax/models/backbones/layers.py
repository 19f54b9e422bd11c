"""Message-passing layers: GCN, SGC, GraphSAGE, GAT, GIN and GINE.

Each maps (C, H) `states` to (R, H) along an (R, C) `block` of the adjacency. The receivers are
nodes `first` to `first + R`; for a whole graph, all of them. `degrees` are the (C,) weighted
in-degrees in the whole graph. The first rows of (E, D) `edges` are the features of its entries.
"""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.padded import row_sums
from ugcl_jax.graphs.sparse import SparseMatrix, entry_dots, multiply


def receivers(values: jax.Array, block: SparseMatrix, first: int | jax.Array) -> jax.Array:
    """The rows of per-node `values` that belong to the block's receivers."""
    return jax.lax.dynamic_slice_in_dim(values, first, block.shape[0])


def propagate(
    block: SparseMatrix, states: jax.Array, degrees: jax.Array, first: int | jax.Array = 0
) -> jax.Array:
    """D^-1/2 (A + I) D^-1/2 states, with D = 1 + degree."""
    scales = jax.lax.rsqrt(1 + jnp.abs(degrees))
    own_scales = receivers(scales, block, first)
    # Scaling the edges is cheaper than two passes over the states.
    weights = block.values * own_scales[block.rows] * scales[block.columns]
    own = jnp.square(own_scales)[:, None] * receivers(states, block, first)
    return own + multiply(replace(block, values=weights), states)


def gcn_of_projection(
    layer: dict[str, Any],
    kernel: jax.Array,
    bias: jax.Array,
    block: SparseMatrix,
    features: jax.Array,
    degrees: jax.Array,
) -> jax.Array:
    """The GCN `layer` on `features @ kernel + bias`, without forming that product.

    Both maps are linear, so their matrices can be multiplied first. For few features this saves a
    product over all the nodes, and in reverse mode two more and the aggregation.
    """
    dense = layer["Dense_0"]
    mixed = propagate(block, features, degrees)
    mixed_ones = propagate(block, jnp.ones((len(features), 1), mixed.dtype), degrees)
    offsets = mixed_ones * (bias @ dense["kernel"]) + dense["bias"]
    return nn.relu(mixed @ (kernel @ dense["kernel"]) + offsets)


def edge_attention(layer: dict[str, Any], links: SparseMatrix, states: jax.Array) -> jax.Array:
    """(E, heads) how much each edge's receiver v heeds its sender u, before any softmax.

    A GAT layer has its own scores. For the others they are (W h_v) . tanh(W h_u) (Liu et al.,
    2021), with the layer's first matrix as W, and divided by the width. SGC has none: W = I.
    """
    messages = states @ layer["Dense_0"]["kernel"] if layer else states
    if "probes" not in layer:
        return entry_dots(links, messages, jnp.tanh(messages))[:, None] / messages.shape[1]
    messages = messages.reshape(len(states), *layer["probes"].shape[1:])
    asked, offered = ((messages * probe).sum(-1) for probe in layer["probes"])
    return nn.leaky_relu(asked[links.rows] + offered[links.columns], 0.2)


class GCNLayer(nn.Module):
    """relu(D^-1/2 (A + I) D^-1/2 H W + b), with D = 1 + degree (Kipf and Welling, 2017)."""

    @nn.compact
    def __call__(
        self,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array,
        edges: Any,
    ) -> jax.Array:
        return nn.relu(nn.Dense(states.shape[1])(propagate(block, states, degrees, first)))


class SGCLayer(nn.Module):
    """D^-1/2 (A + I) D^-1/2 H: a GCN layer without weights or nonlinearity (Wu et al., 2019)."""

    def __call__(
        self,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array,
        edges: Any,
    ) -> jax.Array:
        return propagate(block, states, degrees, first)


class SAGELayer(nn.Module):
    """relu(m_v W + h_v W_own + b), with m_v = sum of w h_u / degree (Hamilton et al., 2017).

    A node without neighbours has m_v = 0. The states are not scaled to unit length.
    """

    @nn.compact
    def __call__(
        self,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array,
        edges: Any,
    ) -> jax.Array:
        # Weights of both signs can cancel in a degree, so they count by their size.
        sizes = row_sums(replace(block, values=jnp.abs(block.values)))
        totals = jnp.maximum(receivers(degrees, block, first), sizes)
        means = multiply(block, states) / jnp.where(totals > 0, totals, 1)[:, None]
        heard = nn.Dense(states.shape[1])(means)
        own = nn.Dense(states.shape[1], use_bias=False)(receivers(states, block, first))
        return nn.relu(heard + own)


class GINLayer(nn.Module):
    """relu(MLP((1 + eps) h_v + sum of w h_u)) (Xu et al., 2019).

    Layer normalisation replaces batch normalisation, so that no output depends on batch company.
    """

    @nn.compact
    def __call__(
        self,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array,
        edges: Any,
    ) -> jax.Array:
        width = states.shape[1]
        epsilon = self.param("epsilon", nn.initializers.zeros, ())
        mixed = (1 + epsilon) * receivers(states, block, first) + self.gathered(
            block, states, edges
        )
        return nn.relu(nn.Dense(width)(nn.relu(nn.LayerNorm()(nn.Dense(width)(mixed)))))

    def gathered(self, block: SparseMatrix, states: jax.Array, edges: Any) -> jax.Array:
        return multiply(block, states)


class GINELayer(GINLayer):
    """GIN whose messages are w relu(h_u + e_uv W_e), for edge features e (Hu et al., 2020)."""

    def gathered(self, block: SparseMatrix, states: jax.Array, edges: Any) -> jax.Array:
        count = len(block.values)
        edges = jnp.zeros((count, 0), states.dtype) if edges is None else edges
        shape = edges.shape[1], states.shape[1]
        known: Any = self.get_variable("params", "edge_kernel")
        if known is not None and known.shape != shape:
            raise InputError(
                f"gine was initialised for {len(known)} edge features, but the graph has "
                f"{shape[0]}; give init an example graph, and apply graphs like it"
            )
        kernel = self.param("edge_kernel", nn.initializers.zeros, shape)
        edges = jnp.pad(edges[:count], ((0, max(count - len(edges), 0)), (0, 0)))
        messages = block.values[:, None] * nn.relu(states[block.columns] + edges @ kernel)
        return jax.ops.segment_sum(messages, block.rows, block.shape[0])


class GATLayer(nn.Module):
    """elu(sum of a_vu W h_u) over v and its neighbours, in 4 heads (Velickovic et al., 2018).

    a_vu is proportional to |w_uv| exp(leaky_relu(p . W h_v + q . W h_u)), so an edge of weight 2
    counts as two edges. A width that 4 does not divide gets one head.
    """

    @nn.compact
    def __call__(
        self,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array,
        edges: Any,
    ) -> jax.Array:
        width, count = states.shape[1], block.shape[0]
        heads = 1 if width % 4 else 4
        messages = nn.Dense(width, use_bias=False)(states).reshape(len(states), heads, -1)
        own = receivers(messages, block, first)
        probes = self.param("probes", nn.initializers.zeros, (2, *messages.shape[1:]))
        asked, offered = (own * probes[0]).sum(-1), (messages * probes[1]).sum(-1)

        own_scores = nn.leaky_relu(asked + receivers(offered, block, first), 0.2)
        scores = nn.leaky_relu(asked[block.rows] + offered[block.columns], 0.2)
        scores = jnp.where(block.values[:, None] != 0, scores, -jnp.inf)
        top = jax.ops.segment_max(jax.lax.stop_gradient(scores), block.rows, count)
        top = jax.lax.stop_gradient(jnp.maximum(top, own_scores))
        shares = jnp.abs(block.values)[:, None] * jnp.exp(scores - top[block.rows])
        own_shares = jnp.exp(own_scores - top)

        mixed = own_shares[..., None] * own
        mixed += jax.ops.segment_sum(shares[..., None] * messages[block.columns], block.rows, count)
        mixed /= (own_shares + jax.ops.segment_sum(shares, block.rows, count))[..., None]
        bias = self.param("bias", nn.initializers.zeros, (width,))
        return nn.elu(mixed.reshape(count, width) + bias)


LAYERS = {
    "gcn": GCNLayer,
    "sgc": SGCLayer,
    "sage": SAGELayer,
    "gat": GATLayer,
    "gin": GINLayer,
    "gine": GINELayer,
}
