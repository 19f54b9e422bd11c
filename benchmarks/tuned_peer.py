"""The work of `peer.py`, with what slows a usual PyG program taken out.

A step's graphs are gathered from flat arrays, its new and stored graphs share one pass, and the
teacher runs once a task. Sparse products use `embedding_bag`, PyTorch's quickest CSR kernel, with
the transpose ready for the gradient. `torch.compile` is tried too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from peer import DEVICE, Model, count_product, normalised_and_shares, optimiser_of
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from ugcl_jax.graphs.collection import GraphSet, Items
from ugcl_jax.graphs.indexing import offsets_of, ranges


class Csr(NamedTuple):
    columns: Tensor
    offsets: Tensor
    values: Tensor


class Inputs(NamedTuple):
    """Dense features or a matrix and its transpose, and the same two of the normalised edges."""

    features: Tensor | tuple[Csr, Csr]
    links: tuple[Csr, Csr]


class Asked(NamedTuple):
    """The graph of each node of a batch, and the row and class of each item."""

    owners: Tensor
    rows: Tensor
    labels: Tensor


class Teacher(NamedTuple):
    """The entries of the operator z - mean(neighbours) at some nodes, and the teacher's outputs."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    local: Tensor
    pooled: Tensor


def reservoir_embeddings(job: dict[str, Any], form: str, batch_size: int) -> np.ndarray:
    """As in `peer.py`."""
    graphs: GraphSet = job["graphs"]
    update = _in_form(_update, form)
    inputs, recurrent = _tensor(job["input"]), _tensor(job["recurrent"] / job["radius"])
    pooled = []
    for chosen in np.split(np.arange(len(graphs)), range(batch_size, len(graphs), batch_size)):
        nodes, shifts = _nodes_of(graphs, chosen)
        links = _block(graphs.adjacency, nodes, shifts)
        drive = _tensor(graphs.features[nodes]) @ inputs
        states = torch.tanh(drive)
        for _ in range(job["max_steps"] - 1):
            states, change = update(links, states, drive, recurrent)
            count_product(len(nodes), states.shape[1], 1)
            if change < job["tolerance"]:
                break
        pooled += [each.sum(0) for each in states.split(graphs.sizes[chosen].tolist())]
    return torch.stack(pooled).cpu().numpy()


def _update(links: Csr, states: Tensor, drive: Tensor, recurrent: Tensor) -> tuple[Tensor, Tensor]:
    updated = torch.addmm(drive, _multiply(links, states), recurrent).tanh_()
    return updated, (states - updated).abs_().max()


def stream_predictions(job: dict[str, Any], form: str) -> list[np.ndarray]:
    """As in `peer.py`."""
    settings, classes = job["settings"], job["classes"]
    torch.manual_seed(job["seed"])
    rng = np.random.default_rng(job["seed"])
    model = Model(job["stages"][0]["task"].graphs.width, len(classes), settings, "").to(DEVICE)
    predictions = []
    for stage in job["stages"]:
        _learn(model, stage, classes, settings, rng, _in_form(_loss, form))
        test = _Examples(stage["test"], classes, by_item=False)
        every = np.arange(len(test))
        with torch.no_grad():
            states = _encode(model, _Graphs(stage["test"].graphs).inputs(test.graphs))
            logits = _logits(model, states, test.asked(every))
        best = logits[:, : stage["known"]].argmax(1).cpu().numpy()
        predictions.append(np.array(classes, object)[best])
    return predictions


def _learn(
    model: Model,
    stage: dict[str, Any],
    classes: list[str],
    settings: dict[str, Any],
    rng: np.random.Generator,
    loss_of: Callable[..., Tensor],
) -> None:
    task, memory = stage["task"], stage["memory"]
    current = _Examples(task, classes, by_item=False)
    graphs = _Graphs(GraphSet.concatenate([each.graphs for each in (task, memory) if each]))
    stored = _Stored(model, memory, classes) if memory else None
    kept = len(stored) if stored else 0
    alpha = settings["alpha"] or kept / (kept + len(task))
    # As tensors, these do not make each task a program of its own.
    weights = torch.tensor([alpha, settings["beta"], settings["gamma"]], device=DEVICE)
    unknown = torch.where(torch.arange(len(classes), device=DEVICE) < stage["known"], 0, -1e9)
    batches = math.ceil(len(current) / settings["batch_size"])
    trainable, optimiser, schedule = optimiser_of(model, settings, settings["epochs"] * batches)
    whole = [graphs.inputs(current.graphs)] if len(current) == 1 else []
    for _ in range(settings["epochs"]):
        for chosen in np.array_split(rng.permutation(len(current)), batches):
            members, old = [] if whole else [current.graphs[chosen]], None
            if stored:
                draws = rng.integers(kept, size=settings["replay_size"] or settings["batch_size"])
                members.append(stored.graphs[draws] + len(task.graphs))
                old = stored.asked(draws), stored.teacher(draws, settings["local_nodes"], rng)
            inputs = whole + ([graphs.inputs(np.concatenate(members))] if members else [])
            given = current.asked(chosen), old, weights, unknown, settings["class_balance"]
            nodes = sum(len(each.links[0].offsets) - 1 for each in inputs)
            count_product(nodes, settings["width"], 3 * settings["depth"])
            optimiser.zero_grad()
            loss_of(model, inputs, *given).backward()
            nn.utils.clip_grad_norm_(trainable, settings["clip_norm"], foreach=True)
            optimiser.step()
            schedule.step()


def _loss(
    model: Model,
    inputs: list[Inputs],
    asked: Asked,
    old: tuple[Asked, Teacher] | None,
    weights: Tensor,
    unknown: Tensor,
    balance: float,
) -> Tensor:
    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        counts = functional.one_hot(labels, len(unknown)).sum(0).clamp(min=1)
        return functional.cross_entropy(logits + unknown, labels, counts**-balance)

    passes = [_encode(model, each) for each in inputs]
    if old is not None and len(passes) == 1:
        passes = list(passes[0].split([len(asked.owners), len(old[0].owners)]))
    loss = cross_entropy(_logits(model, passes[0], asked), asked.labels)
    if old is None:
        return loss
    (asked, teacher), states, (alpha, beta, gamma) = old, passes[1], weights
    pooled = _pool(model, states, asked.owners, len(asked.labels))
    logits = model.head(pooled if model.classifies_graphs else states.index_select(0, asked.rows))
    terms = teacher.values[:, None] * states.index_select(0, teacher.columns)
    local = torch.zeros_like(teacher.local).index_add(0, teacher.rows, terms)
    defined = (local.norm(dim=1) > 1e-4) & (teacher.local.norm(dim=1) > 1e-4)
    turned = (1 - functional.cosine_similarity(local, teacher.local)) * defined
    whole = (1 - functional.cosine_similarity(pooled, teacher.pooled)).mean()
    kept = cross_entropy(logits, asked.labels) + beta * turned.sum() / defined.sum().clamp(1)
    return alpha * loss + (1 - alpha) * (kept + gamma * whole)


def _encode(model: Model, inputs: Inputs) -> Tensor:
    if isinstance(inputs.features, Tensor):
        states = torch.addmm(model.bias, inputs.features, model.kernel)
    else:
        states = _Product.apply(model.kernel, *inputs.features[0], *inputs.features[1]) + model.bias
    for number, layer in enumerate(model.layers):
        heard = _Product.apply(states, *inputs.links[0], *inputs.links[1])
        updated = functional.linear(heard, layer.lin.weight, layer.bias).relu()
        states = states + updated if number or model.first_residual else updated
    return states


def _pool(model: Model, states: Tensor, owners: Tensor, count: int) -> Tensor:
    empty, places = states.new_zeros(count, states.shape[1]), owners[:, None].expand_as(states)
    weighted = empty.index_add(0, owners, model.gate(states).sigmoid() * states)
    largest = empty.scatter_reduce(0, places, states, "amax", include_self=False)
    return model.embedding(torch.cat([weighted, largest], dim=1))


def _logits(model: Model, states: Tensor, asked: Asked) -> Tensor:
    if model.classifies_graphs:
        return model.head(_pool(model, states, asked.owners, len(asked.labels)))
    return model.head(states.index_select(0, asked.rows))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, *parts: Tensor) -> Tensor:
        context.save_for_backward(*parts[3:])
        return _multiply(Csr(*parts[:3]), states)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _multiply(Csr(*context.saved_tensors), gradient.contiguous()), *[None] * 6


class _Graphs:
    def __init__(self, graphs: GraphSet) -> None:
        normalised = normalised_and_shares(graphs)[0]
        self._graphs, self._links = graphs, (normalised, sparse.csr_array(normalised.T))

    def inputs(self, chosen: np.ndarray) -> Inputs:
        nodes, shifts = _nodes_of(self._graphs, chosen)
        rows, (links, back) = self._graphs.features[nodes], self._links
        features = (_csr(rows), _csr(rows.T.tocsr())) if sparse.issparse(rows) else _tensor(rows)
        return Inputs(features, (_block(links, nodes, shifts), _block(back, nodes, shifts)))


class _Examples:
    """Each graph with its items, or each item with its graph."""

    def __init__(self, items: Items, classes: list[str], by_item: bool) -> None:
        numbers, owners = {name: number for number, name in enumerate(classes)}, items.owners
        self._labels = np.array([numbers.get(label, -1) for label in items.labels])
        self._firsts = np.flatnonzero(by_item | (np.diff(owners, prepend=-1) != 0))
        self._counts = np.diff(self._firsts, append=len(items))
        self._places, self._all = items.index - items.graphs.offsets[owners], items.graphs
        self.graphs = owners[self._firsts]
        self._sizes = items.graphs.sizes[self.graphs]

    def __len__(self) -> int:
        return len(self.graphs)

    def asked(self, chosen: np.ndarray) -> Asked:
        sizes, counts = self._sizes[chosen], self._counts[chosen]
        items = ranges(self._firsts[chosen], counts)
        rows = np.repeat(sizes.cumsum() - sizes, counts) + self._places[items]
        owners = np.repeat(np.arange(len(chosen)), sizes)
        return Asked(*(_tensor(part, np.int64) for part in (owners, rows, self._labels[items])))


class _Stored(_Examples):
    """With what the model made of them before the task."""

    def __init__(self, teacher: Model, items: Items, classes: list[str]) -> None:
        super().__init__(items, classes, by_item=True)
        graphs, shares = items.graphs, normalised_and_shares(items.graphs)[1]
        self._operator = sparse.csr_array(sparse.eye_array(graphs.node_count) - shares, dtype="f4")
        self._eligible = np.flatnonzero(shares.sum(axis=1) > 0)
        self._starts = np.searchsorted(self._eligible, graphs.offsets)
        owners = _tensor(np.repeat(np.arange(len(graphs)), graphs.sizes), np.int64)
        with torch.no_grad():
            states = _encode(teacher, _Graphs(graphs).inputs(np.arange(len(graphs))))
            self._local = _multiply(_csr(self._operator), states)
            self._pooled = _pool(teacher, states, owners, len(graphs))

    def teacher(self, draws: np.ndarray, count: int, rng: np.random.Generator) -> Teacher:
        """At up to `count` evenly spaced nodes of each graph."""
        chosen, sizes = self.graphs[draws], self._sizes[draws]
        totals = self._starts[chosen + 1] - self._starts[chosen]
        taken = np.minimum(totals, count)
        at = np.repeat(np.arange(len(draws)), taken)
        places = (ranges(0 * taken, taken) + rng.random()) * totals[at] / taken[at]
        nodes = self._eligible[self._starts[chosen][at] + places.astype(int)]
        shifts = (sizes.cumsum() - sizes - self._all.offsets[chosen])[at]
        columns, offsets, values = _block(self._operator, nodes, shifts)
        rows = torch.repeat_interleave(offsets.diff())
        outputs = self._local[_tensor(nodes)], self._pooled[_tensor(chosen)]
        return Teacher(rows, columns, values, *outputs)


def _nodes_of(graphs: GraphSet, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes of some graphs, and how far each moves to reach its place in their batch."""
    starts = graphs.offsets[chosen]
    nodes = ranges(starts, graphs.offsets[chosen + 1] - starts)
    return nodes, np.arange(len(nodes)) - nodes


def _block(matrix: sparse.csr_array, nodes: np.ndarray, shifts: np.ndarray) -> Csr:
    counts = matrix.indptr[nodes + 1] - matrix.indptr[nodes]
    edges = ranges(matrix.indptr[nodes], counts)
    columns, offsets = matrix.indices[edges] + np.repeat(shifts, counts), offsets_of(counts)
    return Csr(_tensor(columns, np.int64), _tensor(offsets, np.int64), _tensor(matrix.data[edges]))


def _csr(matrix: sparse.csr_array) -> Csr:
    places = (_tensor(part, np.int64) for part in (matrix.indices, matrix.indptr))
    return Csr(*places, _tensor(matrix.data))


def _multiply(matrix: Csr, states: Tensor) -> Tensor:
    columns, offsets, values = matrix
    options = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}
    return functional.embedding_bag(columns, states.detach(), offsets, **options)


def _tensor(array: np.ndarray, dtype: Any = None) -> Tensor:
    return torch.from_numpy(np.asarray(array, dtype)).to(DEVICE)


def _in_form(function: Callable[..., Any], form: str) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True) if form == "compiled" else function
