"""What an item is, and so how it is gathered, stored with its context and hashed."""

from ugcl_jax.graphs.units.base import Unit
from ugcl_jax.graphs.units.graph import GraphUnit
from ugcl_jax.graphs.units.node import NodeInGraphUnit, NodeUnit
from ugcl_jax.graphs.units.vector import VectorUnit

__all__ = ["UNITS", "Unit"]

UNITS: dict[str, Unit] = {
    "graphs": GraphUnit(),
    "nodes": NodeUnit(),
    "nodes-in-graphs": NodeInGraphUnit(),
    "links": GraphUnit(),
    "vectors": VectorUnit(),
}
"""By `Items.scenario`."""
