"""Whatever a user's file holds, reading it ends in a sound dataset or in one clear line."""

import io

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rdkit import Chem
from scipy import sparse

from ugcl_jax.data.options import ReadOptions
from ugcl_jax.data.user_tables import read_user_tables
from ugcl_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error", "ignore::ugcl_jax.errors.UgclWarning")
quick = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def workbook():
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["smiles", "label"])
    book.active.append(["CCO", 1])
    book.save(saved)
    return saved.getvalue()


SDF = Chem.MolToMolBlock(Chem.MolFromSmiles("C=CO")) + "> <label>\nx\n\n$$$$\n"
SAMPLES = {
    "molecules": {"m.csv": b"id,smiles,label,split\na,CCO,x,train\nb,c1ccccc1,y,test\n"},
    "headerless": {"m.csv": b"CCO,1.5\nCN,2\n"},
    "smi": {"m.smi": b"CCO a\nC[N+](C)(C)C b\n"},
    "sdf": {"m.sdf": 2 * SDF.encode()},
    "xlsx": {"m.xlsx": workbook()},
    "documents": {"d.csv": b"document;x0;y0;x1;y1;text;label\na;0;0;9,5;5;u;x\na;9;0;19;5;v;\n"},
    "one graph": {
        "nodes.csv": b"id,size,kind,label\n1,1.5,u,x\n2,2,v,y\n3,4,u,\n",
        "edges.csv": b"source,target,weight\n1,2,0.5\n",
    },
    "many graphs": {
        "nodes.csv": b"graph,id\na,1\na,2\nb,1\n",
        "edges.csv": b"graph,source,target\na,1,2\n",
        "graphs.csv": b"graph,label\na,x\nb,y\n",
    },
}
TROUBLE = [*',;\t"\n\r #.-', "", "nan", "1e39", "1e999", "1,234", "label", "id", "\u0663", "\ufeff"]
insertions = st.sampled_from([text.encode() for text in TROUBLE]) | st.binary(max_size=3)


@pytest.mark.parametrize("kind", SAMPLES)
@quick
@given(data=st.data())
def test_damaged_files(kind, tmp_path_factory, data):
    files = dict(SAMPLES[kind])
    for _ in range(data.draw(st.integers(1, 3))):
        name = data.draw(st.sampled_from(sorted(files)))
        start = data.draw(st.integers(0, len(SAMPLES[kind][name])))
        end = start + data.draw(st.sampled_from([0, 0, 1, 3, 10_000]))
        files[name] = files[name][:start] + data.draw(insertions) + files[name][end:]
    folder = tmp_path_factory.getbasetemp() / f"damaged {kind}"
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)

    try:
        dataset = read_user_tables(folder if len(files) > 1 else folder / name, ReadOptions())
    except InputError as error:
        assert "\n" not in str(error)
        return
    graphs = dataset.graphs
    items = len(graphs) if dataset.scenario == "graphs" else graphs.node_count
    assert len(dataset.labels) == len(dataset.ids) == len(dataset.rows) == items
    assert np.isfinite(sparse.csr_array(graphs.features).data).all()
    assert np.isfinite(graphs.adjacency.data).all()
