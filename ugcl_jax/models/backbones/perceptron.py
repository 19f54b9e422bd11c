"""The trained readouts of *Continual Learning with Graph Reservoirs*."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from ugcl_jax.graphs.padded import GraphsTuple, Plan, float_type
from ugcl_jax.models.backbones.classifier import Classifier
from ugcl_jax.models.params import Params, dense, dense_shapes, glorot
from ugcl_jax.models.readouts.head import Outputs, empty_head, known_classes


@dataclass(frozen=True)
class Perceptron(Classifier):
    """Classifies each row of features on its own, such as an encoder's vectors.

    Attributes:
        hidden: the ReLU units of its one hidden layer; None for a linear readout.
    """

    hidden: int | None = None
    classifies_graphs: ClassVar[bool] = False  # type: ignore[misc]

    @property
    def hops(self) -> int:
        return 0

    def init(self, key: jax.Array, features: int) -> Params:
        body = {} if self.hidden is None else glorot(key, dense_shapes(features, self.hidden))
        return {"body": body, "head": empty_head(self.hidden or features)}

    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        items: jax.Array | None = None,
        plan: Plan | None = None,
    ) -> Outputs:
        outputs = self.of_rows(params, graph.nodes)
        return outputs._replace(logits=self._of_items(outputs.logits, items))

    def of_rows(self, params: Params, rows: jax.Array) -> Outputs:
        """Outputs for (K, D) `rows`. Jittable."""
        states = jax.nn.relu(dense(params["body"], rows)) if params["body"] else rows
        return Outputs(states, None, dense(params["head"], states), known_classes(params))

    def attention(self, params: Params, graph: GraphsTuple, plan: Plan | None = None) -> jax.Array:
        return jnp.zeros((len(graph.senders), 1), float_type(graph))
