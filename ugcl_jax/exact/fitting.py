"""Fits one target: solves and tunes its views afresh, or refits them after a small update."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from ugcl_jax.exact.coreset import Features, interleave_classes
from ugcl_jax.exact.linear import Linear
from ugcl_jax.exact.moments import Moments
from ugcl_jax.exact.objectives import MOST_MARGIN, UNBOUNDED, Head, Number, Objective, Samples
from ugcl_jax.exact.readouts import Path, Problem, Readout
from ugcl_jax.exact.stacking import DEFAULT_SHRINKAGE, MOST_SAMPLES, Tuner, rare_class_factors
from ugcl_jax.exact.tiles import (
    FEW,
    join_tiles,
    maybe,
    parallel_map,
    program,
    select,
    tile_for,
    tiles,
)
from ugcl_jax.graphs.arrays import array_module, sums_at
from ugcl_jax.models.params import Params, as_float32

GROWTH, LARGE_UPDATE = 2, 0.2
"""Choices are made again once the items or the classes have grown by that factor, a new class is
that many times rarer than any other, or one update brings more than that share of the items.
"""

ERROR_LIMIT, INDEPENDENT = (1.5, 3.0), 8
"""They are also made again once new items' mean error exceeds 1.5 times the usual one by 3 standard
errors.

The items of a new class tend to err alike, and so count as few independent ones. Those of known
classes count in full, together with all since the last choice, so that a slow drift shows too.
"""

BY_ROW = {"coefficients", "arrival"}
"""The parameters of a readout that have a row for each kept item."""

REACH = 5, 1.5
"""A transformed number stays within 5 deviations of its mean, or 1.5 times the furthest label."""


@dataclass(frozen=True, eq=False)
class View:
    """One member of an `Ensemble`: some vectors, and the readout that predicts from them.

    Attributes:
        features: the name of the vectors that it reads.
        readout: a `Linear`, a `KernelRidge` or a `NaiveBayes`.
        transform: a jittable function from those vectors to the ones that the readout gets. The
            coreset holds the former, which may be much smaller.
        weight: relative to the other views', until there are items to choose by.
        rival: the name of a view that this one has to beat clearly, to get any weight.
    """

    features: str
    readout: Readout
    transform: Callable[[Any], Any] | None = None
    _: KW_ONLY
    weight: float = 1.0
    rival: str = ""

    @property
    def is_summed(self) -> bool:
        """Internal: whether its readout has statistics of all the items."""
        return not self.readout.reads_coreset

    def width(self, features: Features) -> int:
        """Internal: the number of columns that its readout gets."""
        row = jax.ShapeDtypeStruct((1, features[self.features].shape[1]), np.float32)
        return (row if self.transform is None else jax.eval_shape(self.transform, row)).shape[1]

    def vectors(self, features: Features, rows: Any = slice(None)) -> Any:
        """Internal: the vectors that its readout gets, for some `rows`."""
        table = features[self.features][rows]
        if (transform := self.transform) is None:
            return table
        transform = transform if isinstance(transform, Partial) else Partial(transform)
        parts = (_transformed(transform, *tile) for tile in tiles(table, rows=tile_for(table)))
        return join_tiles(parts, len(table))


_transformed = program(lambda transform, rows: transform(rows), fetch=False)


class Choice(NamedTuple):
    """What was chosen for a view: log10 of its shrinkage, and its `Tuner.calibration`."""

    log_shrinkage: Any
    calibration: Any


class TuningRecord(NamedTuple):
    """The data that a target was last tuned on, by which to tell when it is due again.

    Attributes:
        items: their number, or 0 if they were too few to tune by.
        classes: their number.
        rarest: the number of items in the smallest class.
        error: the mean leave-one-out error.
        deviation: its standard deviation.
        new_items: the items of known classes that have come since.
        new_errors: the sum of their leave-one-out errors.
    """

    items: Any = 0.0
    classes: Any = 0.0
    rarest: Any = 0.0
    error: Any = 0.0
    deviation: Any = 0.0
    new_items: Any = 0.0
    new_errors: Any = 0.0

    def add_errors(self, errors: np.ndarray, is_known: np.ndarray) -> "TuningRecord | None":
        """Record new items' `errors` where their class `is_known`; None if they are too high."""
        count = self.new_items + int(is_known.sum())
        total = self.new_errors + errors[is_known].sum()
        means = (errors.mean(), min(len(errors), INDEPENDENT)), (total / (count or 1), count or 1)
        for mean, size in means:
            if mean > ERROR_LIMIT[0] * self.error + ERROR_LIMIT[1] * self.deviation / size**0.5:
                return None
        return self._replace(**as_float32(new_items=count, new_errors=total))


class TargetParams(NamedTuple):
    """One target's part of a model, in float32.

    Attributes:
        readouts: by view, its parameters and `scales`. The host leaves out views without weight.
        weights: of the views' logits.
    """

    head: Head
    readouts: dict[str, Params]
    weights: dict[str, Any]
    choices: dict[str, Choice]
    tuning: TuningRecord = TuningRecord()

    def total(self, logits: Mapping[str, Any]) -> Any:
        """The weighted sum of some (K, C) `logits`."""
        return sum(self.weights[name] * logits[name] for name in sorted(logits))

    def outputs(self, logits: Mapping[str, Any]) -> Any:
        return self.head.outputs(self.total(logits))

    def move_rows(self, rows: Any, size: int) -> "TargetParams":
        """Follow the kept items to their new `rows` in a coreset of `size`; -1 drops one."""
        readouts = {
            name: params | {key: sums_at(size, rows, params[key]) for key in params.keys() & BY_ROW}
            for name, params in self.readouts.items()
        }
        return self._replace(readouts=readouts)


class HeldOut(NamedTuple):
    """(P, C) `outputs` for training items, each left out in turn, with their (P,) `labels`.

    Attributes:
        is_sample: (P,) false for a row that does not count.
        shares: by view, its weight times the size of its logits. They sum to 1.
    """

    outputs: Any
    labels: Any
    is_sample: Any
    shares: dict[str, Any]


class Solved(NamedTuple):
    """A target's `params` before any weight is chosen, and by view the samples' `logits`."""

    params: TargetParams
    logits: dict[str, Any]
    tuner: Tuner


@dataclass(frozen=True, eq=False)
class TargetFit:
    """One target's statistics, as in `Problem`, and the `features` and `responses` of some items.

    `transforms` says whether a number may be transformed, or is a (T,) mask of those to allow.
    """

    views: Mapping[str, View]
    objective: Objective
    totals: Any
    sums: Mapping[str, Any]
    moments: Mapping[str, Moments]
    features: Features
    responses: Any
    transforms: Any
    size_power: float

    @cached_property
    def rows(self) -> Any:
        """The items that have the target. The first are the leave-one-out samples."""
        return interleave_classes(self.objective.counts(self.responses))

    def solve(
        self, shrinkage: Any = None, share: Any = 1.0, earlier: TargetParams | None = None
    ) -> tuple[TargetParams, HeldOut]:
        """Solve and tune all. The `earlier` choices count only if the `Tuner`'s `share` is < 1."""
        params, logits, tuner = solved = self.solve_views(shrinkage, share, earlier)
        usual = {name: view.weight for name, view in self.views.items()}
        rivals = {name: view.rival for name, view in self.views.items() if view.rival}
        weights = self.weigh(tuner, logits, usual, rivals, earlier and earlier.weights)
        params, held_out = self.finish(solved, weights, logits)
        readouts = {
            name: readout for name, readout in params.readouts.items() if maybe(weights[name] > 0)
        }
        return params._replace(readouts=readouts or params.readouts), held_out

    def solve_views(self, shrinkage: Any, share: Any, earlier: TargetParams | None) -> Solved:
        """Solve each view's readout, and choose its shrinkage and temperature."""
        count, names = min(len(self.rows), MOST_SAMPLES), self._slowest_first(self.views)
        problems = {name: self._problem(name, self.rows, count) for name in names}
        samples = self.objective.samples(self.responses[self.rows[:count]], self.totals)
        each = self._each(lambda name: self.views[name].readout.path(problems[name]), names)
        tuner = Tuner(samples, self._head(samples, each, share, earlier), share)

        def solve(name: str) -> tuple[Params, Any, Choice]:
            readout, path = self.views[name].readout, each[name]
            before = earlier and earlier.choices.get(name)
            if shrinkage is not None and isinstance(readout, Linear):
                power = array_module(shrinkage).log10(shrinkage)
            else:
                power = tuner.choose_or_keep(
                    lambda: tuner.log_shrinkage(path.trial, readout.least, readout.most),
                    np.log10(np.clip(DEFAULT_SHRINKAGE, readout.least, readout.most)),
                    before and before.log_shrinkage,
                )
            params, outputs = path.final(10.0**power)
            outputs, shares = tuner.mask(outputs), self._shares(name, problems[name])
            calibration = np.zeros(2)
            if not self.objective.is_number:
                calibration = tuner.choose_or_keep(
                    lambda: tuner.calibration(outputs, shares),
                    np.array([np.log(path.scale), 0.5]),
                    before and before.calibration,
                )
            choice = Choice(**as_float32(log_shrinkage=power, calibration=calibration))
            return *self._calibrate(tuner.head, params, outputs, choice, shares), choice

        done = self._each(solve, names)
        readouts, logits, choices = (
            {name: done[name][at] for name in self.views} for at in range(3)
        )
        params = TargetParams(tuner.head, readouts, {}, choices)
        return Solved(params.move_rows(self.rows, len(self.responses)), logits, tuner)

    def weigh(
        self,
        tuner: Tuner,
        logits: Mapping[str, Any],
        usual: Mapping[str, float],
        rivals: Mapping[str, str],
        earlier: Mapping[str, Any] | None,
    ) -> Params:
        """Choose the views' weights from the samples' `logits`, drawn towards the `usual` ones."""
        if len(logits) == 1:
            return as_float32(**dict.fromkeys(logits, 1))
        xp, defaults = array_module(logits), np.array([usual[name] for name in logits])
        defaults = defaults / (defaults.sum() or 1)

        def choose() -> Any:
            allowed = [
                rivals.get(name) not in logits
                or tuner.is_clearly_better(values, logits[rivals[name]])
                for name, values in logits.items()
            ]
            importance = self.objective.counts(self.totals) ** self.size_power
            return tuner.weights(logits, defaults, xp.asarray(allowed), importance)

        before = xp.asarray([earlier.get(name, 0.0) for name in logits]) if earlier else None
        weights = tuner.choose_or_keep(choose, defaults, before)
        return as_float32(**dict(zip(logits, weights, strict=True)))

    def finish(
        self, solved: Solved, weights: Params, logits: Mapping[str, Any]
    ) -> tuple[TargetParams, HeldOut]:
        """Give the parameters these `weights`, and record their error on the samples' `logits`."""
        params = solved.params._replace(weights=weights)
        responses, importance = solved.tuner.samples
        xp, total = array_module(logits), params.total(logits)
        errors = solved.tuner.errors(total)
        importance = importance / importance.sum().clip(min=1e-30)
        counts, error = self.objective.counts(self.totals), errors @ importance
        tuning = as_float32(
            new_items=0,
            new_errors=0,
            items=counts.sum() * solved.tuner.can_choose,
            classes=(counts > 0).sum(),
            rarest=xp.where(counts > 0, counts, np.inf).min(),
            error=error,
            deviation=xp.sqrt(xp.square(errors - error) @ importance),
        )
        sizes = {n: weights[n] * (xp.linalg.norm(values) + 1e-20) for n, values in logits.items()}
        shares = {name: size / (sum(sizes.values()) + 1e-30) for name, size in sizes.items()}
        labels = responses[:, 0] if self.objective.is_number else responses.argmax(axis=1)
        held_out = HeldOut(params.head.outputs(total), labels, importance > 0, shares)
        return params._replace(tuning=TuningRecord(**tuning)), held_out

    def refit(
        self, earlier: TargetParams, is_new: np.ndarray, gone: Features, gained: int | None
    ) -> TargetParams | None:
        """Update the `earlier` parameters to the present items, and keep its choices. On the host.

        Args:
            earlier: with its rows moved to those of the present coreset.
            is_new: (M,) true for the items whose responses have changed.
            gone: the vectors of the items that have left the coreset.
            gained: the number of new labels. With None the statistics are as they were, and the
                readouts that go by them stay, as other targets' items could only blur them.

        Returns:
            None if the choices no longer hold: the data has outgrown them, or the new items'
            leave-one-out error is too high.
        """
        if gained is not None and self._has_outgrown(earlier, gained):
            return None
        head = earlier.head
        if head.is_number:
            baseline = self.objective.means(self.totals) @ head.used
            head = head._replace(**as_float32(baseline=baseline))
        else:
            head = head._replace(**as_float32(used=self.totals > 0))
        rows, new = self.rows[np.argsort(~is_new[self.rows], kind="stable")], int(is_new.sum())
        samples = self.objective.samples(self.responses[rows[: min(new, FEW)]], self.totals)
        tuner = Tuner(samples, head)

        def refit(name: str) -> tuple[Params, Any] | None:
            view, choice, params = self.views[name], earlier.choices[name], earlier.readouts[name]
            params = params | {key: params[key][rows] for key in params.keys() & BY_ROW}
            problem, shrinkage = self._problem(name, rows, new), 10.0 ** float(choice.log_shrinkage)
            removed = None if view.is_summed else view.vectors(gone)
            if not (result := view.readout.refit(problem, params, shrinkage, removed)):
                return None
            outputs = tuner.mask(result[1][: len(samples.responses)])
            return self._calibrate(head, result[0], outputs, choice, self._shares(name, problem))

        names = [n for n in earlier.readouts if gained is not None or not self.views[n].is_summed]
        if None in (done := self._each(refit, self._slowest_first(names))).values():
            return None
        readouts, logits = ({name: pair[at] for name, pair in done.items()} for at in range(2))
        after = earlier._replace(head=head, readouts=readouts).move_rows(rows, len(self.responses))
        tuning: TuningRecord | None = earlier.tuning
        if (is_sample := samples.weights > 0).any():
            is_known = head.is_number | (samples.responses[is_sample] @ earlier.head.used > 0)
            errors = tuner.errors(after.total(logits))[is_sample]
            tuning = earlier.tuning.add_errors(errors, is_known)
        if tuning is None:
            return None
        return after._replace(readouts=earlier.readouts | after.readouts, tuning=tuning)

    def _has_outgrown(self, earlier: TargetParams, gained: int) -> bool:
        objective, then = self.objective, earlier.tuning
        counts = objective.counts(self.totals)[objective.counts(self.totals) > 0]
        return bool(
            counts.sum() >= GROWTH * then.items
            or gained > LARGE_UPDATE * counts.sum()
            or len(counts) >= GROWTH * then.classes
            or GROWTH * counts.min() <= then.rarest
            or not self.views.keys() >= earlier.readouts.keys()
            or (
                isinstance(objective, Number)
                and not objective.allowed(self.totals) @ earlier.head.used
            )
        )

    def _problem(self, name: str, rows: Any, sample_count: int) -> Problem:
        def vectors(count: int) -> Any:
            return self.views[name].vectors(self.features, rows[:count])

        statistics = self.totals, self.sums.get(name), self.moments.get(name)
        responses, is_alone = self.responses[rows], len(self.views) == 1
        return Problem(self.objective, *statistics, responses, sample_count, vectors, is_alone)

    def _slowest_first(self, names: Any) -> list[str]:
        return sorted(names, key=lambda name: self.views[name].is_summed)

    def _each(self, work: Callable[[str], Any], names: list[str]) -> dict[str, Any]:
        return dict(zip(names, parallel_map(work, names, self.totals), strict=True))

    def _shares(self, name: str, problem: Problem) -> Any:
        is_plain = problem.is_alone or self.objective.is_number
        return None if is_plain else self.views[name].readout.shares(problem)

    def _calibrate(
        self, head: Head, params: Params, outputs: Any, choice: Choice, shares: Any
    ) -> tuple[Params, Any]:
        xp, (logarithm, power) = array_module(choice, shares), choice.calibration
        factors = xp.exp(logarithm) * rare_class_factors(shares, power)
        scales = as_float32(scales=factors + 0 * head.used)
        return params | scales, head.logits(outputs, scales["scales"])

    def _head(
        self, samples: Samples, paths: Mapping[str, Path], share: Any, earlier: TargetParams | None
    ) -> Head:
        objective, margin = self.objective, MOST_MARGIN if len(self.views) > 1 else UNBOUNDED
        if not isinstance(objective, Number):
            return Head(**as_float32(used=self.totals > 0, margin=margin))
        xp, means = array_module(self.totals), objective.means(self.totals)
        plain = np.arange(len(means)) == 0
        wanted = self.transforms if np.ndim(self.transforms) else plain | self.transforms
        used, allowed = plain, objective.allowed(self.totals) & wanted
        tuner = Tuner(samples, Head(plain, baseline=0))
        if maybe(tuner.can_choose & allowed[1:].any()):
            used = select(tuner.can_choose, self._transform(tuner, paths, allowed), plain)
        baseline, importance = means @ used, samples.weights / samples.weights.sum().clip(min=1e-30)
        gaps = abs(samples.responses @ used - baseline) * (importance > 0)
        reach = xp.maximum(REACH[0] * xp.sqrt(gaps**2 @ importance), REACH[1] * gaps.max(initial=0))
        bounds = baseline + select(used[0], UNBOUNDED, reach) * np.array([-1, 1])
        if earlier is not None and share < 0.5 and allowed @ earlier.head.used:
            used, bounds = earlier.head.used, earlier.head.bounds
        return Head(**as_float32(used=used, margin=margin, baseline=means @ used, bounds=bounds))

    def _transform(self, tuner: Tuner, paths: Mapping[str, Path], allowed: Any) -> Any:
        """Choose by the usual views together, or by one alone, as a count may be exact in one."""

        def trial(name: str) -> Any:
            view = self.views[name]
            return paths[name].trial(DEFAULT_SHRINKAGE if view.weight else view.readout.least)

        trials = self._each(trial, list(paths))
        count = min(map(len, trials.values()))
        each = {name: tuner.mask(outputs[:count]) for name, outputs in trials.items()}
        usual = [each[name] for name in each if self.views[name].weight] or list(each.values())
        candidates = [sum(usual) / len(usual), *each.values()]
        return tuner.transform(candidates, self.objective.means(self.totals), allowed)
