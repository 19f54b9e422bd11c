"""EWC, MAS and TWP: a quadratic penalty holds important parameters near their old values.

The penalties of all old tasks, sum over s of I_s (theta - theta_s)^2, equal I (theta - anchor)^2 up
to a constant, where I is the sum of the I_s and the anchor is their weighted mean of the theta_s.
So neither the state nor a step grows with the number of tasks.
"""

from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.devices import over_shards
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.methods.gradient.branches import Stage
from ugcl_jax.methods.gradient.layout import ParameterLayout
from ugcl_jax.methods.gradient.step import Step, batch_of
from ugcl_jax.methods.gradient.strategies import importance
from ugcl_jax.methods.gradient.strategies.importance import Measure, mean_importance
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.gradient.training import Transform
from ugcl_jax.methods.settings import PenaltySettings, Settings
from ugcl_jax.models.params import Params

Weights: TypeAlias = dict[Measure, float]


def ewc(settings: PenaltySettings) -> Strategy:
    """Elastic weight consolidation (Kirkpatrick et al., 2017): I_s = penalty / 2 * Fisher."""
    weights: Weights = {importance.fisher: 0.5}
    return Strategy(transform=_anchored, consolidate=partial(_consolidate, settings, weights))


def mas(settings: PenaltySettings) -> Strategy:
    """Memory aware synapses (Aljundi et al., 2018), whose anchor is the latest parameters."""
    weights: Weights = {importance.output_sensitivity: 1.0}
    return Strategy(
        transform=_anchored, consolidate=partial(_consolidate, settings, weights, latest=True)
    )


def twp(settings: Settings) -> Strategy:
    """Topology-aware weight preserving (Liu et al., 2021).

    I_s = penalty * J, with J = loss sensitivity + topology_weight * topology sensitivity. Every
    task's loss also has sparsity * ||J||_1 on the batch, which leaves room for later tasks.
    """
    weights: Weights = {
        importance.loss_sensitivity: 1.0,
        importance.topology_sensitivity: settings.topology_weight,
    }

    def transform(stage: Stage) -> Transform:
        aux = (
            _importance_and_anchor(stage),
            np.float32(settings.topology_weight),
            np.float32(settings.sparsity),
        )
        return Transform(_pull_back_and_thin, aux, ("penalty", "sparsity"))

    return Strategy(transform=transform, consolidate=partial(_consolidate, settings, weights))


def _consolidate(
    settings: PenaltySettings, weights: Weights, stage: Stage, latest: bool = False
) -> dict[str, Any]:
    layout, (old, anchor) = ParameterLayout.of(stage.params), _importance_and_anchor(stage)
    added = np.zeros_like(old)
    for measure, weight in weights.items():
        mean = mean_importance(measure, stage, settings.importance_samples)
        added += (settings.penalty or 0) * weight * layout.flatten(mean)
    total, flat = old + added, layout.flatten(stage.params)
    if not latest:
        flat += (anchor - flat) * old / np.where(total > 0, total, 1)
    return {"importance": layout.unflatten(total), "anchor": layout.unflatten(flat)}


def _importance_and_anchor(stage: Stage) -> tuple[np.ndarray, ...]:
    """The flat importance and anchor so far, with zeros for the units that have joined since."""

    def grown(new: np.ndarray, old: np.ndarray | None = None) -> np.ndarray:
        if old is None:
            return np.zeros_like(new)
        return np.pad(old, [(0, n - o) for n, o in zip(new.shape, old.shape, strict=True)] or 0)

    extras, layout = stage.state.extras, ParameterLayout.of(stage.params)
    trees = ([extras[key]] if extras else [] for key in ("importance", "anchor"))
    return tuple(layout.flatten(jax.tree.map(grown, stage.params, *old)) for old in trees)


def _anchored(stage: Stage) -> Transform | None:
    return (
        Transform(_pull_back, _importance_and_anchor(stage), ("penalty",))
        if stage.state.extras
        else None
    )


def _pull_back(gradient: jax.Array, step: Step, aux: Any) -> tuple[jax.Array, jax.Array]:
    weights, anchor = aux
    pull = weights * (step.flat - anchor)
    return gradient + 2 * pull, jnp.sum(pull * (step.flat - anchor))[None]


def _pull_back_and_thin(gradient: jax.Array, step: Step, aux: Any) -> tuple[jax.Array, jax.Array]:
    anchored, topology_weight, sparsity = aux
    branch, _, inputs = step.branch(0)
    shards = batch_of(inputs, step.number)[0]

    def on_shard(shared: tuple[Params, jax.Array], batch: Batch) -> jax.Array:
        measures = importance.loss_sensitivity, importance.topology_sensitivity
        trees = (measure(branch.network, branch.unit, shared[0], batch) for measure in measures)
        by_loss, by_topology = (sum(map(jnp.sum, jax.tree.leaves(tree))) for tree in trees)
        return jnp.reshape(by_loss + shared[1] * by_topology, 1)

    def size(flat: jax.Array) -> jax.Array:
        shared = branch.layout.unflatten(flat), topology_weight
        return over_shards(on_shard, branch.mesh, shared, shards).mean()

    value, thinning = jax.value_and_grad(size)(step.flat)
    gradient, penalty = _pull_back(gradient + sparsity * thinning, step, anchored)
    return gradient, jnp.append(penalty, value)
