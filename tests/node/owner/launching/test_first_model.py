import pytest

from node.owner.launching.launch import first_model
from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import blank_model, parse_config
from protocol.training.model.model_files import hub_config
from tests.protocol.runs import spec_of
from tests.protocol.training.model.test_families import BIAS, config, pretrained


def test_learned_buffers_go_into_a_version_2_spec_and_version_1_refuses_them(tmp_path):
    bias = pretrained("glm4_moe", tmp_path).get_buffer(BIAS)
    start = {"model": hub_config(config("glm4_moe")), "start_from": str(tmp_path)}
    spec, _ = first_model(spec_of(version=2, **start))
    assert blank_model(parse_config(spec.model)).get_buffer(BIAS).equal(bias)
    with pytest.raises(OperatorError, match="version: 2"):
        first_model(spec_of(version=1, **start))
