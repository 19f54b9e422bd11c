"""How much each parameter matters to a task: a mean over single examples.

A measure takes a network, its parameters and a batch of one item, and gives a tree like the
parameters. Measures are jittable.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.compiling import quick_jit
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.units.feeds import Schedule, item_feed
from ugcl_jax.methods.contract import Purpose, class_numbers, generator
from ugcl_jax.methods.gradient.branches import Stage, fanouts_of
from ugcl_jax.methods.gradient.losses import cross_entropy, masked_mean
from ugcl_jax.methods.gradient.step import Inputs, batch_of
from ugcl_jax.methods.gradient.training import load_inputs, load_length
from ugcl_jax.methods.memory.buffer import self_contained
from ugcl_jax.models.backbones.network import Network, Params

Measure: TypeAlias = Callable[[Any, Params, Batch], Params]

UNLIKELY = 1e-4
"""The Fisher's sum leaves out classes less likely than this, relative to the second likeliest."""


def fisher(network: Network, params: Params, batch: Batch) -> Params:
    """The diagonal of the Fisher information: sum over c of p_c (d log p_c / d theta)^2."""
    logits, pull_back = jax.vjp(lambda params: _logits(network, params, batch)[0], params)
    shares = jax.nn.softmax(logits, where=params["head"]["known"] > 0)
    order = jnp.argsort(-shares)

    def add(rank: jax.Array, total: Params) -> Params:
        (gradient,) = pull_back(jax.nn.one_hot(order[rank], len(shares)) - shares)
        return jax.tree.map(lambda t, g: t + shares[order[rank]] * g * g, total, gradient)

    likely = jnp.sum(shares > UNLIKELY * shares[order[1]])
    return jax.lax.fori_loop(0, likely, add, jax.tree.map(jnp.zeros_like, params))


def output_sensitivity(network: Network, params: Params, batch: Batch) -> Params:
    """|d ||logits||^2 / d theta|, over the known classes. It needs no label."""

    def size(params: Params) -> jax.Array:
        return jnp.sum(_logits(network, params, batch) ** 2, where=params["head"]["known"] > 0)

    return jax.tree.map(jnp.abs, jax.grad(size)(params))


def loss_sensitivity(network: Network, params: Params, batch: Batch) -> Params:
    """|d cross-entropy / d theta|."""

    def loss(params: Params) -> jax.Array:
        known = params["head"]["known"] > 0
        return cross_entropy(_logits(network, params, batch), batch.labels, known)

    return jax.tree.map(jnp.abs, jax.grad(loss)(params))


def topology_sensitivity(network: Network, params: Params, batch: Batch) -> Params:
    """|d mean of e^2 / d theta|, for the attention e that the items pay to their neighbours."""
    graph = batch.graph
    is_item = batch.node_mask
    if not network.classifies_graphs:
        is_item = jnp.zeros_like(is_item).at[batch.items].max(batch.item_mask)
    counted = is_item[graph.receivers] & (graph.receivers != graph.senders)

    def size(params: Params) -> jax.Array:
        scores = network.attention(params, graph, batch.plan)
        return masked_mean(jnp.square(scores).sum(axis=1), counted)

    return jax.tree.map(jnp.abs, jax.grad(size)(params))


def mean_importance(measure: Measure, stage: Stage) -> Params:
    """The mean of `measure` over a seeded sample of at most `importance_samples` of the task.

    A node of one large graph comes with a neighbourhood that is sampled by `fanouts`.
    """
    settings, rng = stage.setup.settings, generator(stage.state, Purpose.IMPORTANCE)
    chosen = rng.permutation(len(stage.task))[: settings.importance_samples]
    sample = self_contained(stage.task.select(chosen), fanouts_of(settings), rng)
    singly = Schedule(np.arange(len(sample))[:, None], np.zeros(len(sample), int))
    feed = item_feed(sample, class_numbers(sample.labels, stage.state.classes), singly, 1)
    params, length = jax.device_put(stage.params), load_length(feed.nodes)
    total = jax.tree.map(np.zeros_like, stage.params)
    for number, inputs in enumerate(load_inputs(feed, length)):
        count = np.int32(min(length, len(sample) - number * length))
        total = _add_up(measure, stage.setup.network, params, inputs, count, total)
    return jax.tree.map(lambda part: np.asarray(part) / len(sample), total)


@partial(quick_jit, static_argnums=(0, 1))
def _add_up(
    measure: Measure,
    network: Network,
    params: Params,
    inputs: Inputs,
    count: jax.Array,
    total: Params,
) -> Params:
    def add(number: jax.Array, total: Params) -> Params:
        batch = jax.tree.map(lambda part: part[0], batch_of(inputs, number)[0])
        return jax.tree.map(jnp.add, total, measure(network, params, batch))

    return jax.lax.fori_loop(0, count, add, total)


def _logits(network: Network, params: Params, batch: Batch) -> jax.Array:
    return network.apply(params, batch.graph, batch.items, batch.plan).logits
