"""Terms and hooks, the `Trainer` that holds them, and the state that it trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.arrays import draw_bits, key_of
from ugcl_jax.graphs.padded import Batch
from ugcl_jax.graphs.sharding import shard_count
from ugcl_jax.graphs.units import UNITS, Unit
from ugcl_jax.models.checks import blame, check_arrays, describe_value
from ugcl_jax.models.classifier import Classifier, Outputs
from ugcl_jax.models.params import Params
from ugcl_jax.training.buffer import Buffer, BufferRule
from ugcl_jax.training.data import Use
from ugcl_jax.training.losses import label_loss
from ugcl_jax.training.optimizers import Optimizer

Hyper = dict[str, Any]


BY_SHARE = -1.0
"""The value of `alpha` that stands for stored / (stored + new) items."""


HOOK_PARAMS = "hooks"
"""The key of the parameters that hooks own, beside a network's "body" and "head"."""


class Term(NamedTuple):
    """A part of the loss, which acts on every task after the first.

    Attributes:
        name: the name under which it is logged.
        loss: `loss(student, teacher, batch, key)` gives a scalar. It is traced, and must mask
            padding. The teacher is the model as the previous task left it. Where stored items
            have teachers of their own, `teacher.known` has a row for each item.
        weight: its factor in the loss.
        on: the batch that it sees: items drawn from the buffer, or the new task's.
        needs_teacher: if no term on that batch needs the teacher, it is not run and is None.
        logits_only: the term reads no node or graph states. If all terms on the new task's batch
            say so, a large graph's layers skip the nodes that the logits do not depend on.
        hyper: numbers that `loss` takes as further keywords. They join an algorithm's `hyper`.
        weight_name: the weight's key in `hyper`; by default the term's name.
    """

    name: str
    loss: Callable[..., jax.Array]
    weight: float = 1.0
    on: Literal["stored", "current"] = "stored"
    needs_teacher: bool = True
    logits_only: bool = False
    hyper: Mapping[str, float] | None = None
    weight_name: str | None = None


class Hook(NamedTuple):
    """Pure functions over a state of their own, which act from the first task on. All are traced.

    Attributes:
        name: the name under which its `loss` is logged, and its parameters are kept.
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
        by_task: true if it asks `Step.replay` for the stored items of single tasks.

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
class _Context:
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
        outputs = self.apply(params, batch)
        return label_loss(outputs.logits, batch.labels, outputs.known, self.class_balance)


@dataclass(frozen=True)
class Step(_Context):
    """What a hook, or a transform's rule, sees of a training step.

    Attributes:
        params: the parameters before the step.
        flat: the same as one vector, in the order of `ravel_pytree`.
        own: the parameters that the hook owns, or None.
        hyper: the hook's numeric settings.
        tasks: how many tasks have been learnt.
        number: the step's number within its task.
        key: a different one for each step and hook.
        batch: the batch of new items, with scaled features.
        outputs: the network's outputs on that batch.
        loss: the step's whole loss; None within a hook's `loss`, which is a part of it.
        replay: `replay()` gives a `Batch` of stored items, which is empty in the first task. With
            `Hook.by_task`, `replay(t)` draws from task t, for t up to `stored_tasks`.
        stored_tasks: a static bound on the number of tasks that have stored items.

    Internal:
        network: a `Classifier`.
        unit: the kind of item.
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
class TaskEnd(_Context):
    """What a hook sees when a task has been trained.

    Attributes:
        params: the parameters after the task.
        own: the parameters that the hook owns, or None.
        hyper: the hook's numeric settings.
        tasks: how many tasks came before this one.
        key: a different one for each task and hook.
        mean: `mean(function)` averages the pytree that `function(batch)` gives, over `Hook.samples`
            of the task's items, one in each batch. A node of one large graph comes with a
            neighbourhood that is sampled by `fanouts`.

    Internal:
        network: a `Classifier`.
        unit: the kind of item.
        class_balance: the setting.
    """

    mean: Callable[[Callable[[Batch], Any]], Any]


class TrainState(NamedTuple):
    """The state of an `Algorithm`: a pytree whose shapes never change.

    Attributes:
        params: the network's, as `{"body", "head"}`; `params["head"]["known"]` marks the classes
            seen so far.
        optimizer: the optimiser's state, which starts afresh with each task.
        teacher: `params` as the previous task left them.
        buffer: its `items` are the numbers of the stored items, padded with -1; None without one.
        hooks: the state of each `Hook`.
        tasks: how many tasks have been learnt.
        steps: how many steps the present task has taken.

    Internal:
        teachers: if each stored item has its own task's teacher, these stacked along a first axis.
        scaler: standardises the features; None if they come scaled.
        output_scales: for numbers and named targets; see `read_outputs`.
        bits: every random draw derives from these, `tasks` and `steps`.
    """

    params: Params
    optimizer: Any
    teacher: Params
    buffer: Buffer | None
    hooks: tuple[Any, ...]
    tasks: Any
    steps: Any
    teachers: Params | None
    scaler: Any
    output_scales: Any
    bits: Any


class Bound(NamedTuple):
    """A term or a hook whose numbers have moved to `hyper`, so that they are traced.

    Attributes:
        keys: pairs of the part's name for a number, and that number's key in `hyper`.
        weight: the key of a term's weight.
    """

    part: Any
    keys: tuple[tuple[str, str], ...] = ()
    weight: str = ""

    def values(self, hyper: Hyper) -> Hyper:
        return {name: hyper[key] for name, key in self.keys}


def bind(parts: Sequence[Term | Hook], hyper: Hyper) -> tuple[Bound, ...]:
    """Move the numbers of `parts` into `hyper`, which is changed in place.

    Numbers of one name and value share a key. Another value gets another key, such as "penalty-2".
    """

    def key_for(name: str, value: float) -> str:
        key, number = name, 1
        while hyper.setdefault(key, float(value)) != float(value):
            key, number = f"{name}-{number + 1}", number + 1
        return key

    def bound(part: Term | Hook) -> Bound:
        keys = tuple((name, key_for(name, value)) for name, value in (part.hyper or {}).items())
        if isinstance(part, Hook):
            return Bound(part._replace(hyper=None, logs=tuple(part.logs)), keys)
        weight = key_for(part.weight_name or part.name, part.weight)
        return Bound(part._replace(weight=1.0, hyper=None), keys, weight)

    return tuple(map(bound, parts))


@dataclass(frozen=True)
class Trainer:
    """Everything but shapes that is fixed when a method's steps are compiled. It is hashable.

    Attributes:
        scenario: the kind of item.
        fanouts: one for each of the network's hops.
        task_softmax: a new task's loss is over its own classes only.
        freezes: after the first task, only the output units of new classes train.
        mesh: the devices that share a step.
    """

    network: Classifier
    scenario: str
    optimizer: Optimizer
    terms: tuple[Bound, ...]
    hooks: tuple[Bound, ...]
    batch_size: int
    replay_size: int
    fanouts: tuple[int, ...]
    task_softmax: bool
    freezes: bool
    mesh: Mesh | None

    @property
    def unit(self) -> Unit:
        return UNITS[self.scenario]

    @property
    def shards(self) -> int:
        return shard_count(self.mesh)

    def terms_on(self, batch: str) -> tuple[Bound, ...]:
        """The terms on the "current" batch, or on the "stored" one."""
        return tuple(term for term in self.terms if term.part.on == batch)

    def needs_teacher(self, batch: str) -> bool:
        return any(term.part.needs_teacher for term in self.terms_on(batch))

    @property
    def prunes(self) -> bool:
        """Whether a large graph's layers may skip the nodes that the logits do not depend on."""
        reads_states = any(not term.part.logits_only for term in self.terms_on("current"))
        reads_states |= any(hook.part.loss for hook in self.hooks)
        return self.unit.is_one_graph and self.network.is_layerwise and not reads_states

    @property
    def replays_by_task(self) -> bool:
        return any(hook.part.by_task for hook in self.hooks)

    @property
    def samples(self) -> int:
        """How many of a task's items its hooks look at when it ends."""
        return max((hook.part.samples for hook in self.hooks), default=0)

    @property
    def logs(self) -> list[str]:
        """The names of a step's values, such as "penalty" and "penalty-2" for two of one name."""
        names = ["task", *(t.part.name for on in ("current", "stored") for t in self.terms_on(on))]
        names += [hook.part.name for hook in self.hooks if hook.part.loss]
        names += [name for hook in self.hooks for name in hook.part.logs]
        return [
            f"{name}-{names[:at].count(name) + 1}" if name in names[:at] else name
            for at, name in enumerate(names)
        ]

    def with_hook_params(self, params: Params, bits: Any) -> Params:
        """Add the parameters that hooks own, where `params` lacks them, and cast to float32."""
        of_hooks = dict(params.get(HOOK_PARAMS, {}))
        for number, (hook, *_) in enumerate(self.hooks):
            if hook.params is not None and hook.name not in of_hooks:
                part = f"the params of the hook {hook.name!r}"
                key = key_of(draw_bits(bits, Use.HOOKS, number))
                with blame(part, "draw them from (key, params)"):
                    of_hooks[hook.name] = hook.params(key, params)
                check_arrays(part, of_hooks[hook.name])
        params = params | {HOOK_PARAMS: of_hooks} if of_hooks else params
        # A user's module or hook may have drawn another type.
        return jax.tree.map(lambda leaf: leaf.astype(np.float32), params)

    def hook_states(self, params: Params) -> tuple[dict[str, Any], ...]:
        """Each hook's initial state."""
        return tuple(_first_state(hook.part, params) for hook in self.hooks)


@dataclass(frozen=True)
class TaskPolicy:
    """How a method goes through a stream. In an online stream, read "batch" for "task".

    Attributes:
        epochs: the passes over each task.
        rule: how its buffer is filled; None without one.
        accumulates: each task trains on the items of all tasks so far.
        replays_task: a task's items join the buffer before it is trained, and not after.
        own_teachers: a stored item's teacher is the model of its own task.
        batching: for one large graph, "full", "sampled" or "auto".
    """

    epochs: int
    rule: BufferRule | None
    accumulates: bool
    replays_task: bool
    own_teachers: bool
    batching: str


def _first_state(hook: Hook, params: Params) -> dict[str, Any]:
    part, expected = (
        f"the init of the hook {hook.name!r}",
        "give a dict of arrays for the parameters",
    )
    with blame(part, expected):
        state = {} if hook.init is None else hook.init(params)
    if not isinstance(state, Mapping):
        raise InputError(f"{part} should {expected}, but gave {describe_value(state)}")
    return jax.tree.map(_with_fixed_type, dict(state))


def _with_fixed_type(leaf: Any) -> Any:
    """Give a Python number a dtype, as the state of a loop needs one."""
    return leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf).astype(jnp.result_type(leaf))
