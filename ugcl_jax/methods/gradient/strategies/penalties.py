"""EWC, MAS and TWP: a quadratic penalty holds important parameters near their old values.

The penalties of all old tasks, sum over s of I_s (theta - theta_s)^2, equal I (theta - anchor)^2 up
to a constant, where I is the sum of the I_s and the anchor is their weighted mean of the theta_s.
So neither the state nor a step grows with the number of tasks.

Each I_s is the mean of a measure, which takes a `Step` or a `TaskEnd`, parameters and a batch, and
gives a tree like the parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ugcl_jax.graphs.padded import Batch
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.head import known_classes
from ugcl_jax.training.criteria import criterion_of
from ugcl_jax.training.hooks import Hook, Step, TaskEnd
from ugcl_jax.training.losses import masked_mean

Measure: TypeAlias = Callable[[Step | TaskEnd, Params, Batch], Params]
Held: TypeAlias = dict[str, Params]


def ewc(settings: Settings) -> Strategy:
    """Elastic weight consolidation (Kirkpatrick et al., 2017): I_s = penalty / 2 * Fisher."""
    return Strategy(hooks=(_penalty("ewc", settings, _Consolidation(half_fisher)),))


def mas(settings: Settings) -> Strategy:
    """Memory aware synapses (Aljundi et al., 2018), whose anchor is the latest parameters."""
    consolidation = _Consolidation(output_sensitivity, anchors_latest=True)
    return Strategy(hooks=(_penalty("mas", settings, consolidation),))


def twp(settings: Settings) -> Strategy:
    """Topology-aware weight preserving (Liu et al., 2021).

    I_s = penalty * J, with J = loss sensitivity + topology_weight * topology sensitivity. Every
    task's loss also has sparsity * ||J||_1 on the batch, which leaves room for later tasks.
    """
    hook = _penalty("twp", settings, _Consolidation(twp_sensitivity))
    hyper = {key: getattr(settings, key) for key in ("penalty", "topology_weight", "sparsity")}
    logs = "penalty", "sparsity"
    return Strategy(hooks=(hook._replace(update=_pull_back_and_thin, hyper=hyper, logs=logs),))


def half_fisher(moment: Step | TaskEnd, params: Params, batch: Batch) -> Params:
    """Half the Fisher information's diagonal for one item: sum over c of p_c (d log p_c)^2 / 2."""
    logits, pull_back = jax.vjp(lambda params: moment.apply(params, batch).logits[0], params)
    curvature = criterion_of(batch).curvature(logits, batch.labels[0], known_classes(params))

    def add(rank: jax.Array, total: Params) -> Params:
        (gradient,) = pull_back(curvature.directions[rank])
        return jax.tree.map(lambda t, g: t + curvature.weights[rank] / 2 * g * g, total, gradient)

    return jax.lax.fori_loop(0, curvature.rank, add, jax.tree.map(jnp.zeros_like, params))


def output_sensitivity(moment: Step | TaskEnd, params: Params, batch: Batch) -> Params:
    """|d ||logits||^2 / d theta|, over the known classes. It needs no label."""

    def size(params: Params) -> jax.Array:
        return jnp.sum(moment.apply(params, batch).logits ** 2, where=known_classes(params))

    return jax.tree.map(jnp.abs, jax.grad(size)(params))


def twp_sensitivity(moment: Step | TaskEnd, params: Params, batch: Batch) -> Params:
    """|d cross-entropy| + topology_weight * |d mean of e^2|, for the items' attention e."""
    graph, weight = batch.graph, moment.hyper["topology_weight"]
    is_counted = moment.unit.own_node_mask(batch)[graph.receivers] & (
        graph.receivers != graph.senders
    )

    def loss(params: Params) -> jax.Array:
        logits = moment.apply(params, batch).logits
        return criterion_of(batch).loss(logits, batch.labels, known_classes(params))

    def attention(params: Params) -> jax.Array:
        scores = moment.network.attention(params, graph, batch.plan)
        return masked_mean(jnp.square(scores).sum(axis=1), is_counted)

    slopes = (jax.grad(function)(params) for function in (loss, attention))
    return jax.tree.map(lambda by_loss, by_edges: abs(by_loss) + weight * abs(by_edges), *slopes)


@dataclass(frozen=True)
class _Consolidation:
    measure: Measure
    anchors_latest: bool = False

    def __call__(self, held: Held, end: TaskEnd) -> Held:
        added = end.mean(partial(self.measure, end, end.params))
        total = jax.tree.map(
            lambda old, new: old + end.hyper["penalty"] * new, held["importance"], added
        )

        def weighted(
            now: jax.Array, anchor: jax.Array, old: jax.Array, total: jax.Array
        ) -> jax.Array:
            return now + (anchor - now) * old / jnp.where(total > 0, total, 1)

        anchor = jax.tree.map(weighted, end.params, held["anchor"], held["importance"], total)
        return {"importance": total, "anchor": end.params if self.anchors_latest else anchor}


def _penalty(name: str, settings: Settings, consolidation: _Consolidation) -> Hook:
    return Hook(
        name,
        init=_nothing_held,
        update=_pull_back,
        end_task=consolidation,
        hyper={"penalty": settings.penalty or 0},
        logs=("penalty",),
        samples=settings.importance_samples,
    )


def _nothing_held(params: Params) -> Held:
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), params)
    return {"importance": zeros, "anchor": zeros}


def _pull_back(gradient: Params, held: Held, step: Step) -> tuple[Params, Held, Any]:
    shifts = optax.tree.sub(step.params, held["anchor"])
    pulls = optax.tree.mul(held["importance"], shifts)
    return optax.tree.add_scale(gradient, 2, pulls), held, [optax.tree.vdot(pulls, shifts)]


def _pull_back_and_thin(gradient: Params, held: Held, step: Step) -> tuple[Params, Held, Any]:
    def size(params: Params) -> jax.Array:
        return optax.tree.sum(twp_sensitivity(step, params, step.batch))

    value, thinning = jax.value_and_grad(size)(step.params)
    gradient = optax.tree.add_scale(gradient, step.hyper["sparsity"], thinning)
    gradient, _, penalty = _pull_back(gradient, held, step)
    return gradient, held, [*penalty, value]
