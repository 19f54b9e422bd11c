"""How much each parameter matters to a task: a mean over single examples.

A measure takes a network, the unit, the parameters and a batch of one item, and gives a tree like
the parameters. Measures are jittable.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.units import UNITS, Unit
from ugcl_jax.graphs.units.feeds import Schedule
from ugcl_jax.methods.contract import Purpose, generator
from ugcl_jax.methods.gradient.branches import Stage
from ugcl_jax.methods.gradient.criteria import criterion_of
from ugcl_jax.methods.gradient.losses import masked_mean
from ugcl_jax.methods.gradient.step import Inputs, batch_of
from ugcl_jax.methods.gradient.training import load_inputs, load_length
from ugcl_jax.models.backbones.classifier import Classifier
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.head import known_classes

Measure: TypeAlias = Callable[[Classifier, Unit, Params, Batch], Params]


def fisher(network: Classifier, unit: Unit, params: Params, batch: Batch) -> Params:
    """The diagonal of the Fisher information: sum over c of p_c (d log p_c / d theta)^2."""
    logits, pull_back = jax.vjp(lambda params: _logits(network, params, batch)[0], params)
    curvature = criterion_of(batch).curvature(logits, batch.labels[0], known_classes(params))

    def add(rank: jax.Array, total: Params) -> Params:
        (gradient,) = pull_back(curvature.directions[rank])
        return jax.tree.map(lambda t, g: t + curvature.weights[rank] * g * g, total, gradient)

    return jax.lax.fori_loop(0, curvature.rank, add, jax.tree.map(jnp.zeros_like, params))


def output_sensitivity(network: Classifier, unit: Unit, params: Params, batch: Batch) -> Params:
    """|d ||logits||^2 / d theta|, over the known classes. It needs no label."""

    def size(params: Params) -> jax.Array:
        return jnp.sum(_logits(network, params, batch) ** 2, where=known_classes(params))

    return jax.tree.map(jnp.abs, jax.grad(size)(params))


def loss_sensitivity(network: Classifier, unit: Unit, params: Params, batch: Batch) -> Params:
    """|d cross-entropy / d theta|."""

    def loss(params: Params) -> jax.Array:
        known = known_classes(params)
        return criterion_of(batch).loss(_logits(network, params, batch), batch.labels, known)

    return jax.tree.map(jnp.abs, jax.grad(loss)(params))


def topology_sensitivity(network: Classifier, unit: Unit, params: Params, batch: Batch) -> Params:
    """|d mean of e^2 / d theta|, for the attention e that the items pay to their neighbours."""
    graph = batch.graph
    is_item = unit.own_node_mask(batch)
    counted = is_item[graph.receivers] & (graph.receivers != graph.senders)

    def size(params: Params) -> jax.Array:
        scores = network.attention(params, graph, batch.plan)
        return masked_mean(jnp.square(scores).sum(axis=1), counted)

    return jax.tree.map(jnp.abs, jax.grad(size)(params))


def mean_importance(measure: Measure, stage: Stage, samples: int) -> Params:
    """The mean of `measure` over a seeded sample of at most so many of the task's items.

    A node of one large graph comes with a neighbourhood that is sampled by `fanouts`.
    """
    setup, rng = stage.setup, generator(stage.state, Purpose.IMPORTANCE)
    chosen = rng.permutation(len(stage.task))[:samples]
    sample = setup.unit.with_context(stage.task.select(chosen), setup.fanouts, rng)
    labels = stage.encoded(sample)
    singly = Schedule(np.arange(len(sample))[:, None], np.zeros(len(sample), int))
    feed = UNITS[sample.scenario].stored_feed(sample, labels, singly, 1)
    params, length = jax.device_put(stage.params), load_length(feed.nodes)
    total = jax.tree.map(np.zeros_like, stage.params)
    for number, inputs in enumerate(load_inputs(feed, length)):
        count = np.int32(min(length, len(sample) - number * length))
        total = _add_up(measure, setup.network, setup.unit, params, inputs, count, total)
    return jax.tree.map(lambda part: np.asarray(part) / len(sample), total)


@partial(quick_jit, static_argnums=(0, 1, 2))
def _add_up(
    measure: Measure,
    network: Classifier,
    unit: Unit,
    params: Params,
    inputs: Inputs,
    count: jax.Array,
    total: Params,
) -> Params:
    def add(number: jax.Array, total: Params) -> Params:
        batch = jax.tree.map(lambda part: part[0], batch_of(inputs, number)[0])
        return jax.tree.map(jnp.add, total, measure(network, unit, params, batch))

    return jax.lax.fori_loop(0, count, add, total)


def _logits(network: Classifier, params: Params, batch: Batch) -> jax.Array:
    return network.apply(params, batch.graph, batch.items, batch.plan).logits
