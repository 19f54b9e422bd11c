import subprocess
import sys

import pytest

from ugcl_jax.data.load import load
from ugcl_jax.data.options import ReadOptions
from ugcl_jax.errors import InputError, UgclWarning

pytestmark = pytest.mark.filterwarnings("error")

HEADER = "document,x0,y0,x1,y1,text,label\n"
ONE_FIELD = HEADER + "a,0,0,9,5,Total,\na,10,0,19,5,12.0,total\nb,0,0,9,5,,\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, featuriser=None, **options):
        (tmp_path / "scan.csv").write_text(text)
        return load(tmp_path / "scan.csv", ReadOptions(**options), featuriser)

    return write_and_read


def test_blank_boxes_of_labelled_documents_are_background(read):
    with pytest.warns(UgclWarning, match="1 blank box"):
        dataset = read(ONE_FIELD)
    assert list(dataset.labels) == ["other", "total", ""]
    assert list(dataset.details["text"]) == ["Total", "12.0", ""]
    assert list(dataset.graphs.sizes) == [2, 1]


def test_blank_option_and_explicit_background(read):
    assert list(read(ONE_FIELD, blank="unlabelled").labels) == ["", "total", ""]
    assert list(read(ONE_FIELD, blank="other").labels) == ["other", "total", "other"]
    assert list(read(ONE_FIELD + "b,0,9,9,15,x,other\n").labels) == ["", "total", "", "other"]
    with pytest.warns(UgclWarning, match="'Other' taken as the background"):
        assert read(ONE_FIELD + "b,0,9,9,15,x,Other\n").labels[-1] == "other"


def test_tesseract_output(read):
    rows = [
        "level page_num block_num par_num line_num word_num left top width height conf text",
        "1 1 0 0 0 0 0 0 600 800 -1 ",
        '5 1 1 1 1 1 10 20 30 8 96.5 "Big',
        '5 1 1 1 1 2 45 20 30 8 91.0 Shop"',
        "5 2 1 1 1 1 10 30 30 8 91.0 Overleaf",
    ]
    dataset = read("\n".join(rows).replace(" ", "\t"))
    assert list(dataset.details["text"]) == ['"Big', 'Shop"', "Overleaf"]
    assert list(dataset.details["x1"]) == ["40", "75", "40"]
    assert (list(dataset.rows), set(dataset.details["document"])) == ([2, 3, 4], {"scan"})
    assert dataset.graphs.adjacency[[2]].nnz == 0  # No link leaves a page.


def test_a_document_is_never_split(read):
    text = "document,x0,y0,x1,y1,text,split\na,0,0,1,1,u,test\na,2,0,3,1,v,{}\n"
    assert list(read(text.format("")).split) == ["test", "test"]
    with pytest.raises(InputError, match=r"row 2 .* 'a' is in both test and train"):
        read(text.format("train"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,0,0,1,1,u,x\na,5,0,1,1,v,x\n", r"scan.csv, row 2 .* x1 is less than x0"),
        (HEADER + "a,0,,1,1,u,x\n", "row 1 .* has no 'y0'"),
        (HEADER + "a,0,top,1,1,u,x\n", "row 1 .* 'top' in column 'y0'"),
        (HEADER + ",0,0,1,1,u,x\n", "'document' is empty"),
        (HEADER, "no text box"),
        ("document,left,top,width,height,text\na,0,0,1,-1,u\n", "height is negative"),
        ("document,x0,y0,x1,text\na,0,0,1,u\n", "no 'y1' column"),
        ("x0,y0,x1,y1,text\n0,0,1,1,u\n", "no 'document' column"),
    ],
)
def test_mistakes_name_the_file_and_row(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_model_of_molecules_refuses_documents(read):
    with pytest.raises(InputError, match="taught on molecules"):
        read(HEADER + "a,0,0,1,1,u,x\n", {"kind": "molecules"})


def test_reading_documents_imports_nothing_heavy(tmp_path):
    (tmp_path / "scan.csv").write_text(HEADER + "a,0,0,1,1,u,x\n")
    script = (
        "import sys; from ugcl_jax.data.load import load; load(sys.argv[1]);"
        "assert not {'rdkit', 'openpyxl', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "scan.csv"], check=True)
