"""Any number of distinct molecules, derived from those of MoleculeNet's HIV table."""

import csv
import os
from collections.abc import Iterator, Sequence
from itertools import count, islice, product
from pathlib import Path

LINKS = "C", "O", "N", "S"


def derived(size: int) -> list[tuple[str, str]]:
    """SMILES and labels: the table's molecules, and then those with one chain after another.

    Only the text is changed, and no text comes twice. Each chain starts with an atom that is rare
    in the table, so hardly any result is another spelling of an earlier molecule.
    """
    table = next(Path(os.environ["UGCL_DATA"]).rglob("HIV.csv"), None)
    if table is None:
        raise SystemExit("HIV.csv is not under UGCL_DATA")
    with table.open(newline="") as file:
        rows = [(row["smiles"], row["HIV_active"]) for row in csv.DictReader(file)]
    # A SMILES that starts so starts with a methyl group, which has room for one more bond.
    methyls = [row for row in rows if row[0][:2] in ("CC", "CO", "CN", "CS", "Cc", "Cn")]
    labels, chains = dict(rows), _chains()
    while len(labels) < size:
        chain = next(chains)
        labels |= {chain + smiles: label for smiles, label in methyls}
    return list(islice(labels.items(), size))


def write_table(path: Path, rows: Sequence[tuple[str, str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("smiles", "label"), *rows])
    return path


def _chains() -> Iterator[str]:
    """The shortest first, so that the molecules stay about as large."""
    for length in count():
        for links, end in product(product(LINKS, repeat=length), ("I", "[SiH3]", "[SeH]")):
            yield end + "".join(links)
