"""The trained model of *Universal Graph Continual Learning*, as a pure init and apply pair."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import numpy as np

from ugcl_jax.graphs.padded import GraphsTuple, Plan, adjacency, project, row_sums
from ugcl_jax.graphs.pooling import weighted_sum_and_max_pool
from ugcl_jax.graphs.sparse import SparseMatrix
from ugcl_jax.models.backbones.layers import LAYERS, edge_attention, gcn_of_projection, receivers

Params: TypeAlias = dict[str, Any]

LEAST_CAPACITY = 32


class Outputs(NamedTuple):
    """What a network makes of a batch, in the same form in every scenario.

    Attributes:
        nodes: (N, H) the last layer's states.
        pooled: (G, H) graph embeddings; None where a plan's blocks left nodes out.
        logits: (K, C) for each item. C is the head's capacity.
        known: (C,) true for the classes seen so far. The other logits mean nothing.
    """

    nodes: Any
    pooled: Any
    logits: Any
    known: Any


class _Body(nn.Module):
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
        self.gate = nn.Dense(1)
        self.embedding = nn.Dense(self.width)

    def convolve(
        self,
        number: int,
        block: SparseMatrix,
        states: jax.Array,
        degrees: jax.Array,
        first: int | jax.Array = 0,
    ) -> jax.Array:
        updated = self.layers[number](block, states, degrees, first)
        is_residual = number > 0 or self.first_residual
        return updated + receivers(states, block, first) if is_residual else updated

    def attention(self, graph: GraphsTuple, plan: Plan | None) -> jax.Array:
        links, middle = adjacency(graph, plan), (self.depth - 1) // 2
        states = project(graph.nodes, self.input_kernel) + self.input_bias
        for number in range(middle):
            states = self.convolve(number, links, states, row_sums(links))
        return edge_attention(self.variables["params"][f"layers_{middle}"], links, states)

    def __call__(self, graph: GraphsTuple, plan: Plan | None) -> tuple[jax.Array, jax.Array | None]:
        whole = adjacency(graph, plan)
        blocks = () if plan is None else plan.blocks
        degrees = row_sums(whole)
        entry = self.input_kernel, self.input_bias
        states = project(graph.nodes, entry[0]) + entry[1]
        is_narrow = not isinstance(graph.nodes, SparseMatrix) and self.features <= 2 * self.width
        folds = plan is not None and is_narrow and self.layer == "gcn" and not self.first_residual
        for number, block in enumerate(blocks or [whole] * self.depth):
            if number == 0 and folds:
                layer = self.variables["params"]["layers_0"]
                states = gcn_of_projection(layer, *entry, block, graph.nodes, degrees)
            else:
                states = self.convolve(number, block, states, degrees[: len(states)])
        if blocks:
            return states, None
        pooled = weighted_sum_and_max_pool(graph, states, self.gate(states), plan)
        return states, self.embedding(pooled)


@dataclass(frozen=True)
class Network:
    """A linear input layer, `depth` graph layers, pooling and an output layer that grows.

    Every graph layer but the first has a residual connection. A graph's embedding is
    weighted-sum-and-max pooling followed by a linear layer.

    Attributes:
        classifies_graphs: the items are graphs, not nodes. For nodes, no task loss reaches the
            pooling head, so it could absorb the global structure loss: it stays as it was drawn.
        layer: "gcn", "gat" or "gin".
        first_residual: unlike the paper, give the first layer a residual too, so that a node's
            own features reach the output unmixed with its neighbours'.
    """

    classifies_graphs: bool = True
    width: int = 64
    depth: int = 3
    layer: str = "gcn"
    first_residual: bool = False

    def init(self, key: jax.Array, features: int) -> Params:
        """Parameters for `features` input columns and no class yet; see `with_classes`.

        Matrices are Glorot-uniform. They are drawn on the host, since compiling a sampler for
        each would take longer than training a small task.
        """
        rng = host_generator(key)

        def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            if leaf.ndim < 2:
                return np.full(leaf.shape, path[-1].key == "scale", np.float32)
            return glorot(rng, leaf.shape)

        one = np.ones(1, np.int32)
        graph = GraphsTuple(
            np.zeros((1, features), np.float32), None, one - 1, one - 1, None, one, one
        )
        shapes = jax.eval_shape(self._body(features).init, key, graph, None)["params"]
        return {"body": jax.tree.map_with_path(draw, shapes), "head": empty_head(self.width)}

    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        items: jax.Array | None = None,
        plan: Plan | None = None,
    ) -> Outputs:
        """Outputs for (K,) `items`; by default for every graph or node, padding too. Jittable."""
        nodes, pooled = self._run(params, "__call__", graph, plan)
        states = pooled if self.classifies_graphs else nodes
        logits = apply_head(params["head"], states if items is None else states[items])
        return Outputs(nodes, pooled, logits, params["head"]["known"] > 0)

    def convolve(self, params: Params, number: int, *arguments: Any) -> jax.Array:
        """One graph layer with its residual, on the arguments that `layers` describes."""
        return self._run(params, "convolve", number, *arguments)

    def attention(self, params: Params, graph: GraphsTuple, plan: Plan | None = None) -> jax.Array:
        """(E, heads) the middle layer's `edge_attention`. Jittable."""
        return self._run(params, "attention", graph, plan)

    def decays(self, params: Params) -> Params:
        """True for each parameter that weight decay applies to: the matrices that train."""

        def applies(path: tuple[Any, ...], value: jax.Array) -> bool:
            return value.ndim > 1 and path[1].key not in self._frozen

        return jax.tree.map_with_path(applies, params)

    @property
    def _frozen(self) -> tuple[str, ...]:
        return () if self.classifies_graphs else ("gate", "embedding")

    def _run(self, params: Params, name: str, *arguments: Any) -> Any:
        body = params["body"]
        body = body | {key: jax.lax.stop_gradient(body[key]) for key in self._frozen}
        module = self._body(len(body["input_kernel"]))
        return module.apply({"params": body}, *arguments, method=name)

    def _body(self, features: int) -> _Body:
        return _Body(features, self.width, self.depth, self.layer, self.first_residual)


def host_generator(key: jax.Array) -> np.random.Generator:
    """NumPy draws that a JAX key determines, the same on every backend."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def glorot(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A Glorot-uniform draw, for a matrix in the last two axes."""
    limit = np.sqrt(6 / sum(shape[-2:]))
    return rng.uniform(-limit, limit, shape).astype(np.float32)


def empty_head(width: int) -> Params:
    """An output layer with no class. `known` marks its used slots and gets no gradient."""
    shapes = {"kernel": (width, 0), "bias": (0,), "known": (0,)}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def apply_head(head: Params, states: jax.Array) -> jax.Array:
    """(K, C) logits of (K, H) states."""
    return states @ head["kernel"] + head["bias"]


def with_classes(params: Params, count: int) -> Params:
    """`params` with an output layer for `count` classes; new units start at zero.

    Its capacity is a power of two, so that new classes rarely change a shape and recompile.
    """
    capacity = max(LEAST_CAPACITY, 1 << (count - 1).bit_length())
    kernel, bias = (np.asarray(params["head"][key]) for key in ("kernel", "bias"))
    head = {
        "kernel": np.pad(kernel, ((0, 0), (0, capacity - len(bias)))),
        "bias": np.pad(bias, (0, capacity - len(bias))),
        "known": (np.arange(capacity) < count).astype(np.float32),
    }
    return params | {"head": head}
