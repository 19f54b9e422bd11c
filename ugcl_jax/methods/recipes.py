"""The methods by name, each a short recipe over public parts."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from ugcl_jax.errors import InputError
from ugcl_jax.methods import terms
from ugcl_jax.methods.calibration import Search
from ugcl_jax.methods.closed_form import Readout, closed_form
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.memory import keep_everything, update_buffer
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.trained import Strategy, trained
from ugcl_jax.models.encoders import ReservoirEncoder
from ugcl_jax.models.random_features import DiffusionFeatures, GraphFeatures, NeighbourFeatures
from ugcl_jax.models.readouts import ridge_classifier
from ugcl_jax.models.reservoir import Reservoir

Recipe: TypeAlias = Callable[[Settings], Learner]


def finetune(settings: Settings) -> Learner:
    """Plain training on each task: the lower bound."""
    return trained(settings, Strategy())


def joint(settings: Settings) -> Learner:
    """Keeps every task, and goes on training on all of them: the upper bound."""
    return trained(settings, Strategy(remember=keep_everything, retrains=True))


def experience_replay(settings: Settings, local: bool = False, global_: bool = False) -> Learner:
    """Replay from a class-balanced buffer, with local and global structure distillation."""
    structure = []
    if local and settings.local_nodes:
        structure.append(terms.local_structure(settings.beta, settings.local_nodes))
    if global_:
        structure.append(terms.global_structure(settings.gamma))
    if settings.distil_current:
        structure += [t._replace(name=f"{t.name}-current", on="current") for t in structure]
    return trained(settings, replay_strategy(settings, *structure))


def replay_strategy(settings: Settings, *further: terms.Term) -> Strategy:
    """The buffer and the replay loss of `er`, with `further` terms beside it."""
    parts = terms.classification("replay", settings.class_balance, "stored"), *further
    return Strategy(parts, remember=partial(update_buffer, settings))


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
    "finetune": finetune,
    "joint": joint,
    "er": experience_replay,
    "er-gs": partial(experience_replay, global_=True),
    "er-ls": partial(experience_replay, local=True),
    "er-gs-ls": partial(experience_replay, local=True, global_=True),
    "gesn-slda": gesn_slda,
    "gesn-ridge": gesn_ridge,
    "analytic": analytic,
}
