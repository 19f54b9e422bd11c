"""Turns a strategy into a learner that trains a network task by task.

The host names the classes, scales the features and keeps the stored items. It hands each task to
the functions of `training` as a job, so that the jobs of many runs can train at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.errors import InputError, notify
from ugcl_jax.graphs.arrays import bits_of, draw_bits, key_of, pad_to
from ugcl_jax.graphs.batching import example_graph
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.flat import Shape
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.graphs.sharding import mesh_of
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.contract import Info, Learner, Purpose, State, check_scenario, generator
from ugcl_jax.methods.gradient import planning
from ugcl_jax.methods.gradient.jobs import Job, JobResult, run_jobs
from ugcl_jax.methods.gradient.planning import Plan, Requirements
from ugcl_jax.methods.gradient.replay import BalancedBuffer, Everything
from ugcl_jax.methods.gradient.strategy import (
    HOST_PARTS,
    Stage,
    Strategy,
    check_strategy,
    extras_at,
    find_extra,
    origins_of,
    transforms_of,
    with_extras,
)
from ugcl_jax.methods.settings import Settings, with_defaults
from ugcl_jax.methods.targets import add_outputs, encode_labels, labelling_of
from ugcl_jax.models.backbone import Backbone, as_classifier
from ugcl_jax.models.checks import describe_value
from ugcl_jax.models.classifier import (
    Classifier,
    capacity_for,
    known_classes,
    with_capacity,
    with_classes,
)
from ugcl_jax.models.inference import embed, scoring_shape
from ugcl_jax.models.network import Network
from ugcl_jax.models.params import Params, dense
from ugcl_jax.models.scaler import fit_scaler, scale_graph, scale_items
from ugcl_jax.runtime import device_memory
from ugcl_jax.training.data import Use
from ugcl_jax.training.optimizers import UserOptimizer, optimizer_of
from ugcl_jax.training.scoring import read_outputs
from ugcl_jax.training.shapes import round_up
from ugcl_jax.training.step import Task
from ugcl_jax.training.teacher import Teachers
from ugcl_jax.training.trainer import BY_SHARE, Bound, Hyper, Trainer, bind

SUITED = "finetune, er, er-ace, a-gem, analytic, and those that end in -slda or -ridge"


_NOT_ONLINE = {
    "epochs": "each batch is seen once; passes says how many steps are taken on it",
    "batch_size": "online is the size of a batch, and replay_size that of a stored one",
    "memory_per_class": "its reservoir has no quota for a class; memory is its size",
}


Finish = Callable[[JobResult], tuple[State, Info]]


class Workload(NamedTuple):
    """All that a run will meet: its seed, each task in turn, and the items that are scored last."""

    seed: int
    tasks: Iterable[Items]
    scored: Items


class GradientMethod(ABC):
    """The functions of a `Learner`, with `learn` split into two halves around a job."""

    for_task: ClassVar[Callable[..., State] | None] = None

    def learner(self) -> Learner:
        functions = self.learn, self.predict, self.score
        return Learner(
            State, *functions, self.stores_examples, self.for_task, embed=self.embed, method=self
        )

    def learn(self, state: State, task: Items) -> tuple[State, Info]:
        job, finish = self.start(state, task)
        if isinstance(result := run_jobs([job])[0], Exception):
            raise result
        return finish(result)

    @property
    def stores_examples(self) -> bool:
        return False

    @property
    @abstractmethod
    def program(self) -> Hashable:
        """Equal for methods that differ only in numbers, and so can train at once."""

    @property
    @abstractmethod
    def shares_plans(self) -> bool:
        """Whether runs of one `program` share a plan. If not, each plans alone."""

    @abstractmethod
    def start(self, state: State, task: Items) -> tuple[Job, Finish]:
        """The task's job, and a function that turns its result into the next state and log."""

    @abstractmethod
    def plan_for(self, runs: Sequence[tuple[Self, Workload]]) -> Plan:
        """Plan for `runs` of methods with this `program`. Its buckets are kept if they serve."""

    @abstractmethod
    def with_plan(self, plan: Plan) -> Self:
        """A copy that pads to the sizes of `plan`. That changes results by rounding alone."""

    @abstractmethod
    def predict(self, model: Any, graph: GraphsTuple) -> jax.Array: ...

    @abstractmethod
    def score(self, state: State, items: Items) -> np.ndarray: ...

    @abstractmethod
    def embed(self, state: State, items: Items) -> np.ndarray: ...


def method_of(learner: Learner) -> GradientMethod | None:
    """The method behind a learner, unless it does not train or a function has been replaced."""
    method = learner.method
    return method if isinstance(method, GradientMethod) and method.learner() == learner else None


def trained(
    settings: Settings,
    strategy: Strategy,
    network: Network | Backbone | None = None,
    optimizer: Any = None,
) -> Learner:
    """A learner that trains a network by `strategy`.

    Args:
        settings: for the scenario, the steps and the default parts.
        strategy: what is added to plain training, such as that from `make_strategy`.
        network: a `Network`, or a `Backbone` such as that from `from_flax`. It takes the place of
            the settings `backbone`, `width`, `depth`, `first_residual` and `dropout`.
        optimizer: any optax transformation, or a function from a task's number of steps to one.
            It starts afresh in each task, and takes the place of `learning_rate` and
            `weight_decay`. It gets gradients that `clip_norm`, hooks and transforms have acted on.
    """
    given = network_of(settings) if network is None else network
    classifier = as_classifier(given, classifies_graphs=_items_are_graphs(settings))
    return NetworkTraining.of(
        settings, settings.scenario, strategy, classifier, optimizer
    ).learner()


def network_of(settings: Settings) -> Network:
    """The network that `settings` describe."""
    shape = settings.width, settings.depth, settings.backbone, settings.first_residual
    return Network(_items_are_graphs(settings), *shape, settings.dropout)


@dataclass(frozen=True, eq=False)
class NetworkTraining(GradientMethod):
    """Trains one network by a strategy.

    Attributes:
        hyper: the numeric settings, which are traced and so are not part of the `trainer`.
    """

    settings: Settings
    strategy: Strategy
    trainer: Trainer
    hyper: Hyper
    plan: Plan = field(default_factory=Plan)

    @classmethod
    def of(
        cls,
        settings: Settings,
        scenario: str,
        strategy: Strategy,
        network: Classifier,
        optimizer: Any,
    ) -> Self:
        """Check the parts, and build the method for items of `scenario`."""
        check_strategy(strategy)
        settings = with_defaults(settings, {"softmax": strategy.softmax, "alpha": strategy.alpha})
        optimizer, keys = optimizer_of(optimizer), ["clip_norm", "class_balance"]
        keys += [] if isinstance(optimizer, UserOptimizer) else ["learning_rate", "weight_decay"]
        hyper = {key: float(getattr(settings, key)) for key in keys}
        if any(term.on == "stored" for term in strategy.terms):
            hyper["alpha"] = BY_SHARE if settings.alpha is None else settings.alpha
        if isinstance(network, Network) and network.dropout:
            # Any rate but zero compiles to the same program.
            hyper["dropout"], network = network.dropout, replace(network, dropout=0.5)
        given, hops = settings.fanouts, network.hops
        trainer = Trainer(
            network=network,
            scenario=scenario,
            optimizer=optimizer,
            terms=bind(strategy.terms, hyper),
            hooks=bind(strategy.hooks, hyper),
            batch_size=settings.batch_size,
            replay_size=settings.replay_size or settings.batch_size,
            fanouts=(given + given[-1:] * hops)[:hops],
            task_softmax=settings.softmax == "task",
            freezes=strategy.freezes,
            mesh=mesh_of(settings.devices),
        )
        return cls(settings, strategy, trainer, hyper)

    @property
    def stores_examples(self) -> bool:
        return self.strategy.remember is not None

    @property
    def program(self) -> Hashable:
        return self.trainer, self.settings.shapes, self.settings.parallel_runs

    @property
    def shares_plans(self) -> bool:
        """With a plan of its own, a run rounds alike whatever else is run beside it."""
        runs = self.settings.parallel_runs
        return planning.takes_one_shape(self.settings) or (
            runs > 1 if runs else bool(device_memory())
        )

    def with_plan(self, plan: Plan) -> Self:
        return replace(self, plan=plan)

    def plan_for(self, runs: Sequence[tuple[Self, Workload]]) -> Plan:
        requirements, classes, tasks = [], 0, 0
        for method, workload in runs:
            for number, (required, outputs) in enumerate(method._preview(workload)):
                requirements += [] if required is None else [required]
                classes, tasks = max(classes, outputs), max(tasks, number + 1)
        scoring = np.max([scoring_shape(workload.scored) for _, workload in runs], axis=0).tolist()
        plan = Plan(self.plan.shapes, classes=classes, teachers=tasks, scoring=Shape(*scoring))
        width = getattr(self.trainer.network, "width", self.settings.width)
        if requirements:
            plan = plan.resize_for(requirements, width, planning.takes_one_shape(self.settings))
        features = max((required.features for required in requirements), default=0)
        group_size = planning.group_size_for(
            self.settings, self.trainer, plan, width, features, len(runs)
        )
        return plan._replace(group_size=group_size)

    def start(self, state: State, task: Items) -> tuple[Job, Finish]:
        check_scenario(self.trainer.scenario, task)
        check_offline(self.settings)
        strategy = self.strategy
        with_outputs, task = add_outputs(self.settings, state, task.labels), task.compact()
        model = state.model or self._first_model(state, task)
        task = scale_items(model["scaler"], task)
        task, stored, memory = self._split(state, task)
        params = with_classes(model["params"], self._width(with_outputs))
        params = self.trainer.with_hook_params(params, self._first_bits(state))
        stage = Stage(self, with_outputs, jax.device_get(params), task)
        has_new_class = self._width(with_outputs) != known_classes(model["params"]).sum()
        if strategy.freezes and state.tasks and not has_new_class:
            notify("the network is frozen and there is no new class, so nothing is learnt")
        job = self._job(stage, model["params"], stored)

        def finish(result: JobResult) -> tuple[State, Info]:
            params, kept = with_capacity(result.params, len(known_classes(stage.params))), memory
            if strategy.shortlist is not None:
                kept = self._remember(state, strategy.shortlist(stage._replace(params=params)))
            new_model = model | (with_outputs.model or {}) | {"params": params}
            after = replace(with_outputs, model=new_model, memory=kept)
            extras = self._extras(Stage(self, after, params, task), job.trainer.hooks, result.hooks)
            return replace(after, extras=extras, tasks=state.tasks + 1), result.info

        return job, finish

    def predict(self, model: Any, graph: GraphsTuple) -> jax.Array:
        outputs = self.trainer.network.apply(model["params"], scale_graph(model["scaler"], graph))
        return jnp.where(outputs.known, read_outputs(model.get("goals"), outputs.logits), -jnp.inf)

    def score(self, state: State, items: Items) -> np.ndarray:
        logits = dense(state.model["params"]["head"], self.embed(state, items))
        return read_outputs(state.model.get("goals"), logits)[:, : self._width(state)]

    def embed(self, state: State, items: Items) -> np.ndarray:
        scaled = scale_items(state.model["scaler"], items.compact())
        return embed(self.trainer.network, state.model["params"], scaled, self.plan.scoring)

    def _width(self, state: State) -> int:
        return labelling_of(self.settings).width(state.classes)

    def _first_bits(self, state: State) -> Any:
        return draw_bits(bits_of(state.seed), state.tasks, Use.WEIGHTS)

    def _first_model(self, state: State, task: Items) -> Params:
        network = self.trainer.network
        features = example_graph(task.graphs) if network.reads_edge_features else task.graphs.width
        return {
            "scaler": fit_scaler(task, network.reads_edge_features, network.standardises),
            "params": jax.device_get(network.init(key_of(self._first_bits(state)), features)),
        }

    def _split(self, state: State, task: Items) -> tuple[Items, Items | None, Items | None]:
        """The items to train on, those to replay beside them, and the memory after the task."""
        memory, strategy = self._remember(state, task), self.strategy
        stored = memory if strategy.replays_task and state.tasks else state.memory
        return memory if strategy.retrains and memory is not None else task, stored, memory

    def _remember(self, state: State, task: Items) -> Items | None:
        remember = self.strategy.remember
        if remember is None:
            return None
        if isinstance(remember, BalancedBuffer):
            return remember.after(state.memory, task, draw_bits(bits_of(state.seed), state.tasks))
        memory = remember(state.memory, task, generator(state, Purpose.SELECTION))
        if memory is not None and not isinstance(memory, Items):
            raise InputError(
                f"remember should give Items or None, but gave {describe_value(memory)}"
            )
        return memory or None

    @cached_property
    def _tracks_origins(self) -> bool:
        return self.strategy.own_teachers or self.trainer.replays_by_task

    def _measure(
        self, state: State, task: Items, stored: Items | None, origins: Any
    ) -> tuple[planning.TaskItems, Requirements]:
        trainer, bits = self.trainer, draw_bits(bits_of(state.seed), state.tasks)
        terms = [term.part for term in trainer.terms_on("stored")]
        has_rules = bool(trainer.hooks) or self.strategy.transform is not None
        replays = self.stores_examples and (bool(terms) or has_rules)
        items = planning.task_items(
            trainer, self.settings.batching, task, stored, origins, bits, replays
        )
        # A fault in a user's term should not wait for the second task.
        modules = (str(getattr(term.loss, "__module__", "")) for term in terms)
        rehearses = replays and not all(module.startswith("ugcl_jax.") for module in modules)
        return items, planning.requirements_of(trainer, items, self.settings.epochs, rehearses)

    def _preview(self, workload: Workload) -> Iterator[tuple[Requirements | None, int]]:
        """Each task's requirements and number of outputs, found without training.

        The requirements are None with a user's memory, which may depend on the trained network.
        """
        state, scaler = State(workload.seed), None
        remember, labelling = self.strategy.remember, labelling_of(self.settings)
        rule = remember.rule if isinstance(remember, BalancedBuffer) else None
        is_known = remember is None or rule is not None or isinstance(remember, Everything)
        for task in workload.tasks:
            check_scenario(self.trainer.scenario, task)
            state = replace(state, classes=labelling.add_classes(state.classes, task.labels))
            required = None
            if is_known:
                if rule is not None and rule.selection != "random":
                    scaler = scaler or fit_scaler(
                        task, standardise=self.trainer.network.standardises
                    )
                    task = scale_items(scaler, task)
                task, stored, memory = self._split(state, task)
                origins = None
                if stored is not None and self.trainer.replays_by_task:
                    state = replace(state, extras=origins_of(stored, state.extras, state.tasks - 1))
                    origins = state.extras["origins"]
                required = self._measure(state, task, stored, origins)[1]
                state = replace(state, memory=memory)
            yield required, capacity_for(self._width(state))
            state = replace(state, tasks=state.tasks + 1)

    def _job(self, stage: Stage, previous: Params, stored: Items | None) -> Job:
        _, state, params, task = stage
        origins = None
        if stored is not None and self._tracks_origins:
            origins = origins_of(stored, state.extras, state.tasks)["origins"]
        items, required = self._measure(state, task, stored, origins)
        plan = self.plan
        if not plan.holds(required):
            sizing = len(params["head"]["kernel"]), planning.takes_one_shape(self.settings)
            plan = plan.resize_for([required], *sizing)

        # A transform's arrays have the length of the parameters that its stage was shown.
        capacity = max(len(known_classes(params)), plan.classes * (self.strategy.transform is None))
        params = with_capacity(params, capacity)

        def encode(part: Items) -> np.ndarray:
            labels = encode_labels(self.settings, state, part.labels)
            return labels if labels.ndim == 1 else pad_to(labels.T, capacity, np.nan).T

        def as_teacher(model: Params) -> Params:
            return with_capacity(params | {key: model[key] for key in ("body", "head")}, capacity)

        labels = encode(task)
        classes = (
            np.isin(np.arange(capacity), labels) if labels.ndim == 1 else known_classes(params)
        )
        arrays = planning.arrays_of(self.trainer, items, required, plan, encode, classes)
        teachers = Teachers(as_teacher(previous))
        if arrays.replay is not None and (self.strategy.teachers or self.strategy.own_teachers):
            replaying = stage._replace(state=replace(state, memory=stored))
            models, choices = self._teachers(replaying, origins)
            models = [as_teacher(model) for model in models]
            models += models[-1:] * (round_up(max(len(models), plan.teachers), 1) - len(models))
            stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
            teachers = Teachers(
                teachers.previous, stack, pad_to(choices, len(arrays.replay.examples.owners))
            )

        hooks = self._hooks(stage, params)
        optimizer = self.trainer.optimizer.for_lengths(arrays.shapes.lengths)
        trainer = replace(self.trainer, optimizer=optimizer, hooks=tuple(hook for hook, _ in hooks))
        counts = np.int32(state.tasks), np.int32(required.sizes.steps), np.uint32(items.bits)
        current = Task(arrays.sampler, arrays.replay, teachers, classes, *counts)
        hyper = {key: np.float32(value) for key, value in self.hyper.items()}
        return Job(
            trainer=trainer,
            shapes=arrays.shapes,
            group_size=plan.group_size if arrays.is_resident else 1,
            is_resident=arrays.is_resident,
            params=params,
            hooks=tuple(hook_state for _, hook_state in hooks),
            task=current,
            hyper=hyper,
            sample=arrays.sample,
        )

    def _teachers(self, stage: Stage, origins: Any) -> tuple[list[Params], np.ndarray]:
        """The teachers of the stored items, and each item's place among them."""
        if self.strategy.teachers is not None:
            pairs = self.strategy.teachers(stage)
        else:
            models = find_extra(stage.state.extras, "models") or {}
            tasks = () if origins is None else np.unique(origins)
            pairs = [(models.get(str(task), stage.params), origins == task) for task in tasks]
        choices = np.full(len(stage.state.memory or ()), len(pairs), np.int32)
        for number, (_, mask) in enumerate(pairs):
            choices[mask] = number
        return [*(jax.device_get(params) for params, _ in pairs), stage.params], choices

    def _hooks(self, stage: Stage, params: Params) -> list[tuple[Bound, Any]]:
        """The strategy's hooks and its transforms, in the order of a chain, with their states."""
        hooks = []
        for hook, first in zip(self.trainer.hooks, self.trainer.hook_states(params), strict=True):
            saved, first = extras_at(stage.state.extras, hook.part.place), jax.device_get(first)
            is_saved = isinstance(saved, dict) and saved.keys() >= first.keys()
            hooks.append(
                (hook, _resize({key: saved[key] for key in first}, first) if is_saved else first)
            )
        hooks += [(Bound(hook), held) for hook, held in transforms_of(self.strategy, stage)]
        return sorted(hooks, key=lambda pair: pair[0].part.place)

    def _extras(self, stage: Stage, hooks: tuple[Bound, ...], states: tuple[Any, ...]) -> Any:
        """The extras after a task: `consolidate`'s, the hooks' states, and items' origins."""
        strategy, state = self.strategy, stage.state
        extras = state.extras if strategy.consolidate is None else strategy.consolidate(stage)
        of_hooks = (states[hooks.index(hook)] for hook in self.trainer.hooks)
        likes, taken = jax.device_get(self.trainer.hook_states(stage.params)), set[Any]()
        for hook, values, like in zip(self.trainer.hooks, of_hooks, likes, strict=True):
            for key in taken & (keys := {(hook.part.place, key) for key in like}):
                raise InputError(
                    f"two hooks keep {key[1]!r}; rename one, or chain a Strategy for each"
                )
            extras = with_extras(extras, hook.part.place, _resize(values, like))
            taken |= keys
        if state.memory is not None and self._tracks_origins:
            kept: dict[str, Any] = origins_of(state.memory, state.extras, state.tasks)
            if strategy.own_teachers:
                earlier = find_extra(state.extras, "models") or {}
                models = earlier | {str(state.tasks): stage.params}
                kept["models"] = {key: models[key] for key in map(str, np.unique(kept["origins"]))}
            extras = with_extras(extras, (), kept)
        return extras


def check_online(name: str, strategy: Strategy, settings: Settings) -> None:
    """Refuse a method that needs task boundaries, and settings that would have no effect."""
    if reason := _boundary_need(strategy):
        raise InputError(
            f"{name} needs task boundaries, to {reason}, and an online stream has none; "
            f"the methods that suit are {SUITED}"
        )
    usual, stores = Settings(scenario=settings.scenario), strategy.remember is not None
    faults = {k: why for k, why in _NOT_ONLINE.items() if getattr(settings, k) != getattr(usual, k)}
    if not stores:
        faults.pop("memory_per_class", None)
    if stores and settings.selection not in (None, "random"):
        faults["selection"] = "its reservoir is a random sample"
    if settings.batching == "full" and settings.scenario == "nodes":
        faults["batching"] = "a batch's nodes come with sampled neighbours"
    for key, why in faults.items():
        raise InputError(f"{key} cannot be set for {name} on an online stream: {why}")


def check_offline(settings: Settings) -> None:
    """Refuse the setting that only an online stream reads."""
    if settings.passes != 1:
        raise InputError("passes needs an online stream; set online under [stream], or use epochs")


def _items_are_graphs(settings: Settings) -> bool:
    return UNITS[settings.scenario].choose(of_graphs=True, of_nodes=False)


def _boundary_need(strategy: Strategy) -> str | None:
    """What a strategy needs task boundaries for; None if it needs none."""
    remember, hooks = strategy.remember, strategy.hooks
    is_reservoir = isinstance(remember, BalancedBuffer) and not remember.rule.grows
    needs = {
        "train on all tasks so far": strategy.retrains,
        "freeze the network": strategy.freezes,
        "take a teacher": any(term.needs_teacher for term in strategy.terms),
        "choose what it stores": remember is not None and not is_reservoir,
        "replay each task apart": any(hook.by_task for hook in hooks),
        "act when a task ends": any(hook.end_task for hook in hooks),
        "act between tasks": any(getattr(strategy, part) for part in HOST_PARTS),
    }
    return next((need for need, has_it in needs.items() if has_it), None)


def _resize(tree: Any, like: Any) -> Any:
    """Cut the host arrays of `tree` to the shapes of `like`, or extend them by its values."""

    def one(old: Any, new: Any) -> np.ndarray:
        old = np.asarray(old)
        if old.shape == new.shape:
            return old
        shared, values = tuple(map(slice, np.minimum(old.shape, new.shape))), np.array(new)
        values[shared] = old[shared]
        return values

    return jax.tree.map(one, tree, like)
