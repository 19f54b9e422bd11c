"""Replay from a class-balanced buffer, and structure distillation (Hoang et al., 2023)."""

import numpy as np

from ugcl_jax.errors import notify
from ugcl_jax.graphs.units import UNITS
from ugcl_jax.methods.gradient.memory import balanced_buffer
from ugcl_jax.methods.gradient.strategy import Strategy
from ugcl_jax.methods.settings import Settings
from ugcl_jax.training import terms


def replay_strategy(settings: Settings, *further: terms.Term) -> Strategy:
    """The buffer and the replay loss of `er`, with `further` terms beside it.

    With `teacher="own-task"`, a stored item's teacher is the model of the task that taught it.
    The state then keeps the model of every task that still has a stored item.
    """
    own_teachers = settings.teacher == "own-task" and any(term.needs_teacher for term in further)
    parts = terms.replay(settings.class_balance), *further
    return Strategy(parts, remember=balanced_buffer(settings), own_teachers=own_teachers)


def structure_replay(settings: Settings, local: bool = False, global_: bool = False) -> Strategy:
    """Replay from a class-balanced buffer, with local and global structure distillation."""
    structure = []
    if local and settings.local_nodes:
        _check_local_nodes(settings)
        structure.append(terms.local_structure(settings.beta, settings.local_nodes))
    if global_:
        structure.append(terms.global_structure(settings.gamma))
    if settings.distil_current:
        structure += [t._replace(name=f"{t.name}-current", on="current") for t in structure]
    return replay_strategy(settings, *structure)


def _check_local_nodes(settings: Settings) -> None:
    """Warn of a chosen K_n that no stored neighbourhood can supply."""
    if not UNITS[settings.scenario].is_one_graph or settings.distil_current:
        return
    most = np.cumprod([1, *settings.stored_fanouts[:-1]]).sum()
    if most < settings.local_nodes != Settings(scenario=settings.scenario).local_nodes:
        notify(
            f"local_nodes is {settings.local_nodes}, but a stored neighbourhood has at most {most} "
            "nodes with neighbours; store more, as with stored_fanouts=[5,4,2], which gives 26"
        )
