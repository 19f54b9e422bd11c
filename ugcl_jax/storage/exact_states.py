"""Converts the exact methods' states of formats 1 and 2, which were dicts, to named tuples.

Nothing is solved again, so a model predicts as it did until it is next updated. The string keys
here are those that the earlier releases saved.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.exact.coreset import UNRANKED, Coreset
from ugcl_jax.exact.ensemble import PLAIN, EnsembleParams, EnsembleState, Statistics
from ugcl_jax.exact.fitting import Choice, TargetParams
from ugcl_jax.exact.moments import Moments
from ugcl_jax.exact.objectives import MOST_MARGIN, TRANSFORMS, UNBOUNDED, Classes, Head, Number
from ugcl_jax.exact.propagation import PropagatedLabels
from ugcl_jax.graphs.arrays import pad_to, sums_at
from ugcl_jax.methods.closed_form.molecule_views import remember
from ugcl_jax.methods.closed_form.state import (
    NO_HASHES,
    Clipped,
    ExactState,
    LabelledNodes,
    Labels,
    NumberRange,
    Part,
    Pending,
    capacity_for,
)
from ugcl_jax.methods.contract import State
from ugcl_jax.models.params import Params, as_float32
from ugcl_jax.models.ranges import widen_ranges

Table = dict[str, Any]


def upgrade_exact_state(state: State) -> State:
    """Convert an exact method's state. Any other method's stays as it is."""
    if not (isinstance(state.model, dict) and isinstance(state.extras, dict)):
        return state
    if state.extras.keys() >= {"moments", "sample"} and "readout" in state.model:
        state = _as_one_view(state)
    if not (state.extras.keys() >= {"targets", "shared"} and "targets" in state.model):
        return state
    exact, old = _exact_state(state), state.model
    parts = old["targets"] | {str(at): value for at, value in enumerate(old.get("groups", ()))}
    by_target = state.extras["targets"]
    targets = {
        n: _target(part, by_target.get(n, {}).get("choices", {})) for n, part in parts.items()
    }
    model = {key: value for key, value in old.items() if key not in ("targets", "groups", "kept")}
    if "taught" in model:
        model["labelled"] = model.pop("taught")
    model["ensemble"] = EnsembleParams(targets, old.get("kept", {}))
    model["columns"] = {name: part["columns"] for name, part in old["targets"].items()}
    recalled = [name for name, part in parts.items() if part.get("recall")]
    model["recall"] = remember(exact.coreset, recalled)
    if "groups" in old:
        groups = {name: part["leads"] for name, part in parts.items() if "leads" in part}
        model["contrasts"] = {
            n: pad_to(value, capacity_for(len(value))) for n, value in groups.items()
        }
    if "encoder" in old and "scaler" not in old:
        model["propagated"] = {
            n: _propagated_labels(part) for n, part in parts.items() if "taught" in part
        }
    return replace(state, model=model, extras=exact)


def _as_one_view(state: State) -> State:
    """One encoder with one label kept its moments by class, with a number as their last column."""
    moments, sample = state.extras["moments"], state.extras["sample"]
    counts, means = moments["counts"], moments["means"]
    width = len(state.model["readout"]["kernel"])
    centre = counts @ means / counts.sum()
    scatter = moments["scatter"] + (counts * (means - centre).T) @ (means - centre)
    shared = {"counts": counts.sum(keepdims=True), "means": centre[None, :width]}
    codes = sample["labels"] if state.classes else sample["vectors"][:, -1]
    target = {"counts": counts, "statistics": {"embedding": {"means": means, "last": scatter[-1]}}}
    target["examples"] = sample | {"codes": codes}
    readout = state.model["readout"] | as_float32(scales=np.ones(len(counts)))
    part = {"views": {"embedding": readout}, "mixes": {"all": as_float32(embedding=1)}}
    part |= as_float32(columns=np.arange(len(counts)), veto=UNBOUNDED)
    if not state.classes:
        target |= {"total": counts[0] * centre[-1], "range": widen_ranges(None, codes[:, None])}
        part |= as_float32(baseline=0)
    hashes, first = np.unique(sample["hashes"], return_index=True)
    vectors = {"embedding": sample["vectors"][first, :width].astype(np.float32)}
    extras = state.extras | {
        "shared": {"embedding": shared | {"scatter": scatter[:width, :width].copy()}},
        "targets": {PLAIN: target},
        "pool": {"hashes": hashes, "ids": np.full(len(hashes), "", object), "encodings": vectors},
    }
    model = {key: value for key, value in state.model.items() if key != "readout"}
    return replace(state, model=model | {"targets": {PLAIN: part}}, extras=extras)


def _exact_state(state: State) -> ExactState:
    extras, by_target = state.extras, state.extras["targets"]
    statistics = _statistics(extras)
    labels = {n: _labels(target) for n, target in by_target.items()}
    kept = extras.get("pool") or {"hashes": NO_HASHES, "ids": np.zeros(0, object)}
    features = state.model.get("kept", {}) | kept.get("encodings", {})
    if not features:  # A large graph that keeps nothing.
        features = as_float32(units=statistics.moments["units"].offsets[:0])
    responses = {
        name: labels[name].responses_of(
            kept["hashes"], Number() if "range" in target else Classes(size)
        )
        for name, target in by_target.items()
        for size in [len(statistics.totals[name])]
    }
    coreset = Coreset(
        kept["hashes"], features, responses, np.asarray(extras.get("quota", UNRANKED), "i4")
    )
    parts = {}
    for fields, part in extras.get("fields", {}).items():
        places, boxes = np.array([*map(state.classes.index, part.classes)]), part.extras["targets"]
        moments, totals, sums = _statistics({"shared": extras["shared"]} | part.extras)
        room, held = len(statistics.totals[PLAIN]), _labels(boxes[PLAIN])
        moved = {k: sums_at(room, places, rows[: len(places)]) for k, rows in sums[PLAIN].items()}
        totals = {PLAIN: sums_at(room, places, totals[PLAIN][: len(places)])}
        held = held._replace(codes=places[held.codes.astype(int)] * 1.0)
        parts[fields] = Part(Statistics(moments, totals, {PLAIN: moved}), held)
    return ExactState(
        EnsembleState(statistics, coreset),
        kept["ids"],
        {name: _number_range(target) for name, target in by_target.items() if "range" in target},
        tuple(Clipped(**group) for group in extras.get("clipped", ())),
        extras.get("checks", {}),
        parts,
        LabelledNodes(**extras["roll"]) if "roll" in extras else None,
        labels if "roll" in extras else {},
        Pending(extras["lesson"]) if extras.get("lesson") else None,
    )


def _statistics(extras: Table) -> Statistics:
    moments = {
        view: Moments(
            value["counts"], value["means"], value["scatter"], np.zeros(len(value["scatter"]))
        )
        for view, value in extras["shared"].items()
        if value
    }
    totals, sums = {}, dict[str, Table]()
    for name, target in extras["targets"].items():
        counts = target["counts"]
        views = {k: value for k, value in target["statistics"].items() if value}
        sums[name] = {
            k: v["sums"] if "sums" in v else counts[:, None] * v["means"] for k, v in views.items()
        }
        totals[name] = pad_to(counts, capacity_for(len(counts)))
        if "range" in target:
            totals[name] = Number().plain_totals(counts[0], target["total"])
            for view, (plain,) in sums[name].items():
                products = views[view]["last"] + plain * plain[-1] / counts[0]
                sums[name][view] = np.stack([plain, products])[:, :-1]
        sums[name] = {view: pad_to(value, len(totals[name])) for view, value in sums[name].items()}
    return Statistics(moments, totals, sums)


def _labels(target: Table) -> Labels:
    if (examples := target.get("examples")) is None:
        return Labels()
    columns = (examples[key].repeat(examples["copies"].astype(int)) for key in ("hashes", "codes"))
    return Labels().join(Labels(*columns))


def _number_range(target: Table) -> NumberRange:
    noted = target.get("bounded")
    bounded = Labels() if noted is None else Labels().join(Labels(noted["keys"], noted["codes"]))
    return NumberRange(target["range"], bounded)


def _target(part: Table, chosen: Table) -> TargetParams:
    count, is_number = len(part["columns"]), "baseline" in part
    room = len(TRANSFORMS) if is_number else capacity_for(count)
    weights = part["mixes"].get("all") or part["mixes"]["features"]

    def readout(old: Params) -> Params:
        wide = old.keys() & {"kernel", "bias", "scales", "coefficients"}
        reach = as_float32(reach=np.full_like(old["centre"], UNBOUNDED)) if "bias" in old else {}
        if is_number:  # Its scales were stored, but never applied.
            old = old | as_float32(scales=np.ones(1))
        return reach | old | {key: pad_to(old[key].T, room).T.copy() for key in wide}

    readouts = {view: readout(params) for view, params in part["views"].items() if view in weights}
    choices = {
        view: Choice(
            **as_float32(log_shrinkage=chosen[key], calibration=chosen[f"calibration of {view}"])
        )
        for view in readouts
        if (key := f"log shrinkage of {view}") in chosen
    }
    head = as_float32(used=np.arange(room) < count, margin=part.get("veto", MOST_MARGIN))
    if is_number:
        head |= as_float32(baseline=part["baseline"], bounds=[-UNBOUNDED, UNBOUNDED])
    return TargetParams(Head(**head), readouts, weights, choices)


def _propagated_labels(part: Table) -> PropagatedLabels:
    codes = part["taught"]["codes"] - part.get("baseline", np.float32(0))
    return PropagatedLabels(
        **part["taught"] | {"codes": codes}, unreached=part["mixes"]["features"]
    )
