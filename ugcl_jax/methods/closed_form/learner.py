"""Learners with a frozen encoder and a readout that is solved exactly from streaming moments.

The moments add up, so after any stream the readout is the one that all the data at once gives.
"""

from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import jax
import numpy as np

from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.padded import GraphsTuple
from ugcl_jax.methods.checks import checked
from ugcl_jax.methods.closed_form.calibration import Sample, sample_of
from ugcl_jax.methods.closed_form.solving import ExactReadout, read_out, solve
from ugcl_jax.methods.contract import Info, Learner, State
from ugcl_jax.methods.frozen import Frozen, unsettled
from ugcl_jax.methods.labelling import PLAIN, TargetOutputs
from ugcl_jax.methods.settings import Settings
from ugcl_jax.methods.targets import target_of
from ugcl_jax.models.params import Params
from ugcl_jax.models.readouts.moments import Moments, merge_moments, moments_of

CHUNK = 4096
"""Items whose float64 features are in memory at once."""


def one_label_learner(settings: Settings, frozen: Frozen, readout: ExactReadout) -> Learner:
    """For one class or one number an item."""
    target = target_of(settings)

    def learn(state: State, task: Items) -> tuple[State, Info]:
        task = task.compact()
        classes = target.grown(state.classes, task.labels)
        codes, count = target.encode(task.labels, classes), max(len(classes), 1)
        model = frozen.model(state, task)
        embedded = frozen.embed(model, task)
        rows, groups = target.moment_rows(embedded.vectors, codes)

        chunks = (slice(start, start + CHUNK) for start in range(0, len(task), CHUNK))
        added = (moments_of(rows[chunk], groups[chunk], count) for chunk in chunks)
        earlier, samples = _kept(state.extras)
        moments = reduce(merge_moments, chain(earlier, added))
        samples.append(Sample(rows, groups, np.ones(len(task)), embedded.hashes))
        sample = sample_of(samples, count, readout.sample_size)

        weights, info, held_out = solve(settings, target, readout, moments, sample)
        check, estimate = checked(TargetOutputs(target, classes, np.arange(count)), held_out)
        sums = {"counts": moments.counts, "means": moments.means, "scatter": moments.scatter}
        extras = {"moments": sums, "sample": sample._asdict(), "checks": {PLAIN: check}}
        state = replace(state, classes=classes, model=model | {"readout": weights}, extras=extras)
        return replace(state, tasks=state.tasks + 1), info | estimate | {
            "unsettled": unsettled(embedded)
        }

    def predict(model: Params, graph: GraphsTuple) -> jax.Array:
        with jax.default_matmul_precision("float32"):
            return read_out(model["readout"], frozen.apply(model, graph))

    def score(state: State, items: Items) -> np.ndarray:
        return read_out(state.model["readout"], frozen.embed(state.model, items).vectors)

    return Learner(State, learn, predict, score)


def _kept(extras: dict[str, Any]) -> tuple[list[Moments], list[Sample]]:
    """The moments and the sample so far, if any. In float64 the origin may as well be zero."""
    if not extras:
        return [], []
    counts, means, scatter = (extras["moments"][key] for key in ("counts", "means", "scatter"))
    return [Moments(counts, means, scatter, np.zeros(len(scatter)))], [Sample(**extras["sample"])]
