"""Standardises the dense continuous columns of node features."""

from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.graphs.collection import Features, Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.models.backbones.network import Params

FAR = 3


def fit_scaler(items: Items) -> Params:
    """(F,) `mean` and `scale` from the items' own nodes, and `extent`, the largest scaled value.

    Sparse features, and columns that hold nothing but -1, 0 and 1, are left as they are. A column
    that is constant so far is only centred.
    """
    width = items.graphs.width
    mean, scale = np.zeros(width, np.float32), np.ones(width, np.float32)
    own = _own_features(items)
    if isinstance(own, np.ndarray) and len(own):
        continuous = ((own != 0) & (np.abs(own) != 1)).any(axis=0)
        values = own[:, continuous]
        mean[continuous] = values.mean(axis=0, dtype=np.float64)
        spread = values.std(axis=0, dtype=np.float64)
        scale[continuous] = np.where(spread > 1e-6 * np.abs(mean[continuous]), spread, 1)
    scaler = {"mean": mean, "scale": scale}
    return scaler | {"extent": np.array(_extents(scaler, own).max(initial=1), np.float32)}


def outlying_share(scaler: Params, items: Items) -> float:
    """The share of the items' nodes with a feature far beyond any that the scaler was fitted on.

    A column that stayed near zero may just have waited for its class, so it is allowed the spread
    of the widest one.
    """
    mean, scale = scaler["mean"], scaler["scale"]
    allowed = np.where(np.abs(mean) < scale, np.max(scale, initial=0), scale)
    extents = _extents(scaler | {"scale": allowed}, _own_features(items))
    return float(np.mean(extents > FAR * scaler["extent"])) if len(extents) else 0.0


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


def _own_features(items: Items) -> Features:
    nodes = items.graphs.nodes_of(items.index) if items.are_graphs else items.index
    return items.graphs.features[nodes]


def _extents(scaler: Params, features: Features) -> np.ndarray:
    if isinstance(features, np.ndarray):
        return np.abs(_scaled(scaler, features)).max(axis=1, initial=0)
    return abs(features).max(axis=1).toarray().ravel()


def _scaled(scaler: Params, features: Any) -> Any:
    if not hasattr(features, "ndim"):
        return features
    return (features - scaler["mean"]) / scaler["scale"]
