"""The dynamic graph echo state network of Micheli and Tortorella (2022)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ugcl_jax.errors import InputError
from ugcl_jax.graphs.collection import GraphSet
from ugcl_jax.graphs.padded import GraphsTuple, Plan, node_count, project
from ugcl_jax.graphs.spectral import step_norm
from ugcl_jax.graphs.timeline import Moment, Timeline, scan_steps, timeline_in
from ugcl_jax.models.encoders.contract import Encoded, FrozenEncoder, pooled, settled
from ugcl_jax.models.params import Params, as_float32, drawn


class DynamicState(NamedTuple):
    """(N, L, H) the `states` of each layer, and (N, H) the `drive` x W_in of the last features."""

    states: Any
    drive: Any


@dataclass(frozen=True)
class DynamicReservoir:
    """From h = 0, each time step of a graph updates every layer of each of its nodes:

        h_v <- leak tanh(x_v W_in + (sum of w h_u over the step's u -> v) W / norm) + (1 - leak) h_v

    The first layer's x are the node's features at that time, and a later one's are the new states
    of the layer below.

    >>> from jraph import GraphsTuple
    >>> reservoir = DynamicReservoir(units=8, depth=2)
    >>> one = np.ones(1, int)
    >>> pair = GraphsTuple(np.ones((2, 3)), None, None, None, None, n_node=2 * one, n_edge=one)
    >>> params = reservoir.init(jax.random.key(0), features=3)
    >>> state = reservoir.apply(params, pair, Timeline.of(pair, [0, 1], [1, 0], times=[5, 9]))
    >>> later = Timeline.of(pair, [0], [1], times=[12])
    >>> reservoir.apply(params, pair, later, state=state).states.shape
    (2, 2, 8)

    Attributes:
        units: H, in each layer.
        depth: L.
        leak: the share of a state that one step replaces.
        spectral_norm: of each W. Below 1, and with `norm` the geometric mean of the steps'
            adjacency norms, the paper's condition for forgetting the first state holds.
        input_scale: W_in is uniform between plus and minus this.
    """

    units: int = 16
    depth: int = 4
    leak: float = 0.1
    spectral_norm: float = 0.9
    input_scale: float = 1.0

    def __post_init__(self) -> None:
        if min(self.units, self.depth) < 1 or not 0 < self.leak <= 1:
            raise InputError("units and depth should be at least 1, and leak within (0, 1]")

    def init(self, key: jax.Array, features: int) -> Params:
        """`input` (F, H), `between` (L - 1, H, H) and `recurrent` (L, H, H) weights, and `leak`."""

        def draw(rng: np.random.Generator) -> Params:
            recurrent, between = rng.uniform(-1, 1, (2, self.depth, self.units, self.units))
            norms = np.linalg.norm(recurrent, 2, axis=(1, 2), keepdims=True)
            return as_float32(
                recurrent=self.spectral_norm * recurrent / norms,
                between=self.input_scale * between[1:],
                input=self.input_scale * rng.uniform(-1, 1, (features, self.units)),
                leak=self.leak,
            )

        return drawn(key, draw)

    @partial(jax.jit, static_argnums=0)
    def apply(
        self,
        params: Params,
        graph: GraphsTuple,
        timeline: Timeline | None = None,
        norm: Any = 1.0,
        state: DynamicState | None = None,
    ) -> DynamicState:
        """The state after all the steps. Jitted, and differentiable.

        Args:
            params: from `init`.
            graph: with (N, F) node features.
            timeline: by default, the one that `to_graphs_tuple` has put into the graph. A graph
                without any stays as it is for 8 steps.
            norm: what the recurrence is divided by; `step_norm` gives the paper's.
            state: after earlier steps of the same nodes, to carry on from.
        """
        timeline = timeline_in(graph) if timeline is None else timeline
        (depth, units, _), leak = params["recurrent"].shape, params["leak"]

        def say(drive: jax.Array, states: jax.Array) -> jax.Array:
            return states.reshape(-1, depth * units)

        def advance(states: jax.Array, moment: Moment) -> jax.Array:
            heard, layers = moment.heard.reshape(states.shape) / norm, list[jax.Array]()
            for at in range(depth):
                drive = layers[-1] @ params["between"][at - 1] if at else moment.inputs
                new = jnp.tanh(drive + heard[:, at] @ params["recurrent"][at])
                layers.append(leak * new + (1 - leak) * states[:, at])
            return jnp.stack(layers, axis=1).astype(states.dtype)

        with jax.default_matmul_precision("float32"):
            if state is None:
                first = graph.nodes if timeline.initial is None else timeline.initial
                drive = project(first, params["input"])
                state = DynamicState(
                    jnp.zeros((node_count(graph), depth, units), drive.dtype), drive
                )
            changed = (timeline.features @ params["input"]).astype(state.drive.dtype)
            given = state.drive, changed, say, advance, state.states
            drive, states = scan_steps(graph, timeline, *given)
        return DynamicState(states, drive)


@dataclass(frozen=True)
class DynamicEncoder(FrozenEncoder):
    """The last states of all layers, pooled for graphs. The first task fixes the `step_norm`."""

    reservoir: DynamicReservoir
    pooling: str | None = "sum"

    @property
    def reads_times(self) -> bool:
        return True

    def fit(self, key: jax.Array, graphs: GraphSet) -> Params:
        # Two digits are plenty, and let folds share their embeddings.
        norm = float(f"{step_norm(graphs):.2g}")
        return self.reservoir.init(key, graphs.width) | as_float32(norm=norm)

    def apply(
        self, params: Params, graph: GraphsTuple, plan: Plan | None = None, counts: Any = None
    ) -> Encoded:
        states = self.reservoir.apply(params, graph, norm=params["norm"]).states
        rows = states.reshape(len(states), -1)
        return settled(
            graph, pooled(self.pooling, graph, rows, plan, None) if self.pooling else rows
        )
