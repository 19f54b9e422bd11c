"""The default learner for documents, where a lesson is evidence only about the fields it labels.

A blank box may hold a field that a later lesson adds. So each field is solved against all fields,
and only that background whose lessons labelled it. Fields with the same background form a group.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ugcl_jax.graphs.collection import BACKGROUND, Items, among
from ugcl_jax.methods.contract import LESSON, Info, Learner, Removal, State, additive_of
from ugcl_jax.methods.labelling import PLAIN
from ugcl_jax.methods.views.items.backgrounds import OPEN, Backgrounds, Fields, boxes_of
from ugcl_jax.methods.views.items.learner import ItemLearner, opened, pool_of
from ugcl_jax.methods.views.keeping import Encodings, Examples, cut
from ugcl_jax.models.params import Params, as_float32


class FieldLearner(ItemLearner):
    """`extras["backgrounds"]` holds the parts of `Backgrounds`.

    Only `shown` and `closed` put boxes there, so a plain `learn` takes each label at its word.
    """

    def shown(self, state: State, boxes: Items, is_new: np.ndarray) -> State:
        """Note K background `boxes` of an open lesson. Those that are new have been `added`."""
        vectors, hashes = self._as_taught(state, boxes.compact())
        old, new = np.flatnonzero(~is_new), np.flatnonzero(is_new)
        widened = self._backgrounds(state).widened([OPEN], hashes[old], cut(vectors, old))
        return _with(state, widened.added([OPEN], hashes[new], cut(vectors, new)))

    def closed(self, state: State, fields: Collection[str]) -> State:
        """The state once the open lesson is known to label these `fields`."""
        before = self._backgrounds(state)
        if any(OPEN in own and set(fields) - set(own) for own in before.parts):
            state = opened(state)
            state.extras[LESSON] = {PLAIN: 0} | state.extras.get(LESSON, {})
        return _with(state, before.closed(fields))

    def informed(self, state: State, other: State) -> State:
        """Before a merge, with what `other` knows of the background boxes that both have."""
        backgrounds = self._backgrounds(state)
        for fields, part in self._backgrounds(other).parts.items():
            for pool in filter(None, map(pool_of, (state, other))):
                rows = np.flatnonzero(np.isin(pool.hashes, boxes_of(part).hashes))
                held = pool.hashes[rows], cut(pool.encodings, rows)
                backgrounds = backgrounds.widened(fields, *held)
        return _with(state, backgrounds)

    def removed(self, state: State, removal: Removal) -> State:
        vectors, hashes = self._leaving(state, removal)
        own = np.flatnonzero(removal.labels == BACKGROUND)
        backgrounds = self._backgrounds(state).removed(hashes[own], cut(vectors, own))
        return super().removed(_with(state, backgrounds), removal)

    def merged(self, state: State, other: State) -> State:
        backgrounds = self._backgrounds(state).joined(self._backgrounds(other).parts)
        return super().merged(_with(state, backgrounds), other)

    def solved(self, state: State, task: Items | None) -> tuple[State, Info]:
        if LESSON not in state.extras:
            return state, {}
        (state, info), groups = super().solved(state, task), self._groups(state)
        model = {key: value for key, value in state.model.items() if key != "groups"}
        if not any(groups):
            return replace(state, model=model), info
        model["groups"] = [
            self._solved_without(state, silent)
            | as_float32(
                own=among(classes := np.array(state.classes, object), fields),
                background=classes == BACKGROUND,
            )
            for silent, fields in sorted(groups.items())
        ]
        # Hidden fields would be counted as mistakes.
        extras: dict[str, Any] = state.extras | {"checks": {PLAIN: {}}}
        return replace(state, model=model, extras=extras), info | {"estimate": {}}

    def _outputs(self, model: Params, encodings: Encodings) -> Any:
        """A field's logit is its lead over its own background, whose logit is 0."""
        if "groups" not in model:
            return super()._outputs(model, encodings)
        outputs = 0
        for group in model["groups"]:
            logits = super()._outputs(model | {"targets": {PLAIN: group}}, encodings)
            outputs += group["own"] * (logits - (logits * group["background"]).sum(axis=1)[:, None])
        return outputs

    def _backgrounds(self, state: State) -> Backgrounds:
        return Backgrounds(self._tallier(state), state.extras.get("backgrounds", {}))

    def _groups(self, state: State) -> dict[tuple[Fields, ...], list[str]]:
        """The fields, by the parts that they do without. One that would have none takes all."""
        backgrounds, groups = self._backgrounds(state), dict[tuple[Fields, ...], list[str]]()
        counts = dict(zip(state.classes, state.extras["targets"][PLAIN]["counts"], strict=True))
        for field in (name for name in state.classes if name != BACKGROUND):
            silent = backgrounds.silent_on(field)
            lost = sum(boxes_of(backgrounds.parts[each]).copies.sum() for each in silent)
            groups.setdefault(silent if lost < counts.get(BACKGROUND, 0) else (), []).append(field)
        return groups

    def _solved_without(self, state: State, silent: tuple[Fields, ...]) -> Params:
        if not silent:
            return state.model["targets"][PLAIN]
        backgrounds, pool = self._backgrounds(state), pool_of(state)
        for fields in silent:
            state = backgrounds.tallier.merged(state, backgrounds.parts[fields], -1)
        assert pool is not None
        # With nothing kept, the choices stay those that were made for all the background.
        held = pool, Examples.of(state.extras["targets"][PLAIN]), dict[str, Any]()
        outputs, share = self._labelling.outputs(state.classes)[PLAIN], min(len(pool.hashes), 1)
        return self._solved(state.extras, state.model, PLAIN, outputs, held, share)[0]


def field_learner_of(learner: Learner) -> FieldLearner | None:
    additive = additive_of(learner)
    return additive if isinstance(additive, FieldLearner) else None


def _with(state: State, backgrounds: Backgrounds) -> State:
    extras = {key: value for key, value in state.extras.items() if key != "backgrounds"}
    if backgrounds.parts:
        extras["backgrounds"] = dict(backgrounds.parts)
    return replace(state, extras=extras)
