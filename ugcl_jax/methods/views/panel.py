"""Several views side by side: their statistics, their solutions and their opinions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ugcl_jax.methods.closed_form.calibration import (
    DEFAULT_SHRINKAGE,
    LEAST_PROBES,
    ShrinkageRange,
    least_shrinkage,
)
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.targets import Target
from ugcl_jax.methods.views.keeping import Examples
from ugcl_jax.methods.views.mixing import MIXERS, share_factors
from ugcl_jax.methods.views.readouts import Evidence, Linear, Readout, Statistics
from ugcl_jax.models.params import Params, as_float32

Encodings: TypeAlias = dict[str, Any]
"""By name, (K, D) vectors of the same K items."""


class View(NamedTuple):
    """A readout of one of the encodings, after a jittable `transform` of it.

    Its `usual` weight, relative to the other views', holds until there are items to choose by.
    """

    encoding: str
    readout: Readout
    transform: Callable[[Any], Any] = lambda vectors: vectors
    usual: float = 1.0


class Choices:
    """The values that one lesson chooses, such as shrinkages and weights.

    A lesson may be able to leave out only a `share` of all that was taught, since nothing is kept
    of the rest. Its choices then move the earlier ones by that share.

    Attributes:
        made: each value chosen so far, by name, for the next lesson.
    """

    def __init__(self, earlier: Mapping[str, np.ndarray], share: float, can_choose: bool) -> None:
        self.made, self._share, self._can_choose = dict(earlier), share, can_choose

    def settle(self, name: str, choose: Callable[[], Any], default: Any) -> np.ndarray:
        """The value called `name`."""
        if self._can_choose:
            chosen = np.asarray(choose(), np.float64)
            self.made[name] = self._share * chosen + (1 - self._share) * self.made.get(name, chosen)
        return np.asarray(self.made.get(name, default))


class Solved(NamedTuple):
    """By view, the weights and the (K, C) opinions of the K `probes`, each left out in turn.

    The probes are the `usable` examples: those whose class has others. The (C,) `counts` are of all
    taught items.
    """

    weights: dict[str, Params]
    opinions: dict[str, np.ndarray]
    probes: Examples
    usable: np.ndarray
    counts: np.ndarray
    choices: Choices
    info: Info


@dataclass(frozen=True)
class Panel:
    """Named views of one target. A number as the `shrinkage` holds for the linear readouts.

    In the mix, a class counts as its number of items to the `size_power`.
    """

    views: Mapping[str, View]
    target: Target
    shrinkage: float | str
    size_power: float = 0.0

    def usual_weights(self, without: str = "") -> dict[str, float]:
        """By view, summing to 1."""
        usual = {name: view.usual for name, view in self.views.items() if name != without}
        return {name: weight / sum(usual.values()) for name, weight in usual.items()}

    def updated(
        self, statistics: dict[str, Statistics], encodings: Encodings, codes: np.ndarray, count: int
    ) -> dict[str, Statistics]:
        """Each view's `statistics` with more items, whose labels are `codes`."""
        return {
            name: view.readout.updated(
                statistics.get(name, {}), _vectors(view, encodings), codes, self.target, count
            )
            for name, view in self.views.items()
        }

    def solved(
        self, extras: dict[str, Any], encodings: Encodings, examples: Examples, share: float
    ) -> Solved:
        """Every view, with its shrinkage and temperature chosen on some taught `examples`.

        Args:
            extras: with the `statistics`, the (C,) `counts` of items, and earlier `choices`.
            encodings: of the examples.
            examples: those to leave out.
            share: of all taught items, those that the examples stand for.
        """
        counts = extras["counts"]
        usable = counts[examples.groups] > examples.copies
        probes, has_rivals = examples.take(usable), self.target.is_numeric or len(counts) > 1
        choices = Choices(extras["choices"], share, has_rivals and usable.sum() >= LEAST_PROBES)
        weights, opinions, infos = {}, {}, []
        for name, view in self.views.items():
            statistics, vectors = extras["statistics"][name], _vectors(view, encodings)
            evidence = Evidence(self.target, statistics, vectors, examples, usable, len(counts))
            weights[name], opinions[name], info = self._solved(name, evidence, choices)
            infos.append(info)
        return Solved(weights, opinions, probes, usable, counts, choices, infos[0])

    def opinions(
        self, weights: dict[str, Params], encodings: Encodings, kept: Encodings
    ) -> dict[str, Any]:
        """(K, C) for each view whose encoding is given. Jittable."""
        opinions = {}
        for name, view in self.views.items():
            if view.encoding in encodings:
                vectors, own = _vectors(view, encodings), weights[name]
                outputs = view.readout.apply(own, vectors, kept.get(view.encoding))
                opinions[name] = MIXERS[self.target].opinion(outputs, own["scales"])
        return opinions

    def mix(
        self, solved: Solved, opinions: Mapping[str, Any], usual: Mapping[str, float]
    ) -> Params:
        """The weight of each of the probes' `opinions` that has a `usual` one."""
        defaults = np.array(list(usual.values()))

        def choose() -> np.ndarray:
            stacked = np.stack([opinions[view] for view in usual], dtype=np.float64)
            worth = solved.counts**self.size_power
            return MIXERS[self.target].weights(stacked, solved.probes, defaults, worth)

        weights = solved.choices.settle(f"weights of {', '.join(usual)}", choose, defaults)
        return as_float32(**dict(zip(usual, weights, strict=True)))

    def _solved(
        self, name: str, evidence: Evidence, choices: Choices
    ) -> tuple[Params, np.ndarray, Info]:
        readout, mixer = self.views[name].readout, MIXERS[self.target]
        solutions, search = readout.solutions(evidence), readout.search
        if is_set := self.shrinkage != "auto" and isinstance(readout, Linear):
            search = ShrinkageRange(float(self.shrinkage), float(self.shrinkage))

        def loss(shrinkage: float) -> float:
            return mixer.loss(solutions.trial(shrinkage), solutions.tried)

        key, default = f"log shrinkage of {name}", np.log10(DEFAULT_SHRINKAGE)
        exponent = choices.settle(key, lambda: np.log10(least_shrinkage(loss, search)), default)
        shrinkage = float(np.clip(10**exponent, *search))
        weights, outputs = solutions.final(shrinkage)

        def calibrate() -> tuple[float, float]:
            probes = evidence.examples.take(evidence.usable)
            sharpness, power = mixer.calibration(outputs, probes, solutions.shares)
            return np.log(sharpness), power

        usual = np.log(solutions.sharpness), 0.5 * (not self.target.is_numeric)
        logarithm, power = choices.settle(f"calibration of {name}", calibrate, usual)
        scales = np.exp(logarithm) * share_factors(solutions.shares, power)
        info = {
            "shrinkage": shrinkage,
            "shrinkage_is": "set" if is_set else "chosen" if key in choices.made else "default",
            "confidence_temperature": float(np.exp(-logarithm)),
        }
        scales = scales * np.ones(evidence.outputs)
        return weights | as_float32(scales=scales), mixer.opinion(outputs, scales), info


def mixed(weights: Params, opinions: Mapping[str, Any]) -> Any:
    """(K, C) the weighted sum of the opinions. Jittable."""
    return sum(weights[name] * opinions[name] for name in sorted(weights))


def influences(weights: Params, opinions: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Each view's share of the mix: its weight times the size of its opinions, summing to 1."""
    sizes = {
        name: float(weight * np.linalg.norm(opinions[name])) for name, weight in weights.items()
    }
    sizes = sizes if any(sizes.values()) else {name: float(weights[name]) for name in weights}
    return {name: round(size / (sum(sizes.values()) or 1), 4) for name, size in sizes.items()}


def _vectors(view: View, encodings: Encodings) -> Any:
    return view.transform(encodings[view.encoding])
