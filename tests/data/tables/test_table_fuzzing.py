"""Whatever a user's file holds, reading it ends in a sound dataset or in one clear line."""

import io
import zipfile

import pytest
from data_files import assert_result_or_error, workbook, zipped
from hypothesis import given, settings
from hypothesis import strategies as st
from rdkit import Chem

quick = settings(max_examples=120, derandomize=True, deadline=None, database=None)


WORKBOOK = workbook(a=[["smiles", "label"], ["CCO", 1]], edit=lambda s: s.merge_cells("B2:B3"))
SDF = Chem.MolToMolBlock(Chem.MolFromSmiles("C=CO")) + "> <label>\nx\n\n$$$$\n"
SAMPLES = {
    "molecules": {"m.csv": b"id,smiles,label,split\na,CCO,x,train\nb,c1ccccc1,y,test\n"},
    "headerless": {"m.csv": b"CCO,1.5\nCN,2\n"},
    "smi": {"m.smi": b"CCO a\nC[N+](C)(C)C b\n"},
    "sdf": {"m.sdf": 2 * SDF.encode()},
    "xlsx": {"m.xlsx": WORKBOOK},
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

    assert_result_or_error(folder if len(files) > 1 else folder / name)


with zipfile.ZipFile(io.BytesIO(WORKBOOK)) as archive:
    WORKBOOK_PARTS = {name: archive.read(name) for name in archive.namelist()}


@settings(quick, max_examples=40)
@given(st.data())
def test_a_workbook_with_wrong_attributes(tmp_path_factory, data):
    """Damage to its bytes rarely gets past the zip's checksums and the XML parser."""
    name = "xl/worksheets/sheet1.xml"
    sheet = WORKBOOK_PARTS[name].decode()
    old = data.draw(st.sampled_from(['r="2"', 'r="B2"', 't="n"', 'ref="B2:B3"']))
    values = ["0", "99", "A1", "C9:D99", "A:B", "s", "d", "e", "b"]
    key = data.draw(st.sampled_from([old.partition("=")[0], "s"]))
    assert old in sheet
    sheet = sheet.replace(old, f'{key}="{data.draw(st.sampled_from(values))}"')
    path = tmp_path_factory.getbasetemp() / "wrong.xlsx"
    path.write_bytes(zipped(WORKBOOK_PARTS | {name: sheet}))
    assert_result_or_error(path)
