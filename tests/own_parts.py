"""Parts as users would write them."""

import flax.linen as nn
import jax.numpy as jnp
import jraph
from flax import nnx

import ugcl_jax as ugcl


class Linen(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, graph, train):
        states = nn.Dense(12)(graph.nodes)
        states += nn.relu(nn.Dense(12)(ugcl.aggregate(graph, states))) / 4
        return nn.Dropout(self.dropout, deterministic=not train)(states)


class Nnx(nnx.Module):
    def __init__(self, features, rngs, dropout=0.0):
        self.layers = nnx.List([nnx.Linear(width, 12, rngs=rngs) for width in (features, 12)])
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, graph):
        states = self.layers[0](graph.nodes)
        return self.dropout(states + nnx.relu(self.layers[1](ugcl.aggregate(graph, states))) / 4)


class JraphConvolution(nn.Module):
    """Counts its own degrees from the edges' ends, and returns a graph."""

    @nn.compact
    def __call__(self, graph):
        for _ in range(2):
            graph = jraph.GraphConvolution(nn.Dense(8), add_self_edges=True)(graph)
        return graph


class EdgeSums(nn.Module):
    @nn.compact
    def __call__(self, graph):
        return nn.Dense(12)(edge_sums(None, graph))


def edge_sums(params, graph):
    messages = ugcl.edge_weights(graph)[:, None] * ugcl.edge_features(graph)
    return jnp.zeros((len(graph.nodes), messages.shape[1])).at[graph.receivers].add(messages)


def no_params(key, graph):
    return {}


LINEN = ugcl.from_flax(Linen(), hops=1)
