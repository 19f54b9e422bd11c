"""The default learner on MoleculeNet beside a forest, and how far its answers can be trusted.

    UGCL_DATA=folder python benchmarks/targets.py [NAME ...] [--score-on valid]

Both get the splits of `ugcl run NAME --seeds 3`. For each target and score, the forest is the
candidate that is best on validation items; `analytic` does not see those items. The names
`novelty` and `interval` are checks of their own.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from processes import print_header, print_row
from rivals import morgan_rows
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import brier_score_loss, roc_auc_score, root_mean_squared_error

import ugcl_jax as ugcl
from ugcl_jax.cli import backend
from ugcl_jax.methods.contract import state_bytes

NAMES = "tox21", "sider", "bbbp", "esol", "novelty", "interval"
SEEDS = range(3)
TREES = 300
NEVER_TAUGHT = "0", "1", "2", "3"

Row = tuple[str, float, float | None]
"""What was measured, with our figure and the forest's."""


def trained_model(stream: ugcl.Stream, seed: int) -> tuple[ugcl.Model, ugcl.Dataset]:
    """A model that learnt one target at a time, and the data with the scored items as tests."""
    split = np.where(stream.parts == "train", "train", "valid").astype(object)
    split[stream.parts == stream.options.score_on] = "test"
    dataset = replace(stream.dataset, split=split, labels=np.full(len(split), "", object))
    first, *later = (
        replace(dataset, targets={name: cells}) for name, cells in dataset.targets.items()
    )
    model = ugcl.Model.create(first, seed=seed)
    for update in later:
        model = model.learn(update)
    return model, dataset


def forest_scores(stream: ugcl.Stream, rows: np.ndarray, cells: np.ndarray) -> dict[str, float]:
    """Of the best candidate for one target, on the scored items."""
    truth = np.where(cells == "", "nan", cells).astype(float)
    train, valid, scored = (
        (stream.parts == part) & (cells != "")
        for part in ("train", "valid", stream.options.score_on)
    )
    if stream.metric == "rmse":
        forests = [RandomForestRegressor(TREES, max_features=share) for share in (0.1, 0.3)]
        measures = {"rmse": (root_mean_squared_error, 1)}
    else:
        forests = [RandomForestClassifier(TREES, min_samples_leaf=leaf) for leaf in (1, 3)]
        measures = {"auc": (roc_auc_score, -100), "brier": (brier_score_loss, 1)}
    answers = []
    for forest in forests:
        forest.set_params(n_jobs=-1, random_state=0).fit(rows[train], truth[train])
        answers.append(
            forest.predict(rows) if "rmse" in measures else forest.predict_proba(rows)[:, 1]
        )
    scores = {}
    for key, (measure, factor) in measures.items():
        losses = [factor * measure(truth[valid], given[valid]) for given in answers]
        best = answers[int(np.argmin(np.nan_to_num(losses)))]
        scores[key] = abs(factor) * measure(truth[scored], best[scored])
    return scores


def beside_a_forest(name: str, seed: int, score_on: str) -> Iterator[Row]:
    stream = ugcl.make_stream(ugcl.load(name), ugcl.StreamOptions(score_on=score_on), seed)
    model, dataset = trained_model(stream, seed)
    ours, rows = model.evaluate(dataset), morgan_rows(dataset)
    theirs = [forest_scores(stream, rows, cells) for cells in dataset.targets.values()]
    for key in theirs[0]:
        yield f"`{name}`, {key}", ours[key], float(np.nanmean([each[key] for each in theirs]))
    yield f"`{name}`, state in MB", state_bytes(model.state) / 1e6, None


def novelty(name: str, seed: int, score_on: str) -> Iterator[Row]:
    """Coauthor-CS with four classes never seen in training."""
    dataset = ugcl.load("coauthor-cs")
    parts, is_new = (
        ugcl.make_stream(dataset, seed=seed).parts,
        np.isin(dataset.labels, NEVER_TAUGHT),
    )
    known = replace(dataset, labels=np.where((parts == "train") & ~is_new, dataset.labels, ""))
    shares = ugcl.Model.create(known, seed=seed).predict(dataset, novelty=True).novelty
    scored = parts == score_on
    yield "novelty, auc", 100 * roc_auc_score(is_new[scored], shares[scored]), None
    yield "known classes over 0.95, per cent", 100 * np.mean(shares[scored & ~is_new] > 0.95), None


def interval(name: str, seed: int, score_on: str) -> Iterator[Row]:
    """ESOL on a random split."""
    options = ugcl.StreamOptions(split="random", score_on=score_on)
    model, dataset = trained_model(ugcl.make_stream(ugcl.load("esol"), options, seed), seed)
    (answers,), (cells,) = (
        model.predict(dataset, interval=0.9).targets.values(),
        dataset.targets.values(),
    )
    is_inside = (answers.low <= cells.astype(float)) & (cells.astype(float) <= answers.high)
    yield "90% intervals cover, per cent", 100 * is_inside[dataset.split == "test"].mean(), None


def spread(values: list[float | None]) -> str:
    if None in values:
        return ""
    places = 1 if np.mean(values) > 2 else 4 if np.mean(values) < 0.2 else 2
    return f"{np.mean(values):.{places}f} ± {np.std(values, ddof=1):.{places}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--score-on", choices=("test", "valid"), default="test")
    arguments = parser.parse_args()
    print_header("Check", "`analytic`", "Forest")
    for name in arguments.names:
        check = {"novelty": novelty, "interval": interval}.get(name, beside_a_forest)
        for rows in zip(
            *(list(check(name, seed, arguments.score_on)) for seed in SEEDS), strict=True
        ):
            titles, ours, theirs = map(list, zip(*rows, strict=True))
            print_row(titles[0], spread(ours), spread(theirs))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ugcl.UgclWarning)
    warnings.simplefilter("ignore", UndefinedMetricWarning)
    backend.start()
    main()
