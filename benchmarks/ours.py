"""The jobs of `compare.py` and `accelerator.py`, and this package's side of them."""

import platform
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ugcl_jax.methods.memory.buffer import BalancedBuffer

import ugcl_jax as ugcl
from ugcl_jax.experiments.config.reading import read_config
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.devices import mesh_of
from ugcl_jax.graphs.spectral import largest_radius
from ugcl_jax.methods.builtin import RECIPES
from ugcl_jax.methods.contract import Purpose, generator
from ugcl_jax.methods.targets import CLASSES
from ugcl_jax.models.encoders.embedding import encode
from ugcl_jax.models.encoders.reservoir_encoder import ReservoirEncoder
from ugcl_jax.models.scaler import fit_scaler, scale_items

CONFIGS = Path(__file__).parents[1] / "configs"
CHANGES = {"coauthor-cs": {"width": 256}}


def job_of(name: str) -> dict[str, Any]:
    """The reservoir's job on REDDIT-5K, or else that of a config's stream for seed 0."""
    if name == "reservoir":
        return reservoir_job(ugcl.load("reddit-5k", ugcl.ReadOptions(features="constant")).graphs)
    config = read_config(CONFIGS / f"{name}.toml", {"learner": CHANGES.get(name, {})})
    stream = ugcl.make_stream(ugcl.load(config.data.source, config.data), config.stream)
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
        classes = CLASSES.grown(state.classes, task.labels)
        stages.append({"task": task, "memory": state.memory, "test": test, "known": len(classes)})
        memory = BalancedBuffer.of(settings)(
            state.memory, task, generator(state, Purpose.SELECTION)
        )
        state = replace(state, tasks=number + 1, classes=classes, memory=memory)
    job = {"stream": stream, "settings": settings.model_dump()}
    return job | {"stages": stages, "classes": list(state.classes)}


def reservoir_embeddings(job: dict[str, Any]) -> np.ndarray:
    params = {key: job[key] for key in ("input", "recurrent", "radius")}
    return encode(ReservoirEncoder(ugcl.Reservoir()), params, job["graphs"], mesh_of()).vectors


def stream_score(job: dict[str, Any]) -> float | None:
    learner = RECIPES["er-gs-ls"](ugcl.Settings(**job["settings"]))
    return ugcl.run_stream(learner, job["stream"]).ap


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
