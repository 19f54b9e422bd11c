"""Loss terms: the parts that a recipe adds to the task's own cross-entropy."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.models.readouts.head import Outputs
from ugcl_jax.training.criteria import criterion_of
from ugcl_jax.training.losses import global_structure_loss, local_structure_loss, sample_nodes

Loss: TypeAlias = Callable[..., jax.Array]


class Term(NamedTuple):
    """One part of the loss on every task after the first.

    Attributes:
        name: under which it is logged.
        loss: `loss(student, teacher, batch, key)` gives a scalar. It is traced, and must mask
            padding. The teacher is the model as the previous task left it. Where stored items
            have teachers of their own, `teacher.known` has a row for each item.
        weight: its factor.
        on: the batch that it sees: items drawn from the buffer, or the new task's.
        needs_teacher: if no term on that batch does, the teacher is not run and is None.
        logits_only: it reads no node or graph states. If all terms on the new task's batch say
            so, a large graph's layers skip the nodes that the logits do not depend on.
        hyper: numbers that `loss` takes as further keywords. They join an algorithm's `hyper`.
        weight_name: the weight's key in `hyper`, if that is not the term's name.
    """

    name: str
    loss: Loss
    weight: float = 1.0
    on: Literal["stored", "current"] = "stored"
    needs_teacher: bool = True
    logits_only: bool = False
    hyper: Mapping[str, float] | None = None
    weight_name: str | None = None


def replay(class_balance: float) -> Term:
    """Cross-entropy on stored items, over the classes so far or on each target."""
    return Term(
        "replay", _classification, needs_teacher=False, hyper={"class_balance": class_balance}
    )


def distillation(weight: float, temperature: float, every_node: bool) -> Term:
    """`distillation_loss` on the new task's items or, for documents, on `every_node` of them."""
    loss, hyper = _distillation(every_node), {"temperature": temperature}
    return Term("distillation", loss, weight, on="current", logits_only=True, hyper=hyper)


def global_structure(gamma: float = 0.5) -> Term:
    """`global_structure_loss` on the graphs of stored items."""
    return Term("global", _global_structure, gamma, weight_name="gamma")


def local_structure(beta: float = 0.5, nodes: int = 15) -> Term:
    """`local_structure_loss` on so many `nodes` from the graph of each stored item."""
    return Term("local", _local_structure(nodes), beta, weight_name="beta")


def _classification(
    student: Outputs, teacher: Outputs, batch: Batch, key: jax.Array, class_balance: Any
) -> jax.Array:
    return criterion_of(batch).loss(student.logits, batch.labels, student.known, class_balance)


# Equal arguments give the same function, so that learners share their compiled steps.
@cache
def _distillation(every_node: bool) -> Loss:
    def loss(
        student: Outputs, teacher: Outputs, batch: Batch, key: jax.Array, temperature: Any
    ) -> jax.Array:
        mask = batch.node_mask[batch.items] if every_node else batch.item_mask
        distilled = criterion_of(batch).distillation
        return distilled(student.logits, teacher.logits, teacher.known, mask, temperature)

    return loss


def _global_structure(
    student: Outputs, teacher: Outputs, batch: Batch, key: jax.Array
) -> jax.Array:
    if student.pooled is None:
        raise InputError("the global structure loss needs graphs, and a readout has only vectors")
    mask = batch.graph_mask & (batch.graph.n_node > 0)
    return global_structure_loss(student.pooled, teacher.pooled, mask)


@cache
def _local_structure(nodes: int) -> Loss:
    def loss(student: Outputs, teacher: Outputs, batch: Batch, key: jax.Array) -> jax.Array:
        mask = sample_nodes(key, batch.graph, nodes, batch.plan) & batch.node_mask
        return local_structure_loss(student.nodes, teacher.nodes, batch.graph, mask, batch.plan)

    return loss
