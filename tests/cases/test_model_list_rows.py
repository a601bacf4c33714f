"""Reading a model list, as people and spreadsheets write it."""

import csv
import io
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlassay.cases.case import PRECISIONS
from mlassay.cases.model_lists.rows import read_rows
from mlassay.errors import BadFileError

HEADER = "name,model,batch,precision,dimensions,flags,samples,accuracy\n"
CLEAN = HEADER + "bert,b.onnx,16,int8-fp16,seq=128 heads=2,--a --b=1,s.npz,top-1>=98.5% psnr\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("list") / "models.csv"

    def run(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return [replace(row, line=0) for row in read_rows(path)]

    return run


def test_each_column_is_read(read):
    (row,) = read(CLEAN)
    assert (row.name, row.model, row.batch, row.precision) == ("bert", "b.onnx", 16, "int8-fp16")
    assert (row.dimensions, row.flags) == ({"seq": 128, "heads": 2}, ("--a", "--b=1"))
    assert row.accuracy == {"cosine": None, "top_1": 98.5, "psnr_db": None}


def test_a_model_may_have_its_columns_name(read):
    assert [row.model for row in read(CLEAN + "other,Model,1,fp32\n")] == ["b.onnx", "Model"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace("98.5", "98,5").replace(";16;", ";16,0;"),
        "Nightly models\n\n" + CLEAN.replace("\n", ",,\r\n") + ",,,\n# retired rows\n",
        CLEAN.replace("batch", "Batch size").replace("int8-fp16", "INT8 + Float16"),
        CLEAN.replace("--a --b", "'--a \u2014b").replace(">=98.5%", " \u2265 98.5 %"),
        CLEAN.replace("accuracy", "accuracy,owner").replace("psnr", "psnr,Ana"),
        CLEAN + HEADER,
    ],
)
def test_a_list_as_it_is_really_saved_reads_as_the_clean_one(read, text):
    assert read(text) == read(text, "utf-8-sig") == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (",16,", ",1.000,", ":2: the batch is '1.000'"),
        (",16,", ",0,", ":2: the batch is '0'"),
        (",16,", ",,", ":2: the row has no batch"),
        ("int8-fp16", "int4", ":2: the precision 'int4' is none of fp32"),
        ("heads=2", "seq=2", "give each dimension once"),
        ("98.5%", "0.985", "as in top-1>=98%"),
        ("psnr", "bleu", "'bleu' is none of top-1"),
        ("psnr", "top1", ":2: 'accuracy' names top-1 twice"),
        ("s.npz", "", "'accuracy' needs 'samples'"),
        ("bert,", "a/b,", "may hold no slash"),
        ("b.onnx", "b.onnx\0", ":2: 'model' holds the control character"),
        ("samples", "sample", ":1: unknown column 'sample'"),
        ("batch", "size", ":1: the header lacks the column 'batch'"),
        ("psnr\n", "psnr\nbert,c.onnx,1,fp32\n", ":3: line 2 has the name 'bert' too"),
        ("psnr\n", "psnr,more\n", ":2: has more cells than the header"),
        ("psnr\n", 'psnr\na,"a.onnx,1,fp32\nb,b.onnx,1,fp32\n', ":3: a quote opens here"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, old, new, said):
    with pytest.raises(BadFileError) as refusal:
        read(CLEAN.replace(old, new))
    assert said in str(refusal.value)


WORDS = st.from_regex(r"[a-zé0-9][a-zé0-9,;|\"#=-]{0,6}", fullmatch=True)
CELLS = st.tuples(WORDS, WORDS, st.integers(1, 10**6), st.sampled_from(list(PRECISIONS)))


@settings(max_examples=30)
@given(
    st.lists(CELLS, min_size=1, max_size=4, unique_by=lambda row: row[0]),
    st.permutations(range(4)),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read_back(read, rows, order, delimiter, quoting):
    text = io.StringIO()
    lines = [[row[column] for column in order] for row in [HEADER.split(","), *rows]]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(lines)
    assert [(r.name, r.model, r.batch, r.precision) for r in read(text.getvalue())] == rows


@settings(max_examples=100)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.text("\",;'\n\r\t\0 =>%.-1\\²", max_size=4)
)
def test_a_damaged_list_is_read_or_refused(read, start, length, inserted):
    try:
        rows = read(CLEAN[:start] + inserted + CLEAN[start + length :])
    except BadFileError as error:
        assert "models.csv" in str(error)  # noqa: PT017
    else:
        assert all(row.batch > 0 and row.precision in PRECISIONS for row in rows)
