"""What the trained methods ask of a network."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.padded import GraphsTuple, Plan
from ugcl_jax.models.params import Params, dense
from ugcl_jax.models.readouts.head import POOLING, Outputs, graph_embeddings, known_classes


class Dropout(NamedTuple):
    """The dropout of one training step. Its scalar `rate` may be traced."""

    key: jax.Array
    rate: Any

    def apply(self, place: int, values: jax.Array) -> jax.Array:
        """(N, H) `values` / (1 - rate), or zero with the chance `rate`, drawn anew by `place`."""
        draws = jax.random.uniform(jax.random.fold_in(self.key, place), values.shape, jnp.float32)
        return jnp.where(draws >= self.rate, values / (1 - self.rate), 0).astype(values.dtype)


class Classifier(ABC):
    """Node states with pooling and a head. Its parameters are a `body` and a `head`.

    It is hashable, as compiled steps are looked up by it.

    Attributes:
        classifies_graphs: the items are graphs, not nodes. For nodes, no task loss reaches the
            pooling layers, so they could absorb the global structure loss: they stay as drawn.
    """

    classifies_graphs: bool

    @property
    @abstractmethod
    def hops(self) -> int:
        """How far a node's state depends on its neighbours."""

    @property
    def reads_edge_features(self) -> bool:
        return False

    @property
    def standardises(self) -> bool:
        """Internal: whether its continuous input columns are standardised."""
        return True

    @property
    def is_layerwise(self) -> bool:
        """Whether it follows a plan's blocks, and takes all degrees from edge weights."""
        return False

    @abstractmethod
    def init(self, key: jax.Array, features: Any) -> Params:
        """Parameters for so many input columns, or for an example graph, and for no class yet."""

    @abstractmethod
    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        items: jax.Array | None = None,
        plan: Plan | None = None,
    ) -> Outputs:
        """Outputs for (K,) `items`; by default for every graph or node, padding too. Jittable."""

    @abstractmethod
    def attention(self, params: Params, graph: GraphsTuple, plan: Plan | None = None) -> jax.Array:
        """(E, heads) how much each edge's receiver heeds its sender. Jittable."""

    def training(self, key: jax.Array, rate: Any = None) -> Self:
        """Internal: itself as it is within a training step, where `key` drives any dropout.

        A scalar `rate`, which may be traced, replaces that of a `Network` that has dropout.
        """
        return self

    def trains(self, params: Params) -> Params:
        """Internal: true for each parameter that training may change."""
        return jax.tree.map_with_path(lambda path, _: path[1].key not in self._fixed, params)

    def decays(self, params: Params) -> Params:
        """True for each parameter that weight decay applies to: the matrices that train.

        Parameters are `{"body", "head"}`, where `params["head"]["known"]` records the classes.
        """
        return jax.tree.map(lambda on, value: on and value.ndim > 1, self.trains(params), params)

    @property
    def _fixed(self) -> tuple[str, ...]:
        return ("known",) if self.classifies_graphs else ("known", *POOLING)

    def _of_items(self, rows: jax.Array, items: Any) -> jax.Array:
        """`rows[items]`. An item out of range is refused or, if it is traced, gets a row of NaN."""
        if items is None:
            return rows
        if not isinstance(items, jax.core.Tracer):
            items = np.asarray(items)
            if len(beyond := items[(items >= len(rows)) | (items < -len(rows))]):
                kind, other = ("graph", "node") if self.classifies_graphs else ("node", "graph")
                raise InputError(
                    f"an item is {beyond[0]}, but the network classifies {kind}s, and was given "
                    f"{len(rows):,}, padding included; if the items are {other}s, build it with "
                    f"classifies_graphs={not self.classifies_graphs}"
                )
        return jnp.asarray(rows).at[items].get(mode="fill", fill_value=np.nan)

    def _outputs(
        self,
        params: Params,
        graph: GraphsTuple,
        nodes: jax.Array,
        items: jax.Array | None,
        plan: Plan | None,
        dropout: Dropout | None = None,
    ) -> Outputs:
        """The pooling and the head on (N, H) last states. `dropout` acts on the head's input."""
        pooled = None
        if plan is None or not plan.blocks:
            layers = {name: params["body"][name] for name in POOLING}
            layers = layers if self.classifies_graphs else jax.lax.stop_gradient(layers)
            pooled = graph_embeddings(layers, graph, nodes, plan)
        states: Any = pooled if self.classifies_graphs else nodes
        states = self._of_items(states, items)
        states = states if dropout is None else dropout.apply(self.hops, states)
        return Outputs(nodes, pooled, dense(params["head"], states), known_classes(params))
