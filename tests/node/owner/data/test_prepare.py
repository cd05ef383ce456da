import bz2
import gzip
import json
import lzma
import math
import random
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from node.cli.data import app
from node.owner.data.folder import read_manifest, unigram_entropy
from node.owner.data.formats import Reading
from node.owner.data.prepare import prepare
from node.owner.data.resume import ResumePoint
from node.owner.data.stdlib import prepare_stdlib
from protocol.base.errors import OperatorError


def texts(count, words=40):
    draw = random.Random(0)
    vocabulary = ["the", "swarm", "café", "日本", "trains\n", "one", "model\u2028"]
    return [f"<{n}> {' '.join(draw.choices(vocabulary, k=words))}.\n" for n in range(count)]


def json_lines(documents, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in documents)


def as_parquet(documents):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({"text": documents}), sink, row_group_size=16)
    return sink.getvalue().to_pybytes()


def split_texts(folder):
    manifest = read_manifest(folder)
    return [
        b"".join((folder / shard.file).read_bytes() for shard in shards).decode()
        for shards in (manifest.train, manifest.held_out)
    ]


def prepared(tmp_path, data, name="corpus", **options):
    (tmp_path / name).write_bytes(data)
    prepare([str(tmp_path / name)], tmp_path / "out", **options)
    return split_texts(tmp_path / "out")


FORMS = {
    "json lines": lambda docs: json_lines(docs).encode(),
    "bom and crlf": lambda docs: json_lines(docs).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": lambda docs: json_lines(docs).encode("utf-16"),
    "gzip": lambda docs: gzip.compress(json_lines(docs).encode()),
    "bzip2": lambda docs: bz2.compress(json_lines(docs).encode()),
    "xz": lambda docs: lzma.compress(json_lines(docs).encode()),
    "zstd": lambda docs: pyarrow.compress(json_lines(docs).encode(), "zstd", asbytes=True),
    "json array": lambda docs: json.dumps([{"text": text} for text in docs], indent=1).encode(),
    "parquet": lambda docs: as_parquet([*docs, None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_document_lands_whole_in_exactly_one_split(form, tmp_path):
    documents = texts(400)
    train, held_out = prepared(tmp_path, FORMS[form](documents))
    assert train == "".join(text for text in documents if text not in held_out)
    assert held_out == "".join(text for text in documents if text not in train)
    assert len(held_out) / len(train + held_out) == pytest.approx(0.05, abs=0.01)


def test_one_small_file_still_has_a_held_out_split(tmp_path):
    text = " ".join(f"word{n}" for n in range(300)) + "\n"
    train, held_out = prepared(tmp_path, text.encode())
    assert held_out
    assert text.replace(held_out, "") == train


def test_a_folder_is_read_without_its_binary_and_hidden_files(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("protocol.base.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("node.cli.data.set_up_logging", lambda: caplog.set_level("INFO"))
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.txt").write_text("".join(texts(20)))
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (tmp_path / ".env").write_text("hidden")
    arguments = ["prepare", str(tmp_path), "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "logo.png" in result.stdout
    assert caplog.records[-1].progress.done == caplog.records[-1].progress.total
    assert sorted("".join(split_texts(tmp_path / "out"))) == sorted("".join(texts(20)))
    # Its own output is no new input.
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


def test_another_encoding_is_read_only_when_it_is_named(tmp_path):
    data = ("plain\n" * 20_000 + "café\n").encode("cp1252")
    with pytest.raises(OperatorError, match=r"line 20001: byte 0xe9.*--encoding"):
        prepared(tmp_path, data)
    assert "café" in "".join(prepared(tmp_path, data, reading=Reading(encoding="cp1252")))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "0 bytes of text"),
        (b"a few words", "too little"),
        (b"PK\x03\x04\x14\0\0\0\x08abc", "not text"),
        (json_lines(texts(9), "body").encode(), r"line 1 has no field 'text'.*\['body'\]"),
        (json_lines(texts(9)).encode()[:-9], "line 9"),
        (b'{"text": 3}', "not text"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (FORMS["gzip"](texts(99))[:-99], "cut short"),
        (FORMS["zstd"](texts(99))[:-99], "cut short"),
        (FORMS["parquet"](texts(99))[:-99], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_with_its_cause(data, cause, tmp_path):
    with pytest.raises(OperatorError, match=cause):
        prepared(tmp_path, data)
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_stopped_preparation_resumes_to_the_same_shards(tmp_path, monkeypatch):
    (tmp_path / "text").mkdir()
    for name in "abc":
        (tmp_path / f"text/{name}").write_text(json_lines(texts(400, words=400)))
    sources, out, options = [str(tmp_path / "text")], tmp_path / "out", {"shard_tokens": 300_000}

    def stop(progress, done):
        if any(out.glob("train-*.bin")):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("protocol.base.progress.Progress.reach", stop)
        prepare(sources, out, **options)
    finished = {path: path.stat().st_ino for path in out.glob("train-*.bin")}
    manifest = prepare(sources, out, **options)
    assert manifest == prepare(sources, tmp_path / "unbroken", **options)
    assert 0 < len(finished) < len(manifest.train)
    assert {path: path.stat().st_ino for path in finished} == finished
    for shard in manifest.shards:
        shard.verify(out / shard.file)


def test_mending_a_later_file_loses_no_work(tmp_path):
    (tmp_path / "a").write_text(json_lines(texts(600, words=400)))
    (tmp_path / "b").write_bytes(b"caf\xe9")
    sources, out = [str(tmp_path / name) for name in "ab"], tmp_path / "out"
    with pytest.raises(OperatorError, match="0xe9"):
        prepare(sources, out, shard_tokens=300_000)
    finished = {path: path.stat().st_mtime_ns for path in out.glob("train-*.bin")}
    (tmp_path / "b").write_text("mended")
    prepare(sources, out, shard_tokens=300_000)
    assert finished
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert "mended" in "".join(split_texts(out))


def test_other_work_in_the_folder_is_never_replaced_unasked(tmp_path):
    prepare_stdlib(tmp_path / "out")
    prepared(tmp_path, b"first text " * 200, overwrite=True)
    with pytest.raises(OperatorError, match="--overwrite"):
        prepared(tmp_path, b"second text " * 200)
    assert "second" in prepared(tmp_path, b"second text " * 200, overwrite=True)[0]
    with pytest.raises(OperatorError, match="other files"):
        prepare([__file__], tmp_path, overwrite=True)


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    (tmp_path / "one-line").write_bytes(b"some words " * 3_000_000)
    tracemalloc.start()
    try:
        prepare([str(tmp_path / "one-line")], tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20


def test_unigram_entropy_is_that_of_the_tokens_frequencies(tmp_path):
    prepared(tmp_path, b"aab\n" * 20_000)
    assert unigram_entropy(tmp_path / "out") == pytest.approx(1.5 * math.log(2), abs=1e-3)


def test_the_standard_library_is_the_same_megabytes_each_time(tmp_path):
    manifest = prepare_stdlib(tmp_path / "a")
    assert manifest == prepare_stdlib(tmp_path / "b")
    train, held_out = (sum(s.tokens for s in x) for x in (manifest.train, manifest.held_out))
    assert 3e6 < train < 15e6
    assert 0.01 < held_out / train < 0.15


def test_a_resume_point_keeps_the_released_keys():
    """A key that is not read would silently make a resumed preparation repeat its text."""
    stored = {"version": 1, "split": {"share": 0.05, "piece_length": 512}, "digest": "d"}
    stored |= {"file": 1, "pieces": 7, "seen_bytes": 9, "held_bytes": 2, "spool_bytes": 3}
    stored |= {"train": []}
    assert ResumePoint.model_validate(stored).model_dump(mode="json") == stored
