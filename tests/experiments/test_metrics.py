import numpy as np
import pytest
from sklearn import metrics as reference

from ugcl_jax import metrics
from ugcl_jax.metrics import class_scores, number_scores

NAMES = np.array(["a", "b", "c", "other"], object)
TRUTH, ANSWERS = NAMES[np.random.default_rng(0).choice(4, (2, 200), p=[0.1, 0.2, 0.3, 0.4])]


def test_scores_match_scikit_learn():
    scores = class_scores(TRUTH, ANSWERS, tuple(NAMES))
    assert scores["accuracy"] == pytest.approx(100 * reference.accuracy_score(TRUTH, ANSWERS))
    assert scores["macro_accuracy"] == pytest.approx(
        100 * reference.balanced_accuracy_score(TRUTH, ANSWERS)
    )
    f1 = reference.f1_score(TRUTH, ANSWERS, labels=NAMES[:3], average="micro")
    assert scores["micro_f1"] == pytest.approx(100 * f1)
    expected = np.transpose(reference.precision_recall_fscore_support(TRUTH, ANSWERS)) * [
        100,
        100,
        100,
        1,
    ]
    np.testing.assert_allclose(
        [list(row.values()) for row in scores["per_class"].values()], expected
    )


def test_regression_scores_match_scikit_learn():
    truth, answers = np.random.default_rng(0).normal(size=(2, 20))
    expected = {
        "mae": reference.mean_absolute_error(truth, answers),
        "rmse": reference.root_mean_squared_error(truth, answers),
        "r2": reference.r2_score(truth, answers),
    }
    assert number_scores(truth, answers) == pytest.approx(expected)


def test_ap_and_af_leave_out_tasks_without_test_items():
    matrix = [
        [90, None, None, None],
        [80, None, None, None],
        [70, None, 60, None],
        [50, None, 70, 90],
    ]
    assert metrics.average_performance(matrix) == 70
    assert metrics.average_forgetting(matrix) == (-40 + 10) / 2
    assert metrics.average_forgetting([[90]]) is None
    assert metrics.deviation([3.0]) is None
