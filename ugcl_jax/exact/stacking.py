"""Tunes shrinkages, temperatures, a number's transform and the views' weights, by leaving out."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.exact.objectives import Head, Samples, inverse_transform
from ugcl_jax.exact.tiles import algebra, maybe, select, tiles, while_loop
from ugcl_jax.graphs.arrays import array_module

MOST_SAMPLES = 4096
MARGIN_SAMPLES = 256
"""The margins of this many samples set the range of temperatures."""

LEAST_SAMPLES = 10
DEFAULT_SHRINKAGE = 0.1
"""With fewer than `LEAST_SAMPLES`, nothing is chosen, and this is used."""

INVERSE_TEMPERATURES = np.geomspace(0.02, 50, 24, dtype=np.float32)
TOP_K = 6
"""The Brier score is taken over this many of the likeliest classes."""

TIE = 1e-3
"""Losses this close count as equal, and the larger shrinkage wins: it is safer from rounding."""

SHARE_POWERS = (0.5, 0.25, 0.0)
"""Ridge outputs are divided by the class's share to one of these powers."""

TRANSFORM_COSTS = np.array([1, 1.03, 1.04, 1.06, 1.06])
"""Each transform's absolute error is multiplied by this, so that the plainer wins a near tie."""

PRIOR_ITEMS = 20.0
"""The weights are drawn towards their defaults about as hard as this many labels would draw them.

A number tells more than a label, so there it is one item.
"""

CLEAR_GAIN = 0.7
"""A loss is clearly better than another once it is under this share of it."""

NEWTON_STEPS = 40


class Tuner(NamedTuple):
    """Makes one target's choices from the leave-one-out outputs of its `samples`.

    Attributes:
        share: the share of all training items that the samples stand for. It is below 1 if nothing
            is kept of the rest, and a choice then moves the earlier one by that share.
    """

    samples: Samples
    head: Head
    share: Any = 1.0

    @property
    def can_choose(self) -> Any:
        has_rivals = self.head.is_number | (self.head.used.sum() > 1)
        return has_rivals & ((self.samples.weights > 0).sum() >= LEAST_SAMPLES)

    def choose_or_keep(self, choose: Callable[[], Any], default: Any, earlier: Any = None) -> Any:
        """Call `choose` if there are samples enough; else keep the `earlier` or the default."""
        earlier = earlier if maybe(self.share < 1) else None
        standing = default if earlier is None else earlier
        if not maybe(self.can_choose):
            return standing
        chosen = choose()
        if earlier is not None:
            chosen = self.share * chosen + (1 - self.share) * earlier
        return select(self.can_choose, chosen, standing)

    def mask(self, outputs: Any) -> Any:
        """Zero the `outputs` of the samples that do not count."""
        is_sample = self.samples.weights[: len(outputs), None] > 0
        return array_module(outputs, is_sample).where(is_sample, outputs, 0)

    def loss(self, outputs: Any) -> Any:
        """The least Brier score, or the log absolute error, of the first samples' `outputs`."""
        if not self.head.is_number:
            return self._brier(outputs)[0]
        xp, (responses, weights) = array_module(outputs, self), self._first(len(outputs))
        used = self.head.used
        chosen = outputs if outputs.shape[1] == 1 else outputs @ used[:, None]
        errors = chosen[:, 0] - responses @ used
        return xp.log(abs(errors - errors @ weights) @ weights + 1e-30)

    def log_shrinkage(self, held_out: Callable[[Any], Any], least: float, most: float) -> Any:
        """log10 of the shrinkage of least loss: by powers of ten, then half a power each way."""
        low, high = np.log10([least, most]).tolist()
        if low == high:
            return low
        powers: list[Any] = np.arange(high, low - 0.1, -1).tolist()
        losses = [self.loss(held_out(10.0**power)) for power in powers]

        def best() -> Any:
            xp = array_module(losses)
            is_tied = xp.stack(losses) <= xp.stack(losses).min() + TIE
            return xp.where(is_tied, xp.asarray(powers), low).max()

        for power in (best() + step for step in (0.5, -0.5)) if len(powers) > 1 else ():
            if maybe((low <= power) & (power <= high)):
                powers.append(power.clip(low, high))
                losses.append(self.loss(held_out(10.0 ** powers[-1])))
        return best()

    def calibration(self, outputs: Any, shares: Any) -> Any:
        """(2,) the log inverse temperature of a view, and the power of its classes' `shares`."""
        powers = SHARE_POWERS[-1:] if shares is None else SHARE_POWERS
        trials = [self._brier(outputs * rare_class_factors(shares, power)) for power in powers]
        xp = array_module(trials)
        losses, scales = xp.asarray(trials).T
        # Rounding must not decide between powers that do the same.
        best = xp.argmax(losses <= losses.min() + 1e-5)
        return xp.stack([xp.log(scales[best]), xp.asarray(powers)[best]])

    def transform(self, outputs: Any, means: Any, allowed: Any) -> Any:
        """(T,) one-hot, the transform of least absolute error in the number's own units.

        The first of the `outputs` decide, unless others are clearly better.
        """
        xp, (responses, weights) = array_module(outputs, self), self._first(len(outputs[0]))
        errors = [
            weights @ abs(inverse_transform(each + means) - responses[:, :1]) for each in outputs
        ]
        errors = xp.minimum(errors[0], xp.stack(errors).min(axis=0) / CLEAR_GAIN) * TRANSFORM_COSTS
        return xp.arange(len(means)) == xp.where(allowed, errors, np.inf).argmin()

    def is_clearly_better(self, logits: Any, rival: Any) -> Any:
        """Whether one view beats another by more than chance would make it."""
        loss, other = self.loss(logits), self.loss(rival)
        if self.head.is_number:
            return loss < other + np.log(CLEAR_GAIN)
        return loss < CLEAR_GAIN * other - 0.02

    def weights(
        self, logits: Mapping[str, Any], defaults: Any, allowed: Any, importance: Any
    ) -> Any:
        """(V,) non-negative weights for the `allowed` views, drawn towards the `defaults`.

        They give the least cross-entropy, in which a class counts by its (C,) `importance`, or the
        least squared error.
        """
        xp, (responses, weights) = array_module(logits, self), self.samples
        stacked = xp.stack(list(logits.values()), axis=1).astype(responses.dtype)
        if self.head.is_number:
            weights = weights / weights.sum()
            responses = (responses - weights @ responses) @ self.head.used[:, None]
            stacked = stacked - xp.tensordot(weights, stacked, 1)
            # The best view's error estimates the noise, which sets the strength of the prior.
            noise = (weights @ xp.square(stacked[..., 0] - responses)).min()
            noise = xp.sqrt(noise + 1e-12 * (weights @ xp.square(responses))[0] + 1e-30)
            stacked, responses, prior = stacked / noise, responses / noise, 1.0
        else:
            weights, prior = weights * (responses @ importance), PRIOR_ITEMS
            weights = weights / weights.sum()
        (given,) = tiles(stacked, responses, weights, rows=MOST_SAMPLES, for_algebra=True)
        penalty, defaults = prior * xp.square(weights).sum(), defaults.astype(responses.dtype)
        used = None if self.head.is_number else self.head.used
        return _least_loss(*given, used, defaults, allowed, penalty)

    def errors(self, total: Any) -> Any:
        """(P,) the error of a sum of logits: the probability of another class, or a distance."""
        xp, responses, head = array_module(total, self), self.samples.responses, self.head
        if head.is_number:
            return abs(total[:, 0] + head.baseline - responses @ head.used)
        odds = xp.exp(total - total.max(axis=1, keepdims=True)) * head.used
        return 1 - (odds * responses).sum(axis=1) / odds.sum(axis=1)

    def _first(self, count: int) -> Samples:
        """The first `count` samples, with weights that sum to 1."""
        responses, weights = (column[:count] for column in self.samples)
        if count < len(self.samples.weights) and not self.head.is_number:
            # The first have the classes in other shares, and each must keep its weight.
            whole = self.samples.weights @ self.samples.responses
            weights = weights * (responses @ (whole / (weights @ responses).clip(min=1e-30)))
        return Samples(responses, weights / weights.sum().clip(min=1e-30))

    def _brier(self, outputs: Any) -> tuple[Any, Any]:
        responses, weights = self._first(len(outputs))
        tables = (
            outputs.astype(np.float32),
            responses.argmax(axis=1).astype(np.int32),
            weights.astype(np.float32),
        )
        (given,) = tiles(*tables, rows=MOST_SAMPLES, for_algebra=True)
        return _least_brier(*given, self.head.used)


def rare_class_factors(shares: Any, power: Any) -> Any:
    """(C,) factors that lift the outputs of rare classes, which ridge regression holds down."""
    if shares is None:
        return 1.0
    return array_module(shares).where(shares > 0, shares * (shares > 0).sum(), 1) ** -power


@algebra
def _least_brier(outputs: Any, labels: Any, weights: Any, used: Any) -> tuple[Any, Any]:
    """The least weighted Brier score of softmax(b * outputs), and that b.

    The Brier score is bounded, so a few outlying items cannot decide.
    """
    xp, count = array_module(outputs), min(TOP_K, len(used))
    outputs = xp.where(used > 0, outputs, -np.inf)
    top = -xp.sort(xp.partition(-outputs, count - 1, axis=1)[:, :count], axis=1).T
    label_gap = top[0] - xp.take_along_axis(outputs, labels[:, None], axis=1)[:, 0]
    below, is_real = top[0] - top, weights[:MARGIN_SAMPLES] > 0
    sample = below[:, :MARGIN_SAMPLES]
    margins = xp.stack([sample[1], TIE * xp.where(sample < np.inf, sample, 0).max(axis=0)])
    # Where the two likeliest classes tie, their margin is rounding and must not set the scale.
    median = xp.sort(xp.where(is_real, margins, np.inf))[:, is_real.sum() // 2].max()
    scales = INVERSE_TEMPERATURES / xp.where((median > 0) & (median < np.inf), median, 1)
    odds, right = (
        xp.exp(-xp.minimum(scales[:, None] * gap, 40)) for gap in (below[:, None], label_gap)
    )
    # Classes that tie for the last places share them.
    places = (top == top[-1]).sum(axis=0) / (top[-1][:, None] == outputs).sum(axis=1)
    total = odds.sum(axis=0)
    right = right * xp.where(label_gap == below[-1], places, label_gap < below[-1])
    losses = (1 + ((odds * odds).sum(axis=0) / total - 2 * right) / total) @ weights
    # Where every sample is right, this keeps confidence from running to certainty.
    best = xp.argmax(losses <= losses.min() + TIE / 10)
    return losses[best], scales[best]


@algebra
def _least_loss(
    logits: Any,
    responses: Any,
    importance: Any,
    used: Any,
    defaults: Any,
    allowed: Any,
    penalty: Any,
) -> Any:
    """The non-negative stacking weights of least loss, for (P, V, C) `logits`."""
    xp = array_module(logits)
    identity, logits = xp.eye(len(defaults), dtype=defaults.dtype), logits.transpose(1, 2, 0)
    flat, responses = logits.reshape(len(defaults), -1), responses.T

    def expansion(weights: Any) -> tuple[Any, Any, Any]:
        """The loss, its gradient and its Hessian."""
        total, gap = (weights @ flat).reshape(responses.shape), weights - defaults
        if used is None:
            losses, predicted, correction = xp.square(total - responses)[0] / 2, total, 0
            weighted = flat * xp.sqrt(importance)
        else:
            total -= xp.where(used[:, None] > 0, total, -np.inf).max(axis=0)
            odds = xp.exp(total.clip(-60, 0)) * used[:, None]
            losses = xp.log(odds.sum(axis=0)) - (total * responses).sum(axis=0)
            predicted = odds / odds.sum(axis=0)
            means = xp.einsum("vck,ck->vk", logits, predicted)
            weighted = flat * xp.sqrt(predicted * importance).ravel()
            correction = (means * importance) @ means.T
        gradient = flat @ ((predicted - responses) * importance).ravel()
        hessian = weighted @ weighted.T - correction
        loss = losses @ importance + penalty * gap @ gap / 2
        return loss, gradient + penalty * gap, hessian + penalty * identity

    weights = minimise(expansion, defaults * allowed, 0, allowed)
    return xp.where(weights > 1e-9, weights, 0)


def minimise(expansion: Callable[[Any], Any], start: Any, least: Any, allowed: Any = True) -> Any:
    """Minimise a convex loss by Newton's method, projected on the bounds. Jittable.

    `expansion` gives the loss, its gradient and its Hessian. Only the `allowed` values move.
    """
    xp = array_module(start)
    identity = xp.eye(len(start), dtype=start.dtype)

    def advance(carry: Any) -> Any:
        """Try a step, and halve it unless it has lowered the loss."""
        values, loss, step, number = carry
        trial = xp.maximum(values + step, least)
        found, gradient, hessian = expansion(trial)
        is_free = allowed & ((trial > least + 1e-9) | (gradient < 0))
        system = xp.where(is_free[:, None] & is_free, hessian, identity)
        accepted = trial, found, -xp.linalg.solve(system, gradient * is_free)
        return *select(found <= loss, accepted, (values, loss, step / 2)), number + 1

    def moves(carry: Any) -> Any:
        return (carry[3] == 0) | (abs(carry[2]).max() > 1e-5) & (carry[3] < NEWTON_STEPS)

    return while_loop(moves, advance, (start, xp.asarray(np.inf, start.dtype), 0 * start, 0))[0]
