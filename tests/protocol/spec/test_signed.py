"""A signed spec has one meaning, or none."""

import pytest

from protocol.base.errors import InvalidError
from protocol.spec.signed import dump_spec, parse_signed_spec
from tests.protocol.runs import spec_of

TEXT = dump_spec(spec_of()).decode()


@pytest.mark.parametrize("update", [{}, {"bits": 8}, {"parts": 3, "outer_rate": 1}])
def test_what_a_launch_signs_reads_back(update):
    model = {
        "model_type": "llama",
        "eps": 1e-8,
        "labels": {"0": "no", "1e5": "é\n\ud800"},
        "big": 2**70,
    }
    spec = spec_of(update=update, model=model, inner={"clip_norm": None})
    assert parse_signed_spec(dump_spec(spec)) == spec


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seed: 0", "seed: 0\nseed: 1", "twice"),
        ("seed: 0", "seed: 010", "spelled"),
        ("optimizer: kron", "optimizer: sgd", "optimizer"),
        ("1.0e-08", "1e-08", "spelled"),
        ("sharding: false", "sharding: no", "spelled"),
        ("seed: 0", "<<: {seed: 1}", "spelled"),
        ("seed: 0", "seed: &a 0", "anchor"),
        ("seed: 0", "seed: !!int 0", "tag"),
        ("seed: 0", "seed: true", "seed"),
        ("seed: 0", "seed: '0'", "seed"),
        ("seed: 0", "sede: 0", "sede"),
        ("version: 3", "version: 99", "version.*upgrade"),
        ("model:\n", "model:\n  x: .nan\n", "float"),
        ("model:\n", "model:\n  x: 2024-01-02\n", "date"),
        ("model:\n", f"model:\n  x: {'[' * 600}{']' * 600}\n", "recursion"),
        ("version: 3", "\ufeffversion: 3", "ascii"),
        ("version: 3", "```yaml\nversion: 3", "character"),
        ("batch_size: 8", "batch_size: 0", "batch_size"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_else_is_refused(old, new, cause):
    assert old in TEXT
    with pytest.raises(InvalidError, match=rf"^run\.yaml is not.*{cause}"):
        parse_signed_spec(TEXT.replace(old, new, 1).encode())


@pytest.mark.parametrize("text", [b"", b"- 1\n", b"words\n...\n"])
def test_what_has_no_keys_is_refused(text):
    with pytest.raises(InvalidError):
        parse_signed_spec(text)


def test_a_limit_on_steps_is_written_only_where_there_is_one():
    assert "max_steps" not in TEXT
    limited = dump_spec(spec_of(max_steps_per_round=7))
    assert parse_signed_spec(limited).max_steps_per_round == 7
