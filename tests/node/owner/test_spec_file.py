"""A spec that names no version is launched as the latest, and still fits an older run."""

from node.host.hosting import _is_launched_from
from node.owner.launching.edits import changes_from
from node.owner.launching.launch import revise
from node.owner.spec_file import validate_spec
from protocol.spec import LATEST_VERSION, RunSpec
from protocol.spec.signed import dump_spec, parse_signed_spec
from tests.protocol.runs import run_of

PLAIN = {"name": "test", "model": {"model_type": "llama"}, "update": {"bits": 4}}


def test_a_spec_with_no_version_is_signed_as_the_latest():
    for spec in (validate_spec(PLAIN | {"freeze": ["*.norm.*"]}, "run.yaml"), RunSpec(**PLAIN)):
        assert parse_signed_spec(dump_spec(revise(spec, seed=1))).version == LATEST_VERSION


def test_the_file_that_launched_a_version_1_run_still_amends_it():
    run, file = run_of(version=1, update={"bits": 4}), validate_spec(PLAIN | {"rounds": 9}, "it")
    assert changes_from(run, file)[0]["rounds"] == 9


def test_a_host_knows_the_file_that_the_release_launched_its_run_from():
    released = "6b37a4855b66a5ecbf14e8968ecd0b0f85512b5970691d3b9130791dd05d5ccd"
    assert _is_launched_from(validate_spec(PLAIN, "run.yaml"), released)
    assert not _is_launched_from(validate_spec(PLAIN | {"seed": 1}, "run.yaml"), released)
