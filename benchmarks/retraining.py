"""The default learner, task after task, beside rivals that are fitted again on all the data.

    UGCL_DATA=folder python benchmarks/retraining.py [NAME ...] [--only ours|rivals]

Both get the splits of `ugcl run DATA --seeds 3`. On each seed, the rival is the candidate with the
best AP on validation items; `analytic` does not see those items.
"""

import argparse
import os
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from processes import print_header, print_row
from rivals import candidates

import ugcl_jax as ugcl
from ugcl_jax import metrics
from ugcl_jax.cli import backend
from ugcl_jax.data.catalogue import is_name
from ugcl_jax.methods.contract import state_bytes

NAMES = ("blogcatalog.npz", "lastfm_asia", "cora_ml.npz", "coauthor-cs", "amazon-computers")
NAMES += ("facebook", "NCI1.zip", "drug_classes.csv", "enzymes", "reddit-12k")
OPTIONS = {"facebook": ugcl.ReadOptions(label="page_type", text=("page_name",))}
KEEPS = ugcl.Settings().keep, 1000, 0
SEEDS = range(3)


def final_ap(stream: ugcl.Stream, part: str, answers: np.ndarray) -> float:
    """The mean score on all tasks, from an answer for every item of the dataset."""
    stream = replace(stream, options=stream.options.model_copy(update={"score_on": part}))
    items, masks = stream.scored(len(stream) - 1)
    given = answers[(stream.parts == part) & (stream.stages < len(stream))]
    scores = [
        metrics.task_score(stream.metric, items.labels[mask], given[mask], classes)
        for mask, classes in zip(masks, stream.task_classes, strict=True)
    ]
    return metrics.mean(scores)


def retrained(stream: ugcl.Stream) -> tuple[str, float]:
    """The rival that is best on validation items, and its AP on test items."""
    train, asked = stream.parts == "train", np.isin(stream.parts, ["valid", "test"])
    results = []
    for name, given in candidates(stream.dataset, train, asked):
        answers = np.full(len(asked), "", object)
        answers[asked] = given
        results.append((final_ap(stream, "valid", answers), name, answers))
    _, name, answers = max(results, key=lambda result: result[0])
    return name, final_ap(stream, "test", answers)


def rival_cells(streams: list[ugcl.Stream]) -> list[str]:
    names, scores = zip(*map(retrained, streams), strict=True)
    return [Counter(names).most_common(1)[0][0], spread(scores)]


def our_cells(streams: list[ugcl.Stream]) -> list[str]:
    cells, scenario = [], streams[0].dataset.scenario
    for keep in KEEPS:
        learner = ugcl.make_learner("analytic", scenario, keep=keep)
        runs = [ugcl.run_stream(learner, streams[seed], seed) for seed in SEEDS]
        size = max(state_bytes(run.state) for run in runs) / 1e6
        cells.append(f"{spread([run.ap for run in runs])}, {size:.0f} MB")
    return cells


def spread(scores: list[float]) -> str:
    return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="catalogue names, or paths")
    parser.add_argument("--only", choices=("ours", "rivals"))
    arguments = parser.parse_args()
    sides = {
        "rivals": (rival_cells, ["Rival", "Retrained"]),
        "ours": (our_cells, [f"`keep = {keep}`" for keep in KEEPS]),
    }
    chosen = [sides[side] for side in sides if arguments.only in (None, side)]
    print_header("Data", *(header for _, headers in chosen for header in headers))
    for name in arguments.names:
        source = name if is_name(name) else Path(os.environ.get("UGCL_DATA", ""), name)
        dataset = ugcl.load(source, OPTIONS.get(name))
        streams = [ugcl.make_stream(dataset, seed=seed) for seed in SEEDS]
        print_row(f"`{name}`", *(cell for cells, _ in chosen for cell in cells(streams)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ugcl.UgclWarning)
    backend.start()
    main()
