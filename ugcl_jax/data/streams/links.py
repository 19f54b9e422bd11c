"""Streams of links: to predict, under DyGLib's protocol, or to classify given earlier labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ugcl_jax.data.dataset import Dataset, concatenate
from ugcl_jax.data.links import (
    TO_CLASSIFY,
    describe_links,
    event_keys,
    label_codes,
    links_of,
    random_negatives,
    training_negatives,
    with_negatives,
)
from ugcl_jax.data.streams.splits import PARTS, TRAIN
from ugcl_jax.data.streams.stream import (
    NumberStream,
    Retrieval,
    Stream,
    StreamOptions,
    TargetStream,
)
from ugcl_jax.errors import InputError
from ugcl_jax.graphs.labels import Column
from ugcl_jax.graphs.link_features import LINK
from ugcl_jax.graphs.link_history import CODE_WIDTH, History, Links, pair_keys

BATCH = 200
"""The events that are scored together."""

HELD_OUT_SHARE = 0.15


@dataclass(frozen=True, eq=False)
class LinkStream(NumberStream):
    """A stream of links to predict. Each event is followed by its negatives: one, if scored."""

    retrieval = Retrieval(LINK, 2 * BATCH)

    @property
    def problem(self) -> dict[str, Any]:
        return {"scenario": self.dataset.scenario}

    def protocol(self) -> dict[str, Any]:
        """As for any stream, but the split counts events, without their negatives."""
        protocol, parts = super().protocol(), self.parts[self.dataset.labels == LINK]
        return protocol | {"split": protocol["split"] | {p: int(np.sum(parts == p)) for p in PARTS}}


def link_stream(
    dataset: Dataset, options: StreamOptions, stages: np.ndarray, seed: int
) -> LinkStream:
    """Split the events of each of the (K,) `stages` by time, and draw their negatives.

    Training draws among the targets up to its end, and scoring among those of all the data.
    """
    links = links_of(dataset)
    order = np.lexsort((event_keys(links), links.times))
    events, links, stages = dataset.select(order), links.take(order), stages[order]
    usual = dict.fromkeys(("valid_share", "test_share"), HELD_OUT_SHARE) | {"negatives": "random"}
    options = options.model_copy(
        update={k: v for k, v in usual.items() if getattr(options, k) is None}
    )
    parts, note = _split(events, options, stages)
    if TRAIN not in parts or options.score_on not in parts:
        raise InputError(f"{dataset.name} has too few distinct times to split ({note}); give more")
    history, count = History.empty().extend(links), int(stages.max()) + 1
    targets, ids = (
        events.details["target"],
        np.r_[events.details["source"], events.details["target"]],
    )
    pieces, owners = [], []
    for stage, part in ((stage, part) for stage in range(count) for part in PARTS):
        if not len(members := np.flatnonzero((stages == stage) & (parts == part))):
            continue
        lag, chosen = options.history_lag or 1, links.take(members)
        horizons = chosen.times[np.arange(len(members)) // lag * lag]
        if part == TRAIN:
            known = targets[: members[-1] + 1]
            negatives = training_negatives(
                events.featuriser, history, chosen, known, seed, horizons
            )
        elif options.negatives == "random":
            negatives = [random_negatives(events.featuriser, chosen, targets, seed)]
        else:
            negatives = [
                _idle_pairs(history, links, members, options.negatives == "inductive", seed)
            ]
        pieces.append(with_negatives(events.select(members), history, negatives, ids, horizons))
        owners.append(members.repeat(1 + len(negatives)))
    pairs, rows = concatenate(pieces), np.concatenate(owners)
    note += f", with {options.negatives} negatives"
    note += f" and a history that lags by {options.history_lag}" * bool(options.history_lag)
    given = (("links",),) * count, parts[rows], stages[rows], note
    return LinkStream(replace(pairs, name=dataset.name, task=None), options, *given)


def with_earlier_labels(stream: Stream) -> Stream:
    """`stream` with features from the labels of earlier training links. Tasks must follow time."""
    dataset, trains = stream.dataset, stream.masks()[0]
    if dataset.featuriser.get("kind") != TO_CLASSIFY:
        raise InputError("stream.earlier_labels is for links to classify; leave it out")
    links = links_of(dataset)
    ends = np.ravel(
        [(links.times[members].min(), links.times[members].max()) for members in trains]
    )
    if (np.diff(ends) < 0).any():
        raise InputError("stream.earlier_labels needs tasks that follow time; set task_by")
    plain = {"": Column(dataset.labels, stream.metric == "rmse")}
    codes, columns = (
        np.zeros((len(dataset), CODE_WIDTH)),
        stream.columns if isinstance(stream, TargetStream) else plain,
    )
    for name, (cells, is_numeric) in columns.items():
        members = trains.any(axis=0) & (cells != "")
        codes[members] += label_codes(name, cells[members], is_numeric)
    dataset = replace(
        dataset,
        featuriser={**dataset.featuriser, "labels": True, "label_delay": 0},
        feature_note=f"{dataset.feature_note}; the labels of their earlier training links",
    )
    history = History.empty().extend(links).add_labels(links, codes)
    return replace(stream, dataset=describe_links(dataset, history))


def _split(events: Dataset, options: StreamOptions, stages: np.ndarray) -> tuple[np.ndarray, str]:
    """(K,) each event's part, and a note of the rule. Events of one time share a part."""
    if events.split is not None:
        return events.split, "the data's own"
    valid, test, times = options.valid_share or 0, options.test_share or 0, np.asarray(events.times)
    places = np.zeros(len(events), int)
    for members in (stages == stage for stage in np.unique(stages)):
        places[members] = np.searchsorted(
            np.quantile(times[members], [1 - valid - test, 1 - test]), times[members]
        )
    note = f"{100 * (1 - valid - test):g}/{100 * valid:g}/{100 * test:g} by time"
    return np.array(PARTS, object)[places], note


def _idle_pairs(
    history: History, links: Links, scored: np.ndarray, only_new: bool, seed: int
) -> Links:
    """For each of the `scored` events, a pair that has linked before its batch and not during it.

    With `only_new`, its first link is no earlier than the scored events. Where a batch has too few
    such pairs, its first events get any source and any target of the data that are idle too.
    """
    rng, pairs = np.random.default_rng(seed), pair_keys(links.sources, links.targets)
    least = only_new * history.pair_counts(history.positions(links.times[scored[:1]]))[0]
    ends, drawn = [np.unique(keys) for keys in links[:2]], []
    for batch in np.split(scored, range(BATCH, len(scored), BATCH)):
        start, end = links.times[batch[[0, -1]]]
        first = np.searchsorted(links.times, start)
        during = pairs[first : np.searchsorted(links.times, end, "right")]
        # So many draws hold enough idle pairs, without a look at all.
        known, tries = history.pair_counts(first) - least, len(batch) + len(during)
        old = np.array(history.nth_pairs(least + rng.choice(known, min(known, tries), False)))
        old = old[:, ~np.isin(pair_keys(*old), during)][:, : len(batch)]
        spare = np.array([rng.choice(keys, 2 * tries) for keys in ends])
        spare = spare[:, np.argsort(np.isin(pair_keys(*spare), during), kind="stable")]
        drawn += [spare[:, : len(batch) - old.shape[1]], old]
    sources, targets = np.hstack(drawn)
    return Links(sources, targets, links.times[scored])
