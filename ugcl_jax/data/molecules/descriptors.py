"""A molecule's parent, without counter-ions, solvents and spare charges, and what describes it.

That is its physical descriptors, its Morgan fingerprint with counts, and its elements.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator, rdMolDescriptors
from rdkit.Chem.MolStandardize import rdMolStandardize

from ugcl_jax.data.molecules.atoms import (
    COLUMNS,
    ELEMENTS,
    PSEUDO_ASYMMETRIC,
    Molecule,
    molecule_graphs,
)
from ugcl_jax.graphs.collection import SUBSTRUCTURES, TOKENS, GraphSet, csr
from ugcl_jax.graphs.hashing import mix, mix32, run_sums
from ugcl_jax.graphs.indexing import ranges
from ugcl_jax.graphs.molecules import DESCRIPTORS, Molecules

CRIPPEN_CENTRES, CRIPPEN_SPREADS = (2.5, 80), (2, 40)

MEASURES = (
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
"""The descriptors after Crippen's two, with fixed centres and spreads that need no data."""

ATOM_TYPES = 64
"""Atoms with the same features are counted together, in so many hashed columns."""

COUNTER_IONS = (
    # Sulfonates
    "CS(=O)(=O)O CCS(=O)(=O)O OCCS(=O)(=O)O O=S(=O)(O)CCS(=O)(=O)O O=S(=O)(O)C(F)(F)F "
    "O=S(=O)(O)c1ccccc1 Cc1ccc(S(=O)(=O)O)cc1 O=S(=O)(O)c1ccc2ccccc2c1 COS(=O)(=O)O "
    "O=S(=O)(O)c1cccc2c(S(=O)(=O)O)cccc12 CC1(C)C2CCC1(CS(=O)(=O)O)C(=O)C2 "
    "CCCCCCCCCCCCOS(=O)(=O)O "
    # Carboxylates
    "O=CO CC(=O)O CCC(=O)O O=C(O)C(F)(F)F O=C(O)CO CC(O)C(=O)O O=C(O)C(=O)O O=C(O)CC(=O)O "
    "O=C(O)CCC(=O)O O=C(O)C=CC(=O)O O=C(O)CCCCC(=O)O O=C(O)CC(O)C(=O)O O=C(O)C(O)C(O)C(=O)O "
    "O=C(O)CC(O)(CC(=O)O)C(=O)O O=C(O)C(O)C(O)C(O)C(O)CO O=C(O)c1ccccc1 O=C(O)c1ccccc1O "
    "O=C(O)C(O)c1ccccc1 O=C(O)c1ccc2ccccc2c1O CCCCCCCCCCCCCCCCCC(=O)O NC(CC(=O)O)C(=O)O "
    "NC(CCC(=O)O)C(=O)O O=C(O)c1cc2ccccc2c(Cc2c(O)c(C(=O)O)cc3ccccc23)c1O "
    "O=[N+]([O-])c1cc([N+](=O)[O-])c(O)c([N+](=O)[O-])c1 "
    # Bases
    "C[N+](C)(C)CCO NC(CO)(CO)CO CNCC(O)C(O)C(O)C(O)CO NCCCCC(N)C(=O)O N=C(N)NCCCC(N)C(=O)O NCCO "
    "OCCNCCO OCCN(CCO)CCO CCNCC CCN(CC)CC CC(C)(C)N NCCN C1CNCCN1 c1ccc(CNCCNCc2ccccc2)cc1 "
    # Solvents
    "CO CCO CC(C)O CC(C)=O CC#N CS(C)=O CN(C)C=O CCOC(C)=O ClCCl ClC(Cl)Cl C1CCOC1 C1COCCO1 "
    # Inorganic
    "[Li+] [Na+] [K+] [Mg+2] [Ca+2] [Li] [Na] [K] [Mg] [Ca] [LiH] [NaH] [KH] [MgH2] [CaH2] [H+] "
    "[H][H] O N Cl Br I O=S(=O)(O)O O=P(O)(O)O O=[N+]([O-])O [O-][Cl+3]([O-])([O-])O "
    "F[B-](F)(F)F F[P-](F)(F)(F)(F)F"
)
"""The harmless partners of a salt or a solvate, as neutral as can be, without stereochemistry."""

BITS, RADIUS = 8192, 2

MOST_COUNTED = 12
"""A substructure sets a bit for each time that it occurs, up to so many."""

_RESPELLINGS = """\
Oxides\t[S,P,Se;+1:1]-[O-:2]>>[*+0:1]=[O+0:2]
Azides\t[N-:1]-[N+:2]#[N:3]>>[N+0:1]=[N+:2]=[N-:3]
Diazo\t[C-:1]-[N+:2]#[N:3]>>[C+0:1]=[N+:2]=[N-:3]
Alkali salts\t[O,N,S;+0:1]-[Li,Na,K,Rb,Cs;+0;X1:2]>>([*-1:1].[*+1:2])
"""

_MAY_HAVE_PARENT = re.compile(r"\.|[-+]\d*\]|\[(Li|Na|K|Rb|Cs)\]")

_NITRO = re.compile(r"\[N\+\]\(=O\)\[O-\]|^O=\[N\+\]\(\[O-\]\)")
"""The commonest charges, which no standardising changes."""

_MAY_BE_RESPELT = re.compile(r"#|\[\d*(S|P|Li|Na|K|Rb|Cs)")
_CARBON = Chem.MolFromSmarts("[#6]")
_NOTHING = Molecule(Chem.Mol(), "")
_PLAIN_ELEMENTS = [ELEMENTS.split().index(name) for name in "C N O S F P Cl Br I".split()]  # noqa: SIM905
_OXYGEN = ELEMENTS.split().index("O")
_ODD_BOND = re.compile(r"[<>~$]")

_shares: dict[int, np.ndarray] = {}
_ATOM_SYMBOL = re.compile(r"\[\d*([A-Z][a-z]?|[a-z]{1,2}|\*)[^]]*\]|(Cl|Br|[A-Za-z*])")


def featurise_molecules(molecules: Sequence[Molecule], keeps_metals: bool = True) -> GraphSet:
    """`molecule_graphs`, with their parents, and the parents' descriptors and fingerprints."""
    parents = [_parent(molecule, keeps_metals) for molecule in molecules]
    stand_ins = [parent or _NOTHING for parent in parents]
    graphs, of_parents = molecule_graphs(molecules), molecule_graphs(stand_ins)
    described = [
        (parent or whole).structure for parent, whole in zip(parents, molecules, strict=True)
    ]
    sums = _atom_sums(stand_ins, of_parents), _atom_sums(molecules, graphs)
    first, last = np.hsplit(np.where(of_parents.sizes[:, None] > 0, *sums), [2])
    columns = [
        (np.fromiter(map(measure, described), float, len(described)) - centre) / spread
        for measure, centre, spread in MEASURES
    ]
    descriptors = np.column_stack([first, *columns, last]).astype(np.float32)
    spelt = [(parent or whole).smiles for parent, whole in zip(parents, molecules, strict=True)]
    tables = {
        DESCRIPTORS: descriptors,
        SUBSTRUCTURES: fingerprints(described),
        TOKENS: _element_bits(spelt),
    }
    return Molecules.of(replace(graphs, tables=tables), of_parents)


def parent_parts(structure: Any, keeps_metals: bool) -> list[tuple[int, ...]]:
    """The atoms of each connected part of an RDKit molecule that its parent has."""

    def spelt(part: Any) -> set[str]:
        molecule = Molecule(bare := Chem.RemoveHs(part), Chem.MolToSmiles(bare))
        return set((_parent(molecule, keeps_metals) or molecule).smiles.split("."))

    if len(parts := Chem.GetMolFrags(structure)) == 1:
        return list(parts)
    kept, each = spelt(structure), Chem.GetMolFrags(structure, asMols=True)
    return [atoms for atoms, part in zip(parts, each, strict=True) if spelt(part) & kept]


def crippen(molecules: Sequence[Molecule], graphs: GraphSet) -> np.ndarray:
    """(K, 2) Wildman and Crippen's logP and molar refractivity, given the `molecule_graphs`.

    Both are sums over atoms. An atom's share, with that of its hydrogens, follows from its bonds
    and neighbours, and an oxygen's also from theirs. So RDKit is asked only about molecules that
    have a kind of atom which has not been met.
    """
    features, values = np.asarray(graphs.features), np.zeros((len(molecules), 2))
    hydrogens, owners = features[:, COLUMNS["hydrogens"]], graphs.graph_of(np.arange(len(features)))
    is_odd = np.array([bool(_ODD_BOND.search(molecule.smiles)) for molecule in molecules], bool)
    is_odd[owners[~(features[:, _PLAIN_ELEMENTS].any(axis=1) & hydrogens.any(axis=1))]] = True
    kinds, atoms = _atom_kinds(graphs), np.flatnonzero(~is_odd[owners])
    distinct, firsts, which = np.unique(kinds[atoms], return_index=True, return_inverse=True)
    for kind, at in zip(distinct.tolist(), owners[atoms[firsts]], strict=True):
        if kind not in _shares:
            span = slice(*graphs.offsets[at : at + 2])
            shares = _atom_shares(molecules[at].structure, hydrogens[span].argmax(axis=1))
            _shares.update(zip(kinds[span].tolist(), shares, strict=True))
    shares = np.reshape([_shares[kind] for kind in distinct.tolist()], (-1, 2))
    np.add.at(values, owners[atoms], shares[which])
    for at in np.flatnonzero(is_odd).tolist():
        values[at] = rdMolDescriptors.CalcCrippenDescriptors(molecules[at].structure)
    return values


def fingerprints(structures: Sequence[Any]) -> np.ndarray:
    """(K, BITS / 16) uint16 words for RDKit molecules. Chirality counts."""
    found = [
        _generator().GetSparseCountFingerprint(structure).GetNonzeroElements()
        for structure in structures
    ]
    # Morgan's codes tell R from S, but not r from s, and so not the cis from the trans ring.
    for each, structure in zip(found, structures, strict=True):
        if structure.HasProp(PSEUDO_ASYMMETRIC):
            each.update(Counter(map(ord, structure.GetProp(PSEUDO_ASYMMETRIC))))
    codes = np.fromiter(chain.from_iterable(found), np.uint64).astype(np.uint32)
    counts = np.fromiter(chain.from_iterable(map(dict.values, found)), int).clip(max=MOST_COUNTED)
    owners = np.arange(len(found)).repeat(np.fromiter(map(len, found), int))
    turns = ranges(0 * counts, counts).astype(np.uint32)
    bits = np.zeros((len(found), BITS), bool)
    bits[owners.repeat(counts), mix32(mix32(codes).repeat(counts) + turns) % BITS] = True
    return np.packbits(bits, axis=1, bitorder="little").view("<u2")


def _atom_sums(molecules: Sequence[Molecule], graphs: GraphSet) -> np.ndarray:
    """Crippen's two, and asinh of the counts of hashed atom types and of the edge features."""
    assert graphs.edge_features is not None
    codes = (mix(np.arange(graphs.width)) % ATOM_TYPES).astype(np.float32)
    types = (graphs.features @ codes).astype(int) % ATOM_TYPES
    cells = np.arange(len(graphs)).repeat(graphs.sizes) * ATOM_TYPES + types
    atoms = np.bincount(cells, minlength=len(graphs) * ATOM_TYPES).reshape(-1, ATOM_TYPES)
    edges, starts = graphs.adjacency.nnz, graphs.adjacency.indptr[graphs.offsets]
    bonds = csr(np.full(edges, 0.5), np.arange(edges), starts, edges) @ graphs.edge_features
    first = (crippen(molecules, graphs) - CRIPPEN_CENTRES) / CRIPPEN_SPREADS
    return np.hstack([first, np.arcsinh(atoms), np.arcsinh(bonds)])


def _parent(molecule: Molecule, keeps_metals: bool) -> Molecule | None:
    """The main organic part and all that are no counter-ions; None if that is the molecule.

    Unless it `keeps_metals`, inorganic parts and smaller ions go too, as earlier models have it.
    """
    if not _MAY_HAVE_PARENT.search(_NITRO.sub("", molecule.smiles)):
        return None
    normaliser, uncharger, listed = _standardisers()
    whole = molecule.structure
    whole = normaliser.normalize(whole) if _MAY_BE_RESPELT.search(molecule.smiles) else whole
    ranked, others = [], []
    for part in Chem.GetMolFrags(whole, asMols=True, sanitizeFrags=False):
        bare, is_organic = uncharger.uncharge(part), part.HasSubstructMatch(_CARBON)
        flat = smiles = Chem.MolToSmiles(bare)
        if "[" in smiles or "/" in smiles or "\\" in smiles:
            flat = Chem.MolToSmiles(bare, isomericSmiles=False)
        is_active = is_organic and flat not in listed
        ranked.append((is_active, is_organic, part.GetNumAtoms(), smiles))
        is_neutral = is_active and not Chem.GetFormalCharge(part)
        others += [smiles] * (flat not in listed if keeps_metals else is_neutral)
    # Without an organic part, nothing tells the parent from its partner.
    kept = {max(ranked)[-1], *others} if max(ranked)[1] else {each[-1] for each in ranked}
    if kept == {molecule.smiles}:
        return None
    structure = Chem.MolFromSmiles(".".join(sorted(kept)))
    smiles = molecule.smiles if structure is None else Chem.MolToSmiles(structure)
    return None if smiles == molecule.smiles else Molecule(structure, smiles)


@cache
def _standardisers() -> tuple[Any, Any, set[str]]:
    parameters = rdMolStandardize.CleanupParameters()
    normaliser = rdMolStandardize.NormalizerFromData(_RESPELLINGS, parameters)
    with rdBase.BlockLogs():
        listed = set(map(Chem.CanonSmiles, COUNTER_IONS.split()))
    return normaliser, rdMolStandardize.Uncharger(), listed


def _atom_shares(structure: Chem.Mol, hydrogens: np.ndarray) -> np.ndarray:
    """(N, 2) given each atom's number of `hydrogens`, which RDKit adds in the atoms' order."""
    each = np.array(rdMolDescriptors._CalcCrippenContribs(Chem.AddHs(structure)))
    shares = each[: len(hydrogens)]
    np.add.at(shares, np.arange(len(hydrogens)).repeat(hydrogens), each[len(hydrogens) :])
    return shares


def _atom_kinds(graphs: GraphSet) -> np.ndarray:
    """(N,) a hash of all that the patterns ask of an atom."""
    features, bonds = np.asarray(graphs.features), graphs.adjacency

    def column(name: str) -> np.ndarray:
        cells = features[:, COLUMNS[name]]
        return (cells.argmax(axis=1) if cells.shape[1] > 1 else cells[:, 0]).astype(np.int64)

    def around(values: np.ndarray) -> np.ndarray:
        assert graphs.edge_kinds is not None
        return run_sums(
            mix(values[bonds.indices] + graphs.edge_kinds.astype(np.uint64)), bonds.indptr
        )

    elements = column("element")
    centre = mix((column("charge") * 2 + column("aromatic")) * 64 + elements)
    kinds = mix(mix(centre + column("hydrogens").astype(np.uint64)) + mix(around(centre)))
    return np.where(elements == _OXYGEN, kinds + mix(around(kinds)), kinds)


def _element_bits(smiles: Sequence[str]) -> np.ndarray:
    """(K, 8) uint16 words with a bit for each atomic number in a valid SMILES."""
    bits = np.zeros((len(smiles), 128), bool)
    for row, text in zip(bits, smiles, strict=True):
        row[list(map(_atomic_number, set(_ATOM_SYMBOL.findall(text))))] = True
    return np.packbits(bits, axis=1, bitorder="little").view("<u2")


@cache
def _atomic_number(atom: tuple[str, str]) -> int:
    symbol = "".join(atom).capitalize()
    return 0 if symbol == "*" else Chem.GetPeriodicTable().GetAtomicNumber(symbol)


@cache
def _generator() -> Any:
    return rdFingerprintGenerator.GetMorganGenerator(radius=RADIUS, includeChirality=True)
