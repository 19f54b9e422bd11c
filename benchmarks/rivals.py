"""What a user would do without this package: scikit-learn, fitted again on all training items.

Each function yields candidates: a name, and an answer for each of the `asked` items.
"""

import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC

import ugcl_jax as ugcl
from ugcl_jax.graphs.molecules import DESCRIPTORS
from ugcl_jax.methods.closed_form.molecule_views import NAMED_DESCRIPTORS

Candidates: TypeAlias = Iterator[tuple[str, np.ndarray]]

MOST_CELLS = 2e8
"""Features are not smoothed further where that would fill more cells than this."""


def candidates(dataset: ugcl.Dataset, train: np.ndarray, asked: np.ndarray) -> Candidates:
    """The rivals that suit the data. `train` and `asked` are masks of its items."""
    if dataset.scenario == "nodes":
        rivals = logistic_regressions, label_propagations
    elif dataset.featuriser["kind"] == "molecules":
        rivals = (morgan_forests,)
    else:
        rivals = subtree_machines, pooled_forests
    for rival in rivals:
        yield from rival(dataset, train, asked)


def logistic_regressions(dataset: ugcl.Dataset, train: np.ndarray, asked: np.ndarray) -> Candidates:
    """On the features, and on the TF-IDF of counts; each plain, and smoothed one and two hops."""
    rows, links = dataset.graphs.features, dataset.graphs.adjacency
    links = _normalised(links + sparse.eye_array(links.shape[0], dtype=np.float32))
    if not sparse.issparse(rows):
        rows = StandardScaler().fit(rows[train]).transform(rows)
    forms = {"logistic regression": rows}
    if sparse.issparse(rows) and rows.data.min() >= 1 < rows.data.max():
        forms["logistic regression on TF-IDF"] = TfidfTransformer(sublinear_tf=True).fit_transform(
            rows
        )
    for name, rows in forms.items():
        for hops in range(3):
            rows = normalize(rows)
            model = LogisticRegression(class_weight="balanced", max_iter=200, warm_start=True)
            for c in (1, 10, 100, 1000):
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    model.set_params(C=c).fit(rows[train], dataset.labels[train])
                yield f"{name}, {hops} hops", model.predict(rows[asked])
            if hops == 2 or (rows := _smoothed(links, rows)) is None:
                break


def label_propagations(dataset: ugcl.Dataset, train: np.ndarray, asked: np.ndarray) -> Candidates:
    """Zhou et al. (2004), with each class's labels weighted by a power of its size."""
    links, classes = _normalised(dataset.graphs.adjacency), np.unique(dataset.labels[train])
    seeds = ((dataset.labels[:, None] == classes) & train[:, None]).astype(np.float32)
    for alpha in (0.3, 0.5, 0.8, 0.95):
        spread = seeds
        for _ in range(30):
            spread = alpha * (links @ spread) + (1 - alpha) * seeds
        for power in (0, 0.5, 1):
            scores = spread[asked] / seeds.sum(axis=0) ** power
            yield "label propagation", classes[scores.argmax(axis=1)]


def morgan_rows(dataset: ugcl.Dataset) -> np.ndarray:
    """2,048 Morgan counts of radius 2, and the descriptors that `analytic` has."""
    rdBase.DisableLog("rdApp.warning")
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, includeChirality=True)
    counts = [morgan.GetCountFingerprintAsNumPy(Chem.MolFromSmiles(key)) for key in dataset.keys]
    return np.hstack(
        [counts, dataset.graphs.tables[DESCRIPTORS][:, :NAMED_DESCRIPTORS]], dtype=np.float32
    )


def morgan_forests(dataset: ugcl.Dataset, train: np.ndarray, asked: np.ndarray) -> Candidates:
    """On `morgan_rows`."""
    rows = morgan_rows(dataset)
    yield from _forests("forest on Morgan counts", rows, dataset.labels, train, asked)


def pooled_forests(dataset: ugcl.Dataset, train: np.ndarray, asked: np.ndarray) -> Candidates:
    """On the sum, mean, deviation and extremes of a graph's features and degrees."""
    graphs = dataset.graphs
    features = graphs.features.toarray() if sparse.issparse(graphs.features) else graphs.features
    degrees = graphs.adjacency.sum(axis=1)
    nodes = np.c_[features, degrees, graphs.adjacency @ degrees / np.maximum(degrees, 1)]
    rows = [
        np.concatenate([pool(part, axis=0) for pool in (np.sum, np.mean, np.std, np.min, np.max)])
        for part in np.split(nodes, graphs.offsets[1:-1])
    ]
    yield from _forests("forest on pooled nodes", np.array(rows), dataset.labels, train, asked)


def subtree_machines(dataset: ugcl.Dataset, train: np.ndarray, asked: np.ndarray) -> Candidates:
    """A support vector machine on the normalised Weisfeiler-Lehman subtree kernel."""
    graphs, rng = dataset.graphs, np.random.default_rng(0)
    features = sparse.csr_array(graphs.features)
    # The node labels are the one-hot columns. Sums of random whole numbers hash their multisets.
    is_label = (features != (features == 1)).sum(axis=0) == 0
    hashes = features @ (rng.integers(2**40, size=graphs.width) * is_label)
    links, owners = (
        (graphs.adjacency != 0).astype(np.int64),
        graphs.graph_of(np.arange(len(hashes))),
    )
    kernel = np.zeros((len(graphs), train.sum()))
    squares = np.zeros(len(graphs))
    for rounds in range(6):
        colours = np.unique(hashes, return_inverse=True)[1]
        counts = sparse.csr_array((np.ones(len(owners)), (owners, colours)))
        kernel += (counts @ counts[train].T).toarray()
        squares += (counts * counts).sum(axis=1)
        own, heard = rng.integers(2**40, size=(2, colours.max() + 1))[:, colours]
        hashes = own + links @ heard
        if rounds % 2:
            scaled = kernel / np.sqrt(np.outer(squares, squares[train]))
            for c in (1, 10, 100, 1000):
                model = SVC(C=c, kernel="precomputed", class_weight="balanced")
                model.fit(scaled[train], dataset.labels[train])
                yield "WL subtree kernel", model.predict(scaled[asked])


def _forests(
    name: str, rows: np.ndarray, labels: np.ndarray, train: np.ndarray, asked: np.ndarray
) -> Candidates:
    classes, codes, counts = np.unique(labels[train], return_inverse=True, return_counts=True)
    for leaf, weights in ((1, None), (1, "balanced"), (3, "balanced")):
        forest = RandomForestClassifier(
            300, min_samples_leaf=leaf, class_weight=weights, n_jobs=-1, random_state=0
        )
        votes = forest.fit(rows[train], codes).predict_proba(rows[asked])
        # The score counts all classes equally, which dividing by their sizes makes up for.
        for power in (0, 0.5, 1):
            yield name, classes[(votes / counts**power).argmax(axis=1)]


def _normalised(links: Any) -> Any:
    factors = sparse.diags_array(np.maximum(links.sum(axis=1), 1e-9) ** -0.5)
    return (factors @ links @ factors).tocsr().astype(np.float32)


def _smoothed(links: Any, rows: Any) -> Any:
    """One more hop, dense if that is the smaller; None if it would be too large."""
    if not sparse.issparse(rows):
        return links @ rows
    rows = sparse.csr_array(rows)
    if np.prod(rows.shape) > MOST_CELLS < (links != 0).sum(axis=0) @ np.diff(rows.indptr):
        return None
    smooth = links @ rows
    return smooth.toarray() if smooth.nnz > np.prod(smooth.shape) / 8 else smooth
