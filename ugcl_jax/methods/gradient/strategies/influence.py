"""ER-GNN's influence maximisation (Zhou and Cao, 2021), by influence functions."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.gradient.strategy import Stage
from ugcl_jax.methods.labelling import labelling_of
from ugcl_jax.models.backbones.inference import embed
from ugcl_jax.models.params import dense
from ugcl_jax.models.readouts.head import known_classes
from ugcl_jax.training.criteria import criterion_for

DAMPING = 1e-2
"""Added to the Hessian's diagonal, for inputs of unit mean square: a softmax's is singular."""


def most_influential(count: int, stage: Stage) -> Items:
    """The `count` items of each class whose removal would raise the task's loss the most."""
    setup, state, params, task = stage
    states, labels = embed(setup.trainer.network, params, task), setup.encoded(state, task)
    given = states, dense(params["head"], states), labels, known_classes(params)
    scores = np.asarray(influences(criterion_for(labels).loss, *given))
    strata = labelling_of(setup.settings).strata(task.labels)
    members = (np.flatnonzero(strata == name) for name in np.unique(strata))
    best = [own[np.argsort(-scores[own], kind="stable")[:count]] for own in members]
    return task.select(np.sort(np.concatenate(best)))


@partial(jax.jit, static_argnums=0)
def influences(
    loss: Callable[..., jax.Array],
    states: jax.Array,
    logits: jax.Array,
    labels: jax.Array,
    known: jax.Array,
) -> jax.Array:
    """(K,) g_i' (H + DAMPING I)^-1 g: to first order, the rise in the loss without item i.

    g and H are the mean loss's gradient and Hessian in the output layer, which made (K, C) `logits`
    of (K, D) `states`, and g_i is item i's part of g. Conjugate gradients solve the system.
    """
    scale = jax.lax.rsqrt(jnp.mean(jnp.square(states)) + 1e-12)
    inputs = jnp.pad(states * scale, ((0, 0), (0, 1)), constant_values=1)
    residuals, curve = jax.linearize(jax.grad(lambda z: loss(z, labels, known)), logits)

    def hessian_product(kernel: jax.Array) -> jax.Array:
        return inputs.T @ curve(inputs @ kernel) + DAMPING * kernel

    direction, _ = jax.scipy.sparse.linalg.cg(hessian_product, inputs.T @ residuals, maxiter=200)
    return jnp.sum(residuals * (inputs @ direction), axis=1)
