"""The strategies of the trained methods, with the settings that each reads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.gradient.memory import BUFFER_DEFAULTS, Everything, balanced_buffer
from ugcl_jax.methods.gradient.strategies.condensation import cat
from ugcl_jax.methods.gradient.strategies.gem import a_gem, gem
from ugcl_jax.methods.gradient.strategies.influence import most_influential
from ugcl_jax.methods.gradient.strategies.later_replay import der_plus_plus, er_ace
from ugcl_jax.methods.gradient.strategies.penalties import ewc, mas, twp
from ugcl_jax.methods.gradient.strategies.replay import replay_strategy, structure_replay
from ugcl_jax.methods.gradient.strategies.synaptic import si
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.labelling import labelling_of
from ugcl_jax.methods.settings import (
    BufferSettings,
    CondensationSettings,
    DistillationSettings,
    PenaltySettings,
    ProjectionSettings,
    ReplaySettings,
    Settings,
    StructureSettings,
    SynapticSettings,
    TeacherSettings,
    TopologySettings,
    keys_of,
    with_defaults,
)
from ugcl_jax.training import terms


class StrategyRecipe(NamedTuple):
    """`build(settings)`, the keys that it adds to those of plain training, and its defaults."""

    build: Callable[[Any], Strategy]
    reads: frozenset[str] = frozenset()
    defaults: Mapping[str, Any] = {}


def make_strategy(method: str, settings: Settings) -> Strategy:
    """The strategy of a method such as "ewc", for `trained`, `trained_readout` or `chain`."""
    if method not in STRATEGIES:
        raise InputError(f"{method!r} has no strategy; those that have are {', '.join(STRATEGIES)}")
    build, _, defaults = STRATEGIES[method]
    own: dict[str, Any] = {key: defaults.get(key) for key in ("softmax", "alpha")}
    return replace(build(with_defaults(settings, defaults)), **own)


def joint(settings: Settings) -> Strategy:
    """Training goes on with all the items so far."""
    return Strategy(remember=Everything(labelling_of(settings)), retrains=True)


def er_gnn(settings: Settings) -> Strategy:
    """ER-GNN (Zhou and Cao, 2021): replay of each class's most typical items, kept for good."""
    shortlist = None
    if settings.selection == "influence":
        assert settings.memory_per_class is not None
        shortlist = partial(most_influential, settings.memory_per_class)
        settings = settings.model_copy(update={"selection": "random"})
    return replace(
        replay_strategy(settings),
        remember=balanced_buffer(settings, grows=True),
        shortlist=shortlist,
    )


def distilling(settings: Settings) -> Strategy:
    """The old classes' logits are distilled on the new items: the loss of `lwf` and `dk`."""
    assert settings.distillation is not None and settings.temperature is not None
    every_node = UNITS[settings.scenario].feeds_unlabelled
    return Strategy((terms.distillation(settings.distillation, settings.temperature, every_node),))


_REPLAY = keys_of(BufferSettings, ReplaySettings)
_STRUCTURE = _REPLAY | keys_of(StructureSettings, TeacherSettings)
_PENALTY, _DISTILLATION = keys_of(PenaltySettings), keys_of(DistillationSettings)

STRATEGIES = {
    "finetune": StrategyRecipe(lambda settings: Strategy()),
    "feature-extraction": StrategyRecipe(lambda settings: Strategy(freezes=True)),
    "joint": StrategyRecipe(joint),
    "ewc": StrategyRecipe(ewc, _PENALTY, {"penalty": 1000.0}),
    "mas": StrategyRecipe(mas, _PENALTY, {"penalty": 1.0}),
    "twp": StrategyRecipe(twp, _PENALTY | keys_of(TopologySettings), {"penalty": 100.0}),
    "si": StrategyRecipe(si, keys_of(SynapticSettings, "penalty"), {"penalty": 1.0}),
    "a-gem": StrategyRecipe(a_gem, keys_of(BufferSettings, "replay_size"), BUFFER_DEFAULTS),
    "gem": StrategyRecipe(
        gem, keys_of(BufferSettings, ProjectionSettings, "replay_size"), BUFFER_DEFAULTS
    ),
    "lwf": StrategyRecipe(
        distilling, _DISTILLATION, {"distillation": 1.0, "temperature": 2.0, "softmax": "task"}
    ),
    "dk": StrategyRecipe(
        distilling,
        _DISTILLATION,
        {"temperature": 4.0, "distillation": lambda settings: settings.temperature**2},
    ),
    "er-gnn": StrategyRecipe(
        er_gnn, _REPLAY - {"memory"}, {"memory_per_class": 100, "selection": "mean-feature"}
    ),
    "er": StrategyRecipe(replay_strategy, _REPLAY, BUFFER_DEFAULTS),
    "er-gs": StrategyRecipe(
        partial(structure_replay, global_=True),
        _STRUCTURE - {"beta", "local_nodes"},
        BUFFER_DEFAULTS,
    ),
    "er-ls": StrategyRecipe(
        partial(structure_replay, local=True), _STRUCTURE - {"gamma"}, BUFFER_DEFAULTS
    ),
    "er-gs-ls": StrategyRecipe(
        partial(structure_replay, local=True, global_=True), _STRUCTURE, BUFFER_DEFAULTS
    ),
    "der++": StrategyRecipe(
        der_plus_plus,
        _REPLAY | {"distillation"},
        BUFFER_DEFAULTS | {"alpha": 0.5, "distillation": 0.1},
    ),
    "er-ace": StrategyRecipe(er_ace, _REPLAY, BUFFER_DEFAULTS | {"alpha": 0.5, "softmax": "task"}),
    "cat": StrategyRecipe(
        cat, keys_of(CondensationSettings, "memory_per_class"), {"memory_per_class": 10}
    ),
}
