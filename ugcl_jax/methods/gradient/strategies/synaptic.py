"""Synaptic intelligence (Zenke, Poole and Ganguli, 2017). It needs only public names."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.settings import Settings
from ugcl_jax.training.hooks import Hook, Step, TaskEnd

Held = dict[str, Any]


def si(settings: Settings) -> Strategy:
    """The loss gains penalty * importance * (theta - anchor)^2, with the last task's end as anchor.

    A task adds max(path, 0) / (its change of theta ^ 2 + damping) to the importance, where the path
    is the sum over its steps of -gradient * step: what each parameter did to lower the loss.
    """
    hyper = {"penalty": settings.penalty or 0, "damping": settings.damping}
    return Strategy(
        hooks=(Hook("si", _start, None, _update, _end_task, hyper=hyper, logs=("penalty",)),)
    )


def _start(params: Any) -> Held:
    """`gradient` and `before` are those of the latest step, whose size only the next one sees."""
    zeros = jax.tree.map(lambda leaf: 0 * leaf, params)
    return {
        "importance": zeros,
        "anchor": params,
        "path": zeros,
        "gradient": zeros,
        "before": params,
    }


def _path(held: Held, params: Any) -> Any:
    steps = optax.tree.sub(params, held["before"])
    return optax.tree.sub(held["path"], optax.tree.mul(held["gradient"], steps))


def _update(gradient: Any, held: Held, step: Step) -> tuple[Any, Held, Any]:
    shifts, penalty = optax.tree.sub(step.params, held["anchor"]), step.hyper["penalty"]
    pulls = optax.tree.mul(held["importance"], shifts)
    held = held | {"path": _path(held, step.params), "gradient": gradient, "before": step.params}
    logs = [penalty * optax.tree.vdot(pulls, shifts)]
    return optax.tree.add_scale(gradient, 2 * penalty, pulls), held, logs


def _end_task(held: Held, end: TaskEnd) -> Held:
    def added(old: jax.Array, path: jax.Array, now: jax.Array, anchor: jax.Array) -> jax.Array:
        # A negative importance would push a parameter away without bound.
        return old + jnp.maximum(path, 0) / (jnp.square(now - anchor) + end.hyper["damping"])

    parts = held["importance"], _path(held, end.params), end.params, held["anchor"]
    return _start(end.params) | {"importance": jax.tree.map(added, *parts)}
