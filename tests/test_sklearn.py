import pickle
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from generated import RECEIPT_HEADER, receipt_rows
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import estimator_checks

from ugcl_jax import InputError, Model, ReadOptions, UgclWarning
from ugcl_jax.sklearn import GraphClassifier, GraphRegressor

SMALL = {"settings": {"units": 24, "random_features": 48}}
CHAINS = ["C" * length for length in range(1, 7)]
SMILES = [chain + end for end in "ON" for chain in CHAINS]
ELEMENTS = np.repeat([10, 7], 6).astype(np.int16)
THIOLS = [chain + "S" for chain in CHAINS]


@pytest.fixture(scope="module")
def fitted():
    return GraphClassifier(**SMALL).fit(SMILES, ELEMENTS)


@pytest.mark.parametrize("kind", [GraphClassifier, GraphRegressor])
@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_tags_renamed",
        "valid_tag_types",
        "estimator_repr",
        "no_attributes_set_in_init",
        "do_not_raise_errors_in_init_or_set_params",
        "mixin_order",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
        "estimators_unfitted",
        "transformers_unfitted",
    ],
)
def test_scikit_learns_checks_that_need_no_array(kind, check):
    getattr(estimator_checks, f"check_{check}")(kind.__name__, kind())


def test_answers_depend_on_neither_order_company_nor_pickling(fitted):
    before, copy = dict(vars(fitted)), pickle.loads(pickle.dumps(fitted))
    for method in ("predict", "predict_proba", "transform"):
        expected = getattr(fitted, method)(SMILES)[::-2]
        found = getattr(copy, method)(np.array(SMILES)[::-2])
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert vars(fitted) == before
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(SMILES)


def test_new_classes_keep_the_type_of_y(fitted):
    grown = pickle.loads(pickle.dumps(fitted))
    grown.partial_fit(THIOLS, np.full(6, 9, np.int16), classes=np.int16([2]))
    assert grown.classes_.tolist() == [2, 7, 9, 10]
    answers = grown.predict(["CCS", "CCO", "CCN"])
    assert (answers.tolist(), answers.dtype) == ([9, 10, 7], np.int16)
    np.testing.assert_allclose(grown.predict_proba(["CCS"])[0, [0, 2]], [0, 1], atol=0.3)
    with pytest.raises(InputError, match="different types"):
        grown.partial_fit(["CCCl"], ["7"])
    assert grown.fit(SMILES, ELEMENTS > 8).predict(["CCO"]).tolist() == [True]


def test_an_unreadable_sample_keeps_its_row():
    smiles, y = ["?", *SMILES[1:], "CCS"], [" a"] * 6 + ["a"] * 6 + [None]
    with pytest.warns(UgclWarning, match="skipped 1"):
        classifier = GraphClassifier(**SMALL).fit(smiles, y)
    with pytest.warns(UgclWarning) as heard:
        assert classifier.predict(["CCO", None, "CCN", "?"]).tolist() == [" a", "a", "a", "a"]
        assert classifier.predict_proba(["?"]).tolist() == [[5 / 11, 6 / 11]]
        assert np.isnan(classifier.transform(["?", "CCO"])).all(axis=1).tolist() == [True, False]
    assert "rows 2, 4: unreadable" in str(heard[1].message)
    with pytest.raises(InputError, match="row 1"):
        classifier.set_params(options=ReadOptions(strict=True)).predict(["?"])


@pytest.mark.filterwarnings("ignore:.*climb the page")
def test_boxes_are_answered_in_their_rows_and_vectors_have_names():
    frame = pd.DataFrame(
        receipt_rows(range(5), background="other"), columns=RECEIPT_HEADER.split(",")
    )
    classifier = GraphClassifier(**SMALL).fit(frame, frame.label).set_output(transform="pandas")
    assert classifier.score(frame[::-1], frame.label[::-1]) == 1
    vectors = classifier.transform(frame)
    pd.testing.assert_frame_equal(classifier.transform(frame[::-1]), vectors[::-1], atol=1e-4)
    outlined = frame[:7].assign(level=[5] * 6 + [4], word_num=1)
    with pytest.warns(UgclWarning, match="rows 7: unreadable"):
        assert classifier.transform(outlined).shape[0] == 7
    with pytest.warns(UgclWarning):
        assert classifier.transform(outlined[6:]).shape == (1, vectors.shape[1])


def test_only_y_says_what_is_taught(fitted):
    frame = pd.DataFrame({"smiles": SMILES, "label": "x", "split": "test"}, index=range(12, 0, -1))
    classifier = GraphClassifier(**SMALL).fit(frame, pd.Series(ELEMENTS))
    np.testing.assert_array_equal(classifier.predict_proba(frame), fitted.predict_proba(SMILES))


def test_searches_and_pipelines():
    frame = pd.DataFrame({"structure": SMILES})
    steps = FunctionTransformer(lambda X: X["structure"]), GraphClassifier(**SMALL)
    grid = {"graphclassifier__settings__shrinkage": [0.01, 0.1]}
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2, scoring="roc_auc").fit(frame, ELEMENTS)
    assert search.best_score_ == 1
    assert search.best_estimator_[-1].model_.settings.shrinkage == 0.01
    steps = GraphClassifier(**SMALL), StandardScaler(), LogisticRegression()
    assert cross_val_score(make_pipeline(*steps), SMILES, ELEMENTS, cv=2).min() > 0.8


def test_regression():
    regressor = GraphRegressor(**SMALL).partial_fit(SMILES, list(map(len, SMILES)))
    assert regressor.partial_fit(THIOLS, range(2, 8)).score(THIOLS, range(2, 8)) > 0.9
    with pytest.warns(UgclWarning):
        assert regressor.predict(["?", "CCO"]).tolist() == [4.5, pytest.approx(3, abs=0.5)]
    with pytest.raises(InputError, match="should hold numbers"):
        regressor.fit(["C"], ["a"])


def test_graphs_nodes_and_boxes_are_samples():
    def answers(X, y):
        return GraphClassifier("majority").fit(X, y).predict(X).tolist()

    graphs = [nx.path_graph(size) for size in (2, 3, 4)]
    tensors = [SimpleNamespace(edge_index=np.array(g.edges).T, y=np.arange(len(g))) for g in graphs]
    boxes = [
        {"document": "d", "x0": x, "y0": 0, "x1": x + 5, "y1": 5, "text": "w"} for x in (20, 0, 10)
    ]
    for X in (graphs, tensors, graphs[1], tensors[1], boxes):
        assert answers(X, [4, 5, 5]) == [5, 5, 5]
    model = GraphClassifier("majority").fit(boxes, ["c", "a", "a"]).model_
    assert model.evaluate([box | {"label": "a"} for box in boxes])["accuracy"] == 100


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (SMILES, ELEMENTS[1:], "inconsistent numbers of samples: 12 and 11"),
        (SMILES, None, "requires y"),
        (SMILES, ELEMENTS / 3, "Unknown label type"),
        (["C", "CC"], [1, np.nan], "NaN"),
        (["C", "CC"], np.array([1, "a"], object), "mixes text"),
        (["C"], [None], "no sample"),
        ("molecules.csv", [1], "got str"),
        (np.ones((2, 2)), [1, 2], "no known format"),
    ],
)
def test_faults(X, y, message):
    classifier = GraphClassifier()
    with pytest.raises(ValueError, match=message):
        classifier.fit(X, y)
    assert not hasattr(classifier, "model_")


def test_a_model_takes_data_in_memory_at_every_door():
    frame = pd.DataFrame({"smiles": SMILES, "element": ELEMENTS, "note": ""})
    model = Model.create(frame, options=ReadOptions(label="element"), **SMALL["settings"])
    model = model.learn([{"smiles": each, "element": 16, "note": ""} for each in THIOLS])
    assert model.evaluate(frame)["accuracy"] == 100
    assert [list(chunk.labels) for chunk in model.predict_chunks(["CCS", "CCO"])] == [["16", "10"]]
    assert model.forget(THIOLS).describe()["items"] == 12
