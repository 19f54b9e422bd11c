"""Brings a model up to date with its statistics, and solves no more than has to be.

A number's labels may be censored, such as `>30`. It is then fitted as a Tobit model is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from scipy.special import erfcx

from ugcl_jax.exact.coreset import positions, take
from ugcl_jax.exact.ensemble import PLAIN, Ensemble, EnsembleState
from ugcl_jax.exact.fitting import HeldOut, TargetParams
from ugcl_jax.exact.objectives import TRANSFORMS, Number, apply_transforms, inverse_transform
from ugcl_jax.exact.stacking import LEAST_SAMPLES
from ugcl_jax.graphs.indexing import take_rows
from ugcl_jax.graphs.labels import ABOVE, BELOW, Column, numbers_of, sides_of
from ugcl_jax.methods.closed_form.calibration import (
    Check,
    check_target,
    errors_of,
    fit_widening,
    pad_classes,
)
from ugcl_jax.methods.closed_form.novelty import REFERENCES, Neighbours
from ugcl_jax.methods.closed_form.ranges import release_numbers
from ugcl_jax.methods.closed_form.state import ExactState, Labels
from ugcl_jax.methods.closed_form.views import EncoderView, Views
from ugcl_jax.methods.contract import Info, State
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import labelling_of
from ugcl_jax.models.params import Params, as_float32

Censored: TypeAlias = dict[str, tuple[Labels, Labels]]
"""By target, the labels that are lower bounds and those that are upper bounds."""

REFITS_FROM, STREAM_REFITS_FROM = 4096, 512
"""With fewer items, or no more than `keep`, a model's target is solved afresh: no history shows.

That adds little to a command, but a stream would pay it for each task.
"""

CENSORED_ROUNDS = 2
"""Rounds of expectation and maximisation, after the first solve."""

LEAST_SPAN = 100
"""A censored number is fitted as its logarithm if its usual values span this ratio."""


@dataclass(frozen=True)
class Solver:
    """Solves a `state` that has changed. A target of `refits_from` items may be only refitted."""

    settings: Settings
    views: Views
    ensemble: Ensemble
    state: State
    refits_from: int

    @property
    def exact(self) -> ExactState:
        return self.state.extras

    @property
    def shrinkage(self) -> float | None:
        """The user's, or None if it is to be chosen."""
        return None if self.settings.shrinkage == "auto" else float(self.settings.shrinkage)

    def solve(self) -> tuple[State, Info]:
        """The solved state, and what to log of each target that has changed."""
        labelling = labelling_of(self.settings)
        model = self.state.model
        changes = self.exact.changes
        outputs, before = labelling.outputs(self.state.classes), model.get("ensemble")
        targets, infos, checks = {}, {}, dict(self.exact.checks)
        for name, (_, classes, _) in outputs.items():
            targets[name], held_out = self.solve_target(name, before and before.targets.get(name))
            if held_out is not None:
                checks[name], estimate = self.check(name, classes, targets[name], held_out)
                shares = {view: round(float(share), 4) for view, share in held_out.shares.items()}
                infos[name] = self._describe(targets[name]) | estimate
                infos[name] |= {"views": shares} if len(shares) > 1 else {}
            elif name in changes.gained:
                checks[name] = pad_classes(checks.get(name, {}), len(classes))
                infos[name] = self._describe(targets[name])
        exact = self.exact._replace(checks=checks, pending=None)
        model = model | {
            "ensemble": self.ensemble.params_of(exact.ensemble, targets),
            "columns": as_float32(**{name: output.columns for name, output in outputs.items()}),
        }
        of_classes = [name for name, output in outputs.items() if output.classes]
        model |= self.views.memorise(model, exact.coreset, of_classes)
        state = replace(self.state, tasks=self.state.tasks + 1, model=model, extras=exact)
        return state, labelling.info(infos) | {"unsettled": changes.unconverged}

    def solve_target(
        self, name: str, earlier: TargetParams | None
    ) -> tuple[TargetParams, HeldOut | None]:
        """A target's parameters, and its leave-one-out outputs if it was solved afresh."""
        if earlier is not None and (refitted := self._refit(name, earlier)) is not None:
            return refitted, None
        if self.exact.coreset.quota:
            return self.solve_on_coreset(name)
        changes = self.exact.changes
        samples = changes.samples or self.exact.coreset
        fit = self.ensemble.target_fit(self.exact.ensemble, name, samples)
        share = changes.gained.get(name, 0) / fit.objective.copies(fit.totals)
        return fit.solve(self.shrinkage, min(share, 1), earlier)

    def solve_on_coreset(self, name: str, kernels: bool = True) -> tuple[TargetParams, HeldOut]:
        """Solve a target afresh, and tune it on the kept items.

        The statistics count a censored label at its bound. For the solve, a kept one moves to the
        mean of its value beyond the bound, given its leave-one-out prediction and a normal error.
        """
        ensemble, exact, transforms = self.ensemble, self.exact, self.ensemble.transforms
        if transforms and name in exact.censored and _spans_orders(exact, name):
            transforms = np.array(TRANSFORMS) == "log"

        def solve(state: EnsembleState) -> tuple[TargetParams, HeldOut]:
            fit = ensemble.target_fit(state, name, None if kernels else state.coreset)
            return replace(fit, transforms=transforms).solve(self.shrinkage)

        params, held_out = solve(exact.ensemble)
        if name not in exact.censored or held_out.is_sample.sum() < LEAST_SAMPLES:
            return params, held_out
        rows, places, limits, sides = self._censored_samples(name, len(held_out.labels))
        features, keys = take(exact.coreset.features, rows), exact.coreset.keys[rows]
        for _ in range(CENSORED_ROUNDS if len(rows) else 0):
            values = _expect_beyond(limits, sides, held_out, places, params.head.used.argmax())
            moved = ensemble.relabel(exact.ensemble, features, keys, {name: limits}, {name: values})
            params, held_out = solve(moved)
        return params, held_out

    def counts(self, name: str) -> np.ndarray:
        """(C,) the number of a target's labels in each class."""
        return self.ensemble.objectives[name].counts(self.exact.statistics.totals[name])

    def estimate(
        self, name: str, classes: tuple[str, ...], params: TargetParams, held_out: HeldOut
    ) -> tuple[Check, Info]:
        """Call `check_target` for a target that was solved afresh."""
        counts, transform = self.counts(name)[: max(len(classes), 1)], params.head.used.argmax()
        return check_target(held_out, counts, classes, name != PLAIN, int(transform))

    def check(
        self, name: str, classes: tuple[str, ...], params: TargetParams, held_out: HeldOut
    ) -> tuple[Check, Info]:
        """The check to store for a target that was solved afresh, and its estimated scores."""
        check, estimate = self.estimate(name, classes, params, held_out)
        if "errors" in check and len(self.exact.ids) > 1:
            check |= self._widening(name, held_out, check)
        if not (check or classes or len(self.exact.ids)):  # A number has no item to check by.
            check = self.exact.checks.get(name, {})
        return check, estimate

    def _refit(self, name: str, earlier: TargetParams) -> TargetParams | None:
        """Update a target with its choices as they are; None if it has to be solved afresh."""
        changes, objective = self.exact.changes, self.ensemble.objectives[name]
        now, before = self.exact.coreset, changes.before
        assert before is not None
        has_gained, responses = name in changes.gained, now.responses[name]
        if has_gained and (
            objective.copies(self.exact.statistics.totals[name]) < self.refits_from
            or name in changes.revised
            or len(earlier.head.used) != objective.fitted(responses).shape[1]
            or isinstance(self.views, EncoderView)
            or not now.quota
        ):
            return None
        rows = positions(now.keys, before.keys)
        is_gone = before.responses[name].any(axis=1) & ~take_rows(responses, rows).any(axis=1)
        moved = earlier.move_rows(np.where(is_gone, -1, rows), len(now.keys))
        if not has_gained and not is_gone.any():
            return moved
        if name in self.exact.censored:  # Its coefficients are for values beyond the bounds.
            return None
        former = take_rows(before.responses[name], positions(before.keys, now.keys))
        is_new = (responses != former).any(axis=1) & responses.any(axis=1)
        fit = self.ensemble.target_fit(self.exact.ensemble, name)
        return fit.refit(moved, is_new, take(before.features, is_gone), changes.gained.get(name))

    def _censored_samples(self, name: str, count: int) -> tuple[np.ndarray, ...]:
        """The censored among the first `count` samples: rows, places, bounds and sides."""
        coreset, (lower, upper) = self.exact.coreset, self.exact.censored[name]
        given = Labels(np.r_[lower.hashes, upper.hashes], np.r_[lower.codes, upper.codes])
        sides = np.repeat([ABOVE, BELOW], [len(lower.hashes), len(upper.hashes)])
        places = np.full(len(coreset.keys) + 1, -1)
        places[self.ensemble.target_fit(self.exact.ensemble, name).rows[:count]] = np.arange(count)
        rows = positions(coreset.keys, given.hashes)
        limits = release_numbers(self.exact.numbers[name], given)[1]
        return tuple(column[places[rows] >= 0] for column in (rows, places[rows], limits, sides))

    def _widening(self, name: str, held_out: HeldOut, check: Check) -> Check:
        """Fit how a number's errors grow with the distance from the nearest other kept item."""
        neighbours = Neighbours(self.views.similarities, self.exact, self.ensemble.objectives)
        rows = self.ensemble.target_fit(self.exact.ensemble, name).rows[: len(held_out.is_sample)]
        distances = neighbours.among_kept(rows[held_out.is_sample][:REFERENCES])
        return fit_widening(errors_of(held_out, check["transform"])[: len(distances)], distances)

    def _describe(self, params: TargetParams) -> Info:
        """The choices for the main view, for the log."""
        main = next(name for name in self.ensemble.views if name in params.choices)
        choice, chosen = params.choices[main], "chosen" if params.tuning.items else "default"
        return {
            "shrinkage": self.shrinkage or float(f"{10 ** float(choice.log_shrinkage):.4g}"),
            "shrinkage_is": chosen if self.shrinkage is None else "set",
            "confidence_temperature": float(np.exp(-choice.calibration[0])),
        } | params.head.describe()


def blend_models(model: Params, first: State, second: State) -> Params:
    """Give `model` the choices of two states, each weighted by its share of a target's items.

    They stand where a merge has no item to tune by.
    """
    states = first, second
    ours, theirs = (getattr(each.model.get("ensemble"), "targets", {}) for each in states)
    propagated = [each.model.get("propagated", {}) for each in states]
    targets, labels = theirs | ours, propagated[1] | propagated[0]
    for name in ours.keys() & theirs.keys() & first.extras.statistics.totals.keys():
        one, other = ours[name], theirs[name]
        totals = (each.extras.statistics.totals[name] for each in states)
        counts = [float(total[0] if one.head.is_number else total.sum()) for total in totals]
        share = counts[0] / sum(counts)
        targets[name] = one._replace(
            weights=_blend(one.weights, other.weights, share),
            choices=_blend(one.choices, other.choices, share),
        )
        if name in labels:
            one, other = (each[name] for each in propagated)
            labels[name] = one._replace(
                density=np.minimum(one.density + other.density, 1),
                unreached=_blend(one.unreached, other.unreached, share),
            )
    if not targets:
        return model
    params = (model if "ensemble" in model else second.model)["ensemble"]
    model = model | {"ensemble": params._replace(targets=targets)}
    return model | {"propagated": labels} if labels else model


def find_censored(columns: Mapping[str, Column], hashes: np.ndarray) -> Censored:
    """The censored labels of the items with these (K,) `hashes`."""

    def on(side: int, cells: np.ndarray) -> Labels:
        return Labels(hashes[is_on := sides_of(cells) == side], numbers_of(cells[is_on]))

    numeric = {name: cells for name, (cells, is_numeric) in columns.items() if is_numeric}
    return {name: (on(ABOVE, cells), on(BELOW, cells)) for name, cells in numeric.items()}


def join_censored(first: Censored, second: Censored, sign: int) -> Censored:
    """Add the `second`, or with a `sign` of -1 remove it. A target without any is left out."""
    both = dict(first)
    for name, (lower, upper) in second.items():
        earlier = first.get(name, (Labels(), Labels()))
        both[name] = earlier[0].join(lower, sign), earlier[1].join(upper, sign)
    return {name: pair for name, pair in both.items() if any(len(each.hashes) for each in pair)}


def _blend(first: Params, second: Params, share: float) -> Params:
    means = {
        key: jax.tree.map(lambda a, b: share * a + (1 - share) * b, first[key], second[key])
        for key in first.keys() & second.keys()
    }
    return second | first | means


def _expect_beyond(
    limits: np.ndarray, sides: np.ndarray, held_out: HeldOut, places: np.ndarray, transform: Any
) -> np.ndarray:
    """The expected values of the samples at `places`, which lie on these `sides` of `limits`."""
    deviation = max(np.sqrt(np.square(errors_of(held_out, transform)).mean()), 1e-30)
    means = apply_transforms(held_out.outputs[places, 0])
    gaps = sides * (apply_transforms(limits) - means)[:, transform] / deviation
    # The inverse Mills ratio, which cannot overflow in this form.
    shifts = sides * deviation * np.sqrt(2 / np.pi) / erfcx(gaps / np.sqrt(2))
    return inverse_transform(means + shifts[:, None])[:, transform]


def _spans_orders(exact: ExactState, name: str) -> bool:
    """Whether a number is like a concentration, whose bounds could hide that it needs a log."""
    number, responses = Number(), exact.coreset.responses[name]
    values = number.means(responses)[number.copies(responses) > 0, 0]
    low, high = np.quantile(values, [0.05, 0.95]) if len(values) else (0, 0)
    return bool(number.allowed(exact.statistics.totals[name])[1] and high > LEAST_SPAN * low)
