"""The trained model of *Universal Graph Continual Learning*, as a pure init and apply pair."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import flax.linen as nn
import jax

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.batching import example_graph
from ugcl_jax.graphs.padded import GraphsTuple, Plan, adjacency, edge_features, project, row_sums
from ugcl_jax.graphs.sparse import SparseMatrix
from ugcl_jax.models.backbones.classifier import Classifier, Dropout
from ugcl_jax.models.backbones.layers import LAYERS, edge_attention, gcn_of_projection, receivers
from ugcl_jax.models.params import Params, glorot
from ugcl_jax.models.readouts.head import Outputs, empty_head, pooling_shapes


class _MessagePassing(nn.Module):
    features: int
    width: int
    depth: int
    layer: str
    first_residual: bool

    def setup(self) -> None:
        shape = self.features, self.width
        self.input_kernel = self.param("input_kernel", nn.initializers.zeros, shape)
        self.input_bias = self.param("input_bias", nn.initializers.zeros, (self.width,))
        self.layers = [LAYERS[self.layer]() for _ in range(self.depth)]

    def convolve(
        self,
        number: int,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array = 0,
        edges: jax.Array | None = None,
        dropout: Dropout | None = None,
    ) -> jax.Array:
        inputs = states if dropout is None else dropout.apply(number, states)
        updated = self.layers[number](block, inputs, degrees, first, edges)
        # With residuals, SGC's filter S^K would become another one, (I + S)^K.
        is_residual = self.layer != "sgc" and (number > 0 or self.first_residual)
        return updated + receivers(states, block, first) if is_residual else updated

    def attention(self, graph: GraphsTuple, plan: Plan | None) -> jax.Array:
        links, middle = adjacency(graph, plan), (self.depth - 1) // 2
        states = project(graph.nodes, self.input_kernel) + self.input_bias
        for number in range(middle):
            states = self.convolve(number, links, states, row_sums(links), 0, edge_features(graph))
        return edge_attention(self.variables["params"].get(f"layers_{middle}", {}), links, states)

    def __call__(
        self, graph: GraphsTuple, plan: Plan | None, dropout: Dropout | None = None
    ) -> jax.Array:
        whole, edges = adjacency(graph, plan), edge_features(graph)
        blocks = () if plan is None else plan.blocks
        degrees = row_sums(whole)
        entry = self.input_kernel, self.input_bias
        states = project(graph.nodes, entry[0]) + entry[1]
        is_narrow = not isinstance(graph.nodes, SparseMatrix) and self.features <= 2 * self.width
        folds = plan is not None and is_narrow and self.layer == "gcn" and not self.first_residual
        for number, block in enumerate(blocks or [whole] * self.depth):
            if number == 0 and folds and dropout is None:
                layer = self.variables["params"]["layers_0"]
                states = gcn_of_projection(layer, *entry, block, graph.nodes, degrees)
            else:
                degrees = degrees[: len(states)]
                states = self.convolve(number, block, states, degrees, 0, edges, dropout)
        return states


@dataclass(frozen=True)
class Network(Classifier):
    """A linear input layer, `depth` graph layers, pooling and an output layer that grows.

    Every graph layer but the first has a residual connection; "sgc" has none. A graph's embedding
    is weighted-sum-and-max pooling followed by a linear layer.

    Attributes:
        classifies_graphs: the items are graphs, not nodes. For nodes, the pooling stays as drawn.
        layer: "gcn", "sgc", "sage", "gat", "gin", or "gine", which reads edge features.
        first_residual: unlike the paper, give the first layer a residual too, so that a node's
            own features reach the output unmixed with its neighbours'.
        dropout: in training steps, the share of the inputs of each graph layer and of the output
            layer that is zeroed. Residual connections pass it by.

    Internal:
        in_step: the dropout of the training step that it is within.
    """

    classifies_graphs: bool = True
    width: int = 64
    depth: int = 3
    layer: str = "gcn"
    first_residual: bool = False
    dropout: float = 0.0
    in_step: Any = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.layer not in LAYERS:
            raise InputError(f"layer is {self.layer!r}, but should be one of {', '.join(LAYERS)}")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout is {self.dropout}, but should be at least 0 and below 1")

    @property
    def hops(self) -> int:
        return self.depth

    @property
    def reads_edge_features(self) -> bool:
        return self.layer == "gine"

    @property
    def is_layerwise(self) -> bool:
        return True

    def init(self, key: jax.Array, features: int | GraphsTuple) -> Params:
        """Glorot-uniform parameters, for no class yet; see `with_classes`. Jittable.

        Args:
            key: gives the same values with and without `jit` and `vmap`.
            features: the number of input columns, or an example graph, which also tells "gine"
                the number of edge features.
        """
        graph = example_graph(features)
        module = self._module(graph.nodes.shape[1])
        shapes = jax.eval_shape(module.init, key, graph, None)["params"]
        body = glorot(key, shapes | pooling_shapes(self.width))
        return {"body": body, "head": empty_head(self.width)}

    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        items: jax.Array | None = None,
        plan: Plan | None = None,
    ) -> Outputs:
        """Outputs for (K,) `items`; by default for every graph or node, padding too. Jittable.

        An item beyond the graphs, or the nodes, is an error. If it is traced, its logits are NaN.
        """
        nodes = self._run(params, "__call__", graph, plan, self.in_step)
        return self._outputs(params, graph, nodes, items, plan, self.in_step)

    def training(self, key: jax.Array, rate: Any = None) -> Self:
        if not self.dropout:
            return self
        return replace(self, in_step=Dropout(key, self.dropout if rate is None else rate))

    def convolve(self, params: Params, number: int, *arguments: Any) -> jax.Array:
        """One graph layer with its residual: a step of `apply`, for scoring a large graph."""
        return self._run(params, "convolve", number, *arguments)

    def attention(self, params: Params, graph: GraphsTuple, plan: Plan | None = None) -> jax.Array:
        """(E, heads) the middle layer's attention on each edge, which `twp` protects. Jittable."""
        return self._run(params, "attention", graph, plan)

    def _run(self, params: Params, name: str, *arguments: Any) -> Any:
        module = self._module(len(params["body"]["input_kernel"]))
        return module.apply({"params": params["body"]}, *arguments, method=name)

    def _module(self, features: int) -> _MessagePassing:
        return _MessagePassing(features, self.width, self.depth, self.layer, self.first_residual)
