"""The methods by name, each a short recipe over public parts."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from jax.sharding import Mesh

from ugcl_jax.methods import terms
from ugcl_jax.methods.contract import Learner
from ugcl_jax.methods.memory import keep_everything, update_buffer
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.trained import Strategy, trained

Recipe: TypeAlias = Callable[[Settings, Mesh | None], Learner]


def finetune(settings: Settings, mesh: Mesh | None = None) -> Learner:
    """Plain training on each task: the lower bound."""
    return trained(settings, Strategy(), mesh)


def joint(settings: Settings, mesh: Mesh | None = None) -> Learner:
    """Keeps every task, and goes on training on all of them: the upper bound."""
    return trained(settings, Strategy(remember=keep_everything, retrains=True), mesh)


def experience_replay(
    settings: Settings, mesh: Mesh | None = None, *, local: bool = False, global_: bool = False
) -> Learner:
    """Replay from a class-balanced buffer, with local and global structure distillation."""
    structure = []
    if local and settings.local_nodes:
        structure.append(terms.local_structure(settings.beta, settings.local_nodes))
    if global_:
        structure.append(terms.global_structure(settings.gamma))
    if settings.distil_current:
        structure += [t._replace(name=f"{t.name}-current", on="current") for t in structure]
    parts = terms.replay(settings.class_balance), *structure
    return trained(settings, Strategy(parts, partial(update_buffer, settings)), mesh)


RECIPES: dict[str, Recipe] = {
    "finetune": finetune,
    "joint": joint,
    "er": experience_replay,
    "er-gs": partial(experience_replay, global_=True),
    "er-ls": partial(experience_replay, local=True),
    "er-gs-ls": partial(experience_replay, local=True, global_=True),
}
