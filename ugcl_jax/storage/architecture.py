"""A learner's parts in JSON, with every constant, so that no later default can change them."""

from dataclasses import asdict, fields
from typing import Any

from pydantic import TypeAdapter

from ugcl_jax.methods.analytic import ExactReadout
from ugcl_jax.methods.closed_form.graph_views import GraphViews, LinkViews, NodeInGraphViews
from ugcl_jax.methods.closed_form.node_views import LargeGraphViews
from ugcl_jax.models.classifier import Perceptron
from ugcl_jax.models.network import Network
from ugcl_jax.models.reservoir_encoder import ReservoirEncoder, RingEncoder
from ugcl_jax.models.temporal import DynamicEncoder

PART_TYPES: dict[str, type] = {
    "network": Network,
    "perceptron": Perceptron,
    "reservoir": ReservoirEncoder,
    "ring-reservoir": RingEncoder,
    "dynamic-reservoir": DynamicEncoder,
    "exact-readout": ExactReadout,
    "graph-views": GraphViews,
    "network-views": LargeGraphViews,
    "node-in-graph-views": NodeInGraphViews,
    "link-views": LinkViews,
}
"""A name stands for one set of equations for good. Other equations get another name."""


def architecture_of(parts: dict[str, Any]) -> dict[str, Any]:
    """For each role that has a part, such as "encoder", its `type` and its fields."""
    names = {kind: name for name, kind in PART_TYPES.items()}
    given = {role: part for role, part in parts.items() if part is not None}
    return {role: {"type": names[type(part)]} | _constants(part) for role, part in given.items()}


def parts_of(architecture: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `architecture_of`.

    Raises:
        ValueError: a field is wrong, or missing, so that a default would decide it.
    """
    parts: dict[str, Any] = {
        role: TypeAdapter(PART_TYPES[saved["type"]]).validate_python(saved)
        for role, saved in architecture.items()
    }
    if architecture_of(parts) != architecture:
        raise ValueError("the architecture is incomplete")
    return parts


def _constants(part: Any) -> dict[str, Any]:
    """A field that plays no role in equality, such as a training step's key, is not saved."""
    values = asdict(part)
    return {each.name: values[each.name] for each in fields(part) if each.compare}
