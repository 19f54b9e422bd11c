"""Teaches SROIE one field a lesson, with all other boxes blank, and times a cold `ugcl predict`.

    UGCL_DATA=folder python benchmarks/lessons.py

Scores are the mean F1 of the four fields on the test receipts, which is the stream's AP.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from processes import print_header, print_row

import ugcl_jax as ugcl


def write_boxes(path: Path, dataset: ugcl.Dataset, chosen: np.ndarray, labels: np.ndarray) -> Path:
    columns = [column[chosen] for column in (*dataset.details.values(), labels)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[*dataset.details, "label"], *zip(*columns, strict=True)])
    return path


def field_by_field(folder: Path) -> None:
    dataset = ugcl.load("sroie")
    stream = ugcl.make_stream(dataset, ugcl.StreamOptions(task_sizes=(1,), valid_share=0.2))
    test = write_boxes(folder / "test.csv", dataset, stream.parts == "test", dataset.labels)
    print_header("SROIE", "F1")
    run = ugcl.run_stream(ugcl.make_learner("analytic", dataset.scenario), stream)
    print_row("The stream's protocol", f"{run.ap:.1f}")
    for same in (False, True):
        model = None
        for number, (field,) in enumerate(stream.task_classes):
            chosen = (stream.parts == "train") & (same | (stream.stages == number))
            labels = np.where(dataset.labels == field, field, "")
            lesson = write_boxes(folder / "lesson.csv", dataset, chosen, labels)
            model = ugcl.Model.create(lesson) if model is None else model.learn(lesson)
        scores = model.evaluate(test)["per_class"]
        f1 = np.mean([scores[field]["f1"] for (field,) in stream.task_classes])
        print_row(
            f"A field a lesson, on {'the same' if same else 'different'} receipts", f"{f1:.1f}"
        )


def cold_prediction(folder: Path) -> None:
    source = Path(os.environ["UGCL_DATA"], "pubchem_bioassay_aromaticity.csv")
    ugcl.Model.create(source).save(folder / "model")
    table = folder / "molecules.csv"
    table.write_text("\n".join(source.read_text().splitlines()[:1001]))
    command = [sys.executable, "-m", "ugcl_jax.cli", "predict", folder / "model", table]
    start = time.perf_counter()
    environment = os.environ | {"UGCL_CACHE": str(folder / "empty")}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    print(f"\nugcl predict on 1,000 molecules, nothing cached: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ugcl.UgclWarning)
    with tempfile.TemporaryDirectory() as scratch:
        field_by_field(Path(scratch))
        cold_prediction(Path(scratch))
