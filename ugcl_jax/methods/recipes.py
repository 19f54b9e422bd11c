"""The methods by name, each a short recipe over public parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from ugcl_jax.errors import InputError
from ugcl_jax.methods.closed_form.calibration import Search
from ugcl_jax.methods.closed_form.learner import Readout, closed_form
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.frozen import over_encoder
from ugcl_jax.methods.gradient import terms
from ugcl_jax.methods.gradient.gem import gem
from ugcl_jax.methods.gradient.penalties import ewc, mas, twp
from ugcl_jax.methods.gradient.trained import Strategy, trained
from ugcl_jax.methods.memory.buffer import extend_buffer, keep_everything, update_buffer
from ugcl_jax.methods.references import independent, majority
from ugcl_jax.methods.settings import Settings, given
from ugcl_jax.models.backbones.perceptron import Perceptron
from ugcl_jax.models.encoders.random_features import (
    DiffusionFeatures,
    GraphFeatures,
    NeighbourFeatures,
)
from ugcl_jax.models.encoders.reservoir import Reservoir
from ugcl_jax.models.encoders.reservoir_encoder import ReservoirEncoder
from ugcl_jax.models.readouts.leave_one_out import ridge_classifier

Recipe: TypeAlias = Callable[[Settings], Learner]

LWF = {"distillation": 1.0, "temperature": 2.0}

READOUT_UNITS = 256
BOXES_PER_DOCUMENT = 32
"""A readout draws single boxes, so many for each document of `batch_size`."""


def finetuning(settings: Settings) -> Strategy:
    """Plain training on each task: the lower bound."""
    return Strategy()


def feature_extraction(settings: Settings) -> Strategy:
    """The first task trains the network, and later ones only their own output units."""
    return Strategy(freezes=True)


def joint_training(settings: Settings) -> Strategy:
    """Keeps every task, and goes on training on all of them: the upper bound."""
    return Strategy(remember=keep_everything, retrains=True)


def distilling(settings: Settings) -> Strategy:
    """The old classes' logits are distilled on the new items: the loss of `lwf` and `dk`."""
    temperature = given(settings.temperature, 1.0)
    weight = given(settings.distillation, temperature**2)
    every_node = settings.scenario == "nodes-in-graphs"
    return Strategy((terms.distillation(weight, temperature, every_node),))


def er_gnn(settings: Settings) -> Strategy:
    """ER-GNN (Zhou and Cao, 2021): replay of each class's most typical items, kept for good."""
    return replace(replay_strategy(settings), remember=partial(extend_buffer, settings))


def structure_replay(settings: Settings, local: bool = False, global_: bool = False) -> Strategy:
    """Replay from a class-balanced buffer, with local and global structure distillation."""
    structure = []
    if local and settings.local_nodes:
        structure.append(terms.local_structure(settings.beta, settings.local_nodes))
    if global_:
        structure.append(terms.global_structure(settings.gamma))
    if settings.distil_current:
        structure += [t._replace(name=f"{t.name}-current", on="current") for t in structure]
    return replay_strategy(settings, *structure)


def replay_strategy(settings: Settings, *further: terms.Term) -> Strategy:
    """The buffer and the replay loss of `er`, with `further` terms beside it."""
    parts = terms.classification("replay", settings.class_balance, "stored"), *further
    return Strategy(parts, remember=partial(update_buffer, settings))


def over_network(strategy: Callable[[Settings], Strategy]) -> Recipe:
    """The recipe that trains a graph network by `strategy`."""
    return lambda settings: trained(settings, strategy(settings))


def over_reservoir(strategy: Callable[[Settings], Strategy]) -> Recipe:
    """The recipe that trains a readout of the reservoir by `strategy`."""

    def recipe(settings: Settings) -> Learner:
        boxes = BOXES_PER_DOCUMENT if settings.scenario == "nodes-in-graphs" else 1
        own = {"scenario": "graphs", "batch_size": boxes * settings.batch_size}
        of_vectors = settings.model_copy(update=own)
        perceptron = Perceptron(READOUT_UNITS if settings.readout == "mlp" else None)
        readout = trained(of_vectors, strategy(of_vectors), perceptron)
        return over_encoder(settings, reservoir_encoder(settings), readout)

    return recipe


def with_defaults(recipe: Recipe, **defaults: Any) -> Recipe:
    """`recipe`, with its own values for settings that were left open."""

    def filled(settings: Settings) -> Learner:
        own = {key: given(getattr(settings, key), value) for key, value in defaults.items()}
        return recipe(settings.model_copy(update=own))

    return filled


def gesn_slda(settings: Settings) -> Learner:
    """The reservoir with exact streaming linear discriminant analysis."""
    if settings.regression:
        raise InputError("gesn-slda learns classes only; for regression use analytic or gesn-ridge")
    return closed_form(settings, reservoir_encoder(settings), Readout())


def gesn_ridge(settings: Settings) -> Learner:
    """The reservoir with exact streaming ridge regression, on one-hot or numeric targets."""
    return closed_form(settings, reservoir_encoder(settings), Readout(ridge_classifier))


def analytic(settings: Settings) -> Learner:
    """Wide random features with exact streaming LDA, or ridge regression for numeric targets."""
    width = {} if settings.random_features is None else {"width": settings.random_features}
    if settings.scenario == "graphs":
        return closed_form(settings, GraphFeatures(**width), Readout(standardise=True))
    if settings.scenario == "nodes":
        # Nodes drift as their graph grows, which leaving one out cannot show; shrinkage guards it.
        return closed_form(settings, DiffusionFeatures(**width), Readout(search=Search(least=0.3)))
    # Blank boxes taken as background hide some fields, and that noise drives the choice too high.
    return closed_form(settings, NeighbourFeatures(**width), Readout(search=Search(most=0.1)))


def reservoir_encoder(settings: Settings) -> ReservoirEncoder:
    """The encoder of the `gesn` methods."""
    reservoir = Reservoir(
        settings.units,
        settings.spectral_radius,
        settings.input_scale,
        settings.tolerance,
        settings.max_steps,
    )
    pooling = settings.pooling if settings.scenario == "graphs" else None
    return ReservoirEncoder(reservoir, pooling, own_radius=settings.graph_radius == "own")


RECIPES: dict[str, Recipe] = {
    "finetune": over_network(finetuning),
    "feature-extraction": over_network(feature_extraction),
    "independent": independent,
    "joint": over_network(joint_training),
    "majority": majority,
    "ewc": over_network(ewc),
    "mas": over_network(mas),
    "twp": over_network(twp),
    "gem": over_network(gem),
    "lwf": with_defaults(over_network(distilling), **LWF, softmax="task"),
    "dk": with_defaults(over_network(distilling), temperature=4.0),
    "er-gnn": over_network(er_gnn),
    "er": over_network(replay_strategy),
    "er-gs": over_network(partial(structure_replay, global_=True)),
    "er-ls": over_network(partial(structure_replay, local=True)),
    "er-gs-ls": over_network(partial(structure_replay, local=True, global_=True)),
    "gesn-naive": over_reservoir(finetuning),
    "gesn-replay": over_reservoir(replay_strategy),
    "gesn-lwf": with_defaults(over_reservoir(distilling), **LWF),
    "gesn-ewc": over_reservoir(ewc),
    "gesn-joint": over_reservoir(joint_training),
    "gesn-slda": gesn_slda,
    "gesn-ridge": gesn_ridge,
    "analytic": analytic,
}
