"""What a lesson's background boxes say of the fields that it does not label."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.data.streams.splits import held_out
from ugcl_jax.errors import notify
from ugcl_jax.estimator.cluster import Peers
from ugcl_jax.estimator.lessons import Selection
from ugcl_jax.estimator.revision import Revision
from ugcl_jax.graphs.collection import BACKGROUND, among
from ugcl_jax.methods.labelling import PLAIN
from ugcl_jax.methods.targets import CLASSES
from ugcl_jax.methods.views.items.fields import field_learner_of


@dataclass
class Background:
    """Of one lesson. Someone who labels a new field does not mean to unteach the old ones.

    The default learner keeps background apart by the lesson's fields. For any other method, the
    model as it was `before` the lesson picks out the blank boxes that hold an old field.
    """

    revision: Revision
    before: Revision
    peers: Peers
    _has_blanks: bool = False
    _has_repeats: bool = False

    def without_known_fields(self, dataset: Dataset) -> Dataset:
        """`dataset` with no label on the blank boxes that the learner must not be taught."""
        blank, state, learner = dataset.presumed, self.before.state, self.before.build()
        if blank is None or not blank.any() or not state.classes or field_learner_of(learner):
            return dataset
        scores = np.asarray(learner.score(state, dataset.items().select(blank).unlabelled()))
        guesses, labels = CLASSES.decode(scores, state.classes)[0], dataset.labels.copy()
        labels[known := np.flatnonzero(blank)[~among(guesses, labels.tolist())]] = ""
        self.revision.account.counts.update(recognised=len(known), unlabelled=-len(known))
        return replace(dataset, labels=labels)

    def note(self, dataset: Dataset, selection: Selection) -> None:
        """After the `selection` of a chunk has been added."""
        revision, shown = self.revision, dataset.labels == BACKGROUND
        shown &= ~held_out(dataset.split, len(dataset))
        if (learner := field_learner_of(revision.build())) is None or not shown.any():
            return
        is_new = selection.columns[PLAIN].labels[shown] != ""
        self._has_blanks |= dataset.presumed is not None and bool(dataset.presumed.any())
        self._has_repeats |= self.peers.count > 1 and not is_new.all()
        if revision.state.model is not None:
            revision.state = learner.shown(revision.state, dataset.items().select(shown), is_new)

    def close(self, labels: Collection[str]) -> None:
        """At the end of a lesson with these `labels`, in all its processes."""
        revision = self.revision
        if (learner := field_learner_of(revision.build())) is None or not revision.state.classes:
            return
        has_blanks, has_repeats = np.any(
            self.peers.gathered((self._has_blanks, self._has_repeats)), axis=0
        )
        fields, known = ({*own} - {BACKGROUND} for own in (labels, self.before.state.classes))
        if has_repeats and known and fields - known:
            notify(
                "some of these boxes were taught as background before, and with --distributed "
                "not all of them count for the new fields; teach them again without it"
            )
        # A correction spells out its background, and means every field.
        is_correction = not has_blanks and fields <= known
        revision.state = learner.closed(revision.state, known if is_correction else fields)
