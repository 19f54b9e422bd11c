"""The graphs in GraphML and GEXF files, as NetworkX reads them."""

import io
import warnings
from collections import Counter
from pathlib import PurePosixPath
from typing import Any

from ugcl_jax.data.files import Files
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.tables.columns import FEW_CATEGORIES
from ugcl_jax.data.tables.headers import named
from ugcl_jax.data.tables.numerals import is_numeric
from ugcl_jax.errors import InputError, listing, notify

_DECLARED_LABEL = "\0label"


def xml_files(files: Files) -> list[str]:
    return sorted(files.matching(r"[^/]*\.(graphml|gexf)"))


def xml_graphs(files: Files) -> list[Any]:
    """The graphs of all `xml_files`. One that is alone in its file is named after it."""
    graphs = []
    for member in xml_files(files):
        found = _parsed(files.where(member), files.read(member), files.options)
        if len(found) == 1:
            found[0].graph["name"] = PurePosixPath(member).stem
        graphs += found
    return graphs


def _parsed(name: str, content: bytes, options: ReadOptions) -> list[Any]:
    is_gexf = name.lower().removesuffix(".gz").endswith(".gexf")
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern ports and untyped keys.
            graphs = [_gexf(content)] if is_gexf else _graphml(content)
    except MemoryError:
        raise
    except Exception as error:  # NetworkX passes on whatever its parser and conversions raise.
        cause = str(error).partition("\n")[0].rstrip(".")
        cause = f"{cause} is unknown" if isinstance(error, KeyError) else cause
        kind = "GEXF" if is_gexf else "GraphML"
        raise InputError(f"{name} cannot be read as {kind} ({cause}); export it again") from error
    for graph in graphs:
        if is_gexf:
            graph.graph.pop("mode")
            _settle_labels(name, graph, options)
        _fill_in(graph.graph.pop("node_default", {}), graph.nodes(data=True), "viz")
        _fill_in(graph.graph.pop("edge_default", {}), graph.edges(data=True), "id")
    return graphs


def _graphml(content: bytes) -> list[Any]:
    import networkx  # Slow to import, and most files are tables.

    # `read_graphml` keeps only a file's first graph, but can do without the namespace.
    graphs = list(networkx.GraphMLReader(force_multigraph=True)(string=content))
    return graphs or [networkx.read_graphml(io.BytesIO(content), force_multigraph=True)]


def _gexf(content: bytes) -> Any:
    from networkx.readwrite.gexf import GEXFReader

    class Reader(GEXFReader):
        def decode_attr_elements(self, keys: Any, element: Any) -> dict[str, Any]:
            """NetworkX would write a node's caption over a declared attribute `label`."""
            data = super().decode_attr_elements(keys, element)
            if element.tag.endswith("node") and "label" in data:
                data[_DECLARED_LABEL] = data.pop("label")
            return data

    return Reader()(io.BytesIO(content))


def _fill_in(defaults: dict[str, Any], holders: Any, clutter: str) -> None:
    """Give nodes or edges the file's `defaults`, and take away what only the format needs."""
    for *_, data in holders:
        data.pop(clutter, None)
        data.update(defaults | data)


def _settle_labels(name: str, graph: Any, options: ReadOptions) -> None:
    """GEXF gives every node a `label`: its class, a caption, or for lack of either its id."""
    nodes = dict(graph.nodes(data=True))
    written = {node: data.pop("label", None) for node, data in nodes.items()}
    if any(_DECLARED_LABEL in data for data in nodes.values()):
        labels = {node: data.pop(_DECLARED_LABEL, None) for node, data in nodes.items()}
    else:
        labels = _classes(name, written, options)
    for node, label in labels.items():
        if label is not None:
            nodes[node]["label"] = label


def _classes(name: str, written: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    labels = {node: label for node, label in written.items() if label and label != node}
    counts = Counter(labels.values())
    is_asked = named([*options.target, options.label or "", *options.earlier.labels], "label")
    are_varied = len(counts) > max(FEW_CATEGORIES // 4, len(written) // 2)
    if are_varied and not is_asked and not is_numeric(list(counts)):
        if not (options.label or options.target or options.earlier.labels):
            notify(f"{name}: the nodes' labels are taken as captions; --label label teaches them")
        return {}
    # Node 1 may well be of class 1, which only a file without unlabelled nodes makes certain.
    doubtful = [node for node, label in written.items() if label == node and label in counts]
    if len(labels) + len(doubtful) == len(written):
        return written
    if doubtful:
        notify(
            f"{name}: the label of {listing(doubtful)} is also the node's id, and is taken as "
            "blank; keep classes in an attribute of another name, such as 'class'"
        )
    return labels
