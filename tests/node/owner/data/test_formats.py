"""Structured files are read as what they are, or refused; never trained on as raw text."""

import csv
import io
import json
from pathlib import Path

import pyarrow
import pytest

from node.owner.data.formats import Reading
from node.owner.data.passages import read_passages
from node.owner.data.prepare import prepare
from node.owner.data.sources import list_files
from protocol.base.errors import OperatorError
from tests.node.owner.data import chatty

CASES = Path(__file__).parents[3] / "cases"
TEXTS = ['Said "so", once;\n\ntwice', "  café\tau lait  "]


def texts(path, **reading):
    passages = (read_passages(file, Reading(**reading), 2**16) for file in list_files([str(path)]))
    return [passage.text for each in passages for passage, _ in each]


def test_a_long_window_of_zstd_gives_the_controls_text():
    assert texts(CASES / "long.jsonl.zst") == texts(CASES / "corpus.jsonl")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("columns", [["text"], ["label", "text"]])
def test_a_table_gives_its_column_however_a_spreadsheet_saved_it(
    tmp_path, delimiter, encoding, columns
):
    table = io.StringIO()
    writer = csv.DictWriter(table, columns, delimiter=delimiter, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({"label": "a", "text": text} for text in TEXTS)
    path = tmp_path / ("rows.tsv" if delimiter == "\t" else "rows.csv")
    path.write_bytes(table.getvalue().encode(encoding))
    assert texts(path) == TEXTS


def test_a_saved_dataset_gives_the_text_of_its_arrow_files(tmp_path):
    kinds = []
    prepare([str(CASES / "saved-dataset")], tmp_path, kinds=kinds)
    assert kinds == ["Arrow", "Arrow"]
    assert not [text for text in texts(CASES / "saved-dataset") if "{" in text]


def test_rows_that_share_one_long_value_take_its_memory_once():
    [file] = list_files([str(CASES / "one-long-value.parquet")])
    passages = read_passages(file, Reading(), 2**16)
    next(passages)
    assert pyarrow.total_allocated_bytes() < 2**27


@pytest.mark.parametrize(
    ("name", "reading", "cause"),
    [
        ("rows.csv", {"field": "body"}, r"name one of \['text', 'label'\]"),
        ("lfs-pointers", {}, "git lfs pull"),
        ("lfs-pointers", {"as_text": True}, "git lfs pull"),
    ],
)
def test_what_holds_no_such_text_is_refused(name, reading, cause):
    with pytest.raises(OperatorError, match=cause):
        texts(CASES / name, **reading)


@pytest.mark.parametrize("row", ["a,b,c", '"open,b'])
def test_a_broken_row_gets_its_line(tmp_path, row):
    (tmp_path / "rows.csv").write_text(f"text,label\nfine,a\n{row}")
    with pytest.raises(OperatorError, match="line 3 is no row"):
        texts(tmp_path / "rows.csv")


def test_a_flag_takes_any_file_as_text():
    assert json.loads("".join(texts(CASES / "records.json", as_text=True)))[0]["instruction"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "Label, TEXT \na,one\nb,two\n"),
        ("rows.csv", "sep=|\r\nlabel|text\r\na,b|one\r\nc|two\r\n"),
        ("rows.json", '```json\n[{"text": "one"}, {"text": "two"}]\n```\n'),
    ],
)
def test_records_as_people_save_or_paste_them_give_the_same_text(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert texts(tmp_path / name) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.csv", "Report,\nlabel,text\na,one\n", "first row, which must be its header"),
        ("rows.json", '// exported\n[{"text": "one"}]', "look for a comment"),
        ("rows.json", '{\n "data": [{"text": "one"}]\n}', "has no field 'text'.*--as-text"),
        ("rows.json", '["one", "two"]', "not an object.*--as-text"),
    ],
)
def test_structure_that_we_cannot_read_is_named_and_can_be_taken_as_text(
    tmp_path, name, content, cause
):
    (tmp_path / name).write_text(content)
    with pytest.raises(OperatorError, match=cause):
        texts(tmp_path / name)
    assert texts(tmp_path / name, as_text=True) == [content]


def test_an_array_of_instructions_is_read_as_chats_and_each_source_says_how(tmp_path):
    said = chatty.prepare(tmp_path, CASES / "records.json", CASES / "rows.csv", "--weights", "1,1")
    assert "as JSON (Alpaca)" in said and "as a table" in said
    rows = (chatty.tokenizer().decode(each["ids"]) for each in chatty.shown(tmp_path))
    assert not any('"instruction"' in row for row in rows)
