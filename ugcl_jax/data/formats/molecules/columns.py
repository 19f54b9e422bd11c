"""Which column of a table of molecules holds their ids, and which a label that has no name."""

import re
from collections.abc import Container, Sequence

from ugcl_jax.data.tables.bookkeeping import says_id
from ugcl_jax.data.tables.headers import bare, matches
from ugcl_jax.data.tables.spool import PAGE_ROWS
from ugcl_jax.data.tables.table import Table

_OF_OTHER_THINGS = ("class", "label", "target", "task", "assay", "document", "source")
_OF_MOLECULES = re.compile("mol|compound|cmpd|drug|ligand|substance|chem|zinc|bindingdb|catalog")


def id_column(table: Table, taken: Container[int | None]) -> int | None:
    """A usual id that is mostly filled, or else the name or other id that best tells rows apart."""
    usual = [at for at in matches(table.headers, "molecule") if at not in taken]
    others = [
        at
        for at, header in enumerate(table.headers)
        if at not in taken and says_id(header) and not bare(header).startswith(_OF_OTHER_THINGS)
    ]
    cells = {at: table.columns[at][:PAGE_ROWS] for at in (*usual, *others)}
    varied = [at for at in cells if _share(cells[at], True) > 0.1]
    for at in (at for at in usual if at in varied):
        if not bare(table.headers[at]).endswith("name") and _share(cells[at], False) > 0.5:
            return at
    # Measurements repeat their molecule. Any other id that repeats is a plate's or a cluster's.
    own = [at for at in varied if _OF_MOLECULES.search(bare(table.headers[at]))]
    able = [at for at in cells if at in (*usual, *own) or _share(cells[at], True) == 1]
    return max(able, key=lambda at: _rank(cells[at]), default=None)


def lone_label(table: Table, smiles: int) -> int | None:
    """In a table of two columns, the one beside the SMILES, unless it has another role."""
    others = [at for at, header in enumerate(table.headers) if header and at != smiles]
    if len(others) != 1:
        return None
    header = [table.headers[others[0]]]
    has_role = any(matches(header, role) for role in ("smiles", "molecule", "split", "task"))
    return None if has_role or id_column(table, {smiles}) is not None else others[0]


def _share(cells: Sequence[str], distinct: bool) -> float:
    """Of the `cells`, those that are filled, or that also differ."""
    filled = list(filter(None, cells))
    return len(set(filled) if distinct else filled) / max(len(cells), 1)


def _rank(cells: Sequence[str]) -> tuple[bool, bool, bool]:
    return _share(cells, True) == 1, _share(cells, False) == 1, _share(cells, False) > 0.5
