"""Calibrates each view and weighs them all, on leave-one-out outputs, for each kind of target."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import log_softmax

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.methods.closed_form.calibration import least_brier
from ugcl_jax.methods.targets import CLASSES, NUMBER, Target
from ugcl_jax.methods.views.keeping import Examples

PRIOR_ITEMS = 20.0
"""The weights are drawn towards their defaults about as hard as so many labels would draw them.

A number tells more than a label, so there it is one item.
"""

SMALL_CLASS = 3
"""Classes count equally, but one with about so few examples counts half."""

DEEPEST_VETO = 8.0
"""No view puts a class further below its favourite than this, in logits."""

SHARE_POWERS = (0.0, 0.25, 0.5)
"""Ridge outputs are divided by the class's share to one of these powers."""

CLEAR_GAIN = 0.7
NEWTON_STEPS = 30


class Mixer(ABC):
    """How outputs are judged and mixed. `outputs` are (K, C), for K `examples`."""

    @abstractmethod
    def loss(self, outputs: np.ndarray, examples: Examples) -> float:
        """What a view's shrinkage should make least."""

    @abstractmethod
    def is_clearly_less(self, loss: float, other: float) -> bool:
        """Whether one `loss` is less than another by more than chance would make it."""

    @abstractmethod
    def calibration(
        self, outputs: np.ndarray, examples: Examples, shares: np.ndarray | None
    ) -> tuple[float, float]:
        """The best inverse temperature and share power of a view."""

    @abstractmethod
    def opinion(self, outputs: Any, scales: Any) -> Any:
        """A view's `outputs` as they enter the mix, for its (C,) `scales`. Jittable."""

    @abstractmethod
    def weights(
        self, opinions: np.ndarray, examples: Examples, usual: np.ndarray, worth: np.ndarray
    ) -> np.ndarray:
        """(V,) non-negative weights for (V, K, C) `opinions`, drawn towards the `usual` ones.

        Each class counts by its (C,) `worth`.
        """


class ClassMixer(Mixer):
    """The weighted sum of the views' logits has the least cross-entropy."""

    def loss(self, outputs: np.ndarray, examples: Examples) -> float:
        return least_brier(outputs, examples.groups, _balance(examples))[0]

    def is_clearly_less(self, loss: float, other: float) -> bool:
        return loss < CLEAR_GAIN * other - 0.02

    def calibration(
        self, outputs: np.ndarray, examples: Examples, shares: np.ndarray | None
    ) -> tuple[float, float]:
        labels, balance = examples.groups, _balance(examples)
        trials = {
            power: least_brier(outputs * share_factors(shares, power), labels, balance)
            for power in ((0.0,) if shares is None else SHARE_POWERS)
        }
        # Rounding must not decide between powers that do the same.
        best = min(trials, key=lambda power: (round(trials[power][0], 5), -power))
        return trials[best][1], best

    def opinion(self, outputs: Any, scales: Any) -> Any:
        xp, logits = array_module(outputs, scales), outputs * scales
        logits = xp.maximum(logits - logits.max(axis=1, keepdims=True), -DEEPEST_VETO)
        return logits - logits.mean(axis=1, keepdims=True)

    def weights(
        self, opinions: np.ndarray, examples: Examples, usual: np.ndarray, worth: np.ndarray
    ) -> np.ndarray:
        balance, own = (
            _balance(examples, worth[examples.groups]),
            (np.arange(len(examples.groups)), examples.groups),
        )
        pull = PRIOR_ITEMS * np.square(balance).sum()
        flat, right = opinions.reshape(len(opinions), -1), opinions[:, *own] @ balance

        def loss_and_chances(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax((weights @ flat).reshape(opinions.shape[1:]), axis=1)
            return pull * np.square(weights - usual).sum() / 2 - logs[own] @ balance, np.exp(logs)

        weights, (loss, chances) = usual, loss_and_chances(usual)
        for _ in range(NEWTON_STEPS):
            means = np.einsum("vkc,kc->vk", opinions, chances)
            curvature = (flat * (chances * balance[:, None]).ravel()) @ flat.T
            curvature += pull * np.eye(len(usual)) - (means * balance) @ means.T
            slope = means @ balance - right + pull * (weights - usual)
            step = _least_quadratic(curvature, curvature @ weights - slope) - weights
            if -slope @ step < 1e-10:
                break
            while (trial := loss_and_chances(weights + step))[0] > loss + 1e-12:
                step /= 2
            weights, (loss, chances) = weights + step, trial
        return weights


class NumberMixer(Mixer):
    """The weighted sum of the views' distances from the mean has the least squared error."""

    def loss(self, outputs: np.ndarray, examples: Examples) -> float:
        errors = outputs[:, 0] - examples.codes
        return float(np.log(np.abs(errors - errors.mean()).mean() + 1e-30))

    def is_clearly_less(self, loss: float, other: float) -> bool:
        return bool(loss < other + np.log(CLEAR_GAIN))

    def calibration(
        self, outputs: np.ndarray, examples: Examples, shares: np.ndarray | None
    ) -> tuple[float, float]:
        return 1.0, 0.0

    def opinion(self, outputs: Any, scales: Any) -> Any:
        return outputs

    def weights(
        self, opinions: np.ndarray, examples: Examples, usual: np.ndarray, worth: np.ndarray
    ) -> np.ndarray:
        outputs = opinions[:, :, 0] - opinions[:, :, 0].mean(axis=1, keepdims=True)
        goals = examples.codes - examples.codes.mean()
        # An item's worth is its noise, of which the best view's error tells.
        noise = np.square(outputs - goals).mean(axis=1).min()
        curvature = outputs @ outputs.T
        pull = noise + 1e-12 * curvature.trace() or 1.0
        return _least_quadratic(
            curvature + pull * np.eye(len(usual)), outputs @ goals + pull * usual
        )


MIXERS: dict[Target, Mixer] = {CLASSES: ClassMixer(), NUMBER: NumberMixer()}


def share_factors(shares: np.ndarray | None, power: float) -> Any:
    """(C,) what lifts the outputs of rare classes, which ridge regression holds down."""
    if shares is None or not power:
        return 1.0
    return np.where(shares > 0, shares * len(shares), 1) ** -power


def _balance(examples: Examples, worth: Any = 1.0) -> np.ndarray:
    weights = worth / (np.bincount(examples.groups)[examples.groups] + SMALL_CLASS)
    return weights / weights.sum()


def _least_quadratic(curvature: np.ndarray, pull: np.ndarray) -> np.ndarray:
    """The w >= 0 of least w' curvature w / 2 - pull' w."""
    from scipy.optimize import nnls  # Slow to import, and predicting has no use for it.

    factor = np.linalg.cholesky(curvature)
    return nnls(factor.T, solve_triangular(factor, pull, lower=True), maxiter=100 * len(pull))[0]
