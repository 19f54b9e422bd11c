"""A molecule's parent, without counter-ions, solvents and spare charges, and its descriptors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from rdkit import Chem
from rdkit.Chem import rdMolDescriptors
from rdkit.Chem.MolStandardize import rdMolStandardize

from ugcl_jax.data.features.atoms import Molecule, molecule_graphs
from ugcl_jax.graphs.collection import GraphSet

DESCRIPTORS = (
    (lambda molecule: rdMolDescriptors.CalcCrippenDescriptors(molecule)[0], 2.5, 2),
    (lambda molecule: rdMolDescriptors.CalcCrippenDescriptors(molecule)[1], 80, 40),
    (rdMolDescriptors.CalcTPSA, 70, 45),
    (rdMolDescriptors.CalcExactMolWt, 300, 140),
    (rdMolDescriptors.CalcNumLipinskiHBD, 2, 2),
    (rdMolDescriptors.CalcNumLipinskiHBA, 5, 3),
    (lambda molecule: rdMolDescriptors.CalcNumRotatableBonds(molecule, strict=False), 4, 4),
    (rdMolDescriptors.CalcNumRings, 2, 2),
    (rdMolDescriptors.CalcNumAromaticRings, 1, 1.5),
    (rdMolDescriptors.CalcNumAliphaticRings, 1, 1.5),
    (rdMolDescriptors.CalcNumHeterocycles, 1, 1.5),
    (rdMolDescriptors.CalcFractionCSP3, 0.4, 0.3),
    (rdMolDescriptors.CalcNumHeavyAtoms, 22, 10),
    (rdMolDescriptors.CalcNumHeteroatoms, 6, 4),
    (rdMolDescriptors.CalcNumAmideBonds, 0.5, 1.5),
    (Chem.GetFormalCharge, 0, 1),
)
"""Each with a round centre and spread for small molecules, so that no data has to supply them."""

_NOTHING = Molecule(Chem.Mol(), "")


def described_graphs(molecules: Sequence[Molecule]) -> GraphSet:
    """`molecule_graphs`, with `parents`, and the parents' descriptors as `graph_features`."""
    remover, uncharger = rdMolStandardize.FragmentRemover(), rdMolStandardize.Uncharger()

    def parent_of(molecule: Molecule) -> Molecule | None:
        if not re.search(r"\.|[-+]\d*\]", molecule.canonical):
            return None
        neutral = Chem.MolToSmiles(uncharger.uncharge(remover.remove(molecule.structure)))
        # A salt may hold its parent twice.
        smiles = ".".join(dict.fromkeys(neutral.split(".")))
        structure = None if smiles == molecule.canonical else Chem.MolFromSmiles(smiles)
        return None if structure is None else Molecule(structure, smiles)

    parents = list(map(parent_of, molecules))
    described = [(parent or own).structure for parent, own in zip(parents, molecules, strict=True)]
    return replace(
        molecule_graphs(molecules),
        graph_features=_descriptors(described),
        parents=molecule_graphs([parent or _NOTHING for parent in parents]),
    )


def _descriptors(structures: list[Any]) -> np.ndarray:
    columns = [
        (np.fromiter(map(measure, structures), float, len(structures)) - centre) / spread
        for measure, centre, spread in DESCRIPTORS
    ]
    return np.column_stack(columns).astype(np.float32)
