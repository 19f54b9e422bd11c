"""Backbones from flax modules, of linen or of NNX."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import flax.linen as nn
import jax

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.batching import example_graph
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.models.backbones.custom import Backbone
from ugcl_jax.models.checks import check_signature, described

TRAINING_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}
"""Arguments or fields of a module that are set for it, with their values in training."""

NO_STATISTICS = (
    "batch statistics would count padding and drift from task to task, so use LayerNorm in place "
    "of BatchNorm"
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
                f"the function should build an NNX module, but gave {described(built)}"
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
