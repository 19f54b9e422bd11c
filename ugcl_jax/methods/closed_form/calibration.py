"""Calibration, prediction intervals and estimated scores, from leave-one-out outputs.

A target's `Check` holds either a number's sorted absolute `errors` with its `transform` and their
`widening`, or the `calibration` from logits of equally common classes to observed ones. Where a
document's fields were solved apart, it holds `groups`: each has the `columns` of its fields and
then of the background, their `counts`, and perhaps a `calibration`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ugcl_jax import metrics
from ugcl_jax.exact.fitting import HeldOut
from ugcl_jax.exact.objectives import apply_transforms, inverse_transform
from ugcl_jax.exact.stacking import LEAST_SAMPLES, minimise
from ugcl_jax.graphs.batching import row_chunks
from ugcl_jax.methods.closed_form.state import exact_state_of
from ugcl_jax.methods.contract import Info, State
from ugcl_jax.methods.settings import Settings

Check: TypeAlias = dict[str, Any]

PRIOR_ITEMS = 2.0
"""A calibration is drawn towards doing nothing about as hard as this many labels would draw it."""

COVERED = 0.99
"""A calibration needs samples of the classes that hold this share of all items."""

USUAL_GROWTH, GROWTH_ITEMS = 0.25, 50
"""Errors grow by about this share for each deviation of distance, until this many items differ."""

MOST_CONFUSIONS = 3

ERROR_BLOCK = 5
"""An exported model has a number's errors only as means of this many."""

ABSENT = 1e-30
"""The count of a class that a group of fields has no item of."""


def check_target(
    held_out: HeldOut,
    counts: np.ndarray,
    classes: tuple[str, ...],
    is_named: bool = False,
    transform: int = 0,
) -> tuple[Check, Info]:
    """A target's check, and an `estimate` of its scores; nothing if too few items were left out.

    (C,) `counts` are those of all its items. The estimate is for the default predictions, which go
    by the observed priors if the target `is_named`.
    """
    scores = held_out.outputs[held_out.is_sample, : len(counts)].astype(np.float64)
    codes = held_out.labels[held_out.is_sample]
    if len(codes) < LEAST_SAMPLES or (np.count_nonzero(counts) == 1 and classes):
        return {}, {}
    if not classes:
        estimate = {"items": len(codes)} | metrics.number_scores(codes, scores[:, 0])
        errors = np.sort(errors_of(held_out, transform))
        return {"errors": errors, "transform": np.array(transform)}, {"estimate": estimate}
    scores, counts = np.nan_to_num(scores, neginf=0), np.maximum(counts, ABSENT)
    # The samples are chosen evenly by class, and have to stand for the classes as they are.
    sampled = np.bincount(codes, minlength=len(counts))
    weights, check = (counts / np.maximum(sampled, 1))[codes], {}
    if counts[sampled > 0].sum() >= COVERED * counts.sum():
        check["calibration"] = _fit_calibration(scores, codes, weights, counts)
    predicted = (observed_logits(scores, counts, check) if is_named else scores).argmax(axis=1)
    # The only item of a class cannot be left out, and would be missed.
    lone = np.sum(counts == 1) / counts.sum()
    estimate = {
        "items": len(codes),
        "accuracy": 100 * float(np.average(predicted == codes, weights=weights) * (1 - lone)),
        "macro_accuracy": metrics.macro_accuracy(codes, predicted),
        "auc": metrics.ranking_scores(codes, scores)["auc"],
        "confusions": _confusions(codes, predicted, classes),
    }
    return check, {"estimate": estimate}


def observed_priors(
    method: str, settings: Settings, state: State, target: str, counts: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """The function from a `target`'s own (K, C) scores to its logits under the observed priors.

    `settings` are the `method`'s resolved ones, and (C,) `counts` the training items of each class.
    """
    exact, evened = exact_state_of(state), 1.0
    if not settings.multi_target and exact is None:
        # A softmax has learnt how common the classes are, but for what its loss has evened.
        evened = settings.class_balance * (method != "majority")
    check = {} if exact is None else exact.checks.get(target, {})
    return partial(observed_logits, counts=counts**evened, check=check)


def observed_logits(scores: np.ndarray, counts: np.ndarray, check: Check) -> np.ndarray:
    """(K, C) `scores` for equally common classes, as logits for classes of these (C,) `counts`."""
    if "groups" in check:
        leads = np.zeros_like(scores)
        for group in check["groups"]:
            logits = observed_logits(scores[:, group["columns"]], group["counts"], group)
            leads[:, group["columns"]] = logits - logits[:, -1:]
        return leads
    shifts = np.log(counts / counts.sum())
    if "calibration" not in check:
        return scores + shifts
    logits = np.empty(scores.shape)
    for span, some in row_chunks(scores, np.arange(len(scores))):  # All nodes may come at once.
        logits[span] = _calibrate(_split_scores(some), check["calibration"]) + shifts
    return logits


def select_classes(check: Check, chosen: np.ndarray) -> Check:
    """Restrict a check of classes to the `chosen` ones."""
    return {key: np.r_[values[:2], values[2:][chosen]] for key, values in check.items()}


def pad_classes(check: Check, count: int) -> Check:
    """Extend a check to `count` classes. A new one has no bias."""
    if "calibration" not in check:
        return check
    return {"calibration": np.pad(check["calibration"], (0, 2 + count - len(check["calibration"])))}


def blur_errors(check: Check) -> Check:
    """Replace a number's errors by the means of blocks, so that none is a single item's."""
    if "errors" not in check:
        return check
    blocks = np.array_split(check["errors"], len(check["errors"]) // ERROR_BLOCK)
    errors = np.concatenate([np.full(len(block), block.mean()) for block in blocks])
    return {"errors": errors, "transform": check.get("transform", np.array(0))}


def errors_of(held_out: HeldOut, transform: Any) -> np.ndarray:
    """The samples' absolute errors for a number, under its `transform`."""
    outputs, labels = held_out.outputs[held_out.is_sample], held_out.labels[held_out.is_sample]
    return np.abs(apply_transforms(outputs[:, 0]) - apply_transforms(labels))[:, transform]


def fit_widening(errors: np.ndarray, distances: np.ndarray) -> Check:
    """Fit a line to the samples' `errors` by their `distances`, and scale the errors by it."""
    deviation, gaps = max(distances.std(), 1e-3), distances - distances.mean()
    found = errors @ gaps / deviation / max(errors.mean(), 1e-30)
    slope = max((found + USUAL_GROWTH * GROWTH_ITEMS) / (len(errors) + GROWTH_ITEMS), 0) / deviation
    line = np.array([1 - slope * distances.mean(), slope])
    return {"widening": line, "scaled_errors": np.sort(errors / _widths(line, distances))}


def half_width(check: Check, share: float, key: str = "errors") -> float | None:
    """The error that `share` of new items stay within; None if too few were left out to say.

    Of n sorted leave-one-out errors, it is number ceil(share (n + 1)), as in conformal prediction.
    """
    errors = check.get(key, np.zeros(0))
    rank = int(np.ceil(share * (len(errors) + 1) - 1e-9))
    return float(errors[rank - 1]) if 0 < rank <= len(errors) else None


def interval_ends(check: Check, numbers: np.ndarray, share: float, distances: Any = None) -> Any:
    """(2, K) around predicted `numbers`, even under their transform; None without `half_width`.

    They lie further apart for the items at greater (K,) `distances` from the kept ones.
    """
    reach: Any = half_width(check, share)
    if reach is None:
        return np.full((2, len(numbers)), None)
    if distances is not None and (scaled := half_width(check, share, "scaled_errors")) is not None:
        reach = scaled * _widths(check["widening"], distances)[:, None]
    column, centres = check.get("transform", 0), apply_transforms(numbers)
    return [inverse_transform(centres + side)[:, column].astype(float) for side in (-reach, reach)]


def _widths(line: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """An item's twin has been measured with noise too, so no width is below half the usual."""
    return np.maximum(line[0] + line[1] * distances, 0.5)


def _split_scores(scores: np.ndarray) -> np.ndarray:
    """(2, K, C) centred scores, as the sum of a part that rises near zero and one far from it."""
    centred = scores - scores.mean(axis=1, keepdims=True)
    near = np.arcsinh(centred)
    return np.stack([near, centred - near])


def _calibrate(slopes: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    return np.tensordot(calibration[:2], slopes, 1) + calibration[2:]


def _fit_calibration(
    scores: np.ndarray, codes: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Two slopes and a bias for each class, of least cross-entropy. No ranking changes."""
    slopes, at_label = _split_scores(scores), (np.arange(len(codes)), codes)
    usual, weights = np.r_[1.0, 1.0, np.zeros(len(counts))], weights / weights.sum()
    penalty = PRIOR_ITEMS * np.square(weights).sum()

    def expansion(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        logits, gap = _calibrate(slopes, values) + np.log(counts), values - usual
        logits -= logits.max(axis=1, keepdims=True)
        odds = np.exp(logits.clip(min=-60))
        totals = odds.sum(axis=1)
        loss = (np.log(totals) - logits[at_label]) @ weights + penalty * gap @ gap / 2
        chances = odds / totals[:, None]
        centred = slopes - np.einsum("skc,kc->sk", slopes, chances)[..., None]
        masses, rooted = chances * weights[:, None], chances * np.sqrt(weights)[:, None]
        spread, biases = centred * masses, masses.sum(axis=0)
        gradient = np.r_[
            -centred[:, *at_label] @ weights, biases - np.bincount(codes, weights, len(counts))
        ]
        corner, cross = spread.reshape(2, -1) @ centred.reshape(2, -1).T, spread.sum(axis=1)
        hessian = np.block([[corner, cross], [cross.T, np.diag(biases) - rooted.T @ rooted]])
        return loss, gradient + penalty * gap, hessian + penalty * np.eye(len(usual))

    return minimise(expansion, usual, np.r_[0.02, 0.02, np.full(len(counts), -np.inf)])


def _confusions(
    codes: np.ndarray, predicted: np.ndarray, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """The commonest mistakes, each with the share of its class that it befalls."""
    pairs, counts = np.unique(
        np.c_[codes, predicted][codes != predicted], axis=0, return_counts=True
    )
    sizes = np.bincount(codes)[pairs[:, 0]]
    # One mistake in a class of two says little.
    worst = np.argsort(-counts / (sizes + LEAST_SAMPLES), kind="stable")[:MOST_CONFUSIONS]
    return [
        {
            "label": classes[pairs[at, 0]],
            "taken_for": classes[pairs[at, 1]],
            "share": 100 * float(counts[at] / sizes[at]),
        }
        for at in worst
    ]
