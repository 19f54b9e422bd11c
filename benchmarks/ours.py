"""The jobs of `compare.py` and `accelerator.py`, and this package's side of them."""

import platform
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ugcl_jax as ugcl
from ugcl_jax.experiments.config import read_config
from ugcl_jax.experiments.loop import Entry, in_groups, run_group
from ugcl_jax.graphs.arrays import bits_of, draw_bits
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.sharding import mesh_of
from ugcl_jax.graphs.structure import largest_radius
from ugcl_jax.methods.builtin import RECIPES
from ugcl_jax.methods.targets import CLASSES
from ugcl_jax.models.embedding import encode
from ugcl_jax.models.reservoir_encoder import ReservoirEncoder
from ugcl_jax.models.scaler import fit_scaler, scale_items

CONFIGS = Path(__file__).parents[1] / "configs"
CHANGES = {"coauthor-cs": {"width": 256}}


def job_of(name: str, dataset: ugcl.Dataset | None = None) -> dict[str, Any]:
    """The reservoir's job on REDDIT-5K, or else that of a config's stream for seed 0.

    A `dataset` takes the place of the config's.
    """
    if name == "reservoir":
        return reservoir_job(ugcl.load("reddit-5k", ugcl.ReadOptions(features="constant")).graphs)
    config = read_config(CONFIGS / f"{name}.toml", {"learner": CHANGES.get(name, {})})
    stream = ugcl.make_stream(dataset or ugcl.load(config.data.source, config.data), config.stream)
    return stream_job(stream, config.settings(config.methods[0], stream.dataset.scenario))


def reservoir_job(graphs: GraphSet) -> dict[str, Any]:
    reservoir = ugcl.Reservoir()
    job = {"graphs": graphs, "radius": np.float32(largest_radius(graphs))}
    job |= {"tolerance": reservoir.tolerance, "max_steps": reservoir.max_steps}
    return job | jax.device_get(reservoir.init(jax.random.key(0), graphs.width))


def stream_job(stream: ugcl.Stream, settings: ugcl.Settings) -> dict[str, Any]:
    """With the scaled tasks and the buffers that our learner has."""
    scaler, state, stages = fit_scaler(stream.task(0)), ugcl.State(seed=0), []
    for number in range(len(stream)):
        task = scale_items(scaler, stream.task(number))
        test = scale_items(scaler, stream.scored(number)[0].compact())
        classes = CLASSES.add_classes(state.classes, task.labels)
        stages.append({"task": task, "memory": state.memory, "test": test, "known": len(classes)})
        memory = ugcl.balanced_buffer(settings).after(
            state.memory, task, draw_bits(bits_of(0), number)
        )
        state = replace(state, tasks=number + 1, classes=classes, memory=memory)
    job = {"stream": stream, "settings": settings.model_dump(), "seed": 0}
    return job | {"stages": stages, "classes": list(state.classes)}


def reservoir_embeddings(job: dict[str, Any]) -> np.ndarray:
    params = {key: job[key] for key in ("input", "recurrent", "radius")}
    return encode(ReservoirEncoder(ugcl.Reservoir()), params, job["graphs"], mesh_of()).vectors


def stream_score(job: dict[str, Any]) -> float | None:
    learner = RECIPES["er-gs-ls"](ugcl.Settings(**job["settings"]))
    return ugcl.run_stream(learner, job["stream"], job["seed"]).ap


def seeds_in_groups(job: dict[str, Any], count: int) -> float:
    """The mean AP of seeds that train at once in one shape, as `ugcl run` has them on a GPU."""
    at_once = {"shapes": "one"} | (
        {"parallel_runs": count} if jax.default_backend() == "cpu" else {}
    )
    learner = RECIPES["er-gs-ls"](ugcl.Settings(**job["settings"] | at_once))
    entries = [
        Entry(learner, s, ugcl.Run(learner.init(n))) for n, s in enumerate(_splits(job, count))
    ]
    last = {
        number: run
        for g in in_groups(entries)
        for runs in run_group(g)
        for number, run in runs.items()
    }
    return float(np.mean([run.ap for run in last.values()]))


def seeds_in_one_call(job: dict[str, Any], count: int) -> float:
    data = ugcl.on_device(_splits(job, count))
    algo = ugcl.make_algorithm("er-gs-ls", data, **job["settings"])
    matrices = jax.jit(jax.vmap(algo.run))(jax.random.split(jax.random.key(0), count), data)
    return float(np.nanmean(matrices[:, -1]))


def _splits(job: dict[str, Any], count: int) -> list[ugcl.Stream]:
    return [ugcl.make_stream(job["stream"].dataset, job["stream"].options, n) for n in range(count)]


def analytic_score(job: dict[str, Any]) -> float | None:
    stream = job["stream"]
    return ugcl.run_stream(ugcl.make_learner("analytic", stream.dataset.scenario), stream).ap


def machine() -> tuple[str, float]:
    """The device's name, and its best rate of float32 matrix products, in operations a second."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size))
    product = jax.jit(lambda matrix: jnp.dot(matrix, matrix, precision="float32"))
    seconds = []
    for _ in range(12):
        start = time.perf_counter()
        product(matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    device = f"{jax.device_count()} x {jax.devices()[0].device_kind} ({platform.machine()})"
    return f"{device}, JAX {jax.__version__}", 2 * size**3 / min(seconds)
