"""Several views side by side: their statistics, their solutions and their opinions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ugcl_jax.graphs.arrays import array_module
from ugcl_jax.methods.checks import HeldOut, checked
from ugcl_jax.methods.closed_form.calibration import (
    DEFAULT_SHRINKAGE,
    LEAST_PROBES,
    ShrinkageRange,
    least_shrinkage,
)
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.labelling import PLAIN, TargetOutputs
from ugcl_jax.methods.settings import ShrinkageSettings
from ugcl_jax.methods.targets import CLASSES, NUMBER, Target
from ugcl_jax.methods.threads import side_by_side
from ugcl_jax.methods.views.keeping import Encodings, Examples
from ugcl_jax.methods.views.mixing import MIXERS, share_factors
from ugcl_jax.methods.views.readouts import Evidence, Linear, Readout
from ugcl_jax.models.params import Params, as_float32

SEARCHED = "searched"
"""In a tally, its number of items when the shrinkages were last searched, if none has left."""

GROWTH, LEAST_STANDING = 1.25, 1024
"""From so many items on, shrinkages are searched again once those have grown by this factor."""


class View(NamedTuple):
    """A readout of one of the encodings, after a jittable `transform` of it.

    Its `usual` weight, relative to the other views', holds until there are items to choose by.
    A view with a `rival` enters the mix only where it is clearly better than that one.
    """

    encoding: str
    readout: Readout
    transform: Callable[[Any], Any] = lambda vectors: vectors
    usual: float = 1.0
    rival: str = ""

    def vectors(self, encodings: Encodings) -> Any:
        return self.transform(encodings[self.encoding])


class Choices:
    """The values that one lesson chooses, such as shrinkages and weights.

    A lesson may be able to leave out only a `share` of all that was taught, since nothing is kept
    of the rest. Its choices then move the earlier ones by that share. Otherwise they owe those
    nothing.

    Attributes:
        made: each value chosen so far, by name, for the next lesson.
    """

    def __init__(self, earlier: Mapping[str, np.ndarray], share: float, can_choose: bool) -> None:
        self.made = dict(earlier) if share < 1 else {}
        self.share, self._can_choose = share, can_choose

    def settle(self, name: str, choose: Callable[[], Any], default: Any) -> np.ndarray:
        """The value called `name`."""
        if self._can_choose:
            chosen = np.asarray(choose(), np.float64)
            self.made[name] = self.share * chosen + (1 - self.share) * self.made.get(name, chosen)
        return np.asarray(self.made.get(name, default))


class Solved(NamedTuple):
    """By view, the weights and the (K, C) opinions of the K `probes`, each left out in turn.

    The probes are the `usable` examples: those whose class has others. The (C,) `counts` are of all
    taught items, and `mean` is that of a number.
    """

    weights: dict[str, Params]
    opinions: dict[str, np.ndarray]
    probes: Examples
    usable: np.ndarray
    counts: np.ndarray
    mean: float
    choices: Choices
    info: Info


@dataclass(frozen=True)
class Panel:
    """Named views of one target. A number as the `shrinkage` holds for the linear readouts.

    In the mix, a class counts as its number of items to the `size_power`.
    """

    views: Mapping[str, View]
    outputs: TargetOutputs
    shrinkage: float | str
    size_power: float = 0.0

    @classmethod
    def of(
        cls,
        settings: ShrinkageSettings,
        views: Mapping[str, View],
        outputs: TargetOutputs,
        keeps_items: bool,
        size_power: float = 0.0,
    ) -> "Panel":
        """With those of `views` that can serve the target."""
        able = {
            k: view for k, view in views.items() if view.readout.suits(outputs.target, keeps_items)
        }
        return cls(able, outputs, settings.shrinkage, size_power)

    @property
    def target(self) -> Target:
        return self.outputs.target

    def usual_weights(self, solved: Solved, without: str = "") -> dict[str, float]:
        """For each view that enters the mix, and does `without` an encoding. They sum to 1."""
        mixer = MIXERS[self.target]

        def enters(name: str, rival: str) -> bool:
            def wins() -> bool:
                losses = (mixer.loss(solved.opinions[key], solved.probes) for key in (name, rival))
                return mixer.is_clearly_less(*losses)

            return not rival or bool(solved.choices.settle(f"entry of {name}", wins, 0) > 0.5)

        views = {name: view for name, view in self.views.items() if view.encoding != without}
        usual = {name: view.usual for name, view in views.items() if enters(name, view.rival)}
        return {name: weight / sum(usual.values()) for name, weight in usual.items()}

    def solved(
        self,
        extras: dict[str, Any],
        name: str,
        encodings: Encodings,
        examples: Examples,
        share: float,
        standing: Mapping[str, tuple[Params, np.ndarray]] | None = None,
    ) -> Solved:
        """Every view, with its shrinkage and temperature chosen on some taught `examples`.

        Args:
            extras: as `Tallier` leaves them.
            name: the target's.
            encodings: of the examples.
            examples: those to leave out.
            share: of all taught items, those that the examples stand for.
            standing: for views that are to stay as they are, their weights and their opinions.
        """
        tally = extras["targets"][name]
        counts = tally["counts"]
        usable = counts[examples.groups] > examples.copies
        probes, has_rivals = examples.take(usable), self.target.is_numeric or len(counts) > 1
        choices = Choices(tally["choices"], share, has_rivals and usable.sum() >= LEAST_PROBES)
        known = _standing_shrinkages(tally) if share == 1 else {}

        def solve(key: str) -> tuple[Params, np.ndarray, Info]:
            if standing and key in standing:
                return standing[key][0], standing[key][1][usable], {}
            sums = tally["statistics"].get(key, {}), extras["shared"][key]
            vectors = self.views[key].vectors(encodings)
            evidence = Evidence(self.target, *sums, vectors, examples, usable, len(counts))
            return self._solved(key, evidence, choices, known)

        # The kernels take longest, and so begin first.
        keys = sorted(self.views, key=lambda key: not self.views[key].readout.reads_kept)
        done = dict(zip(keys, side_by_side(solve, keys), strict=True))
        weights = {key: done[key][0] for key in self.views}
        opinions = {key: done[key][1] for key in self.views}
        info = next(filter(None, (done[key][2] for key in self.views)), {})
        choices.made = dict(sorted(choices.made.items()))
        if not known and share == 1 and not standing and counts.sum() >= LEAST_STANDING:
            tally[SEARCHED] = float(counts.sum())
        mean = tally["total"] / counts.sum()
        return Solved(weights, opinions, probes, usable, counts, mean, choices, info)

    def part(self, solved: Solved) -> Params:
        """The target's part of a model. Only a number has a `baseline` to add its opinions to."""
        baseline = {"baseline": solved.mean} if self.target.is_numeric else {}
        return {"views": solved.weights} | as_float32(columns=self.outputs.columns, **baseline)

    def conclude(
        self,
        extras: dict[str, Any],
        name: str,
        solved: Solved,
        weights: Params,
        opinions: Mapping[str, np.ndarray],
    ) -> Info:
        """Put the target's choices and its check into `extras`, given its mix's `weights`."""
        outputs = solved.mean + mixed(weights, opinions)
        held_out = HeldOut(outputs, solved.probes.codes, solved.counts)
        check, estimate = checked(self.outputs, held_out, is_named=name != PLAIN)
        # A small lesson that keeps nothing leaves a number's earlier errors standing.
        if check or not self.target.is_numeric or solved.choices.share == 1:
            extras["checks"][name] = check
        extras["targets"][name]["choices"] = solved.choices.made
        return solved.info | {"views": _influences(weights, opinions)} | estimate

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
        self, name: str, evidence: Evidence, choices: Choices, known: Mapping[str, np.ndarray]
    ) -> tuple[Params, np.ndarray, Info]:
        readout, mixer = self.views[name].readout, MIXERS[self.target]
        search, key = readout.search, f"log shrinkage of {name}"
        if is_set := self.shrinkage != "auto" and isinstance(readout, Linear):
            search = ShrinkageRange(float(self.shrinkage), float(self.shrinkage))
        elif key in known:
            search = ShrinkageRange(*[float(np.clip(10 ** known[key], *search))] * 2)
        only = search.least if search.least == search.most else None
        solutions = readout.solutions(evidence._replace(shrinkage=only))

        def loss(shrinkage: float) -> float:
            return mixer.loss(solutions.trial(shrinkage), solutions.tried)

        default = np.log10(DEFAULT_SHRINKAGE)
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


def _standing_shrinkages(tally: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
    """The earlier choices, if the items have grown too little since to search again."""
    return tally["choices"] if tally["counts"].sum() < GROWTH * tally.get(SEARCHED, 0) else {}


def target_in(part: Params) -> Target:
    """The kind of target that a `Panel.part` is of."""
    return NUMBER if "baseline" in part else CLASSES


def opinions_of(
    views: Mapping[str, View], parts: Params, encodings: Encodings, kept: Encodings
) -> dict[str, dict[str, Any]]:
    """By target, (K, C) for each of its views whose encoding is given. Jittable."""
    opinions: dict[str, dict[str, Any]] = {name: {} for name in parts}
    for key, view in views.items():
        weights = {name: part["views"][key] for name, part in parts.items() if key in part["views"]}
        if view.encoding in encodings and weights:
            given = view.vectors(encodings), kept.get(view.encoding)
            outputs = view.readout.apply_each(list(weights.values()), *given)
            for (name, own), values in zip(weights.items(), outputs, strict=True):
                opinions[name][key] = MIXERS[target_in(parts[name])].opinion(values, own["scales"])
    return opinions


def in_columns(parts: Params, mixes: Mapping[str, Any]) -> Any:
    """The (K, C) `mixes` of all targets side by side, as a state's classes are. Jittable."""
    xp = array_module(parts, mixes)
    outputs = [mixes[name] + part.get("baseline", 0) for name, part in parts.items()]
    columns = xp.concatenate([part["columns"] for part in parts.values()])
    return xp.hstack(outputs)[:, xp.argsort(columns)]


def mixed(weights: Params, opinions: Mapping[str, Any]) -> Any:
    """(K, C) the weighted sum of the opinions. Jittable."""
    return sum(weights[name] * opinions[name] for name in sorted(weights))


def _influences(weights: Params, opinions: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Each view's share of the mix: its weight times the size of its opinions, summing to 1."""
    sizes = {
        name: float(weight * np.linalg.norm(opinions[name])) for name, weight in weights.items()
    }
    sizes = sizes if any(sizes.values()) else {name: float(weights[name]) for name in weights}
    return {name: round(size / (sum(sizes.values()) or 1), 4) for name, size in sizes.items()}
