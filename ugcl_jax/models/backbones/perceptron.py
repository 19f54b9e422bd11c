"""The trained readouts of *Continual Learning with Graph Reservoirs*."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np

from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.graphs.pooling import sum_pool
from ugcl_jax.models.backbones.network import (
    Outputs,
    Params,
    apply_head,
    empty_head,
    glorot,
    host_generator,
)


@dataclass(frozen=True)
class Perceptron:
    """Stands in for a `Network` where each graph is a single node that holds an item's vector.

    Attributes:
        hidden: the ReLU units of its one hidden layer; None for a linear readout.
    """

    hidden: int | None = None
    classifies_graphs: ClassVar[bool] = True

    def init(self, key: jax.Array, features: int) -> Params:
        """Parameters for vectors of `features` values, and no class yet."""
        if self.hidden is None:
            return {"body": {}, "head": empty_head(features)}
        kernel = glorot(host_generator(key), (features, self.hidden))
        body = {"kernel": kernel, "bias": np.zeros(self.hidden, np.float32)}
        return {"body": body, "head": empty_head(self.hidden)}

    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        items: jax.Array | None = None,
        plan: Plan | None = None,
    ) -> Outputs:
        """As `Network.apply`."""
        states, body = sum_pool(graph, graph.nodes, plan), params["body"]
        if body:
            states = jax.nn.relu(states @ body["kernel"] + body["bias"])
        logits = apply_head(params["head"], states if items is None else states[items])
        return Outputs(graph.nodes, states, logits, params["head"]["known"] > 0)

    def decays(self, params: Params) -> Params:
        """True for the matrices."""
        return jax.tree.map(lambda value: value.ndim > 1, params)
