"""Which matrices of a new run get adapters."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from node.owner.recipes.adapters import settle_targets
from protocol.base.errors import OperatorError
from protocol.spec.signed import dump_spec, parse_signed_spec
from protocol.state.frozen_base import model_config
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes
from protocol.training.model.model_files import save_model
from protocol.training.model.selection import with_trainable
from protocol.training.model.whole import merge, split, write_adapter_config
from protocol.training.trainable import LoraConfig, Trainable
from tests.node.owner.recipes.shrinking import shrunken
from tests.protocol.runs import spec_of
from tests.protocol.training.model.test_selection import loss_of, plain_loss, train

USUAL_LIST = ("q_proj", "v_proj", "gate_proj", "up_proj", "down_proj")


def settled(family, **keys):
    return settle_targets(parse_config(shrunken(family)), LoraConfig(2, 4, **keys))


def adapted_stacks(family, lora):
    names = shapes(parse_config(shrunken(family), Trainable(lora)))
    return sum(".experts." in name and "lora_A" in name for name in names)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text", "phimoe", "mixtral"])
def test_experts_train_and_load_in_peft_and_merged(family, tmp_path):
    plain = parse_config(shrunken(family))
    config = with_trainable(plain, Trainable(settled(family)), tmp_path / "base.safetensors")
    save_model(plain, whole := fresh_weights(plain, 0), tmp_path / "base")
    trained = train(config, split(config, whole, 0))[1]
    save_model(config, trained, tmp_path / "adapter")
    write_adapter_config(config, None, tmp_path / "adapter")
    save_model(plain, merge(config, trained), tmp_path / "whole")

    base, merged = (AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("base", "whole"))
    stacks = [name for name, value in base.named_parameters() if value.ndim == 3]
    assert len(stacks) == 4
    assert not any(torch.equal(base.get_parameter(n), merged.get_parameter(n)) for n in stacks)
    losses = [plain_loss(PeftModel.from_pretrained(base, tmp_path / "adapter")), plain_loss(merged)]
    assert losses == pytest.approx([loss_of(config, trained)] * 2, 1e-5)


@pytest.mark.parametrize(
    ("keys", "stacks"),
    [
        ({"target_modules": USUAL_LIST}, 4),
        ({"target_modules": ("q_proj", "down_proj")}, 2),
        ({"target_modules": ("gate_up_proj",)}, 2),
        ({"target_modules": r".*layers\.1\..*_proj"}, 2),
        ({"target_modules": ("q_proj", "v_proj")}, 0),
        ({"target_modules": r".*\.(q_proj|k_proj|v_proj|qkv_proj|query_key_value)"}, 0),
        ({"target_parameters": ()}, 0),
    ],
)
def test_targets_reach_the_experts_that_they_name(keys, stacks):
    assert adapted_stacks("gpt_oss", settled("gpt_oss", **keys)) == stacks


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("llama", {"target_modules": ("q_proj", "v_porj")}, "'v_porj'.*did you mean v_proj"),
        ("llama", {"target_modules": r".*\.(q_proj|v_porj)"}, "'v_porj'.*did you mean v_proj"),
        ("llama", {"target_modules": ("q_proj", "layers.2.mlp.up_proj")}, "'layers.2.mlp.up_proj'"),
        ("llama", {"target_modules": r".*\.query"}, "does not fit this model"),
        ("phi3", {"target_modules": ("q_proj", "o_proj")}, "'q_proj'.*qkv_proj"),
        ("mixtral", {"target_modules": ("q_proj", "w4")}, "'w4'"),
        ("llama4_text", {"target_modules": ("q_proj", "router")}, "'router'"),
        ("gpt_oss", {"target_parameters": ("experts.down_prj",)}, "did you mean down_proj"),
        ("gpt_oss", {"lora_dropout": 0.1}, "set lora.lora_dropout to 0"),
    ],
)
def test_a_target_that_gives_no_adapter_is_refused(family, keys, cause):
    with pytest.raises(OperatorError, match=cause):
        settled(family, **keys)


def test_a_spec_that_was_signed_without_the_later_keys_keeps_its_adapters():
    lora = {"r": 2, "target_modules": ["q_proj", "v_porj", "down_proj"]}
    text = dump_spec(spec_of(model=shrunken("gpt_oss"), start_from="a/b", lora=lora))
    assert b"target_parameters: null" in text
    names = shapes(model_config(parse_signed_spec(text)))
    assert len(names) == 4 and all(".q_proj.lora_" in name for name in names)


def test_experts_that_can_take_no_adapter_are_refused_unless_left_out():
    with pytest.raises(OperatorError, match="DBRX's experts"):
        settled("dbrx")
    for keys in ({"target_parameters": ()}, {"target_modules": ("Wqkv",)}):
        assert adapted_stacks("dbrx", settled("dbrx", **keys)) == 0


@pytest.mark.parametrize("family", ["mamba", "falcon_h1"])
def test_all_linear_passes_over_what_the_kernels_of_mamba_do_not_call(family):
    names = " ".join(shapes(parse_config(shrunken(family), Trainable(settled(family)))))
    assert "in_proj.lora_A" in names and "out_proj" not in names and "dt_proj" not in names
