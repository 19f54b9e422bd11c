"""What a network's outputs are trained towards: one softmax, or a sigmoid for each output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from ugcl_jax.methods.contract import State
from ugcl_jax.methods.labelling import Labelling, PlainLabel, labelling_of
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import CLASSES
from ugcl_jax.models.params import as_float32
from ugcl_jax.models.readouts.head import capacity_for

NUMBER_SPREAD = 2.0
"""A number is one logit from its mean at so many deviations, within which its loss is a square."""


class Objective(ABC):
    """The host's side of a loss. `criteria` has the side that is traced."""

    @abstractmethod
    def grown(self, state: State, labels: np.ndarray) -> State:
        """`state` with the outputs that a task with `labels` needs."""

    @abstractmethod
    def encode(self, state: State, labels: np.ndarray) -> np.ndarray:
        """`labels` as a batch holds them."""


class Softmax(Objective):
    """One class an item."""

    def grown(self, state: State, labels: np.ndarray) -> State:
        return replace(state, classes=CLASSES.grown(state.classes, labels))

    def encode(self, state: State, labels: np.ndarray) -> np.ndarray:
        return CLASSES.encode(labels, state.classes)


@dataclass(frozen=True)
class Sigmoids(Objective):
    """An output for each class of each target, and for each number, with a goal from 0 to 1.

    A number's goal is the sigmoid of its standard score, so one loss serves all, and an outlier's
    pull is bounded. A model's `goals` say how to read the outputs; see `read_outputs`.

    Attributes:
        balance: the setting `class_balance`, by which the loss has evened the classes already.
    """

    labelling: Labelling
    balance: float

    def grown(self, state: State, labels: np.ndarray) -> State:
        classes = self.labelling.grown(state.classes, labels)
        table, width = self.labelling.goals(labels, classes), self.labelling.width(classes)
        earlier = (state.model or {}).get("goals", {})
        goals = {key: np.zeros(capacity_for(width)) for key in _GOAL_KEYS}
        for key, values in earlier.items():
            goals[key][: len(values)] = values
        for target, _, columns in self.labelling.outputs(classes).values():
            rows = table[:, columns][~np.isnan(table[:, columns[0]])]
            if not target.is_numeric:
                counts = goals["counts"][columns] = goals["counts"][columns] + rows.sum(axis=0)
                goals["centre"][columns] = (self.balance - 1) * np.log(counts / counts.sum())
            elif not goals["scale"][columns[0]]:
                goals["centre"][columns] = rows.mean()
                goals["scale"][columns] = NUMBER_SPREAD * rows.std() or abs(rows.mean()) or 1
        model = (state.model or {}) | {"goals": as_float32(**goals)}
        return replace(state, classes=classes, model=model)

    def encode(self, state: State, labels: np.ndarray) -> np.ndarray:
        table, goals = self.labelling.goals(labels, state.classes), state.model["goals"]
        spare = len(goals["scale"]) - table.shape[1]
        table = np.pad(table, ((0, 0), (0, spare)), constant_values=np.nan)
        is_number = goals["scale"] > 0
        scores = (table - goals["centre"]) / np.where(is_number, goals["scale"], 1)
        return np.where(is_number, expit(scores), table).astype(np.float32)


_GOAL_KEYS = "counts", "centre", "scale"


def objective_of(settings: Settings) -> Objective:
    """The objective for the labels of `settings`."""
    labelling = labelling_of(settings)
    if labelling == PlainLabel(CLASSES):
        return Softmax()
    return Sigmoids(labelling, settings.class_balance)
