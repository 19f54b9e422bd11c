"""What earlier saves left unsaid: later keys, and the defaults and constants of release 0.1.0.

They are written out here, and never change. This module works on JSON alone, and needs no JAX.
"""

from typing import Any, TypeAlias

Table: TypeAlias = dict[str, Any]

_TRAINING = "epochs batch_size learning_rate weight_decay clip_norm class_balance softmax "
_NETWORK = _TRAINING + "backbone width depth first_residual dropout batching fanouts "
_RESERVOIR = "units spectral_radius input_scale graph_radius pooling tolerance max_steps "
_READOUT = _TRAINING + _RESERVOIR + "readout "
_BUFFER = "memory_per_class selection coverage_distance replay_size "
_REPLAY = _NETWORK + _BUFFER + "stored_fanouts alpha "
_PENALTY, _DISTILLATION = "penalty importance_samples ", "distillation temperature"
_READS = {
    **dict.fromkeys(("finetune", "feature-extraction", "independent", "joint"), _NETWORK),
    **dict.fromkeys(("ewc", "mas"), _NETWORK + _PENALTY),
    **dict.fromkeys(("lwf", "dk"), _NETWORK + _DISTILLATION),
    "twp": _NETWORK + _PENALTY + "topology_weight sparsity",
    "gem": _NETWORK + _BUFFER + "memory stored_fanouts margin",
    "er-gnn": _REPLAY,
    "er": _REPLAY + "memory",
    "er-gs": _REPLAY + "memory distil_current teacher gamma",
    "er-ls": _REPLAY + "memory distil_current teacher beta local_nodes",
    "er-gs-ls": _REPLAY + "memory distil_current teacher gamma beta local_nodes",
    **dict.fromkeys(("gesn-naive", "gesn-joint"), _READOUT),
    "gesn-replay": _READOUT + _BUFFER + "memory alpha",
    "gesn-lwf": _READOUT + _DISTILLATION,
    "gesn-ewc": _READOUT + _PENALTY,
    **dict.fromkeys(("gesn-slda", "gesn-ridge"), _RESERVOIR + "shrinkage"),
    "analytic": "random_features shrinkage edition",
    "majority": "",
}
_UNREAD = {
    "graphs": {"batching", "fanouts", "stored_fanouts"},
    "nodes": {"pooling"},
    "nodes-in-graphs": {"batching", "fanouts", "stored_fanouts", "pooling"},
}
_DEFAULTS: dict[str, Table] = {
    "analytic": {"edition": 1},
    "ewc": {"penalty": 1000.0},
    "gesn-ewc": {"penalty": 1000.0},
    "mas": {"penalty": 1.0},
    "twp": {"penalty": 100.0},
    "lwf": {"distillation": 1.0, "temperature": 2.0, "softmax": "task"},
    "gesn-lwf": {"distillation": 1.0, "temperature": 2.0},
    "er-gnn": {"memory_per_class": 100, "selection": "mean-feature"},
}
_SOMETIMES_ABSENT: Table = {"readout": "linear", "importance_samples": 256, "margin": 0.5}
_SOMETIMES_ABSENT |= {"topology_weight": 1.0, "sparsity": 1e-4}
"""Keys that format 1 gained after its first files were written."""

ADDED_SETTINGS: Table = {
    "teacher": "previous",
    "condensation_steps": 200,
    "condensation_rate": 3e-3,
    "dropout": 0.0,
    "damping": 0.1,
    "shapes": "auto",
}
"""Keys that a saved config may lack, with the values that leave its results as they were."""

_LATER_KEYS = "edition", "keep"
_RANDOM_FEATURES = {"graphs": 640, "nodes": 1280, "nodes-in-graphs": 2048}
_RESERVOIR_KEYS = "units", "spectral_radius", "input_scale", "tolerance", "max_steps"
_EXACT = {"type": "exact-readout", "solver": "lda", "standardise": False, "sample_size": 2048}
_EXACT |= {"least_shrinkage": 1e-8, "most_shrinkage": 10.0}
_SMALL_RESERVOIR = dict(zip(_RESERVOIR_KEYS, (128, 0.5, 1.0, 1e-4, 100), strict=True))
_ANALYTIC: dict[str, tuple[Table, Table]] = {
    "graphs": (
        {"type": "graph-features", "reservoir": _SMALL_RESERVOIR, "largest_counted": 96},
        {"standardise": True},
    ),
    "nodes": ({"type": "diffusion-features", "steps": 4}, {"least_shrinkage": 0.3}),
    "nodes-in-graphs": (
        {"type": "neighbour-features", "neighbour_weight": 0.6},
        {"most_shrinkage": 0.1},
    ),
}


def migrated(manifest: Table) -> Table:
    """A manifest of any earlier format, in the newest one."""
    about, content = manifest["about"], manifest["content"]
    if "method" in about:
        about = {"hashes_structures": False} | about
    if "network" in about.get("architecture", ()):
        network = {"dropout": 0.0} | about["architecture"]["network"]
        about = about | {"architecture": about["architecture"] | {"network": network}}
    if manifest["format"] > 1:
        return manifest | {"about": about}
    if "method" in about:
        method, settings = about["method"], _SOMETIMES_ABSENT | about["settings"]
        settings = settings | effective_settings(method, settings["scenario"], settings)
        architecture = _architecture(method, settings)
        about = about | {"settings": settings, "architecture": architecture, "hashes_edges": False}
    state = content.get("dict", {}).get("state") if isinstance(content, dict) else None
    if state is not None:
        _stored_vectors(state["state"])
    return manifest | {"about": about}


def effective_settings(method: str, scenario: str, settings: Table) -> Table:
    """The value in 0.1.0 of each key that `method` read; for a user's method, `settings`."""
    if method not in _READS:
        return settings
    boxes = 32 if method == "gesn-replay" and scenario == "nodes-in-graphs" else 1
    temperature = settings.get("temperature") or 4.0
    defaults = (
        _SOMETIMES_ABSENT
        | ADDED_SETTINGS
        | {
            "softmax": "seen",
            "memory": 1000 if settings.get("memory_per_class") is None else None,
            "selection": "random",
            "replay_size": boxes * settings.get("batch_size", 0),
            "temperature": temperature,
            "distillation": temperature**2,
            "random_features": _RANDOM_FEATURES[scenario],
        }
        | _DEFAULTS.get(method, {})
    )
    values = defaults | {key: value for key, value in settings.items() if value is not None}
    unread = _UNREAD[scenario] | (
        {"coverage_distance"} if values["selection"] != "coverage" else set()
    )
    return {key: values.get(key) for key in _READS[method].split() if key not in unread}


def as_written_then(config: Table, earlier: Table, scenario: str) -> Table:
    """`config` without the values that 0.1.0 had too, but did not write in its `earlier` one."""
    entries = {entry["label"]: entry for entry in earlier["methods"]}

    def shortened(now: Table, then: Table, implied: Table) -> Table:
        spelt = {key: "none" if value is None else value for key, value in implied.items()}
        return {key: value for key, value in now.items() if key in then or spelt.get(key) != value}

    def method(entry: Table) -> Table:
        then = entries.get(entry["label"], entry)
        implied = effective_settings(then["name"], scenario, earlier["learner"] | then)
        edition = {"edition": config["learner"]["edition"]} if entry["name"] == "analytic" else {}
        return shortened(edition | entry, then, implied)

    share = 0.2 if scenario == "nodes" else 0.1
    metric = "micro-f1" if scenario == "nodes-in-graphs" else "macro-accuracy"
    implied = {"metric": metric, "valid_share": share, "test_share": share}
    stream = shortened(config["stream"], earlier["stream"], implied)
    learner = {key: value for key, value in config["learner"].items() if key not in _LATER_KEYS}
    methods = list(map(method, config["methods"]))
    return config | {"methods": methods, "stream": stream, "learner": learner}


def _architecture(method: str, settings: Table) -> Table:
    if method not in _READS or method == "majority":
        return {}
    scenario = settings["scenario"]
    if method == "analytic":
        encoder, readout = _ANALYTIC[scenario]
        if settings["regression"]:
            readout = {"solver": "ridge", "standardise": scenario == "graphs"}
        return {
            "encoder": encoder | {"width": settings["random_features"]},
            "readout": _EXACT | readout,
        }
    if not method.startswith("gesn-"):
        network = {key: settings[key] for key in ("width", "depth", "first_residual")}
        network |= {"layer": settings["backbone"], "classifies_graphs": scenario == "graphs"}
        return {"network": {"type": "network", "dropout": 0.0} | network}
    encoder = {
        "type": "reservoir",
        "reservoir": {key: settings[key] for key in _RESERVOIR_KEYS},
        "pooling": settings["pooling"] if scenario == "graphs" else None,
        "own_radius": settings["graph_radius"] == "own",
    }
    perceptron = {"type": "perceptron", "hidden": 256 if settings["readout"] == "mlp" else None}
    exact = {"gesn-slda": _EXACT, "gesn-ridge": _EXACT | {"solver": "ridge"}}
    return {"encoder": encoder, "readout": exact.get(method, perceptron)}


def _stored_vectors(state: Table) -> None:
    """A trained readout stored each vector as a graph of one node, which is also its row."""
    model = state["model"].get("dict", {}) if isinstance(state["model"], dict) else {}
    if model.keys() == {"scaler", "encoder", "readout"} and state["memory"] is not None:
        readout = model["readout"].get("dict", {})
        if readout.keys() == {"scaler", "params"}:
            state["memory"]["items"]["scenario"] = "vectors"
