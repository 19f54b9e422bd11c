"""A model that can be taught again and again, saved, and asked about raw data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from scipy.special import softmax

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.limits import check_classes
from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError
from ugcl_jax.estimator import lessons
from ugcl_jax.estimator.evaluation import class_scores, scored_items, target_scores
from ugcl_jax.estimator.predictions import Predictions
from ugcl_jax.graphs.collection import Items
from ugcl_jax.methods.contract import Info, Learner, State, state_bytes
from ugcl_jax.methods.settings import DEFAULT_METHOD, Settings
from ugcl_jax.plugins import find_recipe
from ugcl_jax.storage import files as storage
from ugcl_jax.validation import validated

Data: TypeAlias = Dataset | str | Path

MANIFEST = "model.json"
NOT_TEACHABLE = {
    "joint": "it needs all the old data again",
    "gesn-joint": "it needs the vectors of all the old data again",
    "independent": "it must be told each item's task",
}


@dataclass(frozen=True, eq=False)
class Model:
    """A learner's state with all that it takes to read new data. It never changes in place.

    >>> model = Model.create("first.csv").learn("more.csv")  # doctest: +SKIP
    >>> model.predict("new.csv").labels  # doctest: +SKIP

    Data is a `Dataset`, a path or a catalogue name; `options` say how to read the latter two.

    Attributes:
        method: the name of the learner.
        settings: its settings, fixed by the first lesson.
        featuriser: how raw data becomes features, fixed by the first lesson.
        state: what the learner knows.
        taught: sorted (K, 2) hashes of each item taught, and of its label.
        lessons: what each lesson changed, in JSON values.
    """

    method: str
    settings: Settings
    featuriser: dict[str, Any]
    state: State
    taught: np.ndarray
    lessons: tuple[dict[str, Any], ...] = ()

    @classmethod
    def create(
        cls,
        data: Data,
        method: str = DEFAULT_METHOD,
        *,
        classes: Iterable[str] | None = None,
        seed: int = 0,
        options: ReadOptions | None = None,
        **settings: Any,
    ) -> "Model":
        """A model after its first lesson. With `regression=True`, labels are numeric targets."""
        if method in NOT_TEACHABLE:
            raise InputError(
                f"{method} cannot be taught in lessons, as {NOT_TEACHABLE[method]}; use ugcl run"
            )
        recipe = _saveable_recipe(method)
        dataset = data if isinstance(data, Dataset) else load(data, options)
        chosen = validated(Settings, settings | {"scenario": dataset.scenario})
        state, nothing = recipe(chosen).init(seed), np.zeros((0, 2), np.uint64)
        model = cls(method, chosen, _as_json(dataset.featuriser), state, nothing)
        return model.learn(dataset, classes=classes, options=options)

    def learn(
        self,
        data: Data,
        *,
        classes: Iterable[str] | None = None,
        options: ReadOptions | None = None,
    ) -> "Model":
        """The model after one more lesson, of new classes, known ones or both.

        What an earlier lesson taught is skipped, and so are labels outside `classes` and rows
        that the data marks for validation or test. `lessons[-1]` tells what changed.
        """
        dataset = self._read(data, options)
        if self.settings.regression:
            dataset = lessons.with_numeric_labels(dataset)
        else:
            check_classes(dataset.labels, dataset.name, options or ReadOptions())
        blank = int(np.sum(dataset.labels == ""))
        if dataset.presumed is not None and dataset.presumed.any() and self.state.classes:
            guesses = self._answers(dataset.items().select(dataset.presumed))[0]
            dataset = lessons.without_known_fields(dataset, guesses)
        chosen, hashes, counts = lessons.select(dataset, self.taught, classes)
        counts["recognised"] = int(np.sum(dataset.labels == "")) - blank
        counts["unlabelled"] -= counts["recognised"]
        state, info = self.state, Info()
        if chosen.any():
            state, info = self.learner.learn(state, self._items(dataset, chosen))
        labels = () if self.settings.regression else dataset.labels[chosen]
        lesson = lessons.describe(dataset, labels, self.state.classes, counts, info)
        taught = np.unique(np.vstack([self.taught, hashes[chosen]]), axis=0)
        return replace(self, state=state, taught=taught, lessons=(*self.lessons, lesson))

    def predict(self, data: Data, *, options: ReadOptions | None = None) -> Predictions:
        """A prediction for every item of `data`, whose labels are not looked at."""
        dataset = self._read(data, options)
        return Predictions(dataset, *self._answers(self._items(dataset)))

    def evaluate(self, data: Data, *, options: ReadOptions | None = None) -> dict[str, Any]:
        """Scores on the labelled items of `data`; only on its test rows, if it marks any."""
        dataset = self._read(data, options)
        if self.settings.regression:
            dataset = lessons.with_numeric_labels(dataset)
        known = None if self.settings.regression else self.state.classes
        chosen, counts = scored_items(dataset, known)
        truth, answers = dataset.labels[chosen], self._answers(self._items(dataset, chosen))[0]
        scores = (
            target_scores(truth, answers) if known is None else class_scores(truth, answers, known)
        )
        taught = np.isin(lessons.item_keys(dataset)[chosen], self.taught[:, 0])
        return scores | counts | {"taught": int(taught.sum())}

    def describe(self) -> dict[str, Any]:
        """What the model is and what it was taught, in JSON values."""
        return {
            "format": storage.FORMAT,
            "method": self.method,
            "scenario": self.settings.scenario,
            "regression": self.settings.regression,
            "classes": lessons.class_totals(self.lessons),
            "items": sum(lesson["learnt"] for lesson in self.lessons),
            "stores_examples": self.learner.stores_examples,
            "state_bytes": state_bytes(self.state),
            "lessons": list(self.lessons),
            "settings": self.settings.model_dump(mode="json"),
        }

    def save(self, folder: str | Path) -> None:
        """Write the model to `folder`, which then holds this model or the one before, whole."""
        settings = self.settings.model_dump(mode="json", exclude={"devices"})
        about = {"method": self.method, "settings": settings, "featuriser": self.featuriser}
        content = {"state": self.state, "taught": self.taught}
        with storage.locked(Path(folder)):
            storage.save(Path(folder, MANIFEST), about | {"lessons": self.lessons}, content)

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        """The model that `save` wrote. No code or pickle in the folder is ever run."""
        if not is_model(folder):
            raise InputError(f"{folder} holds no model; make one with ugcl learn")
        about, content = storage.load(Path(folder, MANIFEST))
        if not _has_model_form(about, content):
            raise storage.damaged(Path(folder, MANIFEST), f"{MANIFEST} describes no model")
        settings = validated(Settings, about["settings"], f"{folder}: settings")
        fields = about | content | {"settings": settings, "lessons": tuple(about["lessons"])}
        return cls(**fields)

    @cached_property
    def learner(self) -> Learner:
        """The method's functions; `learner.predict(state.model, graph)` can be jitted."""
        return _saveable_recipe(self.method)(self.settings)

    def _read(self, data: Data, options: ReadOptions | None) -> Dataset:
        dataset = data if isinstance(data, Dataset) else load(data, options, self.featuriser)
        if dataset.scenario != self.settings.scenario:
            raise InputError(
                f"{dataset.name} is data for the scenario {dataset.scenario}, but the model is "
                f"for {self.settings.scenario}; give it data of the kind that it was taught"
            )
        if _as_json(dataset.featuriser) != self.featuriser:
            raise InputError(
                f"{dataset.name} has other features than the model was taught; "
                "build it with featuriser=model.featuriser"
            )
        return dataset

    def _items(self, dataset: Dataset, chosen: np.ndarray | None = None) -> Items:
        """The items to work on, with a warning if their scale is not the first lesson's."""
        items = dataset.items() if chosen is None else dataset.items().select(chosen)
        if self.state.model is not None and "scaler" in self.state.model:
            lessons.warn_if_out_of_range(dataset.name, items, self.state.model["scaler"])
        return items

    def _answers(self, items: Items) -> tuple[np.ndarray, np.ndarray | None]:
        """(K,) labels with their confidence, or numbers without one."""
        scores = np.zeros((0, max(len(self.state.classes), 1)))
        if len(items):
            scores = self.learner.score(self.state, items.unlabelled())
        if self.settings.regression:
            return scores[:, 0].astype(np.float64), None
        labels = np.array(self.state.classes, object)[scores.argmax(axis=1)]
        return labels, softmax(scores.astype(np.float64), axis=1).max(axis=1)


def is_model(folder: str | Path) -> bool:
    """Whether `folder` holds a saved model, sound or damaged."""
    return Path(folder, MANIFEST).exists()


def _has_model_form(about: dict[str, Any], content: Any) -> bool:
    """Whether these are what `Model.save` writes, and not another file with a right checksum."""
    types: dict[str, type] = {"method": str, "settings": dict, "featuriser": dict, "lessons": list}
    types |= {"state": State, "taught": np.ndarray}
    fields = about | content if isinstance(content, dict) else {}
    return {key: type(value) for key, value in fields.items()} == types and all(
        isinstance(lesson, dict)
        and isinstance(lesson.get("learnt"), int)
        and isinstance(lesson.get("classes"), dict)
        and all(isinstance(count, int) for count in lesson["classes"].values())
        for lesson in fields["lessons"]
    )


def _saveable_recipe(method: str) -> Any:
    if ":" in method:
        raise InputError(
            f"a model cannot use {method}, since opening a model must not run a file that it "
            "names; install the method with an entry point, and give that name"
        )
    return find_recipe(method)


def _as_json(values: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dict(values)))
