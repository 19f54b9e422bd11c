"""A user's own backbone, from functions or flax, and the classifier built around it."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.batching import example_graph
from ugcl_jax.graphs.padded import GraphsTuple, Plan, adjacency, dense_nodes, node_mask
from ugcl_jax.graphs.sparse import entry_dots
from ugcl_jax.models.checks import blame, check_arrays, check_shape, check_signature, describe_value
from ugcl_jax.models.classifier import Classifier, Outputs, empty_head, pooling_shapes
from ugcl_jax.models.params import Params, glorot
from ugcl_jax.runtime import quick_jit

TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}
"""Arguments or fields of a module that are set for it, with their values in training."""

NO_STATISTICS = (
    "batch statistics would count padding and drift from task to task, so use LayerNorm in place "
    "of BatchNorm"
)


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
        backbone_key, pooling_key = jax.random.split(key)
        with blame("the backbone", f"initialise itself from {_describe_graph(graph)}"):
            weights = self.backbone.init(backbone_key, graph)
        check_arrays("a backbone's init", weights)
        width = jax.eval_shape(self._states, weights, graph).shape[1]
        if not isinstance(key, jax.core.Tracer) and not _stays_finite(self, weights, graph, key):
            raise InputError(
                "the backbone should give finite states and gradients on padding nodes, whose "
                "features are zero and which may have no edge; guard divisions, roots and maxima"
            )
        body = {"backbone": weights} | glorot(pooling_key, pooling_shapes(width))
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
        weights, count = params["body"]["backbone"], len(graph.senders)
        if self.backbone.attention is None:
            states = self._states(weights, graph)
            scores = entry_dots(adjacency(graph, plan), states, jnp.tanh(states))
            return scores[:, None] / states.shape[1]
        demand = "a backbone's attention", f"give (E, heads) scores, here with E = {count}"
        with blame(*demand):
            scores = self.backbone.attention(weights, dense_nodes(graph))
        return check_shape(*demand, lambda shape: shape[:-1] == (count,), scores)

    def _states(self, weights: Any, graph: GraphsTuple) -> jax.Array:
        graph = dense_nodes(graph)
        demand = "the backbone", f"give (N, H) node states for {_describe_graph(graph)}"
        with blame(*demand):
            if self.dropout_key is None or self.backbone.train_apply is None:
                states = self.backbone.apply(weights, graph)
            else:
                states = self.backbone.train_apply(weights, graph, self.dropout_key)
        check_shape(*demand, lambda shape: shape[:-1] == graph.nodes.shape[:1], states)
        return states.astype(jnp.float32)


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
        f"the network should be a Network or a Backbone, but is {describe_value(network)}; "
        "wrap a flax module with from_flax(module, hops=K), and functions with "
        "Backbone(init, apply, hops)"
    )


def from_flax(module: Any, hops: int, *, standardise: bool = True) -> Backbone:
    """A backbone from a module that maps a padded GraphsTuple to (N, H) node states.

    It may also return a GraphsTuple that has them as its nodes. Dropout acts in training steps
    only: an argument or a linen field named `train`, `training`, `is_training` or `deterministic`
    is set, and so are an NNX module's mode and any argument `rngs`.

    Args:
        module: a linen module; an NNX module, whose weights every seed then starts from; or a
            function `(graph, rngs)` that builds an NNX module for graphs like that example.
        hops: its rounds of message passing.
        standardise: as in `Backbone`.
    """
    if isinstance(module, type):
        raise InputError(
            f"from_flax takes a module and not its class; write {module.__name__}(...)"
        )
    if isinstance(module, nn.Module):
        init, apply = partial(_linen_init, module), partial(_linen_apply, module)
    else:
        build = _nnx_builder(module)
        init, apply = partial(_nnx_init, build), partial(_nnx_apply, build)
    return Backbone(init, apply, hops, train_apply=apply, standardise=standardise)


@partial(quick_jit, static_argnums=0)
def _stays_finite(network: BackboneClassifier, weights: Any, graph: GraphsTuple, key: Any) -> Any:
    """Whether a training step on an example, whose real nodes get ordinary features, is finite."""
    real = node_mask(graph)[:, None]
    features = real * jax.random.uniform(key, graph.nodes.shape, minval=0.5)
    graph = graph._replace(nodes=features)
    states, pull_back = jax.vjp(
        lambda weights: network.training(key)._states(weights, graph), weights
    )
    leaves = jax.tree.leaves((states, pull_back(real * jnp.ones_like(states))))
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()


def _describe_graph(graph: GraphsTuple) -> str:
    edges = jax.tree.map(jnp.shape, graph.edges)
    return f"a GraphsTuple with nodes {graph.nodes.shape} and edges {edges}"


def _linen_init(module: nn.Module, key: jax.Array, graph: GraphsTuple) -> Any:
    module = _in_mode(module, trains=False)
    variables = jax.jit(partial(module.init, **_flags(module, False)))(key, example_graph(graph))
    if others := sorted(variables.keys() - {"params"}):
        hint = NO_STATISTICS if "batch_stats" in others else "make them parameters or constants"
        raise InputError(f"the module should have only params, but has {', '.join(others)}; {hint}")
    return variables.get("params", {})


def _linen_apply(module: nn.Module, params: Any, graph: GraphsTuple, key: Any = None) -> Any:
    # Linen serves any stream that is not given, such as "dropout", from this one.
    rngs = {} if key is None else {"params": key}
    module, flags = _in_mode(module, key is not None), _flags(module, key is not None)
    return _nodes(module.apply({"params": params}, graph, rngs=rngs, **flags))


def _in_mode(module: nn.Module, trains: bool) -> nn.Module:
    # A field and an argument of one name may not both be set.
    names = {field.name for field in fields(module)} - _flags(module, trains).keys()
    flags: dict[str, Any] = {k: v == trains for k, v in TRAINING_FLAGS.items() if k in names}
    return module.clone(**flags)


def _nnx_builder(module: Any) -> Callable[[GraphsTuple, Any], Any]:
    from flax import nnx  # Slow to import, and it does not import beside every version of JAX.

    if isinstance(module, nnx.Module):
        # A copy, so that what the user does to the module later changes no learner.
        parts = nnx.split(nnx.clone(module))
        return lambda graph, rngs: nnx.merge(*parts, copy=True)
    check_signature("what from_flax takes, if it is no flax module,", module, "graph, rngs")

    def build(graph: GraphsTuple, rngs: Any) -> Any:
        built = module(graph, rngs)
        if not isinstance(built, nnx.Module):
            raise InputError(
                f"the function should build an NNX module, but gave {describe_value(built)}"
            )
        # Only parameters are kept, so anything else would be drawn anew in each call.
        others = nnx.state(built, nnx.Not((nnx.Param, nnx.RngState, nnx.BatchStat)))
        for path, _ in nnx.to_flat_state(others):
            raise InputError(
                f"a module that a function builds should hold only nnx.Param, but has "
                f"{'.'.join(map(str, path))}; give from_flax the module itself"
            )
        return built

    return build


def _nnx_init(build: Callable[[GraphsTuple, Any], Any], key: jax.Array, graph: GraphsTuple) -> Any:
    from flax import nnx

    module = build(example_graph(graph), nnx.Rngs(key))
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


def _nnx_apply(
    build: Callable[[GraphsTuple, Any], Any], params: Any, graph: GraphsTuple, key: Any = None
) -> Any:
    from flax import nnx

    module = build(graph, nnx.Rngs(0))
    nnx.update(module, params)
    arguments = _flags(module, key is not None)
    if key is None:
        module.eval()
    elif jax.tree.leaves(nnx.state(module, nnx.BatchStat)):
        raise InputError(f"a module that trains should have no BatchStat; {NO_STATISTICS}")
    else:
        module.train()
        streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream))
        nnx.reseed(module, policy="match_shape", **{stream.key.tag: key for stream in streams})
    if "rngs" in inspect.signature(module.__call__).parameters:
        arguments["rngs"] = nnx.Rngs(0 if key is None else key)
    return _nodes(module(graph, **arguments))


def _flags(module: Any, trains: bool) -> dict[str, Any]:
    taken = inspect.signature(module.__call__).parameters
    return {name: value == trains for name, value in TRAINING_FLAGS.items() if name in taken}


def _nodes(result: Any) -> Any:
    return result.nodes if isinstance(result, GraphsTuple) else result
