import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node.owner.documents import parse_document, read_document
from node.owner.spec_file import load_spec, validate_spec
from protocol.base.errors import OperatorError
from protocol.spec.signed import dump_spec, parse_signed_spec

SAMPLES = Path(__file__).parents[2] / "samples"
SPEC = "name: run\nmodel:\n  model_type: llama\n"


def parse_spec(data, source):
    return validate_spec(parse_document(data, source), source)


def numbered(layout):
    return lambda text: "".join(
        layout.format(number=number, line=line).rstrip() + "\n"
        for number, line in enumerate(text.splitlines(), 1)
    ).encode()


WAYS_TO_SAVE = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "code fence": lambda text: f"```yaml\n{text}\n```\n".encode(),
    "cat -n": numbered("{number:6}\t{line}"),
    "grep -n": numbered("{number}:{line}"),
    "unpadded numbers": numbered("{number}  {line}"),
    "left-aligned numbers": numbered("{number:<5}{line}"),
    "numbers behind a bar": numbered("{number:4} | {line}"),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("sample", ["llama-1b.config.json", "scaling-3b.config.yaml"])
def test_a_file_reads_the_same_however_it_was_saved(sample, way):
    saved = WAYS_TO_SAVE[way]((SAMPLES / sample).read_text())
    assert parse_document(saved, "saved") == read_document(SAMPLES / sample)


def test_scalars_mean_what_people_mean():
    text = b"a: 1e-08\nb: 010\nc: 1:30\nd: 2024-01-02\ne: 1_000\n0: !!python/tuple [.5, 1E3]"
    expected = {"a": 1e-8, "b": 10, "c": "1:30", "d": "2024-01-02", "e": 1000, "0": [0.5, 1000.0]}
    assert parse_document(text, "file") == expected


def test_a_key_overrides_a_merged_one():
    document = parse_document(b"base: &b {x: 1, y: 2}\nmine:\n  <<: *b\n  y: 3", "file")
    assert document["mine"] == {"x": 1, "y": 3}


def alias_bomb():
    lines = ["l0: &l0 [x, x]"]
    lines += [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(lines).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a: 1\nb: 2\na: 3", "line 3.*'a' stands twice"),
        (b'{"a": 1, "a": 2}', "'a' stands twice"),
        ("a: 1\nb: café".encode("cp1252"), "line 2 is not UTF-8"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08abc", "binary"),
        (b'{"a": 1,\n // b\n "b": 2}', "line 2.*a comment"),
        (b'{"a": 1,}', "spare comma"),
        (b'{"a": [1, 2', "missing end"),
        ("a: \u201cb\u201d".encode(), "curly quotes"),
        (b"a:\n\tb: 1", "line 2.*use spaces"),
        (b"a: !!python/object/apply:os.getcwd []", "python/object"),
        (b"a: !!binary eA==", "binary"),
        (b"? [a]\n: 1", "line 1.*scalar"),
        (b"a: {<<: 1}", "merged"),
        (b"# nothing\n", "empty"),
        (b"[" * 40 + b"]" * 40, "nested"),
        (b"a: " + b"[" * 1000, "nested"),
        (b"a: &a [*a]", "recursive"),
        (alias_bomb(), "aliases"),
        (b"a: &a 1\nb: [" + b"*a, " * 201 + b"]", "over 200 aliases"),
        (b"a: " + b"x" * 2**20, "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(OperatorError, match=f"^file.*{cause}"):
        parse_document(data, "file")


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2**26)
    with pytest.raises(OperatorError, match="over 32 MiB"):
        read_document(tmp_path / "weights")


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("round: 3", "unknown key round; did you mean rounds?"),
        ("inner: {learnig_rate: 1}", "unknown key inner.learnig_rate; did you mean learning_rate?"),
        ("inner: {lr: 1}", "did you mean learning_rate?"),
        ("seats: 3", "did you mean roster.seats?"),
        ("roster: {zzz: 3}", "use one of seats, newcomer_seats"),
        ("rounds: yes", "rounds is true, but should be a number"),
        ("inner: {learning_rate: '0,01'}", 'inner.learning_rate is "0,01", but should be'),
        ("repo: nobody", "should be a Hub repo"),
        ("blocks_per_round: 5", "lengthen the round"),
    ],
)
def test_a_mistake_in_a_spec_names_the_file_the_key_and_the_cure(addition, message):
    with pytest.raises(OperatorError, match=r"^run\.yaml: ") as refusal:
        parse_spec((SPEC + addition).encode(), "run.yaml")
    assert message in str(refusal.value)


def test_a_version_in_quotes_is_that_version():
    assert parse_spec(f'{SPEC}version: "3"'.encode(), "run.yaml").version == 3


def test_a_model_config_is_not_taken_for_a_spec():
    with pytest.raises(OperatorError, match=r"not a run spec.*node init"):
        load_spec(SAMPLES / "llama-1b.config.json")


def test_a_section_that_is_commented_out_keeps_its_defaults():
    spec = parse_spec(f"{SPEC}data:\n  # path: text".encode(), "run.yaml")
    assert spec == parse_spec(SPEC.encode(), "run.yaml")


@pytest.mark.parametrize(("start", "local"), [("base", True), ("owner/model", False)])
def test_relative_paths_start_from_the_spec(tmp_path, start, local):
    (tmp_path / "base").mkdir()
    (tmp_path / "run.yaml").write_text(f"{SPEC}start_from: {start}\ndata: {{path: text}}")
    spec = load_spec(tmp_path / "run.yaml")
    assert spec.data.path == str(tmp_path / "text")
    assert spec.start_from == (str(tmp_path / start) if local else start)


TEXT = st.text() | st.sampled_from(["1e5", "08", "no", "<<", "1:30", "\u201cx", "a: \xa0b", "="])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXT, values, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_a_dumped_spec_reads_back_exactly(value):
    spec = validate_spec({"name": "1e5", "model": {"model_type": "llama", "x": value}}, "spec")
    assert parse_spec(dump_spec(spec), "dump") == parse_signed_spec(dump_spec(spec)) == spec


def test_reading_a_spec_does_not_import_torch():
    check = "import sys, node.owner.spec_file; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
