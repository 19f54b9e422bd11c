"""Molecules as graphs, with the 74 atom features of DGL-LifeSci's canonical featuriser."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rdkit import Chem

from ugcl_jax.data.features.edges import one_hot_kinds
from ugcl_jax.graphs.collection import GraphSet

ELEMENTS = (
    "C N O S F Si P Cl Br Mg Na Ca Fe As Al I B V K Tl Yb Sb Sn Ag Pd Co Se Ti Zn H Li Ge Cu Au Ni "
    "Cd In Mn Zr Cr Pt Hg Pb"
)
HYBRIDISATIONS = ("SP", "SP2", "SP3", "SP3D", "SP3D2")
AROMATIC_COLUMN = 68
BOND_ORDERS = (1.0, 1.5, 2.0, 3.0)
"""Bonds of these orders have edge kinds 1 to 4; a bond of any other order has the next one up."""

_PROPERTIES = (
    (Chem.Atom.GetAtomicNum, list(map(Chem.GetPeriodicTable().GetAtomicNumber, ELEMENTS.split()))),
    (Chem.Atom.GetDegree, range(11)),
    (Chem.Atom.GetNumImplicitHs, range(7)),  # RDKit's implicit valence.
    (Chem.Atom.GetFormalCharge, None),
    (Chem.Atom.GetNumRadicalElectrons, None),
    (Chem.Atom.GetHybridization, [int(Chem.HybridizationType.names[h]) for h in HYBRIDISATIONS]),
    (Chem.Atom.GetIsAromatic, None),
    (Chem.Atom.GetTotalNumHs, range(5)),
)
"""Each property of an atom with its one-hot values, or None if it is one column."""


def molecule_graphs(molecules: Sequence[Any]) -> GraphSet:
    """A graph per RDKit molecule, with (N, 74) features and bond orders as edge kinds.

    A value outside a property's one-hot values gives all zeros. The (E, 5) edge features are the
    one-hot kinds: single, aromatic, double, triple and higher.
    """
    atoms: list[Any] = []
    sizes, bonds = [], [np.zeros((3, 0))]
    for molecule in molecules:
        # Calls into RDKit dominate, so bonds come from one matrix and not from an object each.
        orders = Chem.GetAdjacencyMatrix(molecule, useBO=True)
        senders, receivers = orders.nonzero()
        bonds.append(
            np.array([senders + len(atoms), receivers + len(atoms), orders[senders, receivers]])
        )
        sizes.append(len(orders))
        atoms.extend(map(molecule.GetAtomWithIdx, range(len(orders))))
    blocks = []
    for read, one_hot in _PROPERTIES:
        values = np.fromiter(map(read, atoms), np.int16, len(atoms))[:, None]
        blocks.append(values if one_hot is None else values == np.array(one_hot))
    senders, receivers, orders = np.concatenate(bonds, axis=1)
    kinds = np.searchsorted(BOND_ORDERS, orders) + 1
    return GraphSet.from_edges(
        np.hstack(blocks, dtype=np.float32),
        senders.astype(np.int64),
        receivers.astype(np.int64),
        sizes,
        kinds=kinds,
        edge_features=one_hot_kinds(kinds, len(BOND_ORDERS) + 1),
    )
