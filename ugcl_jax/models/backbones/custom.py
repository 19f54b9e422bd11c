"""A user's own backbone, and the classifier that the library builds around it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.batching import example_graph
from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.padded import GraphsTuple, Plan, adjacency, dense_nodes, node_mask
from ugcl_jax.graphs.sparse import entry_dots
from ugcl_jax.models.backbones.classifier import Classifier
from ugcl_jax.models.checks import blamed, check_arrays, check_signature, checked_shape, described
from ugcl_jax.models.params import Params, glorot
from ugcl_jax.models.readouts.head import Outputs, empty_head, pooling_shapes


@dataclass(frozen=True, eq=False)
class Backbone:
    """Pure functions from a padded GraphsTuple, with dense features, to (N, H) node states.

    The library adds pooling and the growing head. `from_flax` makes one of a flax module.

    Attributes:
        init: `init(key, graph)` gives a pytree of float arrays, for graphs like the example.
        apply: `apply(params, graph)` gives the states. No graph's may depend on another's.
        hops: how far a state depends on neighbours. One large graph is sampled to this depth.
        train_apply: `train_apply(params, graph, key)` replaces `apply` in training steps.
        attention: `attention(params, graph)` gives (E, heads) scores, for `twp`. The default is
            the mean of h_v tanh(h_u) over the units of the last states.
        standardise: scale continuous input columns by the first task's mean and deviation.
    """

    init: Callable[[jax.Array, GraphsTuple], Any]
    apply: Callable[[Any, GraphsTuple], jax.Array]
    hops: int
    _: KW_ONLY
    train_apply: Callable[[Any, GraphsTuple, jax.Array], jax.Array] | None = None
    attention: Callable[[Any, GraphsTuple], jax.Array] | None = None
    standardise: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.hops, Integral) or self.hops < 0:
            raise InputError(
                f"hops is {self.hops!r}, but should be the number of rounds of message passing"
            )
        check_signature("a backbone's init", self.init, "key, graph")
        check_signature("a backbone's apply", self.apply, "params, graph")
        if self.train_apply is not None:
            check_signature("a backbone's train_apply", self.train_apply, "params, graph, key")
        if self.attention is not None:
            check_signature("a backbone's attention", self.attention, "params, graph")


@dataclass(frozen=True)
class BackboneClassifier(Classifier):
    """A `Backbone`, whose parameters are the body's `backbone`, with pooling and a head."""

    backbone: Backbone
    classifies_graphs: bool
    dropout_key: Any = field(default=None, compare=False)

    @property
    def hops(self) -> int:
        return int(self.backbone.hops)

    @property
    def reads_edge_features(self) -> bool:
        return True

    @property
    def standardises(self) -> bool:
        return self.backbone.standardise

    def init(self, key: jax.Array, features: Any) -> Params:
        graph = jax.tree.map(jnp.asarray, example_graph(features))
        own_key, pooling_key = jax.random.split(key)
        with blamed("the backbone", f"initialise itself from {_described(graph)}"):
            own = self.backbone.init(own_key, graph)
        check_arrays("a backbone's init", own)
        width = jax.eval_shape(self._states, own, graph).shape[1]
        if not isinstance(key, jax.core.Tracer) and not _stays_finite(self, own, graph, key):
            raise InputError(
                "the backbone should give finite states and gradients on padding nodes, whose "
                "features are zero and which may have no edge; guard divisions, roots and maxima"
            )
        body = {"backbone": own} | glorot(pooling_key, pooling_shapes(width))
        params = {"body": body, "head": empty_head(width)}
        jax.eval_shape(self.attention, params, graph)
        return params

    def training(self, key: jax.Array, rate: Any = None) -> Self:
        return replace(self, dropout_key=key)

    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        items: jax.Array | None = None,
        plan: Plan | None = None,
    ) -> Outputs:
        nodes = self._states(params["body"]["backbone"], graph)
        return self._outputs(params, graph, nodes, items, plan)

    def attention(self, params: Params, graph: GraphsTuple, plan: Plan | None = None) -> jax.Array:
        own, count = params["body"]["backbone"], len(graph.senders)
        if self.backbone.attention is None:
            states = self._states(own, graph)
            scores = entry_dots(adjacency(graph, plan), states, jnp.tanh(states))
            return scores[:, None] / states.shape[1]
        demand = "a backbone's attention", f"give (E, heads) scores, here with E = {count}"
        with blamed(*demand):
            scores = self.backbone.attention(own, dense_nodes(graph))
        return checked_shape(*demand, lambda shape: shape[:-1] == (count,), scores)

    def _states(self, own: Any, graph: GraphsTuple) -> jax.Array:
        graph = dense_nodes(graph)
        demand = "the backbone", f"give (N, H) node states for {_described(graph)}"
        with blamed(*demand):
            if self.dropout_key is None or self.backbone.train_apply is None:
                states = self.backbone.apply(own, graph)
            else:
                states = self.backbone.train_apply(own, graph, self.dropout_key)
        checked_shape(*demand, lambda shape: shape[:-1] == graph.nodes.shape[:1], states)
        return states.astype(jnp.float32)


@partial(quick_jit, static_argnums=0)
def _stays_finite(network: BackboneClassifier, own: Any, graph: GraphsTuple, key: Any) -> Any:
    """Whether a training step on an example, whose real nodes get ordinary features, is finite."""
    real = node_mask(graph)[:, None]
    features = real * jax.random.uniform(key, graph.nodes.shape, minval=0.5)
    graph = graph._replace(nodes=features)
    states, pull_back = jax.vjp(lambda own: network.training(key)._states(own, graph), own)
    leaves = jax.tree.leaves((states, pull_back(real * jnp.ones_like(states))))
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()


def as_classifier(network: Any, classifies_graphs: bool) -> Classifier:
    """What a user gave as a network, ready to be trained on graphs or on nodes."""
    if isinstance(network, Classifier):
        if network.classifies_graphs != classifies_graphs:
            raise InputError(
                f"the scenario needs a network with classifies_graphs={classifies_graphs}"
            )
        return network
    if isinstance(network, Backbone):
        return BackboneClassifier(network, classifies_graphs)
    raise InputError(
        f"the network should be a Network or a Backbone, but is {described(network)}; wrap a flax "
        "module with from_flax(module, hops=K), and functions with Backbone(init, apply, hops)"
    )


def _described(graph: GraphsTuple) -> str:
    edges = jax.tree.map(jnp.shape, graph.edges)
    return f"a GraphsTuple with nodes {graph.nodes.shape} and edges {edges}"
