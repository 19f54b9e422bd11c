"""Standardises the dense continuous columns of node features."""

from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.models.network import Params


def fit_scaler(items: Items) -> Params:
    """`mean` and `scale`, each (F,), from the items' own nodes.

    Sparse features, and columns that hold nothing but -1, 0 and 1, are left as they are. A column
    that is constant so far is only centred.
    """
    width = items.graphs.width
    mean, scale = np.zeros(width, np.float32), np.ones(width, np.float32)
    nodes = items.graphs.nodes_of(items.index) if items.are_graphs else items.index
    if isinstance(items.graphs.features, np.ndarray) and len(nodes):
        values = items.graphs.features[nodes]
        continuous = ((values != 0) & (np.abs(values) != 1)).any(axis=0)
        values = values[:, continuous]
        mean[continuous] = values.mean(axis=0, dtype=np.float64)
        spread = values.std(axis=0, dtype=np.float64)
        scale[continuous] = np.where(spread > 1e-6 * np.abs(mean[continuous]), spread, 1)
    return {"mean": mean, "scale": scale}


def scale_graph(scaler: Params, graph: GraphsTuple) -> GraphsTuple:
    """`graph` with standardised features. Jittable."""
    return graph._replace(nodes=_scaled(scaler, graph.nodes))


def scale_items(scaler: Params, items: Items) -> Items:
    """`items` with standardised features, on the host."""
    if not np.any(scaler["mean"]) and np.all(scaler["scale"] == 1):
        return items
    features = items.graphs.features
    dense = features if isinstance(features, np.ndarray) else features.toarray()
    return replace(items, graphs=replace(items.graphs, features=_scaled(scaler, dense)))


def _scaled(scaler: Params, features: Any) -> Any:
    if not hasattr(features, "ndim"):
        return features
    return (features - scaler["mean"]) / scaler["scale"]
