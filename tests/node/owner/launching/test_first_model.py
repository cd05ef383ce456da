import pytest
import torch
from safetensors.torch import load_file, save_file

from node.owner.launching.launch import first_model
from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import (
    blank_model,
    fresh_weights,
    parse_config,
    shapes,
    unflatten,
)
from protocol.training.model.model_files import hub_config, save_model
from tests.node.owner.recipes.shrinking import shrunken
from tests.protocol.runs import spec_of
from tests.protocol.training.model.test_families import BIAS, config, pretrained


def test_learned_buffers_go_into_the_spec(tmp_path):
    bias = pretrained("glm4_moe", tmp_path).get_buffer(BIAS)
    start = {"model": hub_config(config("glm4_moe")), "start_from": str(tmp_path)}
    spec, _ = first_model(spec_of(**start))
    assert blank_model(parse_config(spec.model)).get_buffer(BIAS).equal(bias)


def test_a_launch_settles_the_adapters_of_a_spec_that_was_written_by_hand(tmp_path):
    model = parse_config(shrunken("granitemoe"))
    save_model(model, fresh_weights(model, 0), tmp_path)
    start = {"version": 2, "model": hub_config(model), "start_from": str(tmp_path)}
    assert len(first_model(spec_of(**start, lora={"r": 2}))[0].lora.target_parameters) == 2
    with pytest.raises(OperatorError, match="v_porj"):
        first_model(spec_of(**start, lora={"target_modules": ["q_proj", "v_porj"]}))


def test_experts_in_mxfp4_are_read_and_other_quantised_weights_are_refused(tmp_path):
    model = parse_config(shrunken("gpt_oss"))
    save_model(model, fresh_weights(model, 0), tmp_path)
    spec = spec_of(model=hub_config(model), start_from=str(tmp_path))
    file, name = tmp_path / "model.safetensors", "model.layers.0.mlp.experts.gate_up_proj"
    tensors = {key: value.clone() for key, value in load_file(file).items() if key != name}
    # A byte has the codes 2 and 15, for 1 and -6, and an exponent of 126 halves them.
    tensors[f"{name}_blocks"] = torch.full((4, 64, 1, 16), 0xF2, dtype=torch.uint8)
    tensors[f"{name}_scales"] = torch.full((4, 64, 1), 126, dtype=torch.uint8)
    save_file(tensors, file)
    stack = unflatten(first_model(spec)[1], shapes(model))[name]
    assert (stack[:, 0::2] == 0.5).all() and (stack[:, 1::2] == -3).all()

    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
    save_file(tensors, file)
    with pytest.raises(OperatorError, match=r"lm_head\.weight' is quantised"):
        first_model(spec)
