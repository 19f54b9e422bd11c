"""The Murcko scaffolds of molecules, by which a split tests on frameworks that it did not train."""

from functools import lru_cache

import numpy as np

from ugcl_jax.data.dataset import Dataset
from ugcl_jax.errors import InputError


def scaffold_groups(dataset: Dataset) -> np.ndarray:
    """(K,) equal numbers for molecules of one scaffold. Those without a ring all share one."""
    if dataset.featuriser.get("kind") != "molecules" or dataset.keys is None:
        raise InputError(
            f'split = "scaffold" needs molecules with SMILES, and {dataset.name} is none'
        )
    return _groups(tuple(dataset.keys))


@lru_cache(maxsize=1)  # Every seed and fold asks again.
def _groups(smiles: tuple[str, ...]) -> np.ndarray:
    from rdkit import Chem, rdBase
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    with rdBase.BlockLogs():
        molecules = map(Chem.MolFromSmiles, smiles)
        # RDKit cannot read back a few of its own canonical SMILES.
        each = zip(molecules, smiles, strict=True)
        scaffolds = [text if mol is None else MurckoScaffoldSmiles(mol=mol) for mol, text in each]
    return np.unique(np.array(scaffolds, object), return_inverse=True)[1]
