"""Learners with a frozen encoder and a readout that is solved exactly from streaming moments.

The moments add up, so after any stream the readout is the one that all the data at once gives.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.closed_form import calibration
from ugcl_jax.methods.closed_form.calibration import Sample, Search
from ugcl_jax.methods.contract import Info, Learner, State, class_numbers, grown_classes
from ugcl_jax.methods.frozen import Frozen, unsettled
from ugcl_jax.methods.settings import Settings
from ugcl_jax.models.backbones.network import Params
from ugcl_jax.models.encoders.reservoir_encoder import Encoder
from ugcl_jax.models.readouts import leave_one_out as readouts
from ugcl_jax.models.readouts.moments import Moments, merge, moments_of

CHUNK = 4096
"""Items whose float64 features are in memory at once."""


class Readout(NamedTuple):
    """How classes are read from an encoder's vectors. A numeric target always gets ridge.

    Attributes:
        solver: `readouts.discriminant` or `readouts.ridge_classifier`.
        standardise: shrink each column in proportion to its variance so far, for an encoder
            whose columns differ in scale.
        search: where an automatic shrinkage may lie.
    """

    solver: Callable[[Moments, readouts.Probes], readouts.Solver] = readouts.discriminant
    standardise: bool = False
    search: Search = Search()


def closed_form(settings: Settings, encoder: Encoder, readout: Readout) -> Learner:
    """A learner whose encoder and scaler are fixed by its first task."""
    frozen = Frozen(settings, encoder)

    def learn(state: State, task: Items) -> tuple[State, Info]:
        task = task.compact()
        classes = () if settings.regression else grown_classes(state, task)
        targets = _targets(task) if settings.regression else None
        labels = class_numbers(task.labels, classes) if classes else np.zeros(len(task), np.int32)
        count, model = max(len(classes), 1), frozen.model(state, task)
        vectors, _, hashes = embedded = frozen.embed(model, task)
        vectors = vectors if targets is None else np.c_[vectors, targets]

        moments = Moments(**state.extras["moments"]) if state.extras else None
        for start in range(0, len(task), CHUNK):
            rows = slice(start, start + CHUNK)
            added = moments_of(vectors[rows], labels[rows], count)
            moments = added if moments is None else merge(moments, added)
        assert moments is not None
        earlier = [Sample(**state.extras["sample"])] if state.extras else []
        lesson = Sample(vectors, labels, np.ones(len(task)), hashes)
        sample = calibration.sample_of([*earlier, lesson], count)

        weights, info = _solve(settings, readout, moments, sample)
        extras = {"moments": moments._asdict(), "sample": sample._asdict()}
        state = replace(state, classes=classes, model=model | {"readout": weights}, extras=extras)
        info["unsettled"] = unsettled(embedded)
        return replace(state, tasks=state.tasks + 1), info

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        with jax.default_matmul_precision("float32"):
            return _read_out(model["readout"], frozen.apply(model, graph))

    def score(state: State, items: Items) -> np.ndarray:
        return _read_out(state.model["readout"], frozen.embed(state.model, items).vectors)

    return Learner(State, learn, predict, score)


def _solve(
    settings: Settings, readout: Readout, moments: Moments, sample: Sample
) -> tuple[Params, Info]:
    """The readout's float32 weights, with the temperature folded in."""
    centre, factors = moments.centre, np.ones(len(moments.centre))
    usable = moments.counts[sample.labels] > sample.copies
    probes = readouts.Probes._make(column[usable] for column in sample[:3])
    if readout.standardise:
        factors = moments.inverse_deviations()
        factors[-1] = 1 if settings.regression else factors[-1]
        moments, probes = moments.scaled(factors), probes._replace(vectors=probes.vectors * factors)
    fixed = None if settings.shrinkage == "auto" else float(settings.shrinkage)
    search = Search(fixed, fixed) if fixed else Search() if settings.regression else readout.search
    shrinkage, scale = float(np.clip(calibration.DEFAULT_SHRINKAGE, *search)), 1.0
    enough = usable.sum() >= calibration.LEAST_PROBES
    if settings.regression:
        solver = readouts.ridge_regressor(moments, probes)
        if enough:
            shrinkage = calibration.choose_for_targets(solver, probes.vectors[:, -1], search)
    else:
        solver = readout.solver(moments, probes)
        if enough := enough and len(moments.counts) > 1:
            shrinkage, scale = calibration.choose_for_classes(solver, probes.labels, search)
        elif readout.solver is readouts.discriminant:
            # Squared distances grow with the width, and would make every answer look certain.
            scale = 1 / moments.means.shape[1]
    kernel, bias = solver.weights(shrinkage)
    weights = {
        "centre": centre[: len(kernel)],
        "kernel": scale * kernel * factors[: len(kernel), None],
        "bias": scale * bias,
    }
    origin = "set" if fixed else "chosen" if enough else "default"
    info = {"shrinkage": shrinkage, "shrinkage_is": origin, "confidence_temperature": 1 / scale}
    return {name: value.astype(np.float32) for name, value in weights.items()}, info


def _read_out(readout: Params, features: Any) -> Any:
    # Centring first keeps float32 rounding small beside the large weights of a small shrinkage.
    return (features - readout["centre"]) @ readout["kernel"] + readout["bias"]


def _targets(task: Items) -> np.ndarray:
    try:
        targets = task.labels.astype(np.float64)
    except ValueError as error:
        raise InputError(f"regression needs a number as each label: {error}") from None
    if not len(targets) or not np.isfinite(targets).all():
        raise InputError("regression needs at least one item, and a finite number as each label")
    return targets
