"""From moments to the float32 weights of a readout, for each kind of target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ugcl_jax.methods.checks import HeldOut
from ugcl_jax.methods.closed_form import calibration
from ugcl_jax.methods.closed_form.calibration import Sample, ShrinkageRange
from ugcl_jax.methods.contract import Info
from ugcl_jax.methods.settings import ShrinkageSettings
from ugcl_jax.methods.targets import CLASSES, NUMBER, Target
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts import leave_one_out
from ugcl_jax.models.readouts.leave_one_out import Probes, Solver
from ugcl_jax.models.readouts.moments import Moments, inverse_deviations


@dataclass(frozen=True)
class ExactReadout:
    """How outputs are read from an encoder's vectors.

    Attributes:
        solver: for classes. A numeric target always gets ridge.
        standardise: shrink each column in proportion to its variance so far, for an encoder
            whose columns differ in scale.
        least_shrinkage: with `most_shrinkage`, where an automatic one may lie.
        sample_size: the vectors that are kept to choose it.
    """

    solver: Literal["lda", "ridge"] = "lda"
    standardise: bool = False
    least_shrinkage: float = 1e-8
    most_shrinkage: float = 10.0
    sample_size: int = 2048


class _Solution(NamedTuple):
    solver: Solver
    shrinkage: float | None
    scale: float = 1.0


def solve(
    settings: ShrinkageSettings,
    target: Target,
    readout: ExactReadout,
    moments: Moments,
    sample: Sample,
) -> tuple[Params, Info, HeldOut]:
    """The readout's weights, with the temperature folded in, what was chosen, and its probes."""
    usable = moments.counts[sample.labels] > sample.copies
    probes = Probes._make(column[usable] for column in sample[:3])
    centre, factors = moments.centre, np.ones(len(moments.centre))
    if readout.standardise:
        inputs = len(factors) - target.is_numeric
        factors[:inputs] = inverse_deviations(moments)[:inputs]
        moments, probes = moments.scaled(factors), probes._replace(vectors=probes.vectors * factors)
    search = ShrinkageRange(readout.least_shrinkage, readout.most_shrinkage)
    if is_set := settings.shrinkage != "auto":
        search = ShrinkageRange(float(settings.shrinkage), float(settings.shrinkage))
    solver, chosen, scale = _SOLUTIONS[target](readout, moments, probes, search)
    shrinkage = chosen or float(np.clip(calibration.DEFAULT_SHRINKAGE, *search))
    kernel, bias = solver.weights(shrinkage)
    weights = {
        "centre": centre[: len(kernel)],
        "kernel": scale * kernel * factors[: len(kernel), None],
        "bias": scale * bias,
    }
    origin = "set" if is_set else "chosen" if chosen else "default"
    info = {"shrinkage": shrinkage, "shrinkage_is": origin, "confidence_temperature": 1 / scale}
    codes = probes.vectors[:, -1] if target.is_numeric else probes.labels
    held_out = HeldOut(scale * solver.held_out(shrinkage), codes, moments.counts)
    return {name: value.astype(np.float32) for name, value in weights.items()}, info, held_out


def read_out(weights: Params, vectors: Any) -> Any:
    """(K, C) outputs of (K, D) `vectors`. Jittable."""
    # Centring first keeps float32 rounding small beside the large weights of a small shrinkage.
    return (vectors - weights["centre"]) @ weights["kernel"] + weights["bias"]


def _for_classes(
    readout: ExactReadout, moments: Moments, probes: Probes, search: ShrinkageRange
) -> _Solution:
    is_lda = readout.solver == "lda"
    make = leave_one_out.discriminant if is_lda else leave_one_out.ridge_classifier
    solver = make(moments, probes)
    if len(probes.labels) >= calibration.LEAST_PROBES and len(moments.counts) > 1:
        return _Solution(solver, *calibration.choose_for_classes(solver, probes.labels, search))
    # Squared distances grow with the width, and would make every answer look certain.
    return _Solution(solver, None, 1 / len(moments.origin) if is_lda else 1.0)


def _for_a_number(
    readout: ExactReadout, moments: Moments, probes: Probes, search: ShrinkageRange
) -> _Solution:
    solver = leave_one_out.ridge_regressor(moments, probes)
    if len(probes.labels) < calibration.LEAST_PROBES:
        return _Solution(solver, None)
    return _Solution(solver, calibration.choose_for_targets(solver, probes.vectors[:, -1], search))


_SOLUTIONS: dict[Target, Callable[[ExactReadout, Moments, Probes, ShrinkageRange], _Solution]] = {
    CLASSES: _for_classes,
    NUMBER: _for_a_number,
}
