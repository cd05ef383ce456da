import csv
import json
from itertools import compress

import pyarrow
import pytest
from pyarrow import feather, parquet
from transformers import AutoTokenizer, GenerationConfig

from node.owner.data.folder import read_manifest
from node.owner.data.resume import read_counts
from protocol.base.errors import OperatorError
from tests.node.owner.data import chatty
from tests.node.owner.data.chatty import node_data, prepare, shown, squares, turns, write


def as_csv(path, records):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = ([json.dumps(record["messages"]), 1] for record in records)
        csv.writer(file).writerows([["Messages ", "Score"], ["", ""], *cells])


FILES = {
    "chats.jsonl": write,
    "chats.json": lambda path, records: path.write_text(json.dumps(records, indent=1)),
    "chats.csv": as_csv,
    "chats.parquet": lambda path, rows: parquet.write_table(pyarrow.Table.from_pylist(rows), path),
}


@pytest.mark.parametrize("name", FILES)
def test_chats_become_the_templates_own_ids_in_their_order(tmp_path, name):
    FILES[name](tmp_path / name, records := squares(8))
    assert "Examples 8, with a loss on" in prepare(tmp_path, tmp_path / name)
    ids = chatty.tokenizer().apply_chat_template([each["messages"] for each in records])
    del ids["input_ids"][1]  # It is held out.
    assert [example["ids"] for example in shown(tmp_path)] == ids["input_ids"]
    assert len(shown(tmp_path, limit=2)) == 2
    assert "assistant ⟦It is 0<|im_end|> ⟧" in node_data("show", tmp_path / "out")
    assert GenerationConfig.from_pretrained(tmp_path / "out/tokenizer").eos_token_id == [2, 0]


def test_a_json_array_too_large_to_read_whole_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr("node.owner.data.formats.MAX_BYTES", 100)
    monkeypatch.setattr("node.owner.data.formats._BLOCK", 64)
    (path := tmp_path / "chats.json").write_text(text := json.dumps(squares(9), indent=2))
    assert "Examples 9," in prepare(tmp_path, path)
    path.write_text(text[:-30])
    with pytest.raises(OperatorError, match="record 9 is not valid JSON"):
        prepare(tmp_path, path, "--overwrite")


def test_a_bad_record_is_named_or_skipped_and_long_ones_are_counted(tmp_path):
    odd = [{"messages": turns("a")}, {"messages": turns("a", "b" * 99)}]
    path = write(tmp_path / "chats.jsonl", [*squares(3), *odd, {"message": "misspelled"}])
    with pytest.raises(OperatorError, match=r"chats.jsonl, line 4: it has no message.*--skip-bad"):
        prepare(tmp_path, path)
    said = prepare(tmp_path, path, "--skip-bad", "--max-length", 50)
    assert f"1 example(s) are too long, and are left out: the first is {path}, line 5" in said
    assert f"2 bad record(s) are left out: the first is {path}, line 4" in said


def test_a_tokenizer_without_a_template_needs_a_named_one(tmp_path):
    path = write(tmp_path / "chats.jsonl", squares(3))
    with pytest.raises(OperatorError, match=r"chats, which need.*--tokenizer"):
        node_data("prepare", path, "--out", tmp_path / "out")
    with pytest.raises(OperatorError, match="no chat template; name one with --chat-template"):
        prepare(tmp_path, path, template=None)
    with pytest.raises(OperatorError, match="names no template; give chatml"):
        prepare(tmp_path, path, "--chat-template", "chatlm", template=None)
    assert "Warning" not in prepare(tmp_path, path, "--chat-template", "zephyr", template=None)
    saved = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert saved.apply_chat_template(turns("a"), tokenize=False) == "<|user|>\na<|end|>\n"
    (tmp_path / "bare.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    said = prepare(tmp_path, path, "--chat-template", tmp_path / "bare.jinja", "--overwrite")
    assert "In 3 example(s) no special token ends the answer" in said


def test_a_template_rendered_by_hand_draws_a_warning_and_has_a_flag(tmp_path):
    texts = chatty.tokenizer().apply_chat_template(
        [each["messages"] for each in squares(30)], tokenize=False
    )
    path = write(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    assert "100% of the text quotes the tokenizer's special tokens" in prepare(tmp_path, path)
    assert 1 not in shown(tmp_path)[0]["ids"]
    assert "Warning" not in prepare(tmp_path, path, "--special-tokens", "--overwrite")
    assert shown(tmp_path)[0]["ids"] == [*chatty.tokenizer().encode(texts[0]), 0]


def test_a_text_field_is_still_read_unless_chats_are_asked_for(tmp_path):
    path = write(tmp_path / "both.jsonl", [each | {"text": "word " * 20} for each in squares(30)])
    assert "Pass --chats" in prepare(tmp_path, path)
    assert not read_manifest(tmp_path / "out").examples
    assert "Examples 30," in prepare(tmp_path, path, "--chats", "--overwrite")


def test_chats_resume_to_the_same_shards_and_counts(tmp_path):
    first = write(tmp_path / "a.jsonl", squares(120))
    second = write(tmp_path / "b.jsonl", [{"text": "stray"}])
    with pytest.raises(OperatorError, match=r"b.jsonl has text, after chats.*--weights"):
        prepare(tmp_path, first, second, "--shard-tokens", 1024)
    assert list(tmp_path.glob("out/train-*.bin"))
    write(second, squares(5))
    prepare(tmp_path, first, second, "--shard-tokens", 1024)
    prepare(tmp_path / "again", first, second, "--shard-tokens", 1024)
    assert read_manifest(tmp_path / "out") == read_manifest(tmp_path / "again/out")
    assert read_counts(tmp_path / "out") == read_counts(tmp_path / "again/out")


@pytest.mark.parametrize("write_table", [parquet.write_table, feather.write_feather])
def test_a_table_gives_the_tokens_of_its_records_without_its_padding(tmp_path, write_table):
    calls = [chatty.calling({"n": 2}), chatty.calling({"word": "oak"}, "spell")] * 3
    records = [
        {"messages": [*turns("a"), call], "system": "s", "label": n != 3, "id": n}
        for n, call in enumerate(calls)
    ]
    write_table(pyarrow.Table.from_pylist(records), tmp_path / "table")
    said = prepare(tmp_path, tmp_path / "table", template=chatty.WITH_TOOLS)
    assert "1 record(s) are marked as not to be trained on" in said and "table, row 4" in said
    prepare(tmp_path / "json", write(tmp_path / "a.jsonl", records), template=chatty.WITH_TOOLS)
    assert shown(tmp_path) == shown(tmp_path / "json")


def test_a_key_that_is_not_read_is_named_and_can_be_ignored(tmp_path):
    path = write(tmp_path / "a.jsonl", [each | {"id": 1, "mood": "glad"} for each in squares(3)])
    assert "Warning: Not read, and so not trained: 'mood'." in prepare(tmp_path, path)
    with pytest.raises(OperatorError, match="other settings"):
        prepare(tmp_path, path, "--ignore-keys", "mood")
    assert "Warning" not in prepare(tmp_path, path, "--ignore-keys", "a, mood", "--overwrite")


@pytest.mark.parametrize(
    ("header", "row", "answer"),
    [
        ("prompt, completion", '"a", "Well, b"', "Well, b"),
        ("prompt,completion", '"a", "Well, b"', "Well, b"),
        ("Prompt; Completion", "a; b", "b"),
        ("prompt , completion", "a , b ", "b"),
        ("prompt,completion", '"a" , " b, ""c"" , \n d " ', ' b, "c" , \n d '),
        ("prompt,completion", '5" a,"b \n\n , c" ', "b \n\n , c"),
        ("prompt,completion", "a, b", " b"),
        ("prompt,completion", '"a, ""x""", b,,', " b"),
    ],
)
def test_a_space_after_a_comma_is_text_only_where_the_table_has_none_itself(
    tmp_path, header, row, answer
):
    (tmp_path / "a.csv").write_text("\n".join([header, row, row, row]))
    prepare(tmp_path, tmp_path / "a.csv")
    first = shown(tmp_path)[0]
    trained = compress(first["ids"], first["loss_mask"])
    assert chatty.tokenizer().decode(list(trained)) == answer + "<|end|>"


@pytest.mark.parametrize("before", [2, 200])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_nul_byte_is_refused_with_its_line_even_in_a_folder(tmp_path, name, before):
    row = (
        json.dumps({"prompt": "a" * 400, "completion": "b"}) if "json" in name else "a" * 400 + ",b"
    )
    lines = [row if "json" in name else "prompt,completion", *[row] * (before - 1), row + "\0", row]
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_text("\n".join(lines))
    with pytest.raises(OperatorError, match=f"{name}, line {before + 1} has a NUL byte"):
        prepare(tmp_path, tmp_path / "in")


def test_spaces_around_the_cells_of_a_chat_are_not_trained(tmp_path):
    (tmp_path / "a.csv").write_text('instruction,output\na,b\n a , b \n"a" , "b"\na, b\na,b\n')
    prepare(tmp_path, tmp_path / "a.csv")
    first, *others = shown(tmp_path)
    assert others == [first] * 3


def test_a_table_of_two_forms_is_read_by_the_columns_that_a_row_fills(tmp_path):
    blank = dict.fromkeys(("messages", "instruction", "output"))
    rows = [{"messages": chatty.turns("a", "b")}, {"instruction": "a", "output": "b"}] * 2
    prepare(tmp_path, write(tmp_path / "a.jsonl", [blank | row for row in rows]))
    first, *others = shown(tmp_path)
    assert others == [first] * 2


@pytest.mark.parametrize("key", ["rejected_response", "non_preferred_output"])
def test_preference_pairs_in_a_form_that_we_do_not_read_are_named(tmp_path, key):
    with pytest.raises(OperatorError, match=f"line 1 has '{key}': these are preference pairs"):
        prepare(tmp_path, write(tmp_path / "a.jsonl", [{"prompt": "a", key: "b"}]))


def stops_of(folder):
    settings = GenerationConfig.from_pretrained(folder / "out/tokenizer")
    return set(chatty.tokenizer().convert_ids_to_tokens(settings.eos_token_id))


@pytest.mark.parametrize("weights", [(), ("--weights", "1,1")])
@pytest.mark.parametrize("order", [1, -1])
def test_the_end_of_a_turn_is_a_stop_wherever_the_chats_stand(tmp_path, order, weights):
    plain = write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 3)
    prepare(tmp_path, *[plain, write(tmp_path / "b.jsonl", squares(3))][::order], *weights)
    assert stops_of(tmp_path) == {"<|im_end|>", "<|end|>"}


def test_the_stops_are_those_of_a_last_answer_and_of_a_call(tmp_path):
    """As in gpt-oss, where the token after earlier answers also ends the reasoning."""
    template = chatty.WITH_TOOLS.replace(
        "<|im_end|>",
        "{{ '<|user|>' if m.tool_calls else '<|assistant|>' if loop.last and m.role == 'assistant' "
        "else '<|im_end|>' }}",
    )
    messages = [*chatty.turns(*"abc"), chatty.calling({}), {"role": "tool", "content": "4"}]
    path = write(tmp_path / "a.jsonl", [{"messages": messages}] * 3)
    prepare(tmp_path, path, template=template)
    assert stops_of(tmp_path) == {"<|assistant|>", "<|user|>", "<|end|>"}


def test_a_quote_that_is_never_closed_is_refused_where_it_opens(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\na,b\na,"b\na,b\na,b\n')
    with pytest.raises(OperatorError, match="line 3 is no row"):
        prepare(tmp_path, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("ending", "stop"),
    [
        ("<|im_end|>{{ '<|end|>' if loop.last and m.role == 'assistant' }}", "<|im_end|>"),
        ("<|im_end|><|user|>", "<|user|>"),
    ],
)
def test_of_two_tokens_after_an_answer_the_stop_is_the_last_that_all_have(tmp_path, ending, stop):
    template = chatty.WITH_TOOLS.replace("<|im_end|>", ending)
    prepare(tmp_path, write(tmp_path / "a.jsonl", squares(3)), template=template)
    assert stops_of(tmp_path) == {stop, "<|end|>"}
