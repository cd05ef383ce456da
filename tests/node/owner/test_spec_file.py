"""A spec that names no version is launched as the latest."""

from node.owner.launching.launch import revise
from node.owner.spec_file import validate_spec
from protocol.spec import LATEST_VERSION, RunSpec
from protocol.spec.signed import dump_spec, parse_signed_spec

PLAIN = {"name": "test", "model": {"model_type": "llama"}, "update": {"bits": 4}}


def test_a_spec_with_no_version_is_signed_as_the_latest():
    for spec in (validate_spec(PLAIN | {"freeze": ["*.norm.*"]}, "run.yaml"), RunSpec(**PLAIN)):
        assert parse_signed_spec(dump_spec(revise(spec, seed=1))).version == LATEST_VERSION
