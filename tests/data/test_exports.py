"""Files as databases and other programs write them."""

import warnings

import numpy as np
import pytest
from data_files import saved, write
from rdkit import Chem

from ugcl_jax import Model
from ugcl_jax.data.labels import check_labels, target_columns, with_numeric_labels
from ugcl_jax.data.load import load
from ugcl_jax.data.molecules.reading import from_smiles
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError, UgclWarning

NODES = "id,label\na,x\nb,y\nc c,x\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="t.csv", **options):
        (tmp_path / name).write_text(text)
        return load(tmp_path / name, ReadOptions(**options))

    return read


@pytest.fixture
def network(tmp_path):
    def network(edges, nodes=NODES, more=None, featuriser=None, **options):
        members = {"nodes.csv": nodes, "edges.txt": edges, **(more or {})}
        return load(write(tmp_path / "net.zip", members), ReadOptions(**options), featuriser)

    return network


@pytest.fixture
def quietly():
    with warnings.catch_warnings(action="error", category=UgclWarning):
        yield


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.smi", "C[C@H](N)CC |&1:1|\tone\nCCN two\n"),
        ("t.cxsmiles", "C[C@H](N)CC |&1:1| one\nCCN |$;;$| two\n"),
        ("t.smi", "smiles id\nC[C@H](N)CC |&1:1| one\nCCN two\n"),
        ("t.csv", 'id,smiles\none,"C[C@H](N)CC |o1:1,$;;;;$|"\ntwo,CCN\n'),
    ],
)
def test_cxsmiles(read, quietly, name, text):
    dataset = read(text, name)
    assert dataset.ids.tolist() == ["one", "two"]
    assert dataset.keys.tolist() == from_smiles(["C[C@H](N)CC", "CCN"]).keys.tolist()


def test_a_folder_with_one_cxsmiles_file_is_read_as_that_file(tmp_path):
    (tmp_path / "library.cxsmiles").write_text("CCO one\nCCN two\n")
    assert load(tmp_path).ids.tolist() == ["one", "two"]
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.warns(UgclWarning, match="manifest.json.* not read"):
        assert load(tmp_path).ids.tolist() == ["one", "two"]


def test_the_bars_of_a_cxsmiles_delimit_nothing(read):
    assert read("C[C@H](N)CC |&1:1|\tamine\nCCO |$;;$|\tol\n").labels.tolist() == ["amine", "ol"]


@pytest.mark.parametrize(
    ("between", "after", "title"),
    [(" \n", "", "m"), ("", "", "m"), ("\n", "\n", "m"), ("\t\n\n", "", "> <label>")],
)
def test_sdf_as_other_programs_write_it(read, quietly, between, after, title):
    def record(smiles, label):
        block = title + Chem.MolToMolBlock(Chem.MolFromSmiles(smiles))
        return f"{block}>  <label> (1)\n{label}\n{between}> 25 <batch>\nb\n{between}$$$$\n{after}"

    dataset = read(record("CCO", "> 10 <uM>") + record("CCN", "low"), "t.sdf")
    assert dataset.labels.tolist() == ["> 10 <uM>", "low"]
    assert (dataset.keys.tolist(), dataset.ids.tolist()) == (["CCO", "CCN"], [title] * 2)


def test_an_assay_export_has_rows_about_its_columns(read, quietly):
    text = (
        "PUBCHEM_RESULT_TAG,PUBCHEM_SID,PUBCHEM_EXT_DATASOURCE_SMILES,Potency\n"
        "RESULT_TYPE,,,FLOAT\nRESULT_DESCR,,,How strong\nRESULT_UNIT,,,MICROMOLAR\n"
        "1,501,CCO,1.5\n2,502,CCN,2.5\n"
    )
    dataset = with_numeric_labels(read(text, label="Potency", strict=True))
    assert (dataset.ids.tolist(), dataset.labels.tolist()) == (["501", "502"], ["1.5", "2.5"])


@pytest.mark.parametrize(
    ("text", "ids", "labels"),
    [
        ("Molecule DB ID;Molecule Name;Smiles;label\nD1;;C;a\nD2;X;N;b\n", "D1 D2", "a b"),
        ("Molecule DB ID;Molecule Name;Smiles;label\nD1;;C;a\nD1;;C;b\n", "D1 D1", "a b"),
        ("name,batch_id,smiles,label\nx,7,C,a\ny,8,N,b\n", "x y", "a b"),
        ("id,name,smiles,label\n1,x,C,a\n1,y,N,b\n", "1 1", "a b"),
        ("smiles zinc_id\nC Z1\nN Z2\n", "Z1 Z2", " "),
        ("smiles zinc_id\nC Z1\nN Z1\n", "Z1 Z1", " "),
        ("smiles,plate_id,label\nC,7,a\nN,7,b\n", "1 2", "a b"),
        ("drug_smiles,source,target_name,label\nC,s,t,a\nN,s,t,b\n", "1 2", "a b"),
        ("C,a\nN,bad smiles\nO,c\n", "1 2 3", "a bad smiles c"),
        ("smiles,class_id\nC,4\nN,5\n", "1 2", "4 5"),
        ("Our SMILES,May\nsmiles,label\nC,a\nN,b\n", "1 2", "a b"),
        ("Ligand SMILES (raw)\tlabel\nC\ta\nN\tb\n", "1 2", "a b"),
    ],
)
def test_the_roles_of_an_exports_columns(read, quietly, text, ids, labels):
    dataset = read(text)
    assert (" ".join(dataset.ids), " ".join(dataset.labels)) == (ids, labels)


def test_labels_that_all_differ_are_names(read):
    text = "smiles,drug\n" + "".join(f"{'C' * n},drug {n}\n" for n in range(1, 9))
    with pytest.warns(UgclWarning, match="'drug' differs.*--label"):
        check_labels(read(text), ReadOptions(), regression=False)


@pytest.mark.parametrize("rows", ["C;16,04;1.200\nN;17,03;850\n", "C;16.04;1,200\nN;17.03;850\n"])
def test_a_target_that_could_be_thousands_is_refused_as_a_feature_is(read, rows):
    text = "smiles;mass;label\n" + rows
    with pytest.raises(InputError, match=r"could be .*1200"):
        with_numeric_labels(read(text))
    with pytest.raises(InputError, match=r"could be .*1200"):
        target_columns(read(text, target="label"), ReadOptions(), regression=True)


def test_other_columns_settle_a_targets_decimal_mark(read):
    dataset = read('smiles,mass,label\nC,16.04,"1,200"\nN,17.03,850\n')
    assert with_numeric_labels(dataset).labels.tolist() == ["1200.0", "850.0"]
    for rows in ("C;16,04;1,200\n", "C;16;1,200\n", "C;16.04;1.200\n", "C;16.04;1,20\n"):
        assert with_numeric_labels(read("smiles;mass;label\n" + rows)).labels.tolist() == ["1.2"]


@pytest.mark.parametrize(
    "edges",
    [
        "# A club\n# FromNodeId\tToNodeId\na\tb\nb\tc c\n",
        '% sym unweighted\n% 2 3 3\na b\nb "c c"\n',
        '# source target\na b\nb "c c"\n',
        '"source" "target"\n"1" "a" "b"\n"2" "b" "c c"\n',
        '"source" "target"\n"4" "a" "b"\n"9" "b" "c c"\n',
        "# links from users to items\n# Format: from to\na\tb\n%more\nb\tc c\n",
        "a,b\nb,c c\n",
    ],
)
def test_edge_lists(network, quietly, edges):
    assert network(edges).graphs.adjacency.toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("columns", [(), "source,target"])
@pytest.mark.parametrize("edges", ["#ai,#ml\n#ai,bob\n", "# tags\n#ai bob\nbob #ml\n"])
def test_hashtags_in_the_first_rows_are_ids(network, quietly, edges, columns):
    dataset = network(edges, "id,label\n#ai,x\n#ml,y\nbob,x\n", columns=columns)
    assert dataset.graphs.adjacency.nnz == 4


def test_a_first_row_that_may_be_a_comment_or_an_edge_is_named(network):
    with pytest.warns(UgclWarning, match="line 1: taken for a comment"):
        assert network("#Drug,Gene\na,b\nb,c c\n").graphs.adjacency.nnz == 4


def test_an_edge_list_with_a_third_column_needs_its_names(network):
    with pytest.raises(InputError, match="--columns source,target"):
        network("a b 5\n")
    with pytest.raises(InputError, match="--rename one=source --rename other=target"):
        network("one other\na b\n")
    with pytest.raises(InputError, match="more cells"):
        network("source target\n1 a b\n2 a b\n")
    assert network("a b 5\n", columns="source,target,weight").graphs.adjacency.max() == 5
    with pytest.raises(InputError, match="--columns suits no table"):
        network("a b 5\n", columns="x,y,z")


def test_large_numbers_keep_their_small_differences(network):
    nodes = "id,label,seen\na,x,1700000001\nb,y,1700000030\nc c,x,1700000060\n"
    dataset = network("a b\n", nodes)
    assert dataset.graphs.features[:, 0].tolist() == [-29, 0, 30]
    later = network("a b\n", nodes.replace("60", "61"), featuriser=saved(dataset))
    assert later.graphs.features[:, 0].tolist() == [-29, 0, 31]
    released = saved(dataset) | {"columns": [{"name": "seen", "fill": 1700000030.0}]}
    uncentred = network("a b\n", nodes, featuriser=released)
    np.testing.assert_array_equal(uncentred.graphs.features, np.float32([[1700000001]] * 3))


def test_what_is_not_read_is_named(network, tmp_path):
    with pytest.warns(UgclWarning, match=r"'features\.csv', 'x\.npy' not read"):
        first = network("a b\n", more={"features.csv": "1\n", "x.npy": "", "README.txt": "Hello"})
    model = Model.create(first, "majority")
    later = write(
        tmp_path / "later", {"nodes.csv": NODES, "edges.csv": "source,target,cost\na,b,1\n"}
    )
    with pytest.warns(UgclWarning, match="'cost' not used"):
        model = model.learn(later)
    with warnings.catch_warnings(action="error"):
        assert model.learn(later).lessons[-1]["unused"] == ["cost"]
    members = {"nodes.csv": "graph,id\ng,a\n", "edges.csv": "graph,source,target\n"}
    with pytest.warns(UgclWarning, match="'heat' not used"):
        load(write(tmp_path / "many", members | {"graphs.csv": "graph,label,heat\ng,x,3\n"}))
