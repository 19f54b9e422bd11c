"""Times a warm `Model.predict` on one page or one molecule, and counts what it compiles.

    UGCL_DATA=folder python benchmarks/latency.py [--calls N]

Each call gets an input that the model has not seen, as Python objects, and its time
includes reading and featurising.
"""

import argparse
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from processes import print_header, print_row

import ugcl_jax as ugcl

COMPILATION = "/jax/core/compile/backend_compile_duration"
MOLECULES = {
    "BBBP": ("BBBP.csv", ugcl.ReadOptions(label="p_np")),
    "HIV": ("HIV.csv", ugcl.ReadOptions(label="HIV_active")),
    "Tox21": ("tox21.csv", ugcl.ReadOptions(target=("NR-*", "SR-*"))),
}
MOST_TAUGHT = 10_000
"""More than `keep`, beyond which a model answers no more slowly."""

Page = list[dict[str, Any]]


def measure(name: str, ask: Callable[[Any], Any], inputs: Sequence[Any]) -> None:
    compiled, times = [], []

    def note(event: str, duration: float, **_: Any) -> None:
        compiled.extend([duration] * (event == COMPILATION))

    jax.monitoring.register_event_duration_secs_listener(note)
    for each in inputs:
        wall, cpu = time.perf_counter(), time.process_time()
        ask(each)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    jax.monitoring.unregister_event_duration_listener(note)
    walls, cpus = 1000 * np.array(times).T
    figures = *np.percentile(walls, [50, 99]), np.median(cpus)
    print_row(name, len(inputs), *(f"{each:.1f}" for each in figures), len(compiled))


def pages_of(words: pd.DataFrame, sizes: Sequence[int]) -> Iterator[Page]:
    """Pages of these numbers of words: the top of a form, or several forms below each other."""
    forms, rng = [form for _, form in words.groupby("document")], np.random.default_rng(0)
    for size in sizes:
        parts: list[pd.DataFrame] = []
        while sum(map(len, parts)) < size:
            form, drop = forms[rng.integers(len(forms))], 1000 * len(parts) + rng.integers(50)
            parts.append(form.assign(y0=form.y0 + drop, y1=form.y1 + drop))
        yield pd.concat(parts).assign(document="page")[:size].to_dict("records")


def documents(folder: Path, calls: int) -> None:
    dataset = ugcl.load(folder / "FUNSD-train.zip")
    is_labelled = dataset.groups < 75
    model = ugcl.Model.create(replace(dataset, labels=np.where(is_labelled, dataset.labels, "")))
    words = pd.DataFrame(dataset.details).astype(dict.fromkeys(["x0", "y0", "x1", "y1"], float))

    def timed(name: str, sizes: Sequence[int], ask: Callable[[Page], Any] = model.predict) -> None:
        measure(name, ask, list(pages_of(words[~is_labelled], sizes)))

    model.warm_up()
    timed("A page of 200 words", [200] * calls)
    timed("The same, with `fields()`", [200] * calls, lambda page: model.predict(page).fields())
    timed("A page of 1 to 400 words", np.random.default_rng(0).integers(1, 401, calls).tolist())
    timed("A page of 1,000 words", [1000] * (calls // 10 + 1))
    timed("A page of 3,000 words", [3000] * (calls // 50 + 1))


def molecules(folder: Path, calls: int, name: str) -> None:
    file, options = MOLECULES[name]
    table = pd.read_csv(folder / "moleculenet" / file).sample(frac=1, random_state=0)
    asked = min(calls, len(table) // 4)
    model = ugcl.Model.create(table[asked:][:MOST_TAUGHT], options=options)
    model.warm_up()
    kept = model.describe()["keeps"]["vectors"]
    inputs = [[smiles] for smiles in table["smiles"][:asked]]
    measure(f"A molecule of {name}, {kept:,} kept", model.predict, inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500)
    count, data = parser.parse_args().calls, Path(os.environ["UGCL_DATA"])
    warnings.simplefilter("ignore", ugcl.UgclWarning)
    print_header("Input", "Calls", "Median, ms", "99%, ms", "Median CPU, ms", "Compilations")
    documents(data, count)
    for each in MOLECULES:
        molecules(data, count, each)
