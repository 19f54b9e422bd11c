"""CaT, "condense and train" (Liu, Qiu and Huang, 2023). It needs only public names."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import sparse

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.settings import Settings

ENCODER_WIDTH = 256
MATCHED_NODES = 256
"""A class's mean embedding is measured on a sample of at most so many nodes."""


def cat(settings: Settings) -> Strategy:
    """Each task is condensed into a few synthetic nodes, and training sees only those."""
    if settings.scenario != "nodes" or settings.regression or settings.multi_target:
        raise InputError("cat needs the nodes of one graph with one label of classes; use er here")
    if not settings.memory_per_class:
        raise InputError("cat trains on its memory alone, so memory_per_class must be above 0")
    steps, rate = settings.condensation_steps, settings.condensation_rate
    return Strategy(remember=CondensedMemory(settings.memory_per_class, steps, rate), retrains=True)


@dataclass(frozen=True)
class CondensedMemory:
    """Each task adds `size` edgeless nodes for each of its classes, or as many as it has."""

    size: int
    steps: int
    rate: float

    def __call__(self, memory: Items | None, task: Items, rng: np.random.Generator) -> Items:
        rows = [] if memory is None else [memory.graphs.features]
        labels = [] if memory is None else list(memory.labels)
        smoothing = gcn_smoothing(task.graphs.adjacency)
        for name in np.unique(task.labels):
            nodes = rng.permutation(task.index[task.labels == name])
            real = smoothing[nodes[:MATCHED_NODES]] @ task.graphs.features
            start = task.graphs.features[nodes[: self.size]]
            padded = _padded(start, self.size), _padded(real, MATCHED_NODES)
            key = jax.random.key(rng.integers(2**31))
            rows.append(np.asarray(condensed(key, *padded, self.steps, self.rate))[: len(nodes)])
            labels += [name] * len(rows[-1])
        return task.edgeless(np.concatenate(rows), np.array(labels, object))


def gcn_smoothing(adjacency: sparse.csr_array) -> sparse.csr_array:
    """D^-1/2 (A + I) D^-1/2, with D the row sums of A + I."""
    looped = abs(adjacency.copy()) + sparse.eye_array(adjacency.shape[0], dtype=np.float32)
    scales = sparse.diags_array(looped.sum(axis=1) ** -0.5)
    return sparse.csr_array(scales @ looped @ scales)


@jax.jit
def condensed(
    key: jax.Array,
    start: tuple[jax.Array, jax.Array],
    real: tuple[jax.Array, jax.Array],
    steps: int,
    rate: float,
) -> jax.Array:
    """(B, F) rows whose mean embedding under random encoders is near that of the `real` ones.

    `start` and `real` are rows with their shares of a mean. An embedding is relu([x, 1] W) at unit
    length. Each step of Adam has its own W: one matrix with its rows' signs drawn anew, which
    costs far less than drawing a matrix.
    """
    (rows, shares), width = start, start[0].shape[1] + 1
    kernel = jax.random.uniform(key, (width, ENCODER_WIDTH), rows.dtype, minval=-1, maxval=1)
    adam = optax.adam(rate)

    def mean_embedding(rows: jax.Array, shares: jax.Array, signs: jax.Array) -> jax.Array:
        hidden = jax.nn.relu((rows * signs[1:]) @ kernel[1:] + signs[0] * kernel[0])
        return shares @ (hidden * jax.lax.rsqrt(jnp.square(hidden).sum(1, keepdims=True) + 1e-12))

    def step(number: jax.Array, carry: tuple[jax.Array, optax.OptState]) -> tuple:
        signs = jax.random.rademacher(jax.random.fold_in(key, number), (width,), jnp.float32)
        goal = mean_embedding(*real, signs)
        gradient = jax.grad(lambda x: jnp.square(mean_embedding(x, shares, signs) - goal).sum())
        change, state = adam.update(gradient(carry[0]), carry[1])
        return carry[0] + change, state

    return jax.lax.fori_loop(0, steps, step, (rows, adam.init(rows)))[0]


def _padded(rows: np.ndarray | sparse.csr_array, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Dense rows in a shape that all classes share, and each one's share of their mean."""
    rows, count = sparse.csr_array(rows, dtype=np.float32).toarray(), rows.shape[0]
    shares = (np.arange(height) < count) / count
    return np.pad(rows, ((0, height - count), (0, 0))), shares.astype(np.float32)
