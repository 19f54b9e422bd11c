"""Scores a dataset with a model, and adds what the request asks for beside the labels."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.errors import InputError, UgclWarning
from ugcl_jax.estimator import history, outliers
from ugcl_jax.estimator.explaining import Parts, find_reasons, graph_parts
from ugcl_jax.estimator.loader import Data, Loader
from ugcl_jax.estimator.predictions import Decoder, Predictions, Request, TopK, check_request
from ugcl_jax.estimator.snapshot import Snapshot
from ugcl_jax.graphs.collection import Items
from ugcl_jax.graphs.sharding import keep_on_device
from ugcl_jax.methods.closed_form.calibration import observed_priors
from ugcl_jax.methods.closed_form.learner import exact_learner_of
from ugcl_jax.methods.closed_form.state import exact_state_of
from ugcl_jax.methods.contract import Learner, State
from ugcl_jax.methods.targets import PLAIN, labelling_of

_NEAREST_EXAMPLES = 3


class Predictor:
    """Predicts for one call of a `model`. A domain may override the public methods.

    Each chunk gets a new learner, so that remembered vectors do not pile up, unless a `learner` is
    given. That one serves many small requests, and has the model's encoders on the device.
    """

    def __init__(self, model: Snapshot, learner: Learner | None = None) -> None:
        self.model = model
        self.get_learner = model.new_learner if learner is None else lambda: learner
        self.state = model.state if learner is None else model.cached(_state_on_device)

    @cached_property
    def decoders(self) -> dict[str, Decoder]:
        """By target, in the order in which the updates named them."""
        model, outputs, decoders = self.model, self.model.outputs, {}
        checks = exact.checks if (exact := exact_state_of(self.state)) else {}
        for name in model.earlier.targets or outputs:
            totals = history.class_totals(history.records_of(model.lessons, name))
            counts = np.array([totals.get(label, 1) for label in outputs[name].classes], float)
            observed = observed_priors(model.method, model.settings, self.state, name, counts)
            positive = model.positives.get(name)
            decoders[name] = Decoder(name, outputs[name], checks.get(name, {}), observed, positive)
        return decoders

    def check(self, request: Request) -> None:
        """Refuse what the model cannot give."""
        check_request(self.decoders, request)
        if request.top is not None and (not isinstance(request.top, Integral) or request.top < 1):
            raise InputError(f"top is {request.top!r}, but should be a whole number from 1")
        if request.top is not None and not self.model.positives:
            raise InputError("--top ranks by a positive class, and the model has no two classes")
        if request.novelty and self.get_learner().novelty is None:
            raise InputError(
                f"this model of {self.model.method} cannot judge novelty; a new one of analytic can"
            )

    def predict(self, loader: Loader, data: Data, request: Request) -> Predictions:
        best = None if request.top is None else TopK(request.top)
        return self.predict_dataset(_in_order_of(data, loader.query(data)), request, best)

    def predict_chunks(self, loader: Loader, data: Data, request: Request) -> Iterator[Predictions]:
        chunks, best = loader.query_chunks(data), None if request.top is None else TopK(request.top)
        return (self.predict_dataset(_in_order_of(data, each), request, best) for each in chunks)

    def predict_dataset(
        self, dataset: Dataset, request: Request, best: TopK | None = None
    ) -> Predictions:
        """Predict for all items, whose order changes nothing, or for those that join the `best`."""
        learner, decoders, rows = self.get_learner(), self.decoders, np.arange(len(dataset))
        scores = self.score(dataset.in_graph_order(), rows >= 0, learner)[dataset.items().index]
        chosen, extras = dataset, dict[str, Any]()
        if best is not None:
            ranked = {name: each for name, each in decoders.items() if each.positive is not None}
            odds = {name: each.odds(scores, request.priors) for name, each in ranked.items()}
            rows, extras["ranking"] = best.offer(odds)
            chosen, scores = replace(dataset.select(rows), unreadable=()), scores[rows]
        items, exact = chosen.items().unlabelled(), exact_learner_of(learner)
        nearest, distances, known = None, None, exact_state_of(self.state)
        if exact and known and len(known.ids) > 1 and len(items):
            if request.explain:
                nearest = exact.nearest(self.state, items, _NEAREST_EXAMPLES)
            if request.interval and any("widening" in each.check for each in decoders.values()):
                distances = exact.distances(self.state, items)
        found = {name: each.decode(scores, request, distances) for name, each in decoders.items()}
        if request.explain:
            labels = {name: fields["labels"] for name, fields in found.items()}
            for name, reasons in self._reasons(learner, dataset, rows, labels).items():
                found[name]["reasons"] = reasons
            extras["examples"] = _list_examples(nearest, len(items), len(decoders) == 1)
        if request.novelty and learner.novelty is not None:
            novelty = learner.novelty(self.state, items) if len(items) else np.zeros((2, 0))
            extras["novelty"], extras["nearest"] = novelty
        if PLAIN in found:
            return self.wrap(chosen, **found[PLAIN], **extras)
        targets = {name: self.wrap(chosen, **fields) for name, fields in found.items()}
        return self.wrap(chosen, labels=items.labels, confidence=None, targets=targets, **extras)

    def embed(self, loader: Loader, data: Data) -> np.ndarray:
        """(K, D) float32 vectors, in the order of the predictions."""
        dataset = _in_order_of(data, loader.query(data))
        if (embed := self.get_learner().embed) is None:
            raise InputError(
                f"{self.model.method} cannot embed: it has neither a network nor an encoder"
            )
        if not len(dataset):
            return np.zeros((0, 0), np.float32)
        items = dataset.items().unlabelled()
        self._warn_of_scale(dataset, items)
        return np.asarray(embed(self.state, items), np.float32)

    def score(self, dataset: Dataset, chosen: np.ndarray, learner: Learner) -> np.ndarray:
        """The `logits` of the (K,) `chosen` items, with a warning if their scale is unusual."""
        self._warn_of_scale(dataset, dataset.items().select(chosen))
        if not chosen.any():
            return np.zeros((0, labelling_of(self.model.settings).width(self.state.classes)))
        return self.logits(dataset, chosen, learner)

    def logits(self, dataset: Dataset, chosen: np.ndarray, learner: Learner) -> np.ndarray:
        """A row of outputs for each of the (K,) `chosen` items, of which there is at least one."""
        return np.asarray(learner.score(self.state, dataset.items().select(chosen).unlabelled()))

    def parts(self, dataset: Dataset, rows: np.ndarray) -> Parts:
        """The parts that can be reasons for the items at these `rows`."""
        return graph_parts(dataset, rows)

    def wrap(self, dataset: Dataset, **fields: Any) -> Predictions:
        """The result for the items of `dataset`, with these `fields`."""
        return Predictions(dataset, **fields)

    def _reasons(
        self, learner: Learner, dataset: Dataset, rows: np.ndarray, labels: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """By target, the reasons for the `labels` that the items at some `rows` have got."""
        if not len(rows):
            return {name: np.zeros(0, object) for name in labels}
        distinct, first, which = np.unique(rows, return_index=True, return_inverse=True)
        state = self.state
        if exact_learner_of(learner):  # A kept item's own label would go with any of its parts.
            state = replace(state, model=state.model | {"recall": None})
        with warnings.catch_warnings(action="ignore", category=UgclWarning):
            reasons = find_reasons(
                self.parts(dataset, distinct),
                lambda items: np.asarray(self.get_learner().score(state, items)),
                self.decoders,
                {name: cells[first] for name, cells in labels.items()},
            )
        return {name: lists[which] for name, lists in reasons.items()}

    def _warn_of_scale(self, dataset: Dataset, items: Items) -> None:
        if not outliers.warn_of_other_units(dataset, items, self.state.model):
            outliers.warn_of_outlying_cells(dataset, items, self.state.model)


def _state_on_device(model: Snapshot) -> State:
    """The state, with the large weights of the default learner's encoders on the device."""
    params = model.state.model
    if exact_learner_of(model.new_learner()) is None or "encoders" not in params:
        return model.state
    return replace(model.state, model=params | {"encoders": keep_on_device(params["encoders"])})


def _in_order_of(data: Data, read: Dataset) -> Dataset:
    """A `Dataset` keeps its order, so that predictions go with its own labels."""
    return read if isinstance(data, Dataset) else read.in_input_order()


def _list_examples(nearest: Any, count: int, has_one_target: bool) -> np.ndarray:
    """(K,) lists, from what `ExactLearner.nearest` gives. They are empty if nothing is kept."""
    lists = np.empty(count, object)
    for at in range(count):
        lists[at] = [
            {
                "id": name,
                "label": next(iter(labels.values()), None) if has_one_target else labels,
                "similarity": round(float(similarity), 4),
            }
            for similarity, name, labels in zip(*(each[at] for each in nearest or ()), strict=True)
        ]
    return lists
