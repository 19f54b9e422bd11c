"""Hooks: the parts of a method that keep a state, change the gradient or own parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.units import Unit
from ugcl_jax.models.backbones.classifier import Classifier
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.head import Outputs
from ugcl_jax.training.criteria import criterion_of

OWN = "hooks"
"""The key of the parameters that hooks own, beside a network's "body" and "head"."""


class Hook(NamedTuple):
    """Pure functions over a state of their own, which act from the first task on. All are traced.

    Attributes:
        name: under which its `loss` is logged, and its parameters are kept.
        init: `init(params)` gives its state: a dict of arrays, or of trees of them. It lasts from
            step to step and from task to task, and is saved. As the output layer grows, so do
            its arrays, by the values that `init` gives.
        loss: `loss(state, step)` gives a scalar that is added to the step's loss.
        update: `update(gradient, state, step)` gives the gradient to follow, the new state, and a
            vector with a value for each of `logs`. The gradient is a tree like the parameters.
            It has been clipped, and goes on to the next hook and then to the optimiser.
        end_task: `end_task(state, end)` gives the state after a task; `end` is a `TaskEnd`.
        params: `params(key, params)` gives parameters of its own, which train with the network's.
        hyper: its numeric settings. They join an algorithm's `hyper`.
        logs: the names of the values that `update` logs.
        samples: how many of a task's items `TaskEnd.mean` goes through.
        by_task: `Step.replay` will be asked for the stored items of single tasks.

    Internal:
        place: in a chain, the positions that lead to its strategy.
    """

    name: str
    init: Callable[[Params], dict[str, Any]] | None = None
    loss: Callable[[Any, "Step"], jax.Array] | None = None
    update: Callable[[Params, Any, "Step"], tuple[Params, Any, jax.Array]] | None = None
    end_task: Callable[[Any, "TaskEnd"], Any] | None = None
    params: Callable[[jax.Array, Params], Any] | None = None
    hyper: Mapping[str, float] | None = None
    logs: tuple[str, ...] = ()
    samples: int = 0
    by_task: bool = False
    place: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Moment:
    params: Params
    own: Any
    hyper: dict[str, jax.Array]
    tasks: jax.Array
    key: jax.Array
    network: Classifier
    unit: Unit
    class_balance: Any

    def apply(self, params: Params, batch: Batch) -> Outputs:
        """The network's outputs on a batch, without dropout."""
        return self.network.apply(params, batch.graph, batch.items, batch.plan)

    def loss_on(self, params: Params, batch: Batch) -> jax.Array:
        """The cross-entropy of `apply`, over the classes so far; 0 for a batch without items."""
        outputs, loss = self.apply(params, batch), criterion_of(batch).loss
        return loss(outputs.logits, batch.labels, outputs.known, self.class_balance)


@dataclass(frozen=True)
class Step(_Moment):
    """What a hook, or a transform's rule, sees of a training step.

    Attributes:
        params: before the step.
        flat: the same as one vector, in the order of `ravel_pytree`.
        own: the hook's own among them, or None.
        hyper: the hook's numeric settings.
        tasks: how many tasks have been learnt.
        number: of the step within its task.
        key: another one for each step and hook.
        batch: the new task's, with scaled features.
        outputs: the network's on that batch.
        loss: the step's whole loss; None for a hook's `loss`, which is a part of it.
        replay: `replay()` gives a `Batch` of stored items, which has none in the first task. With
            `Hook.by_task`, `replay(t)` draws from task t, for t up to `stored_tasks`.
        stored_tasks: a static bound on the tasks that have stored items.

    Internal:
        network: a `Classifier`.
        unit: what an item is.
        class_balance: the setting.
    """

    flat: jax.Array
    number: jax.Array
    batch: Batch
    outputs: Outputs
    loss: jax.Array | None
    replay: Callable[..., Batch]
    stored_tasks: int


@dataclass(frozen=True)
class TaskEnd(_Moment):
    """What a hook sees when a task has been trained.

    Attributes:
        params: as the task leaves them.
        own: the hook's own among them, or None.
        hyper: the hook's numeric settings.
        tasks: how many tasks came before this one.
        key: another one for each task and hook.
        mean: `mean(function)` averages the pytree that `function(batch)` gives, over `Hook.samples`
            of the task's items, one in each batch. A node of one large graph comes with a
            neighbourhood that is sampled by `fanouts`.

    Internal:
        network: a `Classifier`.
        unit: what an item is.
        class_balance: the setting.
    """

    mean: Callable[[Callable[[Batch], Any]], Any]
