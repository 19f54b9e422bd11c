from functools import reduce

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from ugcl_jax.models.readouts.leave_one_out import (
    Probes,
    discriminant,
    ridge_classifier,
    ridge_regressor,
)
from ugcl_jax.models.readouts.moments import merge_moments, moments_of


def examples(count=60, width=7):
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 3
    return rng.normal(size=(count, width)) @ rng.normal(size=(width, width)) + labels[
        :, None
    ], labels


def no_probes(vectors):
    return Probes(vectors[:0], np.zeros(0, int), np.zeros(0))


def outputs(make, vectors, labels, shrinkage, queries):
    moments = moments_of(vectors, labels, 3)
    kernel, bias = make(moments, no_probes(vectors)).weights(shrinkage)
    return (queries - moments.centre) @ kernel + bias


def centred(scores):
    return scores - scores.mean(axis=-1, keepdims=True)


@pytest.mark.parametrize("shrinkage", [1e-8, 0.3])
def test_lda_matches_scikit_learn(shrinkage):
    x, y = examples()
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage / (1 + shrinkage)).fit(x, y)
    expected = centred(reference.decision_function(x)) / (1 + shrinkage)
    np.testing.assert_allclose(
        centred(outputs(discriminant, x, y, shrinkage, x)), expected, atol=1e-7
    )


def test_ridge_matches_scikit_learn():
    x, y = examples()
    penalty = 0.2 * len(x) * x.var(axis=0).mean()
    expected = Ridge(penalty).fit(x, np.eye(3)[y]).predict(x)
    np.testing.assert_allclose(outputs(ridge_classifier, x, y, 0.2, x), expected, atol=1e-9)
    joined = np.c_[x, x[:, 0] ** 2]
    moments = moments_of(joined, 0 * y, 1)
    kernel, bias = ridge_regressor(moments, no_probes(joined)).weights(0.2)
    expected = Ridge(penalty).fit(x, joined[:, -1]).predict(x)
    np.testing.assert_allclose(
        ((x - moments.centre[:-1]) @ kernel + bias)[:, 0], expected, atol=1e-9
    )


@pytest.mark.parametrize("make", [discriminant, ridge_classifier])
def test_held_out_outputs_equal_solving_without_the_probe(make):
    x, y = examples(count=18)
    copies = np.array([1, 3, 1, 2])
    rows = np.r_[np.repeat(np.arange(4), copies), 4:18]
    held_out = make(moments_of(x[rows], y[rows], 3), Probes(x[:4], y[:4], copies)).held_out(1e-9)
    for at in range(4):
        expected = outputs(make, x[rows[rows != at]], y[rows[rows != at]], 1e-9, x[at])
        np.testing.assert_allclose(centred(held_out[at]), centred(expected), rtol=1e-4, atol=1e-5)


def test_order_changes_nothing_with_far_features_and_a_constant_column():
    x, y = examples()
    far = np.c_[x + 1e6, np.full(len(x), 7e5)]
    results = []
    for seed in (0, 1):
        chunks = np.array_split(np.random.default_rng(seed).permutation(len(x)), 25)
        moments = reduce(merge_moments, (moments_of(far[rows], y[rows], 3) for rows in chunks))
        kernel, bias = discriminant(moments, no_probes(far)).weights(1e-6)
        results.append((far - moments.centre) @ kernel + bias)
    np.testing.assert_allclose(results[0], results[1], atol=1e-5)
    np.testing.assert_allclose(results[0], outputs(discriminant, x, y, 1e-6, x), atol=1e-2)


def test_one_example_a_class_gives_the_nearest_mean():
    x, y = examples(count=3)
    assert outputs(discriminant, x, y, 0.1, x + 0.01).argmax(axis=1).tolist() == [0, 1, 2]
