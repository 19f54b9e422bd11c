"""A stream's scores on the device, for `Algorithm.run`. They are those of `ugcl_jax.metrics`."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.graphs.arrays import array_module, running_max, stable_order


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tests:
    """How K items score T tasks, for a network with C outputs.

    Attributes:
        scored: (T, K) true for the items that score each task.
        counted: (T, K) true for the items that count after each task.
        truth: (K,) class numbers, of which those from C on are never taught; or (K, C) one-hot
            classes and numbers, with NaN where a target is unknown.
        own: (T, classes or C) true for the classes, or the outputs, that each task is scored on.
        goals: for (K, C) truth, a model's `goals` after each task, as (T, C) "counts", "centre"
            and "scale".
        targets: for (K, C) truth, (C,) each output's target, as the number of its first output.
        batches: for links, (K,) each one's batch among those of its task.
        metric: the name of the score.
    """

    scored: Any
    counted: Any
    truth: Any
    own: Any
    metric: str = field(metadata={"static": True})
    goals: Any = None
    targets: Any = None
    batches: Any = None


def read_outputs(goals: dict[str, Any] | None, logits: Any) -> Any:
    """A network's (K, capacity) `logits` as a learner's scores. Jittable.

    Behind sigmoids, a number is `centre + scale * logit`. A class has no scale, and gets its
    log-probability plus a `centre` that takes out how common it is.
    """
    if goals is None:
        return logits
    xp = array_module(logits, goals)
    of_classes = -xp.logaddexp(0, -logits)
    return goals["centre"] + xp.where(goals["scale"] > 0, goals["scale"] * logits, of_classes)


def goals_after(tests: Tests | None, stage: Any, class_balance: Any) -> dict[str, Any] | None:
    """What `read_outputs` needs. The `centre` of `tests` is that of a loss without balance."""
    if tests is None or tests.goals is None:
        return None
    goals = jax.tree.map(lambda table: jnp.asarray(table)[stage], tests.goals)
    return goals | {"centre": goals["centre"] * jnp.where(goals["scale"] > 0, 1, 1 - class_balance)}


def stage_scores(tests: Tests, stage: Any, scores: jax.Array) -> jax.Array:
    """(T,) each task's score after `stage`, or NaN, from (K, C) `scores`, -inf if unknown."""
    masks = tests.scored & tests.counted[stage] & (jnp.arange(len(tests.scored)) <= stage)[:, None]
    score = _of_classes if tests.truth.ndim == 1 else _of_targets
    return (score if tests.batches is None else _of_links)(tests, masks, scores).astype(np.float32)


def _of_classes(tests: Tests, masks: jax.Array, scores: jax.Array) -> jax.Array:
    classes = jnp.arange(tests.own.shape[1])
    truth, claims = tests.truth[:, None] == classes, scores.argmax(axis=1)[:, None] == classes
    actual, claimed, hits = (
        _sums(masks, cells) * tests.own for cells in (truth, claims, truth & claims)
    )
    if tests.metric == "macro-accuracy":
        return 100 * jnp.mean(hits / actual, axis=1, where=actual > 0)
    total = actual.sum(axis=1)
    if tests.metric == "micro-f1":
        total = jnp.where(total > 0, (total + claimed.sum(axis=1)) / 2, 0)
    return 100 * hits.sum(axis=1) / total


def _of_targets(tests: Tests, masks: jax.Array, scores: jax.Array) -> jax.Array:
    has_truth, columns = ~jnp.isnan(tests.truth), jnp.arange(scores.shape[1])
    are_rivals = (tests.targets[:, None] == tests.targets) & (columns[:, None] != columns)
    if tests.metric == "rmse":
        squares = jnp.where(has_truth & jnp.isfinite(scores), scores - tests.truth, 0) ** 2
        by_output = jnp.sqrt(_sums(masks, squares) / _sums(masks, has_truth))
    elif tests.metric == "roc-auc":
        rivals = jax.lax.map(lambda row: jax.nn.logsumexp(scores, axis=1, where=row), are_rivals).T
        groups = jnp.where(has_truth & masks.any(axis=0)[:, None], columns, len(columns))
        odds, is_positive = (scores - rivals).ravel(), (tests.truth == 1).ravel()
        auc, _ = _ranked(odds, is_positive, groups.ravel(), len(columns))
        by_output = jnp.where(masks.any(axis=1)[:, None], auc, jnp.nan)
    else:
        best = jax.lax.map(lambda row: jnp.max(scores, 1, where=row, initial=-jnp.inf), are_rivals)
        is_true = tests.truth == 1
        by_output = 100 * _sums(masks, is_true & (scores > best.T)) / _sums(masks, is_true)
    counts = tests.own & ~jnp.isnan(by_output)
    # The mean over each target's outputs, and then over the task's targets.
    alike = _sums(counts, tests.targets[:, None] == tests.targets)
    weights = counts / jnp.maximum(alike, 1)
    return jnp.sum(jnp.where(counts, by_output, 0) * weights, axis=1) / weights.sum(axis=1)


def _of_links(tests: Tests, masks: jax.Array, scores: jax.Array) -> jax.Array:
    """The mean over batches of events. `own` marks the class of links."""
    positive, count = tests.own[0].argmax(), len(scores)
    odds = scores[:, positive] - scores[:, 1 - positive]
    groups = jnp.where(masks.any(axis=0), tests.batches, count)
    by_batch = _ranked(odds, tests.truth == positive, groups, count)[tests.metric != "roc-auc"]
    # A batch has the number of its first item.
    counts = masks & (tests.batches == jnp.arange(count)) & ~jnp.isnan(by_batch)
    return jnp.mean(jnp.broadcast_to(by_batch, counts.shape), axis=1, where=counts)


def _ranked(scores: Any, is_positive: Any, groups: Any, count: int) -> tuple[jax.Array, jax.Array]:
    """(count,) ROC AUC and average precision of each group. Ties pass a threshold together."""
    order, places = stable_order(groups, -scores), jnp.arange(len(scores))
    scores, hits, groups = scores[order], is_positive[order], groups[order]
    opens = (groups != jnp.roll(groups, 1)) | (places == 0)
    steps = opens | (scores != jnp.roll(scores, 1))
    first, level = (running_max(jnp.where(marks, places, 0)) for marks in (opens, steps))
    end = len(scores) - running_max(jnp.where(jnp.roll(steps, -1)[::-1], places, 0))[::-1]
    found = jnp.cumulative_sum(hits.astype(np.int32), include_initial=True)
    above = jnp.float32(found[level] - found[first])
    through = jnp.float32(found[end] - found[first])

    def total(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.float32(values), groups, count, indices_are_sorted=True)

    auc = total(~hits * (above + through) / 2) / (total(hits) * total(~hits))
    precision = total(hits * through / (end - first)) / total(hits)
    return 100 * auc, 100 * jnp.where(jnp.isnan(auc), jnp.nan, precision)


def _sums(masks: Any, cells: Any) -> jax.Array:
    return jnp.dot(jnp.float32(masks), jnp.float32(cells), precision="highest")
