"""Measures the default learner's peak memory and time on large inputs. Needs Linux.

    UGCL_DATA=folder python benchmarks/memory.py [PART ...]

learn, predict             the command on 41,000 and on 410,000 distinct molecules
network, reddit, millions  a generated graph, learnt and predicted through the Python API
processes                  `learn --distributed` in two processes against one, on a core each

Every row is a fresh process, and its time includes starting and compiling.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from molecules import derived, write_table
from processes import in_fresh_process, peak_gib, print_header, print_row

MOLECULES = 410_000

GRAPHS = {
    "network": {"nodes": 200_000, "edges": 2_000_000, "features": 8, "classes": 5},
    "reddit": {"nodes": 233_000, "edges": 115_000_000, "features": 602, "classes": 41},
    "millions": {"nodes": 2_000_000, "edges": 20_000_000, "features": 32, "classes": 41},
}
LABELLED_SHARE = 0.66
"""As in Reddit's usual split."""

SAMPLING_SECONDS = 0.5
"""A sample walks the processes' page tables, which takes time from them."""

UGCL = Path(sys.executable).with_name("ugcl")


class Cost(NamedTuple):
    """Wall time, and in GiB the peak of all processes together and of the largest one.

    The first is a sampled sum of proportional set sizes, in which a shared page counts once. The
    second is the kernel's own record of resident memory, which misses no short peak.
    """

    seconds: float
    together: float
    largest: float

    @property
    def peak(self) -> float:
        return max(self.together, self.largest)


def start(*arguments: Any, core: int | None = None, env: Mapping[str, str] | None = None) -> Any:
    pinned = [] if core is None else ["taskset", "--cpu-list", core]
    command = [str(word) for word in (*pinned, UGCL, *arguments)]
    return subprocess.Popen(command, env=os.environ | dict(env or {}), stdout=subprocess.DEVNULL)


def cost_of(*processes: Any) -> Cost:
    """Watch `processes`, which have just started, and all their descendants until they end."""
    began, together, largest = time.perf_counter(), 0.0, 0.0
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            tree = [member for process in processes for member in _family(process.pid)]
            together = max(together, sum(_gib(pid, "smaps_rollup", "Pss:") for pid in tree))
            largest = max(largest, *(_gib(pid, "status", "VmHWM:") for pid in tree))
            with suppress(subprocess.TimeoutExpired):
                processes[codes.index(None)].wait(SAMPLING_SECONDS)
    finally:
        for process in processes:
            process.kill()
    if any(codes):
        raise SystemExit(f"{' '.join(processes[0].args)} failed")
    return Cost(time.perf_counter() - began, together, largest)


def _family(pid: int) -> list[int]:
    children: list[str] = []
    with suppress(OSError):  # A process or a thread may end at any moment.
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += (thread / "children").read_text().split()
    return [pid, *(member for child in children for member in _family(int(child)))]


def _gib(pid: int, file: str, key: str) -> float:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/{file}").read_text().split(f"\n{key}")[1].split()[0]) / 2**20
    return 0.0


def on_molecules(command: str, folder: Path, scale: float) -> None:
    """`learn` or `predict` on a table and on every tenth row, whose model predicts for both."""
    rows = derived(round(MOLECULES * scale))
    both = rows[::10], rows
    sizes = [len(each) for each in both]
    tables = [write_table(folder / f"{len(each)}.csv", each) for each in both]
    models = [folder / f"model-{size}" for size in sizes]
    if command == "predict" and not models[0].exists():
        cost_of(start("learn", models[0], tables[0]))
    print_header(command, "Seconds", "All processes, GiB", "Largest process, GiB", "Items")
    costs = []
    for size, table, model in zip(sizes, tables, models, strict=True):
        if command == "predict":
            out = folder / f"answers-{size}.csv"
            cost = cost_of(start("predict", models[0], table, "--out", out))
            items = f"{out.read_text().count(os.linesep) - 1:,} answered"
        else:
            cost = cost_of(start("learn", model, table))
            items = f"{in_fresh_process(items_in, model):,} learnt"
        print_row(f"{size:,} molecules", *(f"{figure:.2f}" for figure in cost), items)
        costs.append(cost)
    ratios = (f"{large / small:.2f}" for small, large in zip(*costs, strict=True))
    print_row("ratio", *ratios, "")


def items_in(model: Path) -> int:
    import ugcl_jax as ugcl

    return ugcl.Model.load(model).describe()["items"]


def in_two_processes(folder: Path, size: int) -> None:
    rows, cores = derived(size), sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("processes needs two cores")
    tables = [write_table(folder / f"{name}.csv", rows[at::2]) for at, name in enumerate("ab")]
    alone = cost_of(start("learn", folder / "one", *tables, core=cores[0]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"UGCL_COORDINATOR": address, "UGCL_PROCESSES": "2"}
    command = "learn", folder / "two", *tables, "--distributed"
    pair = (
        start(*command, core=core, env=cluster | {"UGCL_PROCESS_ID": str(number)})
        for number, core in enumerate(cores[:2])
    )
    shared = cost_of(*pair)
    sample = write_table(folder / "sample.csv", rows[:: len(rows) // 2000 + 1])
    difference = in_fresh_process(largest_difference, folder / "one", folder / "two", sample)
    print_header(f"learn, {len(rows):,} molecules", "Seconds", "Peak GiB", "Note")
    print_row("one process", f"{alone.seconds:.1f}", f"{alone.peak:.2f}", "")
    note = (
        f"{alone.seconds / shared.seconds:.2f} times as fast; "
        f"probabilities differ by at most {difference:.1e}"
    )
    print_row("two processes", f"{shared.seconds:.1f}", f"{shared.peak:.2f}", note)


def largest_difference(first: Path, second: Path, table: Path) -> float:
    import ugcl_jax as ugcl

    one, other = (
        ugcl.Model.load(model).predict(table, probabilities=True).probabilities
        for model in (first, second)
    )
    return max(float(np.abs(one[name] - other[name]).max()) for name in one)


def generated(nodes: int, edges: int, features: int, classes: int) -> tuple[np.ndarray, ...]:
    """Undirected links for so many directed `edges`, features that hint at the class, and labels.

    About ten of a node's edges, and at most half, stay within its class. Nothing is made twice.
    """
    rng, labels = np.random.default_rng(0), np.arange(nodes) % classes
    values = rng.standard_normal((nodes, features), np.float32)
    for label in range(classes):
        values[label::classes] += 2 / features**0.5 * rng.standard_normal(features, np.float32)
    ends = rng.integers(nodes - classes, size=(edges // 2, 2), dtype=np.int32)
    within = ends[: min(5 * nodes, len(ends) // 2)]
    within[:, 1] += (within[:, 0] - within[:, 1]) % classes
    return ends, values, labels


def on_graph(shape: dict[str, int], learner: dict[str, Any]) -> dict[str, Any]:
    """Seconds and the peak so far after each stage, and the accuracy on the unlabelled nodes."""
    import ugcl_jax as ugcl

    stages, marks = {}, [time.perf_counter()]

    def finished(stage: str) -> None:
        marks.append(time.perf_counter())
        stages[stage] = marks[-1] - marks[-2], peak_gib()

    ends, values, labels = generated(**shape)
    is_labelled = np.random.default_rng(1).random(len(labels)) < LABELLED_SHARE
    finished("generate")
    dataset = ugcl.from_arrays(ends, values, np.where(is_labelled, labels, np.nan))
    del ends, values
    finished("from_arrays")
    model = ugcl.Model.create(dataset, **learner)
    finished("learn")
    answers = model.predict(dataset).labels
    finished("predict")
    accuracy = np.mean(answers[~is_labelled].astype(int) == labels[~is_labelled])
    return {"stages": stages, "edges": dataset.graphs.adjacency.nnz, "accuracy": accuracy}


def report_graph(name: str, scale: float, learner: dict[str, Any]) -> None:
    shape = GRAPHS[name] | {key: round(GRAPHS[name][key] * scale) for key in ("nodes", "edges")}
    result = in_fresh_process(on_graph, shape, learner)
    title = "{nodes:,} nodes, {edges:,} directed edges, {features} features, {classes} classes"
    print_header(title.format(**shape | {"edges": result["edges"]}), "Seconds", "Peak so far, GiB")
    for stage, (seconds, peak) in result["stages"].items():
        print_row(stage, f"{seconds:.1f}", f"{peak:.2f}")
    print(f"\nAccuracy on the unlabelled nodes: {result['accuracy']:.1%}")


def main() -> None:
    known = ["learn", "predict", *GRAPHS, "processes"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=known)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size by this")
    parser.add_argument("--shared", type=int, default=164_000, help="molecules in `processes`")
    parser.add_argument("--method", default="analytic", help="for the generated graphs")
    given = parser.parse_args()
    learner = {"method": given.method}
    for part in set(given.parts) - set(known):
        parser.error(f"{part} is not one of {', '.join(known)}")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        # In this order, `predict` finds the model that `learn` has made.
        for part in (part for part in known if part in given.parts):
            if part in GRAPHS:
                report_graph(part, given.scale, learner)
            elif part == "processes":
                in_two_processes(Path(folder), round(given.shared * given.scale))
            else:
                on_molecules(part, Path(folder), given.scale)
            print()


if __name__ == "__main__":
    main()
