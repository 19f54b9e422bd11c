"""The loss of one training step, and the jitted loop over many."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ugcl_jax.graphs.devices import joined, over_shards, whole
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.methods.losses import cross_entropy
from ugcl_jax.methods.terms import Term
from ugcl_jax.models.network import Network, Outputs, Params


@dataclass(frozen=True)
class Objective:
    """All that is fixed when a step is compiled."""

    network: Network
    terms: tuple[Term, ...] = ()
    class_balance: float = 0.0
    clip_norm: float = 1.0
    weight_decay: float = 0.0
    mesh: Mesh | None = None


class Context(NamedTuple):
    """What holds for a whole task.

    Attributes:
        teacher: the parameters that the previous task left.
        shares: the factors of the task's loss and of the terms: alpha and 1 - alpha.
        key: a legacy PRNG key, into which each step's number is folded.
    """

    teacher: Params
    shares: Any
    key: Any


class Inputs(NamedTuple):
    """A step's data. Batches and outputs have a first axis of shards.

    Attributes:
        batches: by side: "current" and, with replay, "stored".
        taught: the teacher's outputs on either, where they were computed beforehand.
        number: counts the task's steps.
        rate: the learning rate.
    """

    batches: dict[str, Batch]
    taught: dict[str, Outputs]
    number: Any
    rate: Any


def step_loss(
    objective: Objective, params: Params, context: Context, inputs: Inputs
) -> tuple[jax.Array, jax.Array]:
    """alpha CE + (1 - alpha) (sum of weighted terms), and the parts before weighting.

    These are equations 1 and 6 of *Universal Graph Continual Learning*.
    """
    network, keys = objective.network, jax.random.fold_in(context.key, inputs.number)

    def forward(params: Params, side: str) -> Outputs:
        def on_shard(params: Params, batch: Batch) -> tuple[Any, ...]:
            return network.apply(params, batch.graph, batch.items, batch.plan)[:3]

        parts = over_shards(on_shard, objective.mesh, params, inputs.batches[side])
        return Outputs(*parts, params["head"]["known"] > 0)  # type: ignore[call-arg]

    def teacher(side: str) -> Outputs:
        if side not in inputs.taught:
            return jax.lax.stop_gradient(forward(context.teacher, side))
        rows = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), inputs.taught[side])
        return rows._replace(known=context.teacher["head"]["known"] > 0)

    batches = {side: joined(b, network.classifies_graphs) for side, b in inputs.batches.items()}
    students = {side: forward(params, side) for side in batches}
    teachers = {side: teacher(side) for side in {term.on for term in objective.terms}}
    new = students["current"]
    parts = [
        cross_entropy(new.logits, batches["current"].labels, new.known, objective.class_balance)
    ]
    total = context.shares[0] * parts[0]
    for number, term in enumerate(objective.terms):
        key = jax.random.fold_in(keys, number)
        parts.append(term.loss(students[term.on], teachers[term.on], batches[term.on], key))
        total += context.shares[1] * term.weight * parts[-1]
    return total, jnp.stack(parts)


def optimiser(objective: Objective) -> optax.GradientTransformation:
    """Adam with clipping and decoupled decay, before the learning rate."""
    return optax.chain(
        optax.clip_by_global_norm(objective.clip_norm),
        optax.scale_by_adam(),
        optax.add_decayed_weights(objective.weight_decay, objective.network.decays),
    )


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def run_steps(
    objective: Objective, carry: tuple[Params, Any], context: Context, stacked: Inputs, count: Any
) -> tuple[tuple[Params, Any], jax.Array]:
    """Take the first `count` of S stacked steps, in one call that reuses its temporaries.

    An input with one step stands for all S.

    Returns:
        The parameters and optimiser state, and (S, 1 + terms) the parts of each step's loss.
    """

    def step(index: jax.Array, state: Any) -> Any:
        (params, moments), log = state
        inputs = jax.tree.map(lambda part: part[index if len(part) > 1 else 0], stacked)
        loss = partial(step_loss, objective, context=context, inputs=inputs)
        gradients, parts = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimiser(objective).update(gradients, moments, params)
        params = jax.tree.map(lambda value, update: value - inputs.rate * update, params, updates)
        return (params, moments), log.at[index].set(parts)

    log = jnp.zeros((len(stacked.rate), 1 + len(objective.terms)))
    return whole(jax.lax.fori_loop(0, count, step, (carry, log)), objective.mesh)
